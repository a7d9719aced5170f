//! The frozen checks can fail.

use serde_json::json;

use crate::v0_1_0::stored::{Compare, End, Transcript, losses, refused};
use crate::v0_1_0::{event_building, programs};

#[test]
fn a_lost_key_a_new_type_and_a_new_version_are_noticed() {
    let stored = json!({"version": 1, "count": 1, "runs": [{"name": "a"}], "error": null});
    let lost = |key: &str, value| {
        let mut today = stored.clone();
        today[key] = value;
        losses(&stored, &today, Compare::Types, "").len()
    };
    assert_eq!(lost("added", json!(1)) + lost("count", json!(9)) + lost("error", json!("x")), 0);
    for (key, value) in [
        ("version", json!(2)),
        ("count", json!(1.5)),
        ("count", json!(null)),
        ("runs", json!([])),
        ("runs", json!([{"name": "b"}, {"title": "b"}])),
    ] {
        assert_eq!(lost(key, value.clone()), 1, "{key}: {value}");
    }
}

#[test]
#[should_panic = "does not name versions"]
fn a_rank_or_an_address_does_not_count_as_a_version() {
    refused("rank 1 speaks version 2, at 127.0.0.1:1", 2, 1);
}

#[test]
#[should_panic = "a peer of the same version does not work"]
fn a_change_to_a_frame_without_a_new_version_is_noticed() {
    let mut transcript = Transcript::read("link");
    transcript.0.iter_mut().for_each(|line| line.bytes[5] += 10);
    event_building::meet(programs::link, &transcript, End::Connector);
}
