//! What never changes in an open transport, and the checks that follow from it.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::cause;
use crate::memory::Stamp;
use crate::provider::{Dialect, Provider, Quirks};
use crate::{Access, Buffer, Capabilities, Error, Limits, Parts, Step, TransportInfo};

/// A number that nothing else in the process has.
pub(super) fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

#[derive(Clone, Debug)]
pub struct Properties {
    /// Marks the memory that is registered here.
    pub(crate) id: u64,
    pub(crate) limits: Limits,
    pub(crate) capabilities: Capabilities,
    pub(crate) dialect: Dialect,
    pub(crate) quirks: Quirks,
    /// Messages shorter than this are injected.
    pub(crate) inject_below: usize,
}

impl Properties {
    pub(crate) fn new(provider: &impl Provider, info: &TransportInfo) -> Self {
        let TransportInfo { limits, capabilities, .. } = *info;
        let inject_below = if limits.inject_size == 0 { 0 } else { limits.inject_size + 1 };
        let (dialect, quirks) = (provider.dialect(), provider.quirks());
        Self { id: unique_id(), limits, capabilities, dialect, quirks, inject_below }
    }

    #[inline]
    pub(crate) fn check_memory(
        &self,
        stamp: &Stamp,
        right: Access,
        step: Step,
    ) -> Result<(), Error> {
        if stamp.owner != self.id {
            return Err(cause::FOREIGN_BUFFER.at(step));
        }
        if !stamp.access.contains(right) {
            return Err(cause::NO_LOCAL_RIGHT.at(step));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn check_length(&self, len: usize, step: Step) -> Result<(), Error> {
        if len > self.limits.message_size {
            return Err(cause::MESSAGE_TOO_LONG.at(step).sizes(len, self.limits.message_size));
        }
        Ok(())
    }

    pub(crate) fn check_parts(
        &self,
        parts: &Parts,
        right: Access,
        step: Step,
    ) -> Result<(), Error> {
        if parts.len() > self.limits.parts {
            return Err(cause::TOO_MANY_PARTS.at(step).sizes(parts.len(), self.limits.parts));
        }
        parts.iter().try_for_each(|part| self.check_memory(part.stamp(), right, step))
    }

    /// Whether `check_memory` passes, without the cost of saying why not.
    #[inline]
    pub(crate) fn may_receive(&self, buffer: &Buffer) -> bool {
        buffer.stamp().receiver == self.id
    }

    /// Likewise, and `check_length` too.
    #[inline]
    pub(crate) fn may_send(&self, buffer: &Buffer) -> bool {
        buffer.stamp().sender == self.id && buffer.contents().len <= self.limits.message_size
    }

    pub(crate) fn check_connect_data(&self, data: &[u8], step: Step) -> Result<(), Error> {
        if data.len() > self.limits.connect_data {
            return Err(cause::DATA_TOO_LONG.at(step).sizes(data.len(), self.limits.connect_data));
        }
        Ok(())
    }
}
