//! The handle through which a test injects faults into a running transport.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::{ControlEvent, RegistrationFailure};
use crate::sync::lock;
use crate::{HandleId, Queue, RawError};

/// The faults that are still to happen.
#[derive(Default)]
pub(super) struct Script {
    pub(super) control: VecDeque<ControlEvent>,
    pub(super) connects: VecDeque<(RawError, Vec<u8>)>,
    pub(super) completions: Vec<(HandleId, Queue, RawError)>,
    /// Each with the number of registrations to let pass first.
    pub(super) registrations: Vec<(u64, RegistrationFailure)>,
    pub(super) ranges: Vec<(Range<usize>, RegistrationFailure)>,
    pub(super) busy_posts: u64,
}

/// Injects faults into a running transport, below its engine, from any thread. From
/// [`Faulty`](super::Faulty).
#[derive(Clone, derive_more::Debug)]
#[debug("Faults")]
pub struct Faults {
    pub(super) script: Arc<Mutex<Script>>,
    pub(super) waker: Waker,
}

impl Faults {
    /// Puts an error entry for a channel or an acceptor on the event queue.
    pub fn event_queue_error(&self, source: HandleId, raw: RawError, data: &[u8]) {
        let entry = ControlEvent::Error { source, raw, data: data.to_vec() };
        lock(&self.script).control.push_back(entry);
        self.waker.wake_by_ref();
    }

    /// Ends the next attempt to connect with this error entry. Calls add up.
    pub fn fail_next_connect(&self, raw: RawError, data: &[u8]) {
        lock(&self.script).connects.push_back((raw, data.to_vec()));
    }

    /// Turns the next completion on one of a channel's queues into an error entry.
    pub fn fail_next_completion(&self, channel: HandleId, queue: Queue, raw: RawError) {
        lock(&self.script).completions.push((channel, queue, raw));
    }

    /// Answers the next `count` posts with `EAGAIN`, in place of any earlier count.
    pub fn refuse_posts(&self, count: u64) {
        lock(&self.script).busy_posts = count;
    }

    /// Lets `skip` registrations pass, and fails the one after them.
    pub fn fail_registration(&self, skip: u64, failure: RegistrationFailure) {
        lock(&self.script).registrations.push((skip, failure));
    }

    /// Fails every registration that overlaps these addresses.
    pub fn fail_registration_of(&self, addresses: Range<usize>, failure: RegistrationFailure) {
        lock(&self.script).ranges.push((addresses, failure));
    }
}
