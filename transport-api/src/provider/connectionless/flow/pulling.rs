//! Large messages between processes of one host, which the receiver reads in a single copy.
//!
//! A sender that aborts takes its buffers back at once, perhaps in the middle of such a read. So it
//! ends its [lease](crate::provider::connectionless::Lease) first, which makes the read fail.

use super::{Flow, Halt, WINDOW};
use crate::Parts;
use crate::provider::connectionless::MAX_PULLED_SEGMENTS;
use crate::provider::connectionless::frame::{read_words, write_words};
use crate::provider::connectionless::user_memory::{self, Spans};
use crate::provider::{Batch, Entry};

/// Messages in one pull.
const MOST_AT_ONCE: usize = MAX_PULLED_SEGMENTS / Parts::MAX;
/// Beside a copy of this many bytes, its system call costs next to nothing. It also keeps a call
/// far below the 2 GiB that the kernel copies at most.
const ENOUGH_TO_PULL: usize = 1 << 20;

/// Where a message lies in its sender's process.
#[derive(Clone, Copy, Default)]
pub(super) struct Ranges([(usize, usize); Parts::MAX]);

impl Ranges {
    pub(super) const LEN: usize = 16 * Parts::MAX;

    pub(super) fn of(spans: &Spans) -> Self {
        let mut ranges = Self::default();
        for (range, (start, len)) in ranges.0.iter_mut().zip(spans.pieces(0..spans.len())) {
            *range = (start.expose_provenance(), len);
        }
        ranges
    }

    pub(super) fn write(&self, body: &mut [u8]) {
        self.0
            .iter()
            .fold(body, |body, (start, len)| write_words(body, [*start as u64, *len as u64]));
    }

    fn read(mut body: &[u8]) -> Option<Self> {
        let mut ranges = Self::default();
        for range in &mut ranges.0 {
            let (start, len);
            ([start, len], body) = read_words(body)?;
            *range = (start.try_into().ok()?, len.try_into().ok()?);
        }
        Some(ranges)
    }

    fn len(&self) -> usize {
        self.0.iter().fold(0, |sum, (_, len)| sum.saturating_add(*len))
    }
}

impl Flow {
    /// Whether there is a single message to pull, and someone may be waiting for just that.
    pub(in crate::provider::connectionless) fn has_one_short_pull(&self) -> bool {
        self.pulls.len() == 1 && self.pulls[0].len() < ENOUGH_TO_PULL / 2
    }

    /// Leaves the copy for later, as one system call can read several messages.
    pub(super) fn gather_pull(&mut self, body: &[u8], done: &mut Batch) -> Result<(), Halt> {
        let halt = match (Ranges::read(body), self.receives.get(self.pulls.len()), self.filled) {
            (Some(message), Some((_, space)), 0) if message.len() <= space.len() => {
                // Room for all that can come, so that no later burst allocates.
                self.pulls.reserve((WINDOW as usize).saturating_sub(self.pulls.len()));
                self.pulls.push_back(message);
                return Ok(());
            }
            (Some(_), Some((op, _)), 0) => Halt::Truncated(*op),
            _ => Halt::BrokenProtocol,
        };
        self.finish_pulls(done).and(Err(halt))
    }

    pub(super) fn finish_pulls(&mut self, done: &mut Batch) -> Result<(), Halt> {
        while self.has_pulls() {
            self.pull_some(done)?;
        }
        Ok(())
    }

    /// Reads the oldest of the gathered messages, in one system call.
    pub(super) fn pull_some(&mut self, done: &mut Batch) -> Result<(), Halt> {
        let source = self.source.as_deref().ok_or(Halt::BrokenProtocol)?;
        let mut bytes = 0;
        let fits = |message: &&Ranges| {
            let has_room = bytes < ENOUGH_TO_PULL;
            bytes += message.len();
            has_room
        };
        let count = self.pulls.iter().take(MOST_AT_ONCE).take_while(fits).count();
        let messages = self.pulls.iter().take(count);
        let ranges = messages.clone().flat_map(|from| from.0).filter(|(_, len)| *len > 0);
        let spaces = self.receives.iter().zip(messages).map(|((_, to), from)| (to, from.len()));
        if !user_memory::pull(source, ranges, spaces) {
            return Err(Halt::Withdrawn);
        }
        for (message, (op, _)) in self.pulls.drain(..count).zip(self.receives.drain(..count)) {
            done.push(Entry::Done { op, len: message.len() });
        }
        self.consumed += count as u64;
        self.peer_waits = true;
        Ok(())
    }
}
