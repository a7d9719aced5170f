//! The receiver's side of a series of tagged messages.
//!
//! It answers `Ask` with `Offer`, gives its receives to the fabric in order, and tells the sender of
//! each in a `Grant`. So no message arrives before its receive, and the fabric buffers none.

use std::collections::VecDeque;

use super::{Flow, Halt, Wire};
use crate::provider::connectionless::frame::{Kind, write_words};
use crate::provider::connectionless::user_memory::Spans;
use crate::provider::{Batch, Entry, OpId};

/// Receives of one channel that the fabric has.
pub(super) const MAX_GRANTS: usize = 64;
const WORD: usize = size_of::<u64>();

#[derive(Debug, Default)]
pub(in crate::provider::connectionless) enum Receiving {
    #[default]
    Frames,
    /// With the name of the peer's tagged endpoint.
    Asked(Vec<u8>),
    /// With the name of ours, until `Offer` has left.
    Tagged { series: u32, offer: Option<Vec<u8>> },
    /// The receives must be taken back.
    Stopping,
    /// They are back, and `Stopped` has not left.
    Stopped,
}

struct Granted {
    op: OpId,
    space: Spans,
    context: usize,
    /// Of its message, once that is there.
    len: Option<usize>,
}

#[derive(Default)]
pub(in crate::provider::connectionless) struct Incoming {
    pub(in crate::provider::connectionless) state: Receiving,
    granted: VecDeque<Granted>,
    /// Messages of the series that came before `granted`.
    delivered: u64,
    /// What the peer was last told of `delivered`, and of how many receives in the series.
    told: (u64, u64),
}

impl Incoming {
    #[inline]
    pub(super) fn is_active(&self) -> bool {
        !matches!(self.state, Receiving::Frames)
    }

    pub(in crate::provider::connectionless) fn is_empty(&self) -> bool {
        self.granted.is_empty()
    }

    pub(in crate::provider::connectionless) fn delivered(&self) -> u64 {
        self.delivered
    }

    fn count(&self) -> u64 {
        self.delivered + self.granted.len() as u64
    }

    pub(in crate::provider::connectionless) fn contexts(&self) -> Vec<usize> {
        self.granted.iter().map(|receive| receive.context).collect()
    }

    /// Bytes in the granted receives.
    pub(in crate::provider::connectionless) fn capacity(&self) -> usize {
        self.granted.iter().map(|receive| receive.space.len()).sum()
    }

    pub(in crate::provider::connectionless) fn on_received(&mut self, number: u64, len: usize) {
        let receive = self.granted.get_mut(number.wrapping_sub(self.delivered) as usize);
        receive.into_iter().for_each(|receive| receive.len = Some(len));
    }

    pub(super) fn complete(&mut self, done: &mut Batch) {
        while let Some(&Granted { op, len: Some(len), .. }) = self.granted.front() {
            done.push(Entry::Done { op, len });
            self.granted.pop_front();
            self.delivered += 1;
        }
    }

    /// A `Stop` may cross our `Stopped`, and then means nothing.
    pub(super) fn stop(&mut self) {
        if matches!(self.state, Receiving::Asked(_) | Receiving::Tagged { .. }) {
            self.state = Receiving::Stopping;
        }
    }

    /// `None` if it breaks the protocol.
    pub(super) fn on_ask(&mut self, name: &[u8]) -> Option<()> {
        (!self.is_active()).then(|| {
            (self.state, self.delivered, self.told) = (Receiving::Asked(name.to_vec()), 0, (0, 0));
        })
    }

    pub(super) fn owes_frame(&self) -> bool {
        match self.state {
            Receiving::Tagged { offer: Some(_), .. } | Receiving::Stopped => true,
            // New receives can wait for the next delivery while the peer knows of as many others.
            Receiving::Tagged { .. } => {
                let known = self.told.1.saturating_sub(self.delivered);
                self.told.0 != self.delivered || 2 * known < self.granted.len() as u64
            }
            _ => false,
        }
    }
}

impl Flow {
    /// Without a series and the name of our tagged endpoint, the peer is refused.
    pub(in crate::provider::connectionless) fn offer(&mut self, offer: Option<(u32, Vec<u8>)>) {
        self.incoming.state = match offer.filter(|(_, name)| WORD + name.len() <= self.body) {
            Some((series, name)) => Receiving::Tagged { series, offer: Some(name) },
            None => Receiving::Stopped,
        };
    }

    /// The receive that may be posted now, with the number of its message.
    pub(in crate::provider::connectionless) fn next_to_grant(&self) -> Option<(u64, &Spans)> {
        let (_, space) =
            self.receives.front().filter(|_| self.incoming.granted.len() < MAX_GRANTS)?;
        Some((self.incoming.count(), space))
    }

    pub(in crate::provider::connectionless) fn on_granted(&mut self, context: usize) {
        let granted = |(op, space)| Granted { op, space, context, len: None };
        self.incoming.granted.extend(self.receives.pop_front().map(granted));
    }

    /// The fabric has none of the receives any more. A message behind a missing one comes again.
    pub(in crate::provider::connectionless) fn on_receives_back(&mut self) {
        while let Some(receive) = self.incoming.granted.pop_back() {
            self.receives.push_front((receive.op, receive.space));
        }
        if matches!(self.incoming.state, Receiving::Tagged { .. } | Receiving::Stopping) {
            self.incoming.state = Receiving::Stopped;
        }
    }

    /// Sends the `Offer`, `Grant` or `Stopped` that is owed, and returns whether there was one.
    pub(super) fn tell_sender(&mut self, wire: &mut impl Wire) -> Result<bool, Halt> {
        let delivered = self.incoming.delivered;
        match &self.incoming.state {
            _ if !self.incoming.owes_frame() => return Ok(false),
            &Receiving::Tagged { series, offer: Some(ref name) } => {
                let name = name.clone();
                self.transmit(wire, (Kind::Offer, true), WORD + name.len(), |_, body| {
                    write_words(body, [series.into()]).copy_from_slice(&name);
                })?;
                self.incoming.state = Receiving::Tagged { series, offer: None };
            }
            Receiving::Tagged { .. } => {
                let first = self.incoming.told.1.saturating_sub(delivered) as usize;
                let count = (self.incoming.granted.len() - first).min((self.body - WORD) / 4);
                self.transmit(wire, (Kind::Grant, true), WORD + 4 * count, |flow, body| {
                    let places = write_words(body, [delivered]).as_chunks_mut().0;
                    for (place, it) in places.iter_mut().zip(flow.incoming.granted.range(first..)) {
                        *place = u32::try_from(it.space.len()).unwrap_or(u32::MAX).to_le_bytes();
                    }
                })?;
                self.incoming.told = (delivered, delivered + (first + count) as u64);
            }
            _ => {
                self.transmit(wire, (Kind::Stopped, true), WORD, |_, body| {
                    write_words(body, [delivered]);
                })?;
                self.incoming.state = Receiving::Frames;
            }
        }
        Ok(true)
    }
}
