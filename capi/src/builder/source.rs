//! Sources, and the packer that they fill.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use evfab_api::Time;
use evfab_event_builder::{BoxError, Generator, Packer, Source, Supply};

use super::Callbacks;
use crate::boundary::{self, create, given, guard, need, value};
use crate::error::{evfab_error, evfab_status};
use crate::sim::program::Program;
use crate::transport::waker::evfab_waker;

/// The source is a live detector, which cannot supply an event again. After a restart its node then rejoins
/// without skipping all that it may have sent.
pub const EVFAB_SOURCE_LIVE: u64 = 1;

/// Supplies one node's fragments, by ascending id.
#[derive(derive_more::Debug)]
#[debug("evfab_source")]
pub struct evfab_source {
    pub(super) source: Box<dyn Source>,
    /// It works in real time, and was not told to make a simulation wait.
    pub(super) lacks_lockstep: bool,
}

impl evfab_source {
    pub(super) fn new(source: impl Source + 'static) -> Self {
        Self { source: Box::new(source), lacks_lockstep: false }
    }

    /// In a simulated program, it gets `lockstep`.
    pub(super) fn in_real_time<S: Source + 'static>(
        source: S,
        lockstep: impl FnOnce(S) -> S,
    ) -> Self {
        match Program::current() {
            Some(_) => Self::new(lockstep(source)),
            None => Self { lacks_lockstep: true, ..Self::new(source) },
        }
    }
}

/// Takes the fragments of one block. A source has it only during its `fill`.
#[derive(derive_more::Debug)]
#[debug("evfab_packer")]
pub struct evfab_packer<'a> {
    pub(super) packer: &'a mut Packer,
    supply: Supply,
}

/// A source of your own. Its callbacks run on the node's thread, and only `fill` is needed.
#[repr(C)]
#[derive(Debug, Default)]
pub struct evfab_source_callbacks {
    /// Set by EVFAB_INIT.
    pub struct_size: usize,
    /// The first argument of each.
    pub user: *mut c_void,
    /// Pushes fragments until the packer wants no more, or none is ready. It must not block. It is called
    /// again at once, unless it has called evfab_packer_wait_until or evfab_packer_end. If it fails, the node
    /// leaves the run with that error, and what it has pushed is still built.
    pub fill: Option<
        unsafe extern "C-unwind" fn(
            user: *mut c_void,
            packer: *mut evfab_packer<'_>,
        ) -> evfab_status,
    >,
    /// Called when the node has joined a run. Ids start anew in each.
    pub start_run:
        Option<unsafe extern "C-unwind" fn(user: *mut c_void, run_number: u64) -> evfab_status>,
    /// Called at the end of each run that it started.
    pub end_run: Option<unsafe extern "C-unwind" fn(user: *mut c_void) -> evfab_status>,
    /// Called once when the source is freed, also if it could not be made from a valid `struct_size`.
    pub destroy: Option<unsafe extern "C-unwind" fn(user: *mut c_void)>,
    /// EVFAB_SOURCE_ flags.
    pub flags: u64,
}

struct OwnSource {
    callbacks: Callbacks,
    fill: unsafe extern "C-unwind" fn(*mut c_void, *mut evfab_packer<'_>) -> evfab_status,
    is_live: bool,
}

impl Source for OwnSource {
    fn fill(&mut self, packer: &mut Packer) -> Supply {
        let mut lent = evfab_packer { packer, supply: Supply::More };
        // SAFETY: the header's terms.
        let status = unsafe { (self.fill)(self.callbacks.user, &mut lent) };
        evfab_error::of_callback(status).map_or_else(|why| lent.packer.fail(why), |()| lent.supply)
    }

    fn can_replay(&self) -> bool {
        !self.is_live
    }

    fn start_run(&mut self, run_number: u64) -> Result<(), BoxError> {
        self.callbacks.start_run(run_number)
    }

    fn end_run(&mut self) -> Result<(), BoxError> {
        self.callbacks.end_run()
    }
}

/// Makes a source of your own, for evfab_node_new or evfab_source_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_source_new(
    callbacks: *const evfab_source_callbacks,
    out: Option<&mut MaybeUninit<*mut evfab_source>>,
) -> evfab_status {
    // SAFETY: the header's terms.
    let read = unsafe { boundary::read_known(callbacks) }.map(|(read, rest)| {
        let evfab_source_callbacks { user, start_run, end_run, destroy, .. } = read;
        (Callbacks { user, start_run, end_run, destroy }, read.fill, read.flags, rest)
    });
    create(out, || {
        let (callbacks, fill, flags, rest) = read?;
        rest.and(boundary::check_flags(flags, EVFAB_SOURCE_LIVE))?;
        Ok(evfab_source::new(OwnSource {
            callbacks,
            fill: need(fill, "fill")?,
            is_live: flags != 0,
        }))
    })
}

/// Makes a source of made-up payloads, for evfab_node_new or evfab_source_free. Their lengths have this mean
/// and deviation. With `events_per_second` of 0 they come as fast as they are taken.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_source_generator(
    mean: usize,
    std_dev: usize,
    seed: u64,
    events_per_second: u64,
    out: Option<&mut MaybeUninit<*mut evfab_source>>,
) -> evfab_status {
    create(out, || {
        let generator = Generator::new(mean, std_dev, seed).writing_payloads();
        Ok(evfab_source::new(
            given(events_per_second).into_iter().fold(generator, Generator::events_per_second),
        ))
    })
}

/// Frees a source that no node has taken.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_source_free(source: Option<Box<evfab_source>>) {
    boundary::free(source);
}

fn ask<T: Default>(packer: Option<&evfab_packer<'_>>, question: fn(&Packer) -> T) -> T {
    value(|| Ok(question(need(packer, "packer")?.packer)))
}

/// The lowest id that it takes. After a failure that can be further on than the last one pushed.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_packer_next_id(packer: Option<&evfab_packer<'_>>) -> u64 {
    ask(packer, Packer::next_event)
}

/// How many more fragments it takes now.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_packer_wanted(packer: Option<&evfab_packer<'_>>) -> u64 {
    ask(packer, Packer::wanted)
}

/// The longest payload of a fragment.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_packer_max_payload(packer: Option<&evfab_packer<'_>>) -> usize {
    ask(packer, Packer::max_payload)
}

/// The time on the transport's clock.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_packer_now(packer: Option<&evfab_packer<'_>>) -> u64 {
    ask(packer, |packer| packer.now().as_nanos())
}

/// Whether the run is stopping, and the ids that it takes are ones that another source has read.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_packer_is_stopping(packer: Option<&evfab_packer<'_>>) -> bool {
    ask(packer, Packer::is_stopping)
}

/// Copies in the payload of `id`, and says that the source has no fragment before it. After EVFAB_FULL keep
/// the fragment and return; after EVFAB_LATE drop it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_packer_push(
    packer: Option<&mut evfab_packer<'_>>,
    id: u64,
    payload: *const c_void,
    len: usize,
) -> evfab_status {
    guard(|| {
        // SAFETY: the header's terms.
        let payload = unsafe { boundary::array(payload.cast(), len, "payload") }?;
        Ok(need(packer, "packer")?.packer.push_at(id, payload)?)
    })
}

/// Says that the source has no fragment below `id`. A sparse source does so whenever it can, since builders
/// wait for its word on each id.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_packer_skip_to(
    packer: Option<&mut evfab_packer<'_>>,
    id: u64,
) -> evfab_status {
    guard(|| need(packer, "packer").map(|it| it.packer.skip_to(id)))
}

/// Says that the source has more at `time`, or when its waker is used; EVFAB_FOREVER for only then. It may be
/// asked earlier.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_packer_wait_until(
    packer: Option<&mut evfab_packer<'_>>,
    time: u64,
) -> evfab_status {
    guard(|| need(packer, "packer").map(|it| it.supply = Supply::At(Time::from_nanos(time))))
}

/// Says that the source has no more in this run.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_packer_end(packer: Option<&mut evfab_packer<'_>>) -> evfab_status {
    guard(|| need(packer, "packer").map(|it| it.supply = Supply::End))
}

/// Gives a waker for evfab_waker_free, which has the source asked again.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_packer_waker(
    packer: Option<&evfab_packer<'_>>,
    out: Option<&mut MaybeUninit<*mut evfab_waker>>,
) -> evfab_status {
    create(out, || Ok(evfab_waker(need(packer, "packer")?.packer.waker().clone())))
}
