//! Verbs on a host with two devices, with dead neighbours, and with a slow receiver. For the guest,
//! one test at a time.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::Command;
use std::time::{Duration, Instant};

use evfab_api::prelude::*;
use evfab_api::{AcceptOptions, Access, ConnectOptions, ErrorKind, EventKind, Memory};
use evfab_libfabric::{LibfabricTransport, Options};
use evfab_test_support::*;

const SLOW: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
const FAST: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1));

fn shell(line: &str) {
    assert_success(&Command::new("sh").args(["-ec", line]).output().unwrap());
}

/// Runs `test` in a new process that sees `rxe1` too. The kernel gives a veth 10 Gb/s, and the dummy
/// interface of `rxe0` less.
fn with_second_device(test: impl FnOnce()) {
    struct Removal;
    impl Drop for Removal {
        fn drop(&mut self) {
            shell("rdma link delete rxe1; ip link delete roce1");
        }
    }
    if !only_in_guest() {
        return;
    }
    let _removal = (!is_alone()).then(|| {
        shell(&format!(
            "ip link add roce1 type veth peer name far; ip address add {FAST}/24 dev roce1
             ip link set far up; ip link set roce1 up; rdma link add rxe1 type rxe netdev roce1"
        ));
        Removal
    });
    alone(test);
}

fn link_to(
    pair: &mut Pair<LibfabricTransport>,
    acceptor: &<LibfabricTransport as Transport>::Acceptor,
    ip: IpAddr,
    timeout: Duration,
) -> ChannelPair<LibfabricTransport> {
    let address = SocketAddr::new(ip, acceptor.local_addr().port()).into();
    let outgoing = pair.ends[0].connect(&address, &ConnectOptions::new().timeout(timeout)).unwrap();
    let EventKind::Request(request) = pair.next(1, acceptor.id()).unwrap() else {
        panic!("expected a request")
    };
    let link =
        [outgoing, acceptor.accept(request, &AcceptOptions::new().timeout(timeout)).unwrap()];
    for (end, channel) in link.iter().enumerate() {
        assert!(matches!(pair.next(end, channel.id()).unwrap(), EventKind::Connected));
    }
    link
}

#[test]
fn one_listener_serves_both_devices_and_one_region_is_written_through_each() {
    with_second_device(|| {
        for provider in all_providers() {
            let mut pair = pair_on(provider);
            let acceptor = pair.ends[1].listen(&"0.0.0.0:0".parse().unwrap(), 0).unwrap();
            let memory = Memory::allocate(4096).unwrap().into();
            let region = pair.ends[1].register_shared(&memory, Access::REMOTE).unwrap();
            let pool = pair.ends[0].pool(1, 8).unwrap();
            let links =
                [SLOW, FAST].map(|ip| link_to(&mut pair, &acceptor, ip, Duration::from_secs(60)));
            for (place, link) in links.iter().enumerate() {
                pair.exchange(link, 100_000).unwrap();
                let mut byte = pool.take().unwrap();
                byte.set_len(1);
                byte[0] = 7 + place as u8;
                let handle = link[1].handle_for_peer(&region).unwrap();
                link[0].write(byte.into(), &handle, place as u64, None, 0).unwrap();
                let EventKind::Written(done) = pair.next(0, link[0].id()).unwrap() else {
                    panic!("expected the write's completion")
                };
                done.result.unwrap();
            }
            let (handle, mut space) = (links[0][1].handle_for_peer(&region), pool.take().unwrap());
            space.set_len(2);
            links[0][0].read(space.into(), &handle.unwrap(), 0, 0).unwrap();
            let EventKind::Read(done) = pair.next(0, links[0][0].id()).unwrap() else {
                panic!("expected the read's completion")
            };
            assert_eq!(done.into_result().unwrap().to_bytes(), [7, 8]);
        }
    });
}

#[test]
fn the_faster_device_is_the_default_and_a_named_one_keeps_to_its_addresses() {
    with_second_device(|| {
        let default = Options::new().open().unwrap();
        assert_eq!(
            (default.info().device.as_deref(), default.info().local_ip),
            (Some("rxe1"), FAST)
        );
        let named = Options::new().device("rxe0").open().unwrap();
        let error = named.listen(&SocketAddr::new(FAST, 0).into(), 0).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AddressNotAvailable);
        assert!(error.to_string().contains("rxe1"), "{error}");
    });
}

/// Each dead host takes two seconds to give up on, so in a row they would outlast the deadline.
#[test]
fn a_living_host_does_not_wait_for_dead_ones() {
    with_second_device(|| {
        let mut pair = pair_on("verbs");
        let acceptor = pair.ends[1].listen(&SocketAddr::new(FAST, 0).into(), 0).unwrap();
        let for_ever =
            ConnectOptions::new().timeout(Duration::from_secs(3600)).retry(Duration::ZERO);
        let dial = |host| {
            let address = SocketAddr::from(([198, 51, 100, host], 7000)).into();
            pair.ends[0].connect(&address, &for_ever).unwrap()
        };
        let _dead: Vec<_> = (100..124).map(dial).collect();
        pair.idle(Duration::from_millis(500));
        let link = link_to(&mut pair, &acceptor, FAST, Duration::from_secs(15));
        pair.exchange(&link, 100).unwrap();
    });
}

#[test]
fn a_sender_waits_the_delay_that_its_receiver_asked_for() {
    let refusals = || -> f64 {
        let counter = "/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_rnr_err";
        std::fs::read_to_string(counter).unwrap().trim().parse().unwrap()
    };
    if !only_in_guest() {
        return;
    }
    alone(|| {
        let delay = Options::LONGEST_RNR_DELAY;
        let options = Options::new().provider("verbs").receiver_not_ready_delay(delay);
        let mut pair = Pair::new(options.open().unwrap(), options.open().unwrap());
        let link = pair.link().unwrap();
        let (before, began) = (refusals(), Instant::now());
        link[0].send_copy(&pair.ends[0].pool(1, 1000).unwrap(), &[0; 1000][..], 0).unwrap();
        pair.idle(3 * delay);
        let (count, most) = (refusals() - before, began.elapsed().div_duration_f64(delay) + 2.0);
        assert!((1.0..=most).contains(&count), "{count} refusals, and {most} were due");

        let other = options.receiver_not_ready_delay(delay / 2).open().unwrap_err();
        assert!(other.to_string().contains("has started with another"), "{other}");
    });
}
