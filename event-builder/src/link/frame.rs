//! The link's wire format: every message on the channel is one frame.

use bytes::{Buf, BufMut};

use super::Violation;

/// A few bytes of an application's state that ride on every frame, and so reach the peer even
/// while messages are stalled. The peer sees the latest.
pub type Note = [u8; 32];

/// The bytes before a frame's payload.
pub(super) const HEADER: usize = 64;
/// The bytes before each message in a batch.
pub(crate) const PREFIX: usize = 4;
const MAGIC: [u8; 4] = *b"evLK";
pub(super) const VERSION: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// The first frame. Its `value` is the sender's [`Terms`].
    Hello = 1,
    /// Only credits and the note; also the heartbeat.
    Update,
    /// One message, with its tag as `value`.
    Message,
    /// Small messages, each after its length.
    Batch,
    /// The sender has no more messages.
    Finish,
    /// The sender has had every message up to the `Finish`.
    Confirm,
}

impl Kind {
    const ALL: [Self; 6] =
        [Self::Hello, Self::Update, Self::Message, Self::Batch, Self::Finish, Self::Confirm];

    pub(super) fn takes_credit(self) -> bool {
        matches!(self, Self::Message | Self::Batch)
    }
}

/// What each side tells the other in its `Hello`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Terms {
    pub(super) message_size: u32,
    /// How often it wants to hear from the other side.
    pub(super) heartbeat_micros: u32,
}

impl Terms {
    pub(super) fn pack(self) -> u64 {
        u64::from(self.heartbeat_micros) << 32 | u64::from(self.message_size)
    }

    pub(super) fn unpack(value: u64) -> Self {
        Self { message_size: value as u32, heartbeat_micros: (value >> 32) as u32 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub(super) kind: Kind,
    pub(super) records_len: u16,
    pub(super) payload_len: u32,
    /// Counts all frames, and wraps.
    pub(super) sequence: u32,
    /// How many frames that take credit the other side may have sent in all.
    pub(super) granted: u64,
    pub(super) value: u64,
    pub(super) note: Note,
}

impl Header {
    pub(super) fn write(&self, out: &mut impl BufMut) {
        out.put_slice(&MAGIC);
        out.put_slice(&[VERSION, self.kind as u8]);
        out.put_u16_le(self.records_len);
        out.put_u32_le(self.payload_len);
        out.put_u32_le(self.sequence);
        out.put_u64_le(self.granted);
        out.put_u64_le(self.value);
        out.put_slice(&self.note);
    }

    /// Checks a whole frame, the lengths inside a batch included.
    pub(super) fn parse(frame: &[u8], has_records: bool) -> Result<Self, Violation> {
        let rest = frame.strip_prefix(&MAGIC).ok_or(Violation::NotALink)?;
        if let Some(&version) = rest.first().filter(|version| **version != VERSION) {
            return Err(Violation::Version(version));
        }
        let (header, body) = frame.split_at_checked(HEADER).ok_or(Violation::Length)?;
        let kind = Kind::ALL.into_iter().find(|kind| *kind as u8 == header[5]);
        let mut fields = &header[6..];
        let header = Self {
            kind: kind.ok_or(Violation::Kind(header[5]))?,
            records_len: fields.get_u16_le() * u16::from(has_records),
            payload_len: fields.get_u32_le(),
            sequence: fields.get_u32_le(),
            granted: fields.get_u64_le(),
            value: fields.get_u64_le(),
            note: fields.try_into().map_err(|_| Violation::Length)?,
        };
        let payload = body.get(header.records_len.into()..).ok_or(Violation::Length)?;
        let well_formed = match header.kind {
            Kind::Message => true,
            Kind::Batch => is_whole_batch(payload),
            _ => payload.is_empty(),
        };
        if !well_formed || header.payload_len as usize != payload.len() {
            return Err(Violation::Length);
        }
        Ok(header)
    }
}

/// The first message of a batch, and the rest of the batch.
#[inline]
pub(super) fn split_batch(batch: &[u8]) -> Option<(&[u8], &[u8])> {
    let (prefix, rest) = batch.split_first_chunk::<PREFIX>()?;
    rest.split_at_checked(u32::from_le_bytes(*prefix) as usize)
}

fn is_whole_batch(mut batch: &[u8]) -> bool {
    while let Some((_, rest)) = split_batch(batch) {
        batch = rest;
    }
    batch.is_empty()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{damage, seeded};

    fn batch_frame(messages: &[Vec<u8>]) -> (Header, Vec<u8>) {
        let payload_len = messages.iter().map(|message| (PREFIX + message.len()) as u32).sum();
        let header = Header {
            kind: Kind::Batch,
            records_len: 0,
            payload_len,
            sequence: 7,
            granted: 9,
            value: 11,
            note: [3; 32],
        };
        let mut frame = Vec::new();
        header.write(&mut frame);
        for message in messages {
            frame.put_u32_le(message.len() as u32);
            frame.put_slice(message);
        }
        (header, frame)
    }

    fn batches() -> impl Strategy<Value = Vec<Vec<u8>>> {
        prop::collection::vec(prop::collection::vec(any::<u8>(), 0..20), 0..6)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_frame_round_trips(messages in batches()) {
            let (header, frame) = batch_frame(&messages);
            prop_assert_eq!(Header::parse(&frame, false), Ok(header));
        }

        #[test]
        fn a_damaged_frame_is_refused_or_accounts_for_every_byte(
            frame in damage(batches().prop_map(|messages| batch_frame(&messages).1))
        ) {
            if let Ok(header) = Header::parse(&frame, false) {
                prop_assert_eq!(HEADER + header.payload_len as usize, frame.len());
                let mut at = HEADER;
                while header.kind == Kind::Batch && at != frame.len() {
                    at += PREFIX + (&frame[at..]).get_u32_le() as usize;
                    prop_assert!(at <= frame.len());
                }
            }
        }
    }
}
