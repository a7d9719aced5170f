//! Sinks.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::task::Waker;

use evfab_api::Time;
use evfab_event_builder::{Block, BoxError, Sink, Tee};

use super::Callbacks;
use super::block::{Held, evfab_block};
use crate::boundary::{self, create, give, need};
use crate::error::{evfab_error, evfab_status, invalid};
use crate::sim::program::Program;
use crate::transport::waker::evfab_waker;

/// Takes a node's events, a block at a time and in ascending order.
#[derive(derive_more::Debug)]
#[debug("evfab_sink")]
pub struct evfab_sink {
    pub(super) sink: Box<dyn Sink>,
    /// It works in real time, and was not told to make a simulation wait.
    pub(super) lacks_lockstep: bool,
}

impl evfab_sink {
    pub(super) fn new(sink: impl Sink + 'static) -> Self {
        Self { sink: Box::new(sink), lacks_lockstep: false }
    }

    /// In a simulated program, it gets `lockstep`.
    pub(super) fn in_real_time<S: Sink + 'static>(sink: S, lockstep: impl FnOnce(S) -> S) -> Self {
        match Program::current() {
            Some(_) => Self::new(lockstep(sink)),
            None => Self { lacks_lockstep: true, ..Self::new(sink) },
        }
    }
}

/// Answers with a time on the transport's clock: `now`, a later one, or EVFAB_FOREVER. It is asked again then,
/// or once `waker` is used. The waker is only lent; see evfab_waker_clone.
pub type evfab_time_callback = Option<
    unsafe extern "C-unwind" fn(user: *mut c_void, now: u64, waker: *const evfab_waker) -> u64,
>;

/// A sink of your own. Its callbacks run on the node's thread, and only `take` is needed. None may block for
/// long, as the node then sends no heartbeats: pass blocks to other threads instead.
#[repr(C)]
#[derive(Debug, Default)]
pub struct evfab_sink_callbacks {
    /// Set by EVFAB_INIT.
    pub struct_size: usize,
    /// The first argument of each.
    pub user: *mut c_void,
    /// Gets a block, which is then yours to free, also if this fails. A sink that keeps blocks gets fewer. If it
    /// fails, the block's events count as lost, and the node leaves the run with that error.
    pub take: Option<
        unsafe extern "C-unwind" fn(user: *mut c_void, block: *mut evfab_block) -> evfab_status,
    >,
    /// When it takes the next block. By default, at once.
    pub ready_at: evfab_time_callback,
    /// After the last block of a run: when it has finished with all of them. By default, at once.
    pub flushed_at: evfab_time_callback,
    /// Called when the node has joined a run, before its first block.
    pub start_run:
        Option<unsafe extern "C-unwind" fn(user: *mut c_void, run_number: u64) -> evfab_status>,
    /// Called at the end of each run that it started.
    pub end_run: Option<unsafe extern "C-unwind" fn(user: *mut c_void) -> evfab_status>,
    /// Called once when the sink is freed, also if it could not be made from a valid `struct_size`.
    pub destroy: Option<unsafe extern "C-unwind" fn(user: *mut c_void)>,
}

struct OwnSink {
    callbacks: Callbacks,
    take: unsafe extern "C-unwind" fn(*mut c_void, *mut evfab_block) -> evfab_status,
    ready_at: evfab_time_callback,
    flushed_at: evfab_time_callback,
}

impl OwnSink {
    fn ask(&self, callback: evfab_time_callback, now: Time, waker: &Waker) -> Time {
        callback.map_or(now, |call| {
            // SAFETY: the header's terms.
            Time::from_nanos(unsafe {
                call(self.callbacks.user, now.as_nanos(), &evfab_waker(waker.clone()))
            })
        })
    }
}

impl Sink for OwnSink {
    fn take(&mut self, block: Block) {
        let theirs = give(evfab_block::new(Held::Built(block.clone())));
        // SAFETY: the header's terms.
        let status = unsafe { (self.take)(self.callbacks.user, theirs) };
        if let Err(why) = evfab_error::of_callback(status) {
            block.fail(why);
        }
    }

    fn ready_at(&mut self, now: Time, waker: &Waker) -> Time {
        self.ask(self.ready_at, now, waker)
    }

    fn flushed_at(&mut self, now: Time, waker: &Waker) -> Time {
        self.ask(self.flushed_at, now, waker)
    }

    fn start_run(&mut self, run_number: u64) -> Result<(), BoxError> {
        self.callbacks.start_run(run_number)
    }

    fn end_run(&mut self) -> Result<(), BoxError> {
        self.callbacks.end_run()
    }
}

/// Makes a sink of your own, for evfab_node_new or evfab_sink_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_sink_new(
    callbacks: *const evfab_sink_callbacks,
    out: Option<&mut MaybeUninit<*mut evfab_sink>>,
) -> evfab_status {
    // SAFETY: the header's terms.
    let read = unsafe { boundary::read_known(callbacks) }.map(|(read, rest)| {
        let evfab_sink_callbacks { user, start_run, end_run, destroy, .. } = read;
        (Callbacks { user, start_run, end_run, destroy }, read, rest)
    });
    create(out, || {
        let (callbacks, evfab_sink_callbacks { take, ready_at, flushed_at, .. }, rest) = read?;
        rest?;
        Ok(evfab_sink::new(OwnSink { callbacks, take: need(take, "take")?, ready_at, flushed_at }))
    })
}

/// Makes a sink that gives every block to two others, without a copy. It takes both, also if it fails. The
/// slower sets the pace, and an event that either loses counts as lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_sink_tee(
    first: *mut evfab_sink,
    second: *mut evfab_sink,
    out: Option<&mut MaybeUninit<*mut evfab_sink>>,
) -> evfab_status {
    // SAFETY: the header's terms, and no sink is taken twice.
    let take = |sink: *mut evfab_sink| (!sink.is_null()).then(|| unsafe { Box::from_raw(sink) });
    let sinks = (take(first), if first == second { None } else { take(second) });
    create(out, || match sinks {
        (Some(first), Some(second)) => Ok(evfab_sink {
            lacks_lockstep: first.lacks_lockstep || second.lacks_lockstep,
            sink: Box::new(Tee(first.sink, second.sink)),
        }),
        _ => Err(invalid("a tee needs two different sinks")),
    })
}

/// Frees a sink that no node has taken.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_sink_free(sink: Option<Box<evfab_sink>>) {
    boundary::free(sink);
}
