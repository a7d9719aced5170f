//! A file or a peer of a later version is refused in words that name both versions.
//!
//! Each is a stored one with its version changed.

use evfab_api::RemoteHandle;
use evfab_sim::Plan;

use crate::v0_1_0::programs::{self, Start};
use crate::v0_1_0::stored::{self, End, Meeting, Transcript, refused};
use crate::v0_1_0::{conformance, connectionless, event_building};

const LATER: u8 = 200;

/// The transcript, with `LATER` at `place` in each line that starts with `magic`.
fn later(name: &str, magic: &[u8], place: usize) -> Transcript {
    let mut transcript = Transcript::read(name);
    let lines = transcript.0.iter_mut().filter(|line| line.bytes.starts_with(magic));
    lines.for_each(|line| line.bytes[place] = LATER);
    transcript
}

fn assert_refused(start: Start, transcript: &Transcript) {
    for recorded in End::BOTH {
        assert_eq!(event_building::meet(start, transcript, recorded), Meeting::Refused);
    }
}

#[test]
fn a_later_plan_is_refused() {
    let header = format!("evfab-plan {LATER}");
    let text = stored::text("files/crash.plan").replace("evfab-plan 1", &header);
    refused(&text.parse::<Plan>().unwrap_err().to_string(), LATER.into(), 1);
}

#[test]
fn a_later_remote_handle_is_refused() {
    let mut bytes = stored::bytes("files/remote-handle.bin");
    bytes[2] = LATER;
    bytes.push(0);
    refused(&RemoteHandle::from_bytes(&bytes).unwrap_err().to_string(), LATER.into(), 1);
}

#[test]
fn a_later_link_is_refused_alone_in_a_mesh_and_in_a_node() {
    assert_refused(programs::link, &later("link", b"evLK", 4));
    assert_refused(programs::mesh, &later("mesh", b"evLK", 4));
    assert_refused(programs::node, &later("node", b"evLK", 4));
}

#[test]
fn a_later_mesh_is_refused_alone_and_in_a_node() {
    assert_refused(programs::mesh, &later("mesh", b"evMS", 4));
    assert_refused(programs::node, &later("node", b"evMS", 4));
}

#[test]
fn a_later_node_is_refused() {
    assert_refused(programs::node, &later("node", b"evMS", 25));
}

#[test]
fn a_later_connectionless_channel_is_refused() {
    for recorded in End::BOTH {
        let meeting = connectionless::meet(&later("connectionless", b"evfR", 4), recorded);
        assert_ne!(meeting, Some(Meeting::Worked));
    }
}

#[test]
fn a_later_harness_is_refused() {
    let mut transcript = Transcript::read("conformance");
    transcript.0[0].bytes = format!(r#"{{"Describe":{{"protocol":{LATER}}}}}"#).into();
    assert_eq!(conformance::meet_harness(&transcript), Meeting::Refused);

    // A later side refuses today's harness in its own words.
    let words = format!("the harness speaks version 999, this side {LATER}");
    transcript.0.last_mut().unwrap().bytes = format!(r#"{{"Facts":{{"Err":"{words}"}}}}"#).into();
    assert_eq!(conformance::meet_side(&transcript), Meeting::Refused);
}
