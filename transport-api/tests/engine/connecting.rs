use super::*;

const ECONNREFUSED: i32 = 111;
const EHOSTUNREACH: i32 = 113;

fn by_name(rig: &Rig, addresses: &[u8], options: &ConnectOptions) -> (TestChannel, Vec<EventKind>) {
    let channel = rig.engine.connect(&"builder:7000".parse().unwrap(), options).unwrap();
    let addresses = Ok(addresses.iter().copied().map(host).collect());
    let events = rig.control(ControlEvent::Resolved { channel: channel.id(), addresses });
    (channel, events)
}

fn request(rig: &Rig, acceptor: &impl Acceptor, number: u64) -> Option<Request> {
    let (listener, peer, data) = (acceptor.id(), host(2), Vec::new());
    match rig.control(ControlEvent::Request { listener, request: number, peer, data }).pop()? {
        EventKind::Request(request) => Some(request),
        other => panic!("{other:?}"),
    }
}

#[test]
fn every_address_of_a_name_is_tried_and_the_one_that_answered_is_reported() {
    for (errors, kind, reported) in [
        ([ECONNREFUSED, EHOSTUNREACH], ErrorKind::Refused, 2),
        ([EHOSTUNREACH, ECONNREFUSED], ErrorKind::Refused, 3),
        ([ECONNREFUSED, ECONNRESET], ErrorKind::PeerClosed, 3),
    ] {
        let rig = Rig::new(Quirks::empty());
        let (channel, _) = by_name(&rig, &[2, 3], &ConnectOptions::new());
        let [_, events] = errors.map(|err| rig.fail(channel.id(), err, &[]));
        let error = cause(&events).unwrap_err();
        assert_eq!((error.kind(), error.peer()), (kind, Some(host(reported))));
        assert_eq!(rig.calls(), [2, 3].map(host).map(Call::Connect));
    }
}

#[test]
fn a_rejection_ends_the_attempts_and_so_does_a_name_without_an_address() {
    let rig = Rig::new(Quirks::empty());
    let (channel, _) = by_name(&rig, &[2, 3], &ConnectOptions::new());
    assert_eq!(failure(&rig.fail(channel.id(), ECONNREFUSED, b"full")).0, ErrorKind::Rejected);
    assert_eq!(failure(&by_name(&rig, &[], &ConnectOptions::new()).1).0, ErrorKind::Unresolved);
}

#[test]
fn a_deadline_reports_the_last_failure_unless_a_later_attempt_had_its_time() {
    for (timeout, kind) in [(SECOND / 2, ErrorKind::Unreachable), (2 * SECOND, ErrorKind::TimedOut)]
    {
        let rig = Rig::new(Quirks::empty());
        let channel = rig.connecting(&ConnectOptions::new().timeout(timeout).retry(SECOND / 100));
        // Each round starts afresh, so the earlier refusal does not outweigh what follows.
        for err in [ECONNREFUSED, EHOSTUNREACH] {
            rig.fail(channel.id(), err, &[]);
            rig.after(SECOND / 50);
        }
        assert_eq!((rig.calls().len(), failure(&rig.after(timeout)).0), (3, kind));
    }
}

#[test]
fn a_hang_up_during_the_handshake_is_tried_again() {
    let rig = Rig::new(Quirks::empty());
    let channel = rig.connecting(&ConnectOptions::new().retry(SECOND));
    assert!(rig.control(ControlEvent::Shutdown { channel: channel.id() }).is_empty());
    let late = ControlEvent::Connected { channel: channel.id(), data: Vec::new() };
    assert!(rig.control(late).is_empty() && rig.after(SECOND).is_empty());
    assert_eq!(rig.calls(), [Call::Connect(host(2)); 2]);
}

#[test]
fn an_accepted_request_is_not_rejected_later_and_has_a_deadline_of_its_own() {
    let rig = Rig::new(Quirks::empty());
    let acceptor = rig.engine.listen(&host(1).into(), 0).unwrap();
    let options = AcceptOptions::new().timeout(SECOND);
    let _channel = acceptor.accept(request(&rig, &acceptor, 1).unwrap(), &options).unwrap();
    assert_eq!(failure(&rig.after(SECOND)), (ErrorKind::TimedOut, Step::Accept));
    assert_eq!(rig.calls(), []);
}

#[test]
fn an_acceptor_answers_its_own_requests_only() {
    let rig = Rig::new(Quirks::empty());
    let [failing, other] = [1, 2].map(|number| rig.engine.listen(&host(number).into(), 0).unwrap());
    let [first, _second] =
        [request(&rig, &failing, 1), request(&rig, &other, 2)].map(Option::unwrap);
    let refused = other.reject(first, &[]).unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::InvalidInput);

    assert!(matches!(rig.fail(failing.id(), 5, &[])[..], [EventKind::AcceptorFailed(_)]));
    assert_eq!(rig.calls(), [Call::Reject(1), Call::CloseListener]);
    assert_eq!(failing.reject(refused.value, &[]).unwrap_err().error.kind(), ErrorKind::Closed);
    assert!(request(&rig, &failing, 3).is_none());
    assert_eq!(rig.calls(), [Call::Reject(3)]);
}

#[test]
fn requests_beyond_the_limit_are_rejected() {
    let rig = Rig::new(Quirks::empty());
    let acceptor = rig.engine.listen(&host(1).into(), 0).unwrap();
    let kept: Vec<_> = (0..=4096).filter_map(|number| request(&rig, &acceptor, number)).collect();
    assert_eq!((kept.len(), rig.calls()), (4096, vec![Call::Reject(4096)]));
}
