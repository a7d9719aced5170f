//! An allocator that counts.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static SO_FAR: Cell<Allocations> = const { Cell::new(Allocations { count: 0, bytes: 0, live_bytes: 0 }) };
}

/// What one thread has allocated through a [`CountingAllocator`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocations {
    /// Calls that allocated or grew memory.
    pub count: u64,
    /// Bytes allocated.
    pub bytes: u64,
    /// Bytes allocated, less bytes freed.
    pub live_bytes: i64,
}

/// The system's allocator, with counts for each thread. Install it as the global allocator.
#[derive(Debug)]
pub struct CountingAllocator;

impl CountingAllocator {
    /// The calling thread's totals.
    pub fn so_far() -> Allocations {
        SO_FAR.get()
    }
}

fn record(count: u64, bytes: i64) {
    let before = SO_FAR.get();
    SO_FAR.set(Allocations {
        count: before.count + count,
        bytes: before.bytes + bytes.max(0) as u64,
        live_bytes: before.live_bytes + bytes,
    });
}

// SAFETY: `System` does all the work, and the counting allocates nothing.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record(1, layout.size() as i64);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        record(0, -(layout.size() as i64));
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(memory, layout) }
    }
}
