//! The readout unit: has the source fill one message after another.
//!
//! Its messages cover ascending ranges of ids that never overlap, and each is sent once. That is
//! why no event is built twice.

mod generator;
mod local;
mod outbox;
mod packer;
mod schedule;
mod source;

use std::ops::Range;
use std::task::{Context, Poll};
use std::time::Duration;

use evfab_api::{Access, Memory, MemoryRegion, Parts, Pool, Time, Transport};

pub use self::generator::Generator;
pub(crate) use self::local::LocalShare;
pub(crate) use self::outbox::{Outbox, Sending};
use self::packer::Setting;
pub use self::packer::{PackError, Packer};
pub use self::schedule::{LinearShift, Schedule};
pub use self::source::{Source, Supply};
use crate::builder::Cover;
use crate::layout::Layout;
use crate::{Cause, Config, Error, Stats};

/// The pause between rounds on a clock that stands still while a node works, as the simulator's
/// does. Without it, a node that needs no network would never let time pass.
pub(crate) const SHORTEST_ROUND: Duration = Duration::from_micros(1);

/// How far the readout may go now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bounds {
    /// The source supplies only ids below this.
    pub(crate) end: u64,
    /// A new message covers only ids below this, since another builder may get the rest.
    pub(crate) cut: u64,
    /// A message that is not full may leave.
    pub(crate) may_flush: bool,
    pub(crate) is_stopping: bool,
}

/// What came of asking the source.
pub(crate) enum Read {
    Packed(Packed),
    /// The source has more at `promised`. The readout has more to do at `due`.
    Waiting {
        promised: Time,
        due: Time,
    },
    /// It has reached its bounds, and has more to do at this time.
    AtBounds(Time),
    NoBuffer,
}

/// A message, and the ids after it for which the source has nothing. Either may be empty.
#[derive(Default)]
pub(crate) struct Packed {
    pub(crate) message: Option<(Cover, Parts)>,
    pub(crate) gap: Range<u64>,
}

pub(crate) struct Readout<S> {
    pub(crate) source: S,
    setting: Setting,
    /// `None` on a node that only builds.
    pool: Option<Pool>,
    pub(crate) flush_after: Duration,

    /// The first id of the message that is being packed, or will be next.
    position: u64,
    packer: Option<Packer>,
    flush_at: Time,
    /// Until its first fragment, if an earlier life of the node may have covered the ids that it
    /// skips. It then claims no gap, and if it ends, it does so no earlier than this id.
    unknown_below: Option<u64>,
    has_ended: bool,
    /// The source has started a run that it has not been told the end of.
    is_in_run: bool,
    /// The last message was in the source's own memory.
    is_attaching: bool,
    /// Wraps; a change shows that the source is alive.
    activity: u8,
    failure: Option<Cause>,
}

impl<S: Source> Readout<S> {
    /// Its buffers are in `memory`, if that is given.
    pub(crate) fn new(
        transport: &impl Transport,
        config: &Config,
        layout: Layout,
        rank: usize,
        source: S,
        memory: Option<Memory>,
    ) -> Result<Self, Error> {
        let pool = || {
            let len = config.send_bytes(rank);
            let memory = memory.map_or_else(|| transport.allocate(len), Ok)?;
            let region =
                transport.register(memory, Access::LOCAL).map_err(|refused| refused.error)?;
            Ok::<_, Error>(region.pool(0..len, config.message_size(rank))?)
        };
        let longest = config.fragment_size_of(rank);
        Ok(Self {
            source,
            setting: Setting { layout, rank, longest, waker: transport.waker() },
            pool: config.role(rank).is_source().then(pool).transpose()?,
            flush_after: config.flush_after.min(config.deadline / 4).max(SHORTEST_ROUND),
            position: layout.first_id,
            packer: None,
            flush_at: Time::NEVER,
            unknown_below: None,
            has_ended: false,
            is_in_run: false,
            is_attaching: false,
            activity: 0,
            failure: None,
        })
    }

    pub(crate) fn local_share(&self, config: &Config) -> Option<LocalShare> {
        let source = crate::config::Ranks::sources(config).index_of(self.setting.rank)?;
        Some(LocalShare { pool: self.pool.clone()?, source, credits: config.credits })
    }

    /// Forgets the last run.
    pub(crate) fn reset(&mut self) {
        (self.position, self.packer) = (self.setting.layout.first_id, None);
        (self.unknown_below, self.has_ended) = (None, false);
    }

    /// Starts a run at `position`. An earlier life may have sent the ids below `unknown_below`.
    pub(crate) fn start(&mut self, run_number: u64, position: u64, unknown_below: Option<u64>) {
        (self.position, self.unknown_below) = (position, unknown_below);
        match self.source.start_run(run_number) {
            Ok(()) => self.is_in_run = true,
            Err(error) => {
                self.failure = Some(Cause::new(error));
                self.end();
            }
        }
    }

    /// Tells the source that the run is over, and returns its error.
    pub(crate) fn end_run(&mut self) -> Option<Cause> {
        std::mem::take(&mut self.is_in_run).then(|| self.source.end_run())?.err().map(Cause::new)
    }

    /// The lowest id that a later message or gap may have.
    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    /// The lowest id that the source may still supply.
    pub(crate) fn next_event(&self) -> u64 {
        self.packer.as_ref().map_or(self.position, Packer::next_event)
    }

    pub(crate) fn activity(&self) -> u8 {
        self.activity
    }

    pub(crate) fn is_attaching(&self) -> bool {
        self.is_attaching
    }

    pub(crate) fn has_fragments(&self) -> bool {
        self.packer.as_ref().is_some_and(|packer| !packer.is_empty())
    }

    pub(crate) fn is_resuming(&self) -> bool {
        self.unknown_below.is_some()
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub(crate) fn take_failure(&mut self) -> Option<Cause> {
        self.failure.take()
    }

    /// Takes no more from the source, and returns the last that was packed.
    pub(crate) fn end(&mut self) -> Packed {
        let packed = self.close();
        self.has_ended = true;
        self.position = self.position.max(self.unknown_below.unwrap_or(0));
        packed
    }

    /// Gives up the ids before `id`, and returns what was packed.
    pub(crate) fn skip_to(&mut self, id: u64) -> Packed {
        let packed = self.close();
        self.position = self.position.max(id);
        packed
    }

    /// Asks the source until it has filled one message, or has no more now.
    pub(crate) fn read(&mut self, bounds: Bounds, stats: &mut Stats, now: Time) -> Read {
        let mut has_jumped = false;
        let (promised, ask_at) = loop {
            if self.next_event() >= self.setting.layout.end_id {
                return Read::Packed(self.end());
            }
            if self.next_event() >= bounds.end {
                break (None, Time::NEVER);
            }
            if !self.open_packer(bounds.cut) {
                return Read::NoBuffer;
            }
            let Some((supply, has_pushed)) = self.fill(bounds, stats, now) else { continue };
            match supply {
                _ if self.failure.is_some() => return Read::Packed(self.end()),
                Supply::End => return Read::Packed(self.end()),
                _ if self.packer.as_ref().is_some_and(Packer::is_complete) => {
                    return Read::Packed(self.close());
                }
                Supply::At(Time::NEVER) => break (Some(Time::NEVER), Time::NEVER),
                // It may name the time at which its block is full, and have a part long before.
                Supply::At(time) => break (Some(time), time.min(now + self.flush_after)),
                _ if has_pushed => has_jumped = false,
                Supply::JumpTo(_) if !has_jumped => has_jumped = true,
                _ => break (Some(now), now + SHORTEST_ROUND),
            }
        };
        let flush_at =
            if bounds.may_flush || !self.has_fragments() { self.flush_at } else { Time::NEVER };
        match promised {
            _ if now >= flush_at => Read::Packed(self.close()),
            Some(promised) => Read::Waiting { promised, due: ask_at.min(flush_at) },
            None => Read::AtBounds(flush_at),
        }
    }

    fn open_packer(&mut self, cut: u64) -> bool {
        let mut context = Context::from_waker(&self.setting.waker);
        if self.packer.is_none()
            && let Some(Poll::Ready(buffer)) =
                self.pool.as_ref().map(|pool| pool.poll_take(&mut context))
        {
            let room = self.position..self.setting.layout.rest_of_block(self.position).end.min(cut);
            self.packer = Some(Packer::new(self.setting.clone(), room, buffer));
        }
        self.packer.is_some()
    }

    /// One call of the source. Returns its answer, and whether it added a fragment.
    fn fill(&mut self, bounds: Bounds, stats: &mut Stats, now: Time) -> Option<(Supply, bool)> {
        let packer = self.packer.as_mut()?;
        packer.open(bounds.end, bounds.is_stopping, now);
        let (next, count) = (packer.next_event(), packer.count);
        let supply = self.source.fill(packer);
        if let Supply::JumpTo(id) = supply {
            packer.skip_to(id);
        }
        packer.count_into(stats);
        if packer.next_event() > next {
            self.activity = self.activity.wrapping_add(1);
            self.flush_at = self.flush_at.min(now + self.flush_after);
        }
        // A restarted source that skips to the present has no gap by that.
        let is_between = |first| packer.next_event() - first > packer.count;
        let has_gap = self.unknown_below.is_none() || packer.first.is_some_and(is_between);
        stats.has_gaps |= packer.has_skipped && has_gap;
        self.failure = packer.failure.take();
        Some((supply, packer.count > count))
    }

    /// Ends the message that is being packed, however little it has.
    pub(crate) fn close(&mut self) -> Packed {
        self.flush_at = Time::NEVER;
        let Some(packer) = self.packer.take() else { return Packed::default() };
        let (start, next) = (self.position, packer.next_event());
        self.position = next;
        let Some(first) = packer.first else {
            let is_known = self.unknown_below.is_none();
            return Packed { message: None, gap: if is_known { start..next } else { next..next } };
        };
        self.is_attaching = packer.is_attached();
        let (mut cover, message) = packer.into_message();
        if self.unknown_below.take().is_some() {
            cover.ids.start = first;
        }
        Packed { gap: cover.ids.end..next, message: Some((cover, message)) }
    }
}
