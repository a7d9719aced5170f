//! Choosing a device, names, and connections that never answer.

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::provider::{Engine, Faulty, Provider, errno};
use evfab_api::{
    AcceptOptions, Address, ConnectOptions, ErrorKind, EventKind, HandleId, RawError,
    TransportOptions,
};
use evfab_libfabric::Options;
use evfab_test_support::*;
use socket2::{Domain, Socket, Type};

const MOMENT: Duration = Duration::from_millis(100);

#[test]
fn a_device_is_chosen_by_name_by_interface_or_by_address() {
    for provider in all_providers().into_iter().filter(|provider| *provider != "shm") {
        let (device, names) = if in_guest() {
            ("rxe0", ["rxe0", "roce0", "192.0.2.1"])
        } else {
            ("lo", ["lo", "lo", "127.0.0.1"])
        };
        for name in names {
            let open = || Options::new().provider(provider).device(name).open().unwrap();
            let mut pair = Pair::new(open(), open());
            assert_eq!(pair.ends[0].info().device.as_deref(), Some(device));
            let link = pair.link().unwrap();
            pair.exchange(&link, 100).unwrap();
        }
        let message =
            Options::new().provider(provider).device("none7").open().unwrap_err().to_string();
        assert!(
            message.contains("\"none7\" is not among") && message.contains(device),
            "{message}"
        );
    }
}

#[test]
fn the_best_provider_is_picked_and_a_named_one_is_never_replaced() {
    let Some(library) = library() else { return };
    assert_eq!(Options::new().open().unwrap().info().backend, library.providers().unwrap()[0]);
    for name in ["nonesuch", "^tcp", "tcp\0", "tcp:msg", ":rdm"] {
        let error = Options::new().provider(name).open().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unavailable && error.to_string().contains("tcp"),
            "{error}"
        );
    }
}

#[test]
fn a_transport_for_busy_polling_can_still_sleep() {
    for provider in all_providers() {
        let open = || Options::new().provider(provider).for_busy_polling().open().unwrap();
        let mut pair = Pair::new(open(), open());
        let link = pair.link().unwrap();
        pair.exchange(&link, 100).unwrap();
        assert_eq!(pair.ends[0].next_events(&mut Vec::new(), Some(5 * MOMENT)), 0);
        assert!(pair.ends[0].counters().back_offs > 0);
    }
}

#[test]
fn host_names_and_ipv6_work() {
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    for provider in software_providers() {
        for host in ["localhost", "::1"].into_iter().take(1 + usize::from(has_ipv6)) {
            let mut pair = pair_on(provider);
            let acceptor = pair.ends[1].listen(&Address::new(host, 0).unwrap(), 0).unwrap();
            let address = Address::new(host, acceptor.local_addr().port()).unwrap();
            let channel = pair.ends[0].connect(&address, &ConnectOptions::new()).unwrap();
            let Ok(EventKind::Request(request)) = pair.next(1, acceptor.id()) else {
                panic!("{provider} {host}")
            };
            let _accepted = acceptor.accept(request, &AcceptOptions::new()).unwrap();
            assert!(
                matches!(pair.next(0, channel.id()), Ok(EventKind::Connected)),
                "{provider} {host}"
            );
            assert_eq!(channel.peer(), Some(acceptor.local_addr()));
        }
    }
}

/// An address at which a connect gets no answer: in the guest a neighbour that does not exist, and
/// elsewhere a loopback port whose backlog is full.
fn black_hole() -> (SocketAddr, Vec<Socket>) {
    if in_guest() {
        return ("192.0.2.99:7000".parse().unwrap(), Vec::new());
    }
    let socket = || Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    let (listener, filler) = (socket(), socket());
    listener.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    listener.listen(0).unwrap();
    filler.connect(&listener.local_addr().unwrap()).unwrap();
    (listener.local_addr().unwrap().as_socket().unwrap(), vec![listener, filler])
}

#[test]
fn a_connect_that_gets_no_answer_stalls_no_traffic() {
    for provider in all_providers() {
        let (mut pair, (address, _sockets)) = (pair_on(provider), black_hole());
        let link = pair.link().unwrap();
        let options = ConnectOptions::new().timeout(Duration::from_secs(3600)).retry(MOMENT);
        let pending = pair.ends[0].connect(&address.into(), &options).unwrap();
        (0..20).for_each(|_| pair.exchange(&link, 1000).unwrap());
        pending.abort();
        assert_eq!(pair.next(0, pending.id()).unwrap_err().kind(), ErrorKind::Aborted);

        let brief = pair.ends[0]
            .connect(&address.into(), &ConnectOptions::new().timeout(3 * MOMENT))
            .unwrap();
        let error = pair.next(0, brief.id()).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Unreachable), "{error}");
    }
}

#[test]
fn a_thousand_rejected_and_dropped_requests_leave_nothing_behind() {
    alone(|| {
        for provider in providers() {
            let mut pair = pair_on(provider);
            let (acceptor, mut files) = (pair.listen().unwrap(), 0);
            for attempt in 0..1001 {
                let options = ConnectOptions::new().timeout(Duration::from_secs(60));
                let channel =
                    pair.ends[0].connect(&acceptor.local_addr().into(), &options).unwrap();
                let Ok(EventKind::Request(request)) = pair.next(1, acceptor.id()) else {
                    panic!("{provider}")
                };
                if attempt <= 500 {
                    acceptor.reject(request, b"no").unwrap()
                } else {
                    drop(request)
                }
                let error = pair.next(0, channel.id()).unwrap_err();
                assert!(
                    matches!(error.kind(), ErrorKind::Rejected | ErrorKind::Refused),
                    "{provider}: {error}"
                );
                if attempt == 0 {
                    pair.idle(MOMENT);
                    files = open_files();
                }
            }
            pair.idle(MOMENT);
            assert_eq!((open_files(), pair.ends[0].counters().channels), (files, 0), "{provider}");
        }
    });
}

#[test]
fn an_engine_refuses_a_provider_that_has_made_an_endpoint() {
    for (provider, is_faked) in software_providers().flat_map(|name| [(name, false), (name, true)])
    {
        let server = Options::new().provider(provider).open().unwrap();
        let acceptor = server.listen(&"127.0.0.1:0".parse().unwrap(), 0).unwrap();
        let (mut used, faults) =
            Faulty::new(Options::new().provider(provider).open_provider().unwrap());
        if is_faked {
            faults.fail_next_connect(RawError::new(errno::ECONNREFUSED, 0), &[]);
        }
        used.connect(HandleId::new(0, 1), acceptor.local_addr(), &[]).unwrap();
        let take_over = AssertUnwindSafe(|| Engine::new(used, &TransportOptions::new()));
        assert!(catch_unwind(take_over).is_err(), "{provider}");
    }
}

/// sockets loses a hang-up that its thread sees during `fi_accept`. On one CPU that thread often
/// runs at just that moment.
#[test]
fn every_peer_that_left_before_its_accept_is_noticed() {
    if !providers().contains(&"sockets") {
        return;
    }
    let mut only = rustix::thread::CpuSet::new();
    only.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &only).unwrap();
    let mut pair = pair_on("sockets");
    let acceptor = pair.listen().unwrap();
    for _ in 0..50 {
        let address = acceptor.local_addr().into();
        let leaving = pair.ends[0].connect(&address, &ConnectOptions::new()).unwrap();
        let EventKind::Request(request) = pair.next(1, acceptor.id()).unwrap() else {
            panic!("expected a request")
        };
        leaving.abort();
        assert_eq!(pair.next(0, leaving.id()).unwrap_err().kind(), ErrorKind::Aborted);
        pair.idle(Duration::from_millis(5));
        let channel = acceptor.accept(request, &AcceptOptions::new()).unwrap();
        let error = std::iter::repeat_with(|| pair.next(1, channel.id())).find_map(Result::err);
        assert_eq!(error.unwrap().kind(), ErrorKind::PeerClosed);
    }
}
