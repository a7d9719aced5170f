//! Addresses, options, errors and events, as users build and read them.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc;
use std::time::Duration;

use evfab_api::aio::ConnectError;
use evfab_api::provider::Cause;
use evfab_api::{
    AcceptOptions, Address, Call, Capabilities, ConnectOptions, Counters, Error, ErrorKind,
    EventKind, HandleId, Limits, Queue, RawError, Refused, Request, SetupError, Step, Time,
    TimerId, TransportCounters, TransportInfo, TransportOptions,
};

use super::Outcome;

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn addresses_and_times_are_built_and_read() -> Outcome {
    let named: Address = "builder:7000".parse()?;
    assert_eq!(
        (named.host_name(), named.port(), named.socket_addr()),
        (Some("builder"), 7000, None)
    );
    assert_eq!(Address::new("builder", 7000)?.to_string(), "builder:7000");
    assert_eq!("[::1]:5".parse::<Address>()?, Address::from("[::1]:5".parse::<SocketAddr>()?));
    assert_eq!("no port".parse::<Address>().unwrap_err().kind(), ErrorKind::InvalidInput);
    const START: Time = Time::from_nanos(5);
    assert_eq!(
        ((START + SECOND - SECOND).as_nanos(), START - Time::ZERO),
        (5, Duration::from_nanos(5))
    );
    assert_eq!(TimerId::new(Time::NEVER, 1).due(), Time::NEVER);
    const ID: HandleId = HandleId::new(1, 2);
    assert_eq!((ID.index(), ID.serial()), (1usize, 2u32));
    Ok(())
}

#[test]
fn options_are_set_by_method_and_by_field() {
    let mut connect = ConnectOptions::default();
    (connect.context, connect.data, connect.timeout, connect.retry) =
        (1, vec![2], SECOND, Some(SECOND));
    assert_eq!(connect, ConnectOptions::new().context(1).data([2]).timeout(SECOND).retry(SECOND));
    let mut accept = AcceptOptions::default();
    (accept.context, accept.data, accept.timeout) = (1, vec![2], SECOND);
    assert_eq!(accept, AcceptOptions::new().context(1).data([2]).timeout(SECOND));
    let options = TransportOptions::new()
        .send_depth(8)
        .receive_depth(9)
        .in_flight(100)
        .regions(11)
        .without_rma();
    let TransportOptions { send_depth, receive_depth, in_flight, regions, rma, .. } = options;
    assert_eq!(
        ([send_depth, receive_depth, in_flight, regions], rma),
        ([8usize, 9, 100, 11], false)
    );
}

#[test]
fn a_backend_describes_itself_and_counts() {
    let mut info = TransportInfo::new("mine", IpAddr::from([127, 0, 0, 1]));
    (info.version, info.device, info.limits) =
        (Some((1u32, 2u32)), Some("card0".to_owned()), Limits::default());
    info.capabilities = Capabilities::RMA
        | Capabilities::WAIT_FD
        | Capabilities::PROVIDER_WAKES
        | Capabilities::BACK_PRESSURE
        | Capabilities::REJECT_DATA
        | Capabilities::EMPTY_REJECT
        | Capabilities::FINAL_DEREGISTRATION;
    assert_eq!((info.backend.as_str(), info.capabilities.bits()), ("mine", 127u64));
    let Limits {
        message_size,
        connect_data,
        parts,
        send_depth,
        receive_depth,
        in_flight,
        inject_size,
        channels,
        regions,
        ..
    } = info.limits;
    let _: [usize; 9] = [
        message_size,
        connect_data,
        parts,
        send_depth,
        receive_depth,
        in_flight,
        inject_size,
        channels,
        regions,
    ];

    let mut counters = Counters::default();
    counters.bytes_sent = 2;
    counters += counters;
    let c = counters;
    let rest = [
        c.messages_sent,
        c.messages_received,
        c.bytes_received,
        c.messages_discarded,
        c.bytes_written,
        c.bytes_read,
        c.failed_operations,
        c.stalls,
        c.sends_in_flight,
        c.receives_posted,
    ];
    assert_eq!((c.bytes_sent, rest), (4u64, [0u64; 10]));
    let TransportCounters {
        traffic, channels, regions, registered_bytes, sleeps, back_offs, ..
    } = TransportCounters::default();
    assert_eq!(
        (traffic, [channels, regions, registered_bytes, sleeps, back_offs]),
        (Counters::default(), [0u64; 5])
    );
}

#[test]
fn errors_are_built_read_and_converted() {
    static UNPLUGGED: Cause =
        Cause::lasting(ErrorKind::Unreachable, "the cable is out", "Plug it in");
    static BUSY: Cause = Cause::passing(ErrorKind::Exhausted, "the card is busy", "Wait");
    let (peer, raw) = (SocketAddr::from(([127, 0, 0, 1], 1)), RawError::of_call(Call::Connect, 5));
    let error: Error = UNPLUGGED.at(Step::Connect).with_peer(peer).with_raw(raw);
    assert_eq!(
        (error.kind(), error.step(), error.peer(), error.raw()),
        (ErrorKind::Unreachable, Step::Connect, Some(peer), Some(raw))
    );
    assert!(!error.is_retryable() && BUSY.at(Step::Send).is_retryable());
    assert_eq!(
        (raw.call.map(Call::name), raw.err, raw.prov_errno),
        (Some("fi_connect"), 5i32, 0i32)
    );
    let text = error.explain("port 3").to_string();
    assert!(text.contains("the cable is out") && text.contains("port 3"));
    assert_eq!(Error::from(Refused::new("buffer", error)), error);
    assert_eq!(*SetupError::from(Refused::new("buffer", error)), error);
    let rejected = ConnectError::new(error, vec![1]);
    assert_eq!((rejected.data.clone(), SetupError::from(rejected)), (vec![1], error.into()));
}

#[test]
fn every_kind_step_and_call_can_be_named() {
    let kinds = {
        use ErrorKind::*;
        [
            QueueFull,
            NotConnected,
            Closed,
            Cancelled,
            Aborted,
            PeerClosed,
            ErrorKind::Refused,
            Rejected,
            Unreachable,
            Unresolved,
            TimedOut,
            AddressInUse,
            AddressNotAvailable,
            Truncated,
            TooLong,
            RemoteAccess,
            BadMemory,
            Exhausted,
            PermissionDenied,
            InvalidInput,
            Unsupported,
            Unavailable,
            Provider,
        ]
    };
    let steps = {
        use Step::*;
        [
            ParseAddress,
            Load,
            Open,
            Allocate,
            Register,
            UseMemory,
            Listen,
            Connect,
            Accept,
            Reject,
            Connected,
            Send,
            Receive,
            Write,
            Read,
            Close,
        ]
    };
    for (kind, step) in kinds.into_iter().zip(steps.into_iter().cycle()) {
        let error = Error::new(kind, step);
        assert_eq!((error.kind(), error.step()), (kind, step));
    }
    let calls = {
        use Call::*;
        [
            GetInfo, DupInfo, Fabric, Domain, EqOpen, CqOpen, AvOpen, AvInsert, AvRemove, Control,
            GetOpt, GetName, SetName, PassiveEp, Endpoint, Bind, Enable, Listen, Connect, Accept,
            Reject, MrReg, Send, Recv, Write, Read, EqRead, CqRead, Close,
        ]
    };
    assert_eq!(HashSet::from(calls.map(Call::name)).len(), calls.len());
}

#[test]
fn a_backend_builds_its_events() {
    let room = |kind| match kind {
        EventKind::Room(Queue::Send) => Some("send"),
        EventKind::Room(Queue::Receive) => Some("receive"),
        _ => None,
    };
    let other = |queue| match queue {
        Queue::Send => Queue::Receive,
        Queue::Receive => Queue::Send,
    };
    assert_eq!(room(EventKind::Room(other(Queue::Send))), Some("receive"));
    let ((sender, dropped), peer) = (mpsc::channel(), SocketAddr::from(([127, 0, 0, 1], 1)));
    let request = Request::new(7, peer, vec![1]).on_drop(move || sender.send(()).unwrap());
    assert_eq!((request.id(), request.peer(), request.data()), (7, peer, &[1][..]));
    drop(request);
    assert_eq!(dropped.try_recv(), Ok(()));
}
