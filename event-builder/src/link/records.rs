//! Small records that travel in a frame between its header and its payload, and need no credit.
//!
//! Only the links between event-building nodes have them.

use std::collections::VecDeque;

use bytes::BufMut;

use super::frame::HEADER;

/// The most bytes of records in one frame.
pub(crate) const RECORD_ROOM: usize = 3 * HEADER;

#[derive(Debug, Default)]
pub(crate) struct Records {
    /// Each is sent once, in order.
    queued: VecDeque<Vec<u8>>,
    /// It follows the last queued record, in every frame that has room for all of them.
    status: Vec<u8>,
    received: Vec<u8>,
}

/// What the next frame carries.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Selection {
    queued: usize,
    /// With the zeros that keep the payload aligned.
    pub(super) len: usize,
    /// Nothing is left for a later frame.
    pub(super) is_all: bool,
}

impl Records {
    pub(crate) fn queue(&mut self, record: Vec<u8>) {
        debug_assert!(record.len() <= RECORD_ROOM);
        self.queued.push_back(record);
    }

    /// The status, emptied for a new one.
    pub(crate) fn new_status(&mut self) -> &mut Vec<u8> {
        self.status.clear();
        &mut self.status
    }

    pub(crate) fn move_received_to(&mut self, out: &mut Vec<u8>) {
        out.append(&mut self.received);
    }

    pub(super) fn are_waiting(&self) -> bool {
        !self.queued.is_empty()
    }

    pub(super) fn select(&self) -> Selection {
        let (mut queued, mut len) = (0, 0);
        for record in &self.queued {
            if len + record.len() > RECORD_ROOM {
                break;
            }
            (queued, len) = (queued + 1, len + record.len());
        }
        let is_all = queued == self.queued.len() && len + self.status.len() <= RECORD_ROOM;
        len += if is_all { self.status.len() } else { 0 };
        Selection { queued, len: len.next_multiple_of(HEADER), is_all }
    }

    /// `out` has the selection's length.
    pub(super) fn write(&self, selection: Selection, mut out: &mut [u8]) {
        self.queued.iter().take(selection.queued).for_each(|record| out.put_slice(record));
        if selection.is_all {
            out.put_slice(&self.status);
        }
        out.fill(0);
    }

    pub(super) fn on_sent(&mut self, selection: Selection) {
        self.queued.drain(..selection.queued);
    }

    pub(super) fn on_received(&mut self, bytes: &[u8]) {
        self.received.extend_from_slice(bytes);
    }
}
