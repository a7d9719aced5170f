//! Failures that a provider reports alike get errors that name the real cause.

use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{Access, ConnectOptions, ErrorKind, SharedMemory};
use evfab_sim::{Profile, Simulation};

use crate::{MILLI, PORT, driven, link, pair};

#[test]
fn a_message_longer_than_the_smaller_mtu_fails_and_names_the_mtu() {
    for (profile, connecting, accepting, arrives) in [
        (Profile::Verbs, 4096, 1024, false),
        (Profile::Strict, 4096, 1024, false),
        (Profile::Verbs, 1024, 4096, true),
        (Profile::Tcp, 4096, 1024, true),
    ] {
        for is_reply in [false, true] {
            let sim = Simulation::with_profile(0, profile);
            let nodes = ["a", "b"].map(|name| sim.add_node(name));
            nodes[0].set_mtu(connecting);
            nodes[1].set_mtu(accepting);
            let (a, b) = link(&sim, &nodes[0], &nodes[1]);
            let (from, to) = if is_reply { (b, a) } else { (a, b) };
            (0..2).for_each(|_| to.post_receive());
            sim.block_on(from.channel.send(from.message(1024))).unwrap();
            assert_eq!(sim.block_on(to.channel.receive()).unwrap().len(), 1024);
            let sent = sim.block_on(from.channel.send(from.message(1025)));
            assert_eq!(sent.is_ok(), arrives, "{profile}");
            if let Err(refused) = sent {
                for error in [refused.error, sim.block_on(from.channel.closed()).unwrap_err()] {
                    assert!(error.to_string().contains("likely cause is an MTU"), "{error}");
                }
            }
        }
    }
}

#[test]
fn a_lost_local_address_is_named_on_the_side_that_lost_it() {
    for &profile in Profile::ALL {
        let sim = Simulation::with_profile(0, profile);
        let [here, there, third] = ["a", "b", "c"].map(|name| sim.add_node(name));
        let (near, far) = (driven(&sim, &here), driven(&sim, &there));
        let acceptor = far.listen(&there.address(PORT)).unwrap();
        let connect = |node: &evfab_sim::Node| {
            let options = ConnectOptions::new().timeout(Duration::from_secs(1)).retry(MILLI);
            sim.block_on(near.connect(&node.address(PORT), &options))
        };
        let accepted = sim.spawn(async move { (acceptor.accept_next().await, acceptor) });
        let outgoing = connect(&there).unwrap();
        let (incoming, acceptor) = sim.block_on(accepted).unwrap();

        here.remove_address();
        let [local, remote] =
            [(&near, outgoing), (&far, incoming.unwrap())].map(|(net, channel)| {
                let mut message = net.transport().pool(1, 4 << 20).unwrap().take().unwrap();
                message.set_len(4 << 20);
                let sent = sim.block_on(channel.send(message)).unwrap_err().error;
                [sent, sim.block_on(channel.closed()).unwrap_err()]
            });
        let again = [&there, &third].map(|node| *connect(node).unwrap_err().error);
        for error in local.into_iter().chain(again) {
            let text = error.to_string();
            assert_eq!(error.kind(), ErrorKind::AddressNotAvailable, "{profile}: {text}");
            assert!(text.contains("local address") && !text.contains("peer"), "{text}");
        }
        assert_eq!(remote.map(|error| error.kind()), [ErrorKind::TimedOut; 2], "{profile}");

        here.restore_address();
        sim.spawn(async move { acceptor.accept_next().await });
        connect(&there).unwrap();
        assert_eq!(connect(&third).unwrap_err().error.kind(), ErrorKind::Refused);
    }
}

#[test]
fn a_write_to_a_killed_tcp_peer_puts_the_lost_connection_first() {
    let sim = Simulation::with_profile(0, Profile::Tcp);
    let ((a, _b), peer) = (pair(&sim), sim.node("b").unwrap());
    let (owner, memory) = (peer.open(), SharedMemory::allocate(4096).unwrap());
    let handle = owner.register_shared(&memory, Access::REMOTE).unwrap().remote_handle().unwrap();
    peer.crash();
    let write = a.channel.write(a.message(4096).into(), &handle, 0, None);
    let text = sim.block_on(write).unwrap_err().to_string();
    let cause = text.split(". ").next().unwrap();
    assert!(cause.contains("the connection was lost") && !cause.contains("key"), "{text}");
}
