//! Where built events go.

use std::task::Waker;

use evfab_api::Time;

use super::Block;
use crate::BoxError;

/// Takes a node's events, a block at a time and in ascending order. A closure is a sink.
///
/// A sink that keeps blocks or is not ready gets fewer. It must not block the node's thread for
/// long, as the node then sends no heartbeats: pass blocks to other threads instead.
pub trait Sink {
    /// Takes a block. Dropping it, on any thread, frees its buffers for new messages. A sink that
    /// cannot use it calls [`Block::fail`].
    fn take(&mut self, block: Block);

    /// When it takes the next block; `now` by default. With a later time, or [`Time::NEVER`], it
    /// is asked again then, or once it has used `waker`.
    fn ready_at(&mut self, now: Time, waker: &Waker) -> Time {
        let _ = waker;
        now
    }

    /// Called when the node has joined a run, before its first block: the place to open a file.
    fn start_run(&mut self, run_number: u64) -> Result<(), BoxError> {
        let _ = run_number;
        Ok(())
    }

    /// Called after the last block of each run that it started: the place to flush, and to wait
    /// for other threads.
    fn end_run(&mut self) -> Result<(), BoxError> {
        Ok(())
    }
}

impl<F: FnMut(Block)> Sink for F {
    fn take(&mut self, block: Block) {
        self(block);
    }
}
