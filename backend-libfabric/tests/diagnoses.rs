//! Failures that a provider reports alike get errors that name the real cause.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{Access, ConnectOptions, ErrorKind, EventKind, SharedMemory};
use evfab_libfabric::Options;
use evfab_test_support::*;

/// Runs the test again in a network namespace of its own. Returns whether this is that run.
fn in_own_network() -> bool {
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args([
            "--map-root-user",
            "--net",
            "sh",
            "-c",
            r#"ip link set lo up && "$@""#,
            "sh",
        ]);
        command
    };
    if is_alone() {
        return true;
    }
    if !unshare().arg("true").output().is_ok_and(|output| output.status.success()) {
        not_here("this needs `unshare`, `ip` and the right to make a network namespace");
        return false;
    }
    let again = this_test_alone();
    let mut command = unshare();
    command.arg(again.get_program()).args(again.get_args());
    command.envs(again.get_envs().filter_map(|(name, value)| Some((name, value?))));
    assert_success(&command.output().unwrap());
    false
}

#[test]
fn a_lost_local_address_is_named_and_the_peer_is_not_blamed() {
    const ADDRESS: &str = "192.0.2.77";
    let ip = |line: &str| {
        assert_success(&Command::new("ip").args(line.split(' ')).output().unwrap());
    };
    if !in_own_network() {
        return;
    }
    // libfabric lists the host's addresses once, and passes over those of `lo`.
    ip("link add near up type veth peer name far");
    ip("link set far up");
    ip(&format!("address add {ADDRESS}/24 dev near"));
    let providers = software_providers().filter(|provider| *provider != "shm");
    for (provider, is_tied) in providers.flat_map(|name| [(name, false), (name, true)]) {
        ip(&format!("address replace {ADDRESS}/24 dev near"));
        let options = Options::new().provider(provider);
        let options = if is_tied { options.device(ADDRESS) } else { options };
        let mut pair = Pair::new(options.open().unwrap(), options.open().unwrap());
        let address = SocketAddr::new(ADDRESS.parse().unwrap(), 0);
        let acceptor = pair.ends[1].listen(&address.into(), 0).unwrap();
        let link = pair.link_through(&acceptor).unwrap();
        pair.exchange(&link, 100).unwrap();

        ip("address flush dev near");
        link[0].close(Duration::from_millis(100));
        let closed = pair.next(0, link[0].id()).unwrap_err();
        let brief = ConnectOptions::new().timeout(Duration::from_secs(1));
        let again = pair.ends[0].connect(&acceptor.local_addr().into(), &brief).unwrap();
        for error in [closed, pair.next(0, again.id()).unwrap_err()] {
            let text = error.to_string();
            assert_eq!(error.kind(), ErrorKind::AddressNotAvailable, "{provider}: {text}");
            assert!(text.contains("local address") && !text.contains("peer"), "{text}");
        }
    }
}

#[test]
fn a_write_to_a_tcp_peer_that_is_gone_puts_the_lost_connection_first() {
    if !providers().contains(&"tcp") {
        return;
    }
    let mut pair = pair_on("tcp");
    let [channel, _theirs] = pair.link().unwrap();
    let [near, far] = pair.ends;
    let region =
        far.register_shared(&SharedMemory::allocate(4096).unwrap(), Access::REMOTE).unwrap();
    let mut data = near.pool(1, 4096).unwrap().take().unwrap();
    data.set_len(4096);
    channel.write(data.into(), &region.remote_handle().unwrap(), 0, None, 0).unwrap();
    drop(far);
    let mut events = Vec::new();
    while !events.iter().any(|event: &evfab_api::Event| matches!(event.kind, EventKind::Closed(_)))
    {
        assert!(near.next_events(&mut events, Some(Duration::from_secs(120))) > 0);
    }
    let Some(EventKind::Closed(Err(error))) = events.pop().map(|event| event.kind) else {
        panic!("the channel closed well")
    };
    let text = error.to_string();
    let cause = text.split(". ").next().unwrap();
    assert!(error.kind() == ErrorKind::PeerClosed && !cause.contains("key"), "{text}");
}
