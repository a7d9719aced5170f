//! Fragments that are sent from a ring, without a copy.

use std::mem::MaybeUninit;
use std::sync::Mutex;

use evfab_api::{Parts, Ring};
use evfab_event_builder::PackError;

use super::source::evfab_packer;
use crate::boundary::{self, create, exclusive, guard, need, value};
use crate::error::evfab_status;
use crate::transport::region::evfab_region;

/// The reading side of a ring that a card or another process fills. Positions count bytes from the start,
/// and never wrap. How far the writer has come is for you to know.
#[derive(Debug)]
pub struct evfab_ring(Mutex<Ring>);

/// Gives a ring for evfab_ring_free, over `len` bytes at `offset` in a region of the node's transport. At most
/// `max_in_flight` payloads are out at a time.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_ring_new(
    region: Option<&evfab_region>,
    offset: usize,
    len: usize,
    max_in_flight: usize,
    out: Option<&mut MaybeUninit<*mut evfab_ring>>,
) -> evfab_status {
    create(out, || {
        let memory = need(region, "region")?.whole.slice(offset..offset.saturating_add(len))?;
        Ok(evfab_ring(Ring::new(memory, max_in_flight)?.into()))
    })
}

/// The position up to which the writer may use the memory again.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_ring_free_position(ring: Option<&evfab_ring>) -> u64 {
    value(|| Ok(exclusive(&need(ring, "ring")?.0)?.free_position()))
}

/// Sends the ring's next `len` bytes from where they are, as the payload of `id`. That is a message of its
/// own, so it suits large fragments, and a source that attaches must not also push. `overlap` more
/// bytes go with it, with which the next payload begins again.
/// After EVFAB_FULL, EVFAB_TOO_LONG or EVFAB_EXHAUSTED the bytes are still next; after EVFAB_LATE they are skipped.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_packer_attach(
    packer: Option<&mut evfab_packer<'_>>,
    id: u64,
    ring: Option<&evfab_ring>,
    len: usize,
    overlap: usize,
) -> evfab_status {
    guard(|| {
        let (packer, mut ring) =
            (&mut *need(packer, "packer")?.packer, exclusive(&need(ring, "ring")?.0)?);
        let (total, limit) = (len.saturating_add(overlap), packer.max_payload());
        if total > limit {
            return Err(PackError::TooLong { len: total, limit }.into());
        }
        if packer.is_full() || !packer.is_empty() || id >= packer.ids().end {
            // The packer says why not, and the ring keeps its bytes.
            return Ok(packer.attach_payload(id, Parts::new())?);
        }
        Ok(packer.attach_payload(id, ring.take_overlapping(len, overlap)?)?)
    })
}

/// Frees the ring. Payloads that are in flight keep their region.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_ring_free(ring: Option<Box<evfab_ring>>) {
    boundary::free(ring);
}
