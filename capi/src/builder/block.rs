//! Built events, from a builder, a file or another process.

use std::ffi::{c_char, c_void};
use std::ops::Range;
use std::sync::OnceLock;

use evfab_event_builder::{Block, Fragment, Integrity};
use evfab_experiment::StoredBlock;
use evfab_experiment::consumers::TakenBlock;

use crate::boundary::{self, guard, need, value};
use crate::error::{evfab_status, invalid};

/// The event has a sound fragment of every source that is not sparse.
pub const EVFAB_WHOLE: u64 = 0;
/// Some sources are missing.
pub const EVFAB_INCOMPLETE: u64 = 1;
/// A fragment failed its checks. It is left out, and its source counts as missing.
pub const EVFAB_CORRUPT: u64 = 2;

/// One source's part of an event, where it was received. Its payload may have any alignment.
#[repr(C)]
#[derive(Debug)]
pub struct evfab_fragment {
    /// The rank that read it.
    pub source: usize,
    /// What that pushed.
    pub payload: *const c_void,
    /// Its bytes.
    pub len: usize,
}

/// One event of a block. Its pointers last as long as the block.
#[repr(C)]
#[derive(Debug)]
pub struct evfab_built_event {
    /// Set by EVFAB_INIT.
    pub struct_size: usize,
    /// Its id.
    pub id: u64,
    /// EVFAB_WHOLE, EVFAB_INCOMPLETE or EVFAB_CORRUPT.
    pub integrity: u64,
    /// Its sound fragments, by ascending source.
    pub fragments: *const evfab_fragment,
    /// How many they are.
    pub fragment_count: usize,
    /// The sources that it has no sound fragment of, ascending. Sparse ones are never missing.
    pub missing: *const usize,
    /// How many they are.
    pub missing_count: usize,
}

#[derive(Debug)]
pub(super) enum Held {
    Built(Block),
    Stored(StoredBlock),
    Taken(TakenBlock),
}

/// Where each event's fragments and missing sources are.
#[derive(Debug, Default)]
struct Index {
    events: Vec<(u64, Integrity, Range<usize>, Range<usize>)>,
    fragments: Vec<evfab_fragment>,
    missing: Vec<usize>,
}

impl Index {
    fn add<'a>(
        &mut self,
        (id, integrity): (u64, Integrity),
        fragments: impl Iterator<Item = Fragment<'a>>,
        missing: impl Iterator<Item = usize>,
    ) {
        let before = (self.fragments.len(), self.missing.len());
        self.fragments.extend(fragments.map(|Fragment { source, payload, .. }| evfab_fragment {
            source,
            payload: payload.as_ptr().cast(),
            len: payload.len(),
        }));
        self.missing.extend(missing);
        self.events.push((
            id,
            integrity,
            before.0..self.fragments.len(),
            before.1..self.missing.len(),
        ));
    }
}

/// The events of a range of ids. Several threads can read it at a time, and any can free it.
#[derive(Debug)]
pub struct evfab_block {
    held: Held,
    index: OnceLock<Index>,
}

/// The same expression for a block of any kind.
macro_rules! of_any {
    ($held:expr, $block:ident => $work:expr) => {
        match $held {
            Held::Built($block) => $work,
            Held::Stored($block) => $work,
            Held::Taken($block) => $work,
        }
    };
}

impl evfab_block {
    pub(super) fn new(held: Held) -> Self {
        Self { held, index: OnceLock::new() }
    }

    fn index(&self) -> &Index {
        self.index.get_or_init(|| {
            let mut index = Index::default();
            of_any!(&self.held, block => for event in block.events() {
                index.add((event.id(), event.integrity()), event.fragments(), event.missing());
            });
            index
        })
    }
}

/// The number of its run.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_block_run_number(block: Option<&evfab_block>) -> u64 {
    value(|| Ok(of_any!(&need(block, "block")?.held, block => block.run_number())))
}

/// How many events it has: at least 1.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_block_event_count(block: Option<&evfab_block>) -> usize {
    value(|| Ok(of_any!(&need(block, "block")?.held, block => block.event_count())))
}

/// Whether all its events are whole.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_block_is_whole(block: Option<&evfab_block>) -> bool {
    value(|| Ok(of_any!(&need(block, "block")?.held, block => block.is_whole())))
}

/// Fills `out`, which you have made with EVFAB_INIT, with the event at `index`. Ids ascend with the index.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_block_event(
    block: Option<&evfab_block>,
    index: usize,
    out: *mut evfab_built_event,
) -> evfab_status {
    guard(|| {
        let Index { events, fragments, missing } = need(block, "block")?.index();
        let beyond =
            || invalid(format!("the block has {} events, and none at index {index}", events.len()));
        let (id, integrity, own_fragments, own_missing) =
            events.get(index).ok_or_else(beyond)?.clone();
        let event = evfab_built_event {
            struct_size: 0,
            id,
            integrity: match integrity {
                Integrity::Whole => EVFAB_WHOLE,
                Integrity::Incomplete => EVFAB_INCOMPLETE,
                _ => EVFAB_CORRUPT,
            },
            fragment_count: own_fragments.len(),
            fragments: fragments[own_fragments].as_ptr(),
            missing_count: own_missing.len(),
            missing: missing[own_missing].as_ptr(),
        };
        // SAFETY: the header's terms.
        unsafe { boundary::write_struct(out, &event) }
    })
}

/// Says that its events are dealt with, and frees its buffers for new ones.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_block_free(block: Option<Box<evfab_block>>) {
    boundary::free(block);
}

/// Frees it unused, so that its builder counts the events as lost. The run goes on.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_block_abandon(block: Option<Box<evfab_block>>) {
    guard(|| {
        match block.map(|block| block.held) {
            Some(Held::Built(block)) => block.abandon(),
            Some(Held::Taken(block)) => block.abandon(),
            _ => {}
        }
        Ok(())
    });
}

/// Like evfab_block_abandon, for a sink that has failed on another thread. Its node leaves the run with `message`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_block_fail(block: Option<Box<evfab_block>>, message: *const c_char) {
    guard(|| {
        if let Some(Held::Built(built)) = block.as_ref().map(|block| &block.held) {
            // SAFETY: the header's terms.
            built
                .clone()
                .fail(unsafe { boundary::text(message, "message") }.unwrap_or("it gave no reason"));
        }
        Ok(())
    });
    evfab_block_abandon(block);
}
