//! A unit test of application code with mocks: no fabric and no simulator.
//!
//! `cargo test --test with_mocks`

use evfab::mock::{self, MockChannel, MockTransport};
use evfab::prelude::*;
use evfab::{Error, ErrorKind, EventKind, HandleId, Refused, Step};

/// The code under test: passes each message on, and counts those that found the queue full.
fn forward<T: Transport>(transport: &T, downstream: &T::Channel) -> Result<usize, Error> {
    let (mut events, mut dropped) = (Vec::new(), 0);
    transport.poll(&mut events);
    for event in events {
        let EventKind::Received(done) = event.kind else { continue };
        match downstream.send(done.into_result()?, 0) {
            Err(refused) if refused.error.kind() == ErrorKind::QueueFull => dropped += 1,
            sent => sent?,
        }
    }
    Ok(dropped)
}

#[test]
fn a_message_that_finds_the_queue_full_is_counted() {
    let mut transport = MockTransport::new();
    transport.expect_poll().once().returning(|events| {
        events.extend(
            [b"one", b"two"].map(|message| mock::received(HandleId::new(0, 1), 0, message)),
        );
        events.len()
    });
    let mut downstream = MockChannel::new();
    downstream.expect_send().withf(|buffer, _| **buffer == *b"one").once().returning(|_, _| Ok(()));
    downstream.expect_send().withf(|buffer, _| **buffer == *b"two").once().returning(
        |buffer, _| Err(Refused::new(buffer, Error::new(ErrorKind::QueueFull, Step::Send))),
    );

    assert_eq!(forward(&transport, &downstream), Ok(1));
}
