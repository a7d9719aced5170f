//! What nodes tell each other in their links' notes.

use bytes::{Buf, BufMut};

use crate::fragment::EVENT_ID_LIMIT;
use crate::link::Note;

/// The version of the fragment format, of the notes, and of the rules that rest on them.
pub(super) const PROTOCOL_VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    /// It does not know yet where the run stands.
    #[default]
    Joining,
    /// It started the run at block 0, with all others.
    Founder,
    /// It joined a run that was under way.
    Latecomer,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Status {
    /// Its readout sends no block below this any more.
    pub(super) position: u64,
    /// Its builder has closed all blocks below this.
    pub(super) floor: u64,
    /// Once it is stopping: the event after the last that it had read by then.
    pub(super) horizon: u64,
    pub(super) blocks_packed: u32,
    pub(super) stage: Stage,
    /// Its readout waits for builders, and not for its source.
    pub(super) is_held: bool,
    pub(super) is_stopping: bool,
    /// Its readout has sent its last block.
    pub(super) has_ended: bool,
}

impl Status {
    pub(super) fn to_note(self) -> Note {
        let mut note = Note::default();
        let mut out = &mut note[..];
        out.put_u64_le(self.position);
        out.put_u64_le(self.floor);
        out.put_u64_le(self.horizon);
        out.put_u32_le(self.blocks_packed);
        out.put_u8(self.stage as u8);
        out.put_slice(&[self.is_held, self.is_stopping, self.has_ended].map(u8::from));
        note
    }

    pub(super) fn from_note(note: &Note) -> Self {
        let mut fields = &note[..];
        Self {
            position: fields.get_u64_le().min(EVENT_ID_LIMIT),
            floor: fields.get_u64_le().min(EVENT_ID_LIMIT),
            horizon: fields.get_u64_le().min(EVENT_ID_LIMIT),
            blocks_packed: fields.get_u32_le(),
            stage: match fields.get_u8() {
                0 => Stage::Joining,
                1 => Stage::Founder,
                _ => Stage::Latecomer,
            },
            is_held: fields.get_u8() != 0,
            is_stopping: fields.get_u8() != 0,
            has_ended: fields.get_u8() != 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_of_version_1_has_fixed_bytes() {
        let status = Status {
            position: 1,
            floor: 2,
            horizon: 3,
            blocks_packed: 4,
            stage: Stage::Latecomer,
            is_held: true,
            is_stopping: false,
            has_ended: true,
        };
        let note =
            b"\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x04\0\0\0\x02\x01\0\x01";
        assert_eq!((&status.to_note(), Status::from_note(note)), (note, status));
    }
}
