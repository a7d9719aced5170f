use std::collections::VecDeque;

use super::*;

#[test]
fn a_length_beyond_the_buffer_is_a_truncation_whatever_the_provider_calls_it() {
    for is_oldest in [true, false] {
        let rig = Rig::new(Quirks::empty());
        let channel = rig.channel();
        let receive = || channel.receive(rig.message(0), 0).map(|()| rig.op()).unwrap();
        assert!(
            matches!(&rig.complete(receive(), Ok(SIZE))[..], [EventKind::Received(done)] if done.buffer.len() == SIZE)
        );
        let ops = [receive(), receive()];
        let events = rig.complete(ops[usize::from(!is_oldest)], Ok(SIZE + 1));
        assert_eq!(failure(&events).0, ErrorKind::Truncated);
    }
}

#[test]
fn a_failed_receive_is_not_followed_by_later_messages() {
    let rig = Rig::new(Quirks::MESSAGES_OUTLIVE_SHUTDOWN);
    let channel = rig.channel();
    channel.receive(rig.message(0), 0).unwrap();
    assert_eq!(failure(&rig.complete(rig.op(), Err(ECONNRESET))).0, ErrorKind::PeerClosed);
}

#[test]
fn parts_are_checked_as_one_message_and_empty_ones_are_left_out() {
    let rig = Rig::with(Quirks::empty(), |limits| limits.message_size = 150);
    let channel = rig.channel();
    let send = |lengths: [usize; 3]| {
        channel.send_parts(lengths.into_iter().map(|len| rig.message(len)).collect(), 0)
    };
    assert_eq!(send([100, 0, 51]).unwrap_err().error.kind(), ErrorKind::TooLong);
    send([100, 0, 50]).unwrap();
    assert!(matches!(rig.calls()[..], [Call::Send { parts: 2, .. }]));
}

#[test]
fn small_messages_are_injected_in_runs_and_only_while_half_the_budget_is_free() {
    for (in_flight, run) in [(1024, 31), (16, 4)] {
        let rig = Rig::with(Quirks::empty(), |limits| limits.in_flight = in_flight);
        let channel = rig.channel();
        (0..=run).for_each(|_| channel.send(rig.message(8), 0).unwrap());
        let calls = rig.calls();
        assert!(calls[..run] == vec![Call::Inject; run] && matches!(calls[run], Call::Send { .. }));
    }
}

#[test]
fn a_batch_promises_more_only_if_a_send_is_sure_to_follow() {
    let promises = |adjust: fn(&mut Limits), lengths: &[usize]| {
        let rig = Rig::with(Quirks::empty(), adjust);
        let mut batch: VecDeque<_> = lengths.iter().map(|len| (rig.message(*len), 0)).collect();
        let _ = rig.channel().send_batch(&mut batch);
        let more = |call| if let Call::Send { more, .. } = call { Some(more) } else { None };
        rig.calls().into_iter().filter_map(more).collect::<Vec<_>>()
    };
    assert_eq!(promises(|_| (), &[50, 50, 8, 50]), [true, false, false]);
    assert_eq!(promises(|limits| limits.message_size = 60, &[50, 50, 70]), [true, false]);
    assert_eq!(promises(|limits| limits.send_depth = 4, &[50; 6]), [true, true, true, false]);
    assert_eq!(promises(|limits| limits.in_flight = 8, &[50; 6]), [true, true, true, false]);
}

#[test]
fn room_is_announced_only_once_there_is_some() {
    let rig = Rig::with(Quirks::empty(), |limits| limits.send_depth = 1);
    let channel = rig.channel();
    channel.send(rig.message(SIZE), 0).unwrap();
    let send = rig.op();
    channel.send(rig.message(SIZE), 0).unwrap_err();
    channel.receive(rig.message(0), 0).unwrap();
    assert!(matches!(rig.complete(rig.op(), Ok(1))[..], [EventKind::Received(_)]));
    let events = rig.complete(send, Ok(0));
    assert!(matches!(events[..], [EventKind::Sent(_), EventKind::Room(Queue::Send)]));
}

#[test]
fn shared_room_that_one_channel_leaves_unused_goes_to_the_next() {
    let rig = Rig::with(Quirks::empty(), |limits| limits.in_flight = 8);
    let [busy, first, second] = [(); 3].map(|()| rig.channel());
    let sends = [(); 4].map(|()| busy.send(rig.message(SIZE), 0).map(|()| rig.op()).unwrap());
    assert!(
        [first.send(rig.message(SIZE), 0), second.send(rig.message(SIZE), 0)]
            .iter()
            .all(Result::is_err)
    );
    let events = rig.complete(sends[0], Ok(0));
    assert!(matches!(events[..], [EventKind::Sent(_), EventKind::Room(_), EventKind::Room(_)]));
}

#[test]
fn a_provider_that_is_often_busy_but_makes_progress_fails_no_channel() {
    let rig = Rig::new(Quirks::empty());
    let channel = rig.channel();
    for _ in 0..200 {
        rig.script.is_busy.set(true);
        channel.receive(rig.message(0), 0).unwrap();
        assert!(rig.after(SECOND).is_empty());
        rig.script.is_busy.set(false);
        assert!(rig.after(SECOND).is_empty());
        assert!(matches!(rig.complete(rig.op(), Ok(1))[..], [EventKind::Received(_)]));
    }
}

#[test]
fn a_read_is_counted_and_only_a_remote_right_gives_a_handle() {
    let rig = Rig::new(Quirks::empty());
    let memory = SharedMemory::allocate(4096).unwrap();
    let [local, remote] = [Access::LOCAL, Access::REMOTE]
        .map(|access| rig.engine.register_shared(&memory, access).unwrap());
    let channel = rig.channel();
    assert!(channel.handle_for_peer(&local).is_err());
    channel.read(rig.message(70).into(), &channel.handle_for_peer(&remote).unwrap(), 0, 0).unwrap();
    rig.complete(rig.op(), Ok(0));
    assert_eq!((channel.counters().bytes_read, channel.counters().messages_sent), (70, 0));
    channel.abort();
    assert_eq!(channel.handle_for_peer(&remote).unwrap_err().kind(), ErrorKind::NotConnected);
}

#[test]
fn a_new_context_reaches_the_waiting_events_of_that_channel_alone() {
    let rig = Rig::new(Quirks::empty());
    let channels = [rig.channel(), rig.channel()];
    channels.iter().for_each(|channel| channel.send(rig.message(1), 0).unwrap());
    channels[1].set_context(7);
    let mut events = vec![Event::new(HandleId::TRANSPORT, 99, EventKind::Timer)];
    assert_eq!(rig.engine.poll(&mut events), 2);
    assert_eq!(events.iter().map(|event| event.context).collect::<Vec<_>>(), [99, 0, 7]);
}

/// Fills every receive that is posted, all in one poll, and returns how many are then posted anew.
fn fill_all(rig: &Rig) -> usize {
    let filled = |call| if let Call::Receive(op) = call { Some((op, Ok(1))) } else { None };
    rig.script.completions.borrow_mut().extend(rig.calls().into_iter().filter_map(filled));
    rig.script.gives_all_at_once.set(true);
    drop(rig.events());
    rig.script.calls.borrow().len()
}

#[test]
fn a_busy_channel_doubles_its_share_of_a_pool_up_to_half_the_surplus() {
    for (depth, shares) in [(128, [2, 4, 8, 11, 11]), (3, [2, 3, 3, 3, 3])] {
        let rig = Rig::with(Quirks::empty(), |limits| limits.receive_depth = depth);
        let pool = ReceivePool::new(rig.engine.pool(40, SIZE).unwrap(), 20).unwrap();
        let channel = rig.channel();
        channel.receive_from(&pool).unwrap();
        assert_eq!(shares.map(|_| fill_all(&rig)), shares);
    }
}

#[test]
fn a_channel_that_has_become_quiet_gives_buffers_back_to_its_pool() {
    let rig = Rig::new(Quirks::empty());
    let pool = ReceivePool::new(rig.engine.pool(200, SIZE).unwrap(), 1).unwrap();
    let channel = rig.channel();
    channel.receive_from(&pool).unwrap();
    assert_eq!([(); 4].map(|()| fill_all(&rig)), [2, 4, 8, 16]);
    for _ in 0..40 {
        let Call::Receive(oldest) = rig.script.calls.borrow_mut().remove(0) else { panic!() };
        drop(rig.complete(oldest, Ok(1)));
    }
    assert_eq!(channel.counters().receives_posted, 4);
}

#[test]
fn a_closed_channel_frees_its_place_in_a_pool() {
    let rig = Rig::new(Quirks::empty());
    let pool = ReceivePool::new(rig.pool.clone(), 2).unwrap();
    let [staying, leaving, next] = [(); 3].map(|()| rig.channel());
    [&staying, &leaving].iter().for_each(|channel| channel.receive_from(&pool).unwrap());
    assert_eq!(next.receive_from(&pool).unwrap_err().kind(), ErrorKind::Exhausted);
    drop(leaving);
    rig.events();
    next.receive_from(&pool).unwrap();
}
