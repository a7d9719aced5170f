//! Where built events go.

use std::task::Waker;

use evfab_api::{Memory, Time};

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

    /// After the last block of a run: when it has finished with all that it took; `now` by default.
    /// It is asked again as for [`ready_at`](Self::ready_at), and the node goes on sending heartbeats.
    /// This is not asked if the run is cut short, or if the sink has hung.
    fn flushed_at(&mut self, now: Time, waker: &Waker) -> Time {
        let _ = waker;
        now
    }

    /// Called at the end of each run that it started. A block that fails after this returns may come
    /// too late for the run's result.
    fn end_run(&mut self) -> Result<(), BoxError> {
        Ok(())
    }

    /// Memory of at least `len` bytes in which its blocks shall lie, if it needs a kind of its own. A
    /// [`Node`](crate::Node) asks for it as it is made, once or twice.
    fn allocate(&mut self, len: usize) -> Result<Option<Memory>, BoxError> {
        let _ = len;
        Ok(None)
    }
}

impl<F: FnMut(Block)> Sink for F {
    fn take(&mut self, block: Block) {
        self(block);
    }
}

impl Sink for Box<dyn Sink + '_> {
    fn take(&mut self, block: Block) {
        (**self).take(block);
    }

    fn ready_at(&mut self, now: Time, waker: &Waker) -> Time {
        (**self).ready_at(now, waker)
    }

    fn start_run(&mut self, run_number: u64) -> Result<(), BoxError> {
        (**self).start_run(run_number)
    }

    fn flushed_at(&mut self, now: Time, waker: &Waker) -> Time {
        (**self).flushed_at(now, waker)
    }

    fn end_run(&mut self) -> Result<(), BoxError> {
        (**self).end_run()
    }

    fn allocate(&mut self, len: usize) -> Result<Option<Memory>, BoxError> {
        (**self).allocate(len)
    }
}

/// Gives every block to two sinks, without a copy. The slower sets the pace, and an event that
/// either loses counts as lost.
#[derive(Clone, Debug, Default)]
pub struct Tee<A, B>(pub A, pub B);

impl<A: Sink, B: Sink> Sink for Tee<A, B> {
    fn take(&mut self, block: Block) {
        self.0.take(block.clone());
        self.1.take(block);
    }

    fn ready_at(&mut self, now: Time, waker: &Waker) -> Time {
        self.0.ready_at(now, waker).max(self.1.ready_at(now, waker))
    }

    fn start_run(&mut self, run_number: u64) -> Result<(), BoxError> {
        self.0.start_run(run_number)?;
        self.1.start_run(run_number).inspect_err(|_| drop(self.0.end_run()))
    }

    fn flushed_at(&mut self, now: Time, waker: &Waker) -> Time {
        self.0.flushed_at(now, waker).max(self.1.flushed_at(now, waker))
    }

    fn end_run(&mut self) -> Result<(), BoxError> {
        self.0.end_run().and(self.1.end_run())
    }

    fn allocate(&mut self, len: usize) -> Result<Option<Memory>, BoxError> {
        self.0.allocate(len)?.map_or_else(|| self.1.allocate(len), |memory| Ok(Some(memory)))
    }
}
