//! Links on libfabric's tcp provider.

use std::io::Write;
use std::process::Command;
use std::time::{Duration, Instant};

use evfab_api::Address;
use evfab_event_builder::link::{LinkError, LinkOptions, LinkState, SendError};
use evfab_libfabric::{LibfabricTransport, Options};

use crate::link::End;
use crate::millis;

const LIVENESS: Duration = millis(1500);
/// Set for the copy of this program that runs in a network namespace of its own.
const IN_NAMESPACE: &str = "EVFAB_TEST_IN_NAMESPACE";

fn skip(reason: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "SKIPPED: {reason}");
}

pub fn has_tcp() -> bool {
    let Err(error) = Options::new().provider("tcp").open() else { return true };
    assert!(std::env::var_os("EVFAB_REQUIRE_LIBFABRIC").is_none(), "{error}");
    skip(error);
    false
}

fn open_end() -> End<LibfabricTransport> {
    End::new(Options::new().provider("tcp").open().unwrap(), &LinkOptions::new().liveness(LIVENESS))
}

fn run_until(
    ends: &mut [End<LibfabricTransport>; 2],
    mut is_done: impl FnMut(&mut [End<LibfabricTransport>; 2]) -> bool,
) {
    let start = Instant::now();
    while !is_done(ends) {
        assert!(
            start.elapsed() < Duration::from_secs(30),
            "stuck in {:?}",
            ends.each_ref().map(End::state)
        );
        ends.iter_mut().for_each(End::turn);
        std::thread::sleep(millis(1));
    }
}

fn shell(script: &str) {
    assert!(Command::new("sh").args(["-c", script]).status().unwrap().success(), "{script}");
}

#[test]
fn dropped_packets_fail_a_link_and_a_new_one_to_the_restarted_peer_works() {
    if std::env::var_os(IN_NAMESPACE).is_some() {
        return drop_packets_in_this_namespace();
    }
    if !has_tcp() {
        return;
    }
    let isolated = |program: &std::path::Path| {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net"]).arg(program);
        command
    };
    let probe = isolated("sh".as_ref())
        .args(["-c", "ip link set lo up && nft add table ip probe"])
        .output();
    if !probe.is_ok_and(|probe| probe.status.success()) {
        return skip("this needs `unshare`, `ip`, `nft` and the right to make a network namespace");
    }
    let mut copy = isolated(&std::env::current_exe().unwrap());
    let output = copy.arg("fabric::dropped_packets").env(IN_NAMESPACE, "1").output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
}

fn drop_packets_in_this_namespace() {
    shell("ip link set lo up");
    let mut ends = [open_end(), open_end()];
    let address = ends[1].listen(&"127.0.0.1:7000".parse().unwrap());
    connect_and_greet(&mut ends, &address);
    for is_sending in [false, true] {
        shell(
            "nft add table ip cut && nft 'add chain ip cut in { type filter hook input priority 0; policy drop; }'",
        );
        // Only turns that leave the link open are timed, so a slow machine cannot fail this.
        let cut = Instant::now();
        let mut open_after_turn = Duration::ZERO;
        while ends[0].state() == LinkState::Open {
            while is_sending && ends[0].link().push(&[0; 1000]).is_ok() {}
            let before_turn = cut.elapsed();
            ends.iter_mut().for_each(End::turn);
            if ends[0].state() == LinkState::Open {
                open_after_turn = before_turn;
            }
            std::thread::sleep(millis(1));
        }
        let silent = LinkState::Failed(LinkError::Silent(LIVENESS));
        assert_eq!(ends[0].state(), silent);
        assert!(open_after_turn < LIVENESS + LIVENESS / 2, "still open after {open_after_turn:?}");

        shell("nft delete table ip cut");
        ends[1] = open_end();
        ends[1].listen(&address);
        ends[0].turn();
        assert_eq!((ends[0].state(), ends[0].link().push(b"old")), (silent, Err(SendError::Ended)));
        connect_and_greet(&mut ends, &address);
    }
}

fn connect_and_greet(ends: &mut [End<LibfabricTransport>; 2], address: &Address) {
    ends[0].dial(address);
    run_until(ends, |ends| ends[0].state() == LinkState::Open);
    ends[0].link().push(b"alive").unwrap();
    run_until(ends, |ends| ends[1].take_messages() == [b"alive"]);
}
