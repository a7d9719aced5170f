//! The source's thread, which admits one producer at a time and passes on its wake-ups.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::protocol::{
    FINISHED, FREE, IS_OPEN, Message, NEXT_ID, PUSHED_END, PUSHED_NEXT_ID, TAKEN, Terms, WANTED_ID,
    WRITTEN,
};
use crate::local_socket::{self, Listener, Received, Signal, Socket};
use crate::lock;
use crate::page::Page;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Stage {
    #[default]
    BetweenRuns,
    /// The run has had no producer yet. One of the last run may still be writing.
    Unserved(u64),
    /// The ring has this run's fragments.
    Served(u64),
    Dropped,
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub(super) stage: Stage,
    pub(super) producer: Option<Arc<Socket>>,
}

#[derive(Debug)]
pub(super) struct Admission {
    pub(super) rank: usize,
    pub(super) first_id: u64,
    pub(super) terms: Terms,
    pub(super) page: Page,
    pub(super) file: OwnedFd,
    pub(super) waker: Waker,
    pub(super) signal: Signal,
    pub(super) state: Mutex<State>,
}

impl Admission {
    pub(super) fn serve(&self, listener: &Listener) {
        loop {
            let state = lock(&self.state);
            let producer = state.producer.clone();
            let is_admitting = match state.stage {
                Stage::Dropped => return,
                Stage::BetweenRuns => false,
                Stage::Unserved(_) => producer.is_none(),
                Stage::Served(_) => self.page.get(FINISHED) == 0,
            };
            drop(state);
            let all = producer
                .iter()
                .map(|socket| socket.as_fd())
                .chain(is_admitting.then(|| listener.as_fd()));
            local_socket::wait(all.chain([self.signal.as_fd()]), None);
            self.signal.clear();
            // First, so that a producer that closed before this one came is seen to have gone.
            let newcomer = is_admitting.then(|| listener.accept()).flatten();
            producer.inspect(|socket| self.read(socket));
            newcomer.into_iter().for_each(|socket| self.admit(socket));
            self.waker.wake_by_ref();
        }
    }

    fn read(&self, socket: &Socket) {
        loop {
            match socket.receive::<Message>() {
                Received::Nothing => return,
                Received::Message(..) => {}
                Received::Closed | Received::Wrong(_) => break,
            }
        }
        if self.page.get(FINISHED) == 0 && self.page.get(IS_OPEN) == 1 {
            tracing::warn!(
                rank = self.rank,
                process = socket.process,
                "the producer has gone without finishing; waiting for another"
            );
        }
        lock(&self.state).producer = None;
    }

    fn admit(&self, socket: Socket) {
        let mut state = lock(&self.state);
        let (Stage::Unserved(run_number) | Stage::Served(run_number)) = state.stage else { return };
        let is_served = state.stage == Stage::Served(run_number);
        match &state.producer {
            // It is for the next run, and tries again.
            _ if is_served && self.page.get(FINISHED) == 1 => return,
            Some(_) if !is_served => return,
            Some(other) => {
                socket.send(
                    &Message::Refused(format!("process {} is its producer", other.process)),
                    None,
                );
                return;
            }
            None => {}
        }
        // The last one may have died between its stores.
        if is_served && self.page.get(PUSHED_END) == self.page.get(WRITTEN) {
            self.page.set(NEXT_ID, self.page.get(NEXT_ID).max(self.page.get(PUSHED_NEXT_ID)));
        }
        if !is_served {
            let start = self.page.get(WRITTEN);
            for (word, value) in [
                (NEXT_ID, self.first_id),
                (PUSHED_NEXT_ID, 0),
                (WANTED_ID, 0),
                (FINISHED, 0),
                (TAKEN, start),
                (FREE, start),
                (IS_OPEN, 1),
            ] {
                self.page.set(word, value);
            }
        }
        socket.send(&Message::Welcome(Terms { run_number, ..self.terms }), Some(self.file.as_fd()));
        (state.stage, state.producer) = (Stage::Served(run_number), Some(Arc::new(socket)));
    }
}
