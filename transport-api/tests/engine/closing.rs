use super::*;

/// A channel that is closing, with its send and its fence in flight.
fn closing(rig: &Rig) -> (TestChannel, OpId, OpId) {
    let channel = rig.channel();
    channel.send(rig.message(SIZE), 0).unwrap();
    let send = rig.op();
    channel.close(SECOND);
    (channel, send, rig.op())
}

#[test]
fn a_channel_that_sent_nothing_closes_without_a_fence() {
    let rig = Rig::new(Quirks::empty());
    rig.channel().close(SECOND);
    assert_eq!((cause(&rig.events()), rig.calls()), (Ok(()), vec![]));
}

#[test]
fn a_fence_that_overtakes_a_send_does_not_confirm_it() {
    let rig = Rig::new(Quirks::empty());
    let (_channel, send, fence) = closing(&rig);
    assert!(rig.complete(fence, Ok(0)).is_empty());
    assert_eq!(cause(&rig.complete(send, Ok(0))), Ok(()));
}

#[test]
fn a_failure_says_whether_it_came_during_the_close() {
    let rig = Rig::new(Quirks::empty());
    let (_channel, _, fence) = closing(&rig);
    assert_eq!(failure(&rig.complete(fence, Err(ETIMEDOUT))), (ErrorKind::TimedOut, Step::Close));
    for (channel, step) in [(closing(&rig).0, Step::Close), (rig.channel(), Step::Connected)] {
        let events = rig.control(ControlEvent::Shutdown { channel: channel.id() });
        assert_eq!(failure(&events), (ErrorKind::PeerClosed, step));
    }
}

#[test]
fn a_closing_channel_discards_one_message_after_another() {
    let rig = Rig::new(Quirks::HEAD_OF_LINE_BLOCKING);
    let channel = rig.channel();
    channel.send(rig.message(1), 0).unwrap();
    channel.close(SECOND);
    let [Call::Inject, Call::Fence(_), Call::Discard(discard)] = rig.calls()[..] else { panic!() };
    rig.complete(discard, Ok(0));
    rig.complete(rig.op(), Ok(0));
    assert_eq!(channel.counters().messages_discarded, 2);
}

#[test]
fn messages_that_outlive_a_shutdown_come_before_closed() {
    let rig = Rig::new(Quirks::MESSAGES_OUTLIVE_SHUTDOWN);
    let channel = rig.channel();
    let shut_down = || rig.control(ControlEvent::Shutdown { channel: channel.id() });
    assert!(shut_down().is_empty() && shut_down().is_empty());
    assert!(rig.complete(rig.op(), Ok(0)).is_empty() && rig.calls().is_empty());

    channel.receive(rig.message(0), 0).unwrap();
    assert!(matches!(rig.complete(rig.op(), Ok(5))[..], [EventKind::Received(_)]));
    let no_message = Err(42);
    assert_eq!(failure(&rig.complete(rig.op(), no_message)).0, ErrorKind::PeerClosed);
}

#[test]
fn only_the_peers_leaving_waits_for_such_messages() {
    let rig = Rig::new(Quirks::MESSAGES_OUTLIVE_SHUTDOWN);
    let (open, draining) = (rig.channel(), rig.channel());
    rig.control(ControlEvent::Shutdown { channel: draining.id() });
    for channel in [open, draining] {
        assert_eq!(failure(&rig.fail(channel.id(), ETIMEDOUT, &[])).0, ErrorKind::TimedOut);
    }
    let rig = Rig::new(Quirks::empty());
    let channel = rig.channel();
    let events = rig.control(ControlEvent::Shutdown { channel: channel.id() });
    assert_eq!((failure(&events).0, rig.calls()), (ErrorKind::PeerClosed, vec![]));
}

#[test]
fn an_abort_keeps_its_cause_and_counts_what_it_cancelled() {
    let rig = Rig::new(Quirks::empty());
    let channel = rig.channel();
    channel.send(rig.message(SIZE), 0).unwrap();
    let send = rig.op();
    channel.receive(rig.message(0), 0).unwrap();
    channel.abort();
    assert_eq!(failure(&rig.complete(send, Err(ETIMEDOUT))).0, ErrorKind::Aborted);
    assert_eq!(channel.counters().failed_operations, 2);
}

#[test]
fn a_send_that_the_peers_leaving_took_along_is_cancelled() {
    let rig = Rig::new(Quirks::empty());
    let channel = rig.channel();
    channel.send(rig.message(SIZE), 0).unwrap();
    let events = rig.complete(rig.op(), Err(ECONNRESET));
    let EventKind::Sent(done) = &events[0] else { panic!("{events:?}") };
    assert_eq!(done.result.unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(failure(&events), (ErrorKind::PeerClosed, Step::Connected));
}

#[test]
fn a_closed_channel_makes_room_for_another_once_it_is_dropped() {
    let rig = Rig::with(Quirks::empty(), |limits| limits.channels = 2);
    let (early, late) = (rig.channel(), rig.channel());
    let refused = || rig.engine.connect(&host(2).into(), &ConnectOptions::new()).unwrap_err();
    assert_eq!(refused().kind(), ErrorKind::Exhausted);
    drop(early);
    late.abort();
    rig.events();
    drop(late);
    let _others = (rig.channel(), rig.channel());
    assert_eq!((refused().kind(), rig.engine.counters().channels), (ErrorKind::Exhausted, 2));
}

/// Whether the file is still mapped after all that refers to it was dropped.
fn stays_mapped(refuses_to_close: bool) -> bool {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(4096).unwrap();
    let rig = Rig::new(Quirks::empty());
    let memory = SharedMemory::map(file.reopen().unwrap(), 0, 4096).unwrap();
    let region = rig.engine.register_shared(&memory, Access::REMOTE).unwrap();
    let channel = rig.channel();
    channel.receive(rig.message(0), 0).unwrap();
    rig.script.refuses_to_close.set(refuses_to_close);
    drop((channel, region, memory));
    drop(rig.events());
    assert_eq!(rig.pool.count() - rig.pool.available(), usize::from(refuses_to_close));
    let script = rig.script.clone();
    rig.calls();
    drop(rig);
    // The receive is still in flight on the pool's region.
    assert_eq!(script.calls.take().is_empty(), refuses_to_close);
    std::fs::read_to_string("/proc/self/maps").unwrap().contains(file.path().to_str().unwrap())
}

#[test]
fn memory_leaks_if_an_endpoint_that_can_write_it_does_not_close() {
    assert_eq!([false, true].map(stays_mapped), [false, true]);
}

#[test]
fn a_dropped_transport_closes_its_listeners_and_regions_before_their_handles_go() {
    let Rig { engine, script, pool: _pool } = Rig::new(Quirks::empty());
    let _acceptor = engine.listen(&host(1).into(), 0).unwrap();
    drop(engine);
    assert_eq!(script.calls.take(), [Call::CloseListener, Call::Deregister]);
}

#[test]
fn buffers_leak_if_a_panic_leaves_their_endpoint_open() {
    let rig = Rig::new(Quirks::empty());
    let channel = rig.channel();
    channel.receive(rig.message(0), 0).unwrap();
    rig.script.panics_at_close.set(true);
    let Rig { engine, script, pool } = rig;
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(engine))).unwrap_err();
    script.panics_at_close.set(false);
    drop(channel);
    assert_eq!(pool.available(), pool.count() - 1);
}

#[test]
fn a_lost_address_is_blamed_only_for_what_it_can_cause() {
    const FI_ETRUNC: i32 = 265;
    for (err, kind) in
        [(ECONNRESET, ErrorKind::AddressNotAvailable), (FI_ETRUNC, ErrorKind::Truncated)]
    {
        let rig = Rig::new(Quirks::empty());
        let channel = rig.channel();
        channel.receive(rig.message(0), 0).unwrap();
        rig.script.has_lost_its_address.set(true);
        assert_eq!(failure(&rig.complete(rig.op(), Err(err))).0, kind);
    }
}
