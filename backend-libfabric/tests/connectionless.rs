//! What only connectionless endpoints have: address vectors, stale frames, and shm's files.

mod shim;

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use evfab_api::prelude::*;
use evfab_api::{AcceptOptions, Capabilities, ConnectOptions, ErrorKind, Event, EventKind};
use evfab_libfabric::{LibfabricTransport, Library, Options, TrafficClass};
use evfab_test_support::*;

const MOMENT: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(60);
/// Has the address that a client in another process connects to.
const SERVER: &str = "EVFAB_TEST_SERVER";
/// The fields of `state` in `demanding.c`.
const ADDRESSES: usize = 0;
const SENDS: usize = 8;
const OWN_PACKETS: usize = 16;
const TAGGED: usize = 24;
/// The fields of `state` in `disguised.c`.
const HAS_VNI: usize = 0;
const TRAFFIC_CLASS: usize = 8;

type Fabrics = Pair<LibfabricTransport>;

fn open(provider: &str) -> LibfabricTransport {
    Options::new().provider(provider).open().unwrap()
}

fn has_shm() -> bool {
    connectionless().contains(&"shm")
}

/// Puts another transport at the connecting end, and returns the one that was there.
fn replace_client(pair: &mut Fabrics, client: LibfabricTransport) -> LibfabricTransport {
    pair.backlogs[0].clear();
    std::mem::replace(&mut pair.ends[0], client)
}

#[track_caller]
fn poll_until(pair: &mut Fabrics, holds: impl Fn(&Fabrics) -> bool) {
    let began = Instant::now();
    while !holds(pair) {
        assert!(began.elapsed() < PATIENCE);
        pair.poll();
    }
}

/// Aborts both ends, and forgets their events.
fn end_link(pair: &mut Fabrics, link: ChannelPair<LibfabricTransport>) {
    let left = pair.ends.each_ref().map(|end| end.counters().channels - 1);
    drop(link);
    poll_until(pair, |pair| pair.ends.each_ref().map(|end| end.counters().channels) == left);
    pair.backlogs = Default::default();
}

fn paths_of(process: u32) -> impl Iterator<Item = PathBuf> {
    let paths = std::fs::read_dir("/dev/shm").unwrap().map(|entry| entry.unwrap().path());
    paths.filter(move |path| path.to_string_lossy().contains(&format!("/evfab-{process}-")))
}

fn files_of(process: u32) -> usize {
    paths_of(process).count()
}

#[test]
fn connected_endpoints_are_preferred_and_the_suffix_forces_the_others() {
    let Some(library) = library().filter(|_| has_shm()) else { return };
    let devices = library.devices().unwrap();
    let kind_of =
        |name| devices.iter().find(|device| device.provider == name).unwrap().connectionless;
    assert_eq!(["tcp", "shm"].map(kind_of), [false, true]);
    for (name, is_connectionless, wakes) in [
        ("tcp", false, true),
        ("tcp:rdm", true, true),
        ("shm", true, false),
        ("shm:rdm", true, false),
    ] {
        let info = open(name).info().clone();
        assert_eq!((&*info.backend, info.limits.inject_size == 0), (name, is_connectionless));
        assert_eq!(info.capabilities.contains(Capabilities::PROVIDER_WAKES), wakes, "{name}");
    }
}

#[test]
fn a_provider_gets_all_that_it_may_demand_and_addresses_leave_with_their_last_channel() {
    alone(|| {
        let backends = connectionless();
        let Some((library, state)) = shim::load("demanding.c").filter(|_| !in_guest()) else {
            return;
        };
        let count = |field| state.load_u64(field).unwrap();
        for provider in backends {
            let open = || Options::new().library(library).provider(provider).open().unwrap();
            let mut pair = Pair::new(open(), open());
            assert!(!pair.ends[0].info().capabilities.contains(Capabilities::PROVIDER_WAKES));
            // This channel keeps the server's endpoint open.
            let _first = pair.link().unwrap();
            let _first_client = replace_client(&mut pair, open());
            let links = [pair.link().unwrap(), pair.link().unwrap()];
            assert_eq!(count(ADDRESSES), 4, "{provider}");
            for (link, left) in links.into_iter().zip([4, 2]) {
                for len in [1, 200, 5000, 3 << 20] {
                    pair.exchange(&link, len).unwrap();
                }
                end_link(&mut pair, link);
                pair.idle(MOMENT);
                poll_until(&mut pair, |_| count(ADDRESSES) == left);
            }
            assert!(count(SENDS) > 0 && count(OWN_PACKETS) > 0);
            assert_eq!(count(TAGGED) > 0, provider != "shm");
        }
    });
}

#[test]
fn efa_and_cxi_are_used_as_their_source_requires() {
    alone(|| {
        let Some((library, state)) = shim::load("disguised.c").filter(|_| !in_guest()) else {
            return;
        };
        state.store_u64(HAS_VNI, 1).unwrap();
        for (provider, class, label) in [
            ("efa", TrafficClass::LowLatency, libfabric_sys::FI_TC_LOW_LATENCY),
            ("cxi", TrafficClass::BulkData, libfabric_sys::FI_TC_BULK_DATA),
        ] {
            let options = Options::new().library(library).provider(provider).traffic_class(class);
            let open = || options.open().unwrap();
            let mut pair = Pair::new(open(), open());
            // This channel keeps the server's endpoint open.
            let _first = pair.link().unwrap();
            let _first_client = replace_client(&mut pair, open());
            for _ in 0..2 {
                let link = pair.link().unwrap();
                pair.exchange(&link, 50_000).unwrap();
                let is_copied = pair.ends[0].counters().bytes_copied > 0;
                assert_eq!(is_copied, provider == "efa" && library.version() < (2, 6));
                end_link(&mut pair, link);
                pair.idle(MOMENT);
            }
            assert_eq!(state.load_u64(TRAFFIC_CLASS).unwrap(), u64::from(label));
            let error = options.traffic_class(TrafficClass::Dscp(26)).open().unwrap_err();
            assert!(error.to_string().contains("takes best-effort, low-latency"), "{error}");
        }
    });
}

#[test]
fn cxi_is_the_default_only_for_a_job_that_has_a_vni() {
    alone(|| {
        let Some((library, state)) = shim::load("disguised.c").filter(|_| !in_guest()) else {
            return;
        };
        let options = Options::new().library(library);
        assert_eq!(options.open().unwrap().info().backend, "efa");
        let error = options.clone().provider("cxi").open().unwrap_err();
        assert!(error.to_string().contains("gets a VNI"), "{error}");
        state.store_u64(HAS_VNI, 1).unwrap();
        assert_eq!(options.open().unwrap().info().backend, "cxi");
    });
}

#[test]
fn a_peers_garbled_address_does_not_keep_later_peers_out() {
    if !connectionless().contains(&"tcp:rdm") {
        return;
    }
    let mut pair = pair_on("tcp:rdm");
    let _keeps_the_endpoint = pair.link().unwrap();
    let stranger = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = stranger.local_addr().unwrap().into();
    let channel = pair.ends[1].connect(&address, &ConnectOptions::new()).unwrap();
    let (mut line, _) = stranger.accept().unwrap();
    // An `Accept` with a mark, an address of the right length but of no family, and no data.
    let body = [&[7; 8][..], &[16, 0], &[0xff; 16], &[0, 0]].concat();
    line.write_all(&[&b"evfR\x01\x04"[..], &[body.len() as u8, 0], &body].concat()).unwrap();
    assert_eq!(pair.next(1, channel.id()).unwrap_err().kind(), ErrorKind::Unreachable);

    let _first_client = replace_client(&mut pair, open("tcp:rdm"));
    let link = pair.link().unwrap();
    pair.exchange(&link, 100).unwrap();
}

#[test]
fn an_earlier_peers_messages_never_reach_the_channel_that_took_its_place() {
    for provider in connectionless() {
        let mut pair = pair_on(provider);
        let pool = pair.ends[1].pool(4, 8).unwrap();
        let [stale, accepted] = pair.link().unwrap();
        accepted.receive(pool.take().unwrap(), 0).unwrap();
        pair.idle(3 * MOMENT);
        // The old client is not polled again, so it keeps its credit and never learns of the end.
        let old_client = replace_client(&mut pair, open(provider));
        let index = accepted.id().index();
        drop(accepted);
        poll_until(&mut pair, |pair| pair.ends[1].counters().channels == 0);
        pair.backlogs[1].clear();

        let link = pair.link().unwrap();
        assert_eq!(link[1].id().index(), index);
        link[1].receive(pool.take().unwrap(), 0).unwrap();
        stale.send_copy(&old_client.pool(1, 8).unwrap(), &b"old"[..], 0).unwrap();
        pair.idle(3 * MOMENT);
        link[0].send_copy(&pair.ends[0].pool(1, 8).unwrap(), &b"new"[..], 0).unwrap();
        let Ok(EventKind::Received(done)) = pair.next(1, link[1].id()) else {
            panic!("{provider}")
        };
        assert_eq!(&done.buffer[..], b"new", "{provider}");
    }
}

#[test]
fn a_large_message_that_its_sender_took_back_is_not_delivered() {
    if !has_shm() {
        return;
    }
    let mut pair = pair_on("shm");
    let (link, len) = (pair.link().unwrap(), 1 << 20);
    let [outgoing, incoming] = pair.ends.each_ref().map(|end| end.pool(1, len).unwrap());
    link[1].receive(incoming.take().unwrap(), 0).unwrap();
    pair.idle(MOMENT);
    link[0].send_copy(&outgoing, &vec![1; len][..], 0).unwrap();
    link[0].abort();
    pair.ends[0].poll(&mut Vec::new());
    let mut reused = outgoing.take().unwrap();
    reused.set_len(len);
    reused.fill(2);
    let Ok(EventKind::Received(done)) = pair.next(1, link[1].id()) else { panic!("no completion") };
    assert_eq!(done.result.unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn ends_on_different_fabrics_are_told_so() {
    if !has_shm() {
        return;
    }
    for (client, server, words) in [
        ("shm", "tcp:rdm", "runs another provider"),
        ("tcp:rdm", "tcp", "same provider"),
        ("tcp", "tcp:rdm", "same provider"),
    ] {
        let mut pair = Pair::new(open(client), open(server));
        let acceptor = pair.listen().unwrap();
        let options = ConnectOptions::new().timeout(PATIENCE);
        let channel = pair.ends[0].connect(&acceptor.local_addr().into(), &options).unwrap();
        let message = pair.next(0, channel.id()).unwrap_err().to_string();
        assert!(message.contains(words), "{client} to {server}: {message}");
    }
}

#[test]
fn two_versions_of_shm_refuse_each_other() {
    alone(|| {
        let Some(paths) = build("2.6.0").zip(build("1.22.0")) else { return };
        let open = |path| {
            Options::new()
                .library(Library::load_from(path).unwrap())
                .provider("shm")
                .open()
                .unwrap()
        };
        let mut pair = Pair::new(open(paths.0), open(paths.1));
        assert!(pair.link().unwrap_err().to_string().contains("a version that does not match"));
    });
}

/// Starts the current test again, as a client of `acceptor`.
fn start_client(acceptor: &impl Acceptor) -> Child {
    let mut command = this_test_alone();
    command.env(SERVER, acceptor.local_addr().to_string()).stdout(Stdio::piped()).spawn().unwrap()
}

fn connect_to_server(transport: &LibfabricTransport) -> impl Channel + use<> {
    let address = std::env::var(SERVER).unwrap().parse().unwrap();
    transport.connect(&address, &ConnectOptions::new().timeout(PATIENCE)).unwrap()
}

fn accept_client<A: Acceptor>(pair: &mut Fabrics, acceptor: &A) -> A::Channel {
    let Ok(EventKind::Request(request)) = pair.next(1, acceptor.id()) else { panic!("no request") };
    let channel = acceptor.accept(request, &AcceptOptions::new().timeout(PATIENCE)).unwrap();
    assert!(matches!(pair.next(1, channel.id()), Ok(EventKind::Connected)));
    channel
}

/// Starts a client, accepts it, and waits until it prints that it is connected.
fn connected_client<A: Acceptor>(pair: &mut Fabrics, acceptor: &A) -> (Child, A::Channel) {
    let mut client = start_client(acceptor);
    let channel = accept_client(pair, acceptor);
    let mut lines = BufReader::new(client.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap() == "connected"));
    (client, channel)
}

#[test]
fn shm_serves_more_peers_in_turn_than_its_address_vector_holds() {
    const PEERS: usize = 300;
    if is_alone() {
        let (transport, mut events) = (open("shm"), Vec::new());
        // Each channel has an endpoint of its own, which goes once the server has let go of it.
        for _ in 0..PEERS {
            let channel = connect_to_server(&transport);
            while !events.drain(..).any(|event: Event| matches!(event.kind, EventKind::Connected)) {
                assert!(transport.next_events(&mut events, Some(PATIENCE)) > 0);
            }
            drop(channel);
            while files_of(std::process::id()) > 0 {
                transport.next_events(&mut events, Some(MOMENT / 100));
            }
        }
    } else if has_shm() {
        let mut pair = pair_on("shm");
        let (acceptor, lasting) = (pair.listen().unwrap(), pair.link().unwrap());
        let client = start_client(&acceptor);
        for _ in 0..PEERS {
            let channel = accept_client(&mut pair, &acceptor);
            assert_eq!(pair.next(1, channel.id()).unwrap_err().kind(), ErrorKind::PeerClosed);
        }
        assert_success(&client.wait_with_output().unwrap());
        pair.exchange(&lasting, 100).unwrap();
    }
}

#[test]
fn a_killed_peer_closes_its_channel_and_leaves_no_file() {
    if is_alone() {
        let (transport, mut events) = (open("shm"), Vec::new());
        let _channel = connect_to_server(&transport);
        while transport.next_events(&mut events, Some(PATIENCE)) > 0 {
            println!("\nconnected");
        }
    } else if has_shm() {
        let mut pair = pair_on("shm");
        let acceptor = pair.listen().unwrap();
        let (mut peer, channel) = connected_client(&mut pair, &acceptor);

        drop(open("shm"));
        assert_eq!(files_of(peer.id()), 1, "a living peer's file was removed");
        peer.kill().unwrap();
        peer.wait().unwrap();
        assert_eq!(pair.next(1, channel.id()).unwrap_err().kind(), ErrorKind::PeerClosed);
        assert_eq!(files_of(peer.id()), 0);
    }
}

/// Takes the spin lock in an endpoint's file, and returns a test of whether it is open again.
fn jam(path: PathBuf, offset: u64) -> impl Fn() -> bool {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let read = move |file: &File| {
        let mut word = [0; 4];
        file.read_exact_at(&mut word, offset).map(|()| i32::from_ne_bytes(word)).unwrap()
    };
    let when_open = read(&file);
    file.write_all_at(&(when_open ^ 1).to_ne_bytes(), offset).unwrap();
    move || read(&file) == when_open
}

#[test]
fn the_locks_that_a_killed_peer_held_are_opened() {
    if std::env::var_os(SERVER).is_some() {
        let transport = open("shm");
        let channel = connect_to_server(&transport);
        transport.next_events(&mut Vec::new(), Some(PATIENCE));
        channel.receive(transport.pool(1, 1000).unwrap().take().unwrap(), 0).unwrap();
        transport.next_events(&mut Vec::new(), Some(MOMENT));
        println!("\nconnected");
        return std::thread::sleep(PATIENCE);
    }
    let offset = match library().filter(|_| has_shm()).map(|library| library.version()) {
        Some((1, 15..=20)) => 24,
        Some((1, 21..) | (2, 0..=4)) => 56,
        Some((2, 6)) => 64,
        _ => return not_here("the place of shm's lock is not known"),
    };
    alone(|| {
        abort_after(PATIENCE);
        let mut pair = pair_on("shm");
        let acceptor = pair.listen().unwrap();
        let (mut peer, channel) = connected_client(&mut pair, &acceptor);
        let files =
            [peer.id(), std::process::id()].map(|process| paths_of(process).next().unwrap());
        let living = pair.link().unwrap();
        pair.idle(MOMENT);

        let [peers_is_open, ours_is_open] = files.map(|path| jam(path, offset));
        peer.kill().unwrap();
        peer.wait().unwrap();
        channel.send_copy(&pair.ends[1].pool(1, 1000).unwrap(), &[0; 1000][..], 0).unwrap();
        assert!(peers_is_open(), "the send did not need that lock");
        while pair.next(1, channel.id()).is_ok() {}
        pair.exchange(&living, 1000).unwrap();
        assert!(ours_is_open(), "the exchange did not need that lock");
    });
}
