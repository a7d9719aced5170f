//! Scratch memory for providers that demand `FI_CONTEXT` or `FI_CONTEXT2`.

use evfab_api::provider::OpId;
use evfab_api::{HandleId, Memory, SetupError};

use crate::ffi::Context;

const CELL: usize = size_of::<libfabric_sys::fi_context2>();

#[derive(Clone, Copy)]
enum Use {
    Free,
    Posted(OpId),
    /// Its endpoint is closed, but its completion may still be queued.
    Orphaned(Option<OpId>),
}

/// Cells at fixed addresses, which only the provider reads and writes.
pub(super) struct Contexts {
    first: usize,
    memory: Memory,
    /// For the cells that have ever been used; the others are untouched pages.
    uses: Vec<Use>,
    free: Vec<usize>,
    orphans: Vec<usize>,
}

impl Contexts {
    pub(super) fn new(capacity: usize) -> Result<Self, SetupError> {
        let mut memory = Memory::allocate(capacity * CELL)?;
        let first = memory.as_mut_ptr().expose_provenance();
        Ok(Self { first, memory, uses: Vec::new(), free: Vec::new(), orphans: Vec::new() })
    }

    pub(super) fn take(&mut self, op: OpId) -> Option<Context> {
        let cell = self.free.pop().or_else(|| {
            (self.uses.len() < self.memory.size() / CELL).then(|| {
                self.uses.push(Use::Free);
                self.uses.len() - 1
            })
        })?;
        self.uses[cell] = Use::Posted(op);
        Some(Context(self.first + cell * CELL))
    }

    /// The operation that had `context`, unless that is no cell in use.
    pub(super) fn give_back(&mut self, context: Context) -> Option<OpId> {
        let cell = context.0.checked_sub(self.first)? / CELL;
        match self.uses.get_mut(cell)? {
            Use::Free => None,
            Use::Orphaned(op) => op.take(),
            &mut Use::Posted(op) => {
                self.uses[cell] = Use::Free;
                self.free.push(cell);
                Some(op)
            }
        }
    }

    /// Not every operation of a closed endpoint completes, so its cells are taken back by force.
    pub(super) fn orphan(&mut self, channel: HandleId) {
        for (cell, used) in self.uses.iter_mut().enumerate() {
            if let Use::Posted(op) = *used
                && op.belongs_to(channel)
            {
                *used = Use::Orphaned(Some(op));
                self.orphans.push(cell);
            }
        }
    }

    /// The queue was seen empty, so no completion names an orphan any more.
    pub(super) fn free_orphans(&mut self) {
        for cell in self.orphans.drain(..) {
            self.uses[cell] = Use::Free;
            self.free.push(cell);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_endpoints_cell_is_reused_only_after_the_queue_was_empty() {
        let (mut contexts, op) = (Contexts::new(1).unwrap(), OpId(1 << 24));
        let context = contexts.take(op).unwrap();
        contexts.orphan(HandleId::new(0, 0));
        assert!(contexts.take(op).is_none());
        assert_eq!(contexts.give_back(context), Some(op));
        assert_eq!(contexts.give_back(context), None);
        contexts.free_orphans();
        assert!(contexts.take(op) == Some(context));
    }
}
