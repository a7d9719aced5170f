//! A consumer that gets copies of some blocks.

use std::time::{Duration, Instant};

use super::Next;
use super::builders::Builders;
use super::protocol::{self, ToBuilder};
use crate::{Error, StoredBlock};

/// Samples the blocks of all builders of this host that publish one name.
///
/// It asks each builder for one block at a time, and gets a copy. So the run never waits for it,
/// even if it hangs. A builder spends at most a hundredth of one thread's time on the copies.
///
/// As an iterator it is like a [`Worker`](super::Worker).
#[derive(Debug)]
pub struct Monitor(Builders);

impl Monitor {
    /// Waits up to `patience` for the first builder. Others are found as they come.
    pub fn connect(name: &str, patience: Duration) -> Result<Self, Error> {
        Builders::connect(name, false, patience).map(Self)
    }

    /// The next sample, if one comes within `timeout`.
    pub fn next_within(&mut self, timeout: Duration) -> Result<Next<StoredBlock>, Error> {
        let (began, mut has_waited) = (Instant::now(), false);
        loop {
            self.0.errors.pop_front().map_or(Ok(()), Err)?;
            for builder in self.0.all.values_mut() {
                if let Some((_, copy)) = builder.copies.pop_first() {
                    builder.is_asked_for_sample = false;
                    let block = protocol::read_copy(copy).map(Next::Block);
                    return block.ok_or_else(|| {
                        Error::Peer("a builder sent a sample that makes no sense".into())
                    });
                }
            }
            for builder in self.0.all.values_mut().filter(|builder| !builder.is_asked_for_sample) {
                builder.is_asked_for_sample = builder.socket.send(&ToBuilder::Sample, None);
            }
            let left = timeout.saturating_sub(began.elapsed());
            if self.0.all.is_empty() {
                return Ok(Next::End);
            } else if left.is_zero() && has_waited {
                return Ok(Next::TimedOut);
            }
            self.0.wait(left);
            has_waited = true;
        }
    }
}

impl Iterator for Monitor {
    type Item = Result<StoredBlock, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        Next::into_item(self.next_within(Duration::MAX))
    }
}
