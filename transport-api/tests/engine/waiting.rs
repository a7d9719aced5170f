use std::sync::atomic::Ordering::SeqCst;

use super::*;

const MILLI: Duration = Duration::from_millis(1);

#[test]
fn the_event_queue_is_read_at_each_tick_after_128_empty_polls_and_after_a_sleep() {
    let rig = Rig::new(Quirks::empty());
    let reads_in = |polls| {
        (0..polls).for_each(|_| assert_eq!(rig.engine.poll(&mut Vec::new()), 0));
        rig.script.control_reads.take()
    };
    rig.events();
    assert_eq!([reads_in(0), reads_in(127), reads_in(1), reads_in(256)], [1, 0, 1, 2]);
    rig.script.coarse_now.set(Time::ZERO + MILLI);
    assert_eq!([reads_in(1), reads_in(1)], [1, 0]);
    rig.engine.wait(None);
    assert_eq!([reads_in(1), reads_in(1)], [1, 0]);

    // A timer that is near has the clock read at every poll, but not the queue.
    rig.engine.set_timer(Time::ZERO + 2 * MILLI, 0);
    assert_eq!(reads_in(100), 0);
}

#[test]
fn a_timer_does_not_wait_for_the_coarse_clock() {
    let rig = Rig::new(Quirks::empty());
    let (due, mut events) = (rig.engine.now() + SECOND + 5 * MILLI, Vec::new());
    rig.after(SECOND);
    rig.engine.set_timer(due, 0);
    assert_eq!(rig.engine.poll(&mut events), 0);
    rig.script.now.set(due);
    assert!(!rig.engine.prepare_wait());
    assert_eq!(rig.engine.poll(&mut events), 1);
}

#[test]
fn a_sleep_ends_at_the_time_out_or_the_next_timer() {
    let rig = Rig::new(Quirks::empty());
    rig.after(SECOND);
    let now = rig.engine.now();
    rig.engine.set_timer(now + 5 * MILLI, 0);
    rig.engine.wait(Some(MILLI));
    rig.engine.wait(Some(SECOND));
    let ends: Vec<_> = rig.script.sleeps.take().iter().map(|sleep| sleep.end() - now).collect();
    assert_eq!((ends, rig.engine.counters().sleeps), (vec![MILLI, 5 * MILLI], 2));
}

#[test]
fn only_an_armed_sleep_that_would_last_too_long_is_woken_for_a_timer() {
    let rig = Rig::new(Quirks::empty());
    let wakes_for = |seconds| {
        rig.engine.set_timer(Time::ZERO + seconds * SECOND, 0);
        rig.script.wakes.0.swap(0, SeqCst)
    };
    assert_eq!(wakes_for(10), 0);
    assert!(rig.engine.prepare_wait());
    assert_eq!([wakes_for(11), wakes_for(10), wakes_for(9)], [0, 0, 1]);
    assert!(rig.engine.prepare_wait());
    rig.events();
    assert_eq!(wakes_for(8), 0);
}

#[test]
fn a_dropped_region_is_dealt_with_before_a_sleep() {
    let rig = Rig::new(Quirks::empty());
    drop(rig.engine.pool(1, 1).unwrap());
    assert!(!rig.engine.prepare_wait());
    rig.events();
    assert!(rig.engine.prepare_wait());
}

#[test]
fn a_signal_that_stands_leads_to_back_offs_that_grow_until_there_is_work() {
    let rig = Rig::new(Quirks::empty());
    let channel = rig.channel();
    channel.receive(rig.message(0), 0).unwrap();
    rig.script.has_standing_signal.set(true);
    let fruitless_tries = || (0..100).take_while(|_| !rig.engine.prepare_wait()).count();
    let back_off = || rig.script.sleeps.take()[0].end() - rig.engine.now();
    assert_eq!((fruitless_tries(), back_off()), (16, Duration::from_micros(50)));
    rig.script.now.set(rig.engine.now() + 8 * MILLI);
    assert_eq!((fruitless_tries(), back_off()), (0, 2 * MILLI));

    rig.complete(rig.op(), Ok(1));
    assert_eq!(fruitless_tries(), 16);
    rig.script.has_standing_signal.set(false);
    assert_eq!(fruitless_tries(), 0);
    let counters = rig.engine.counters();
    assert_eq!((counters.sleeps, counters.back_offs), (4, 3));
}
