//! What travels over the fabric. Its version is agreed in the [control messages](super::control_message).
//!
//! A frame is a header and a body. Numbers are little-endian.

use crate::provider::RemoteAddress;

/// Names one end of a channel: its index, and 48 random bits that no earlier channel had, be it
/// of this process or of one that had the same address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Mark(pub(super) u64);

impl Mark {
    pub(super) const INDICES: usize = 1 << 16;

    pub(super) fn new(index: usize, random: u64) -> Self {
        Self(random << 16 | index as u64)
    }

    /// Of the channel that a frame is for.
    #[inline]
    pub(super) fn of(frame: &[u8]) -> Option<Self> {
        read_words(frame).map(|([mark], _)| Self(mark))
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        usize::from(self.0 as u16)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Kind {
    /// A piece of a message. The first one uses up a credit.
    Message,
    /// A whole message, as a list of ranges to read from the sender's process.
    Pull,
    /// A [`Reach`], and a piece of the data.
    Write,
    /// A [`Reach`].
    Read,
    /// A piece of the answer to the oldest read.
    Data,
    /// Nothing but the wish for an acknowledgement.
    Fence,
    /// Only the header's counts.
    Ack,
    /// The acceptor's test of the fabric, with its lease.
    Probe,
    /// The answer to that, with the connector's lease.
    Echo,
    /// From version 2, like all below: whole messages, each after its length in two bytes.
    Messages,
    /// The wish for a `Fence`, which shows whether the last frames were lost.
    Check,
    /// Begins a series of tagged messages, with the name of the sender's endpoint.
    Ask,
    /// The number of the series, and the name of the receiver's endpoint.
    Offer,
    /// How many messages of the series arrived, and the capacities of new receives in four bytes each.
    Grant,
    /// The sender has taken its sends back.
    Stop,
    /// Ends the series, with how many of its messages arrived.
    Stopped,
}

impl Kind {
    const ALL: [Self; 16] = [
        Self::Message,
        Self::Pull,
        Self::Write,
        Self::Read,
        Self::Data,
        Self::Fence,
        Self::Ack,
        Self::Probe,
        Self::Echo,
        Self::Messages,
        Self::Check,
        Self::Ask,
        Self::Offer,
        Self::Grant,
        Self::Stop,
        Self::Stopped,
    ];

    /// Whether it has a sequence number.
    #[inline]
    pub(super) fn is_sequenced(self) -> bool {
        !matches!(self, Self::Ack | Self::Probe | Self::Echo | Self::Check)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    /// The receiver's.
    pub(super) mark: Mark,
    pub(super) kind: Kind,
    /// It ends its message, write or answer. In an echo: the connector can pull.
    pub(super) last: bool,
    /// This and the two counts below are the low bits of numbers that only grow.
    pub(super) sequence: u16,
    /// Frames that the sender has taken from the receiver.
    pub(super) consumed: u16,
    /// Receives that the sender has posted.
    pub(super) credits: u16,
}

impl Header {
    pub(super) const LEN: usize = 16;

    /// Returns the space for the body.
    #[inline]
    pub(super) fn write(self, frame: &mut [u8]) -> &mut [u8] {
        let rest = self.kind as u64
            | u64::from(self.last) << 8
            | u64::from(self.sequence) << 16
            | u64::from(self.consumed) << 32
            | u64::from(self.credits) << 48;
        write_words(frame, [self.mark.0, rest])
    }

    /// Returns the body too.
    #[inline]
    pub(super) fn read(frame: &[u8]) -> Option<(Self, &[u8])> {
        let ([mark, rest], body) = read_words(frame)?;
        let header = Self {
            mark: Mark(mark),
            kind: *Kind::ALL.get(usize::from(rest as u8))?,
            last: rest >> 8 & 1 != 0,
            sequence: (rest >> 16) as u16,
            consumed: (rest >> 32) as u16,
            credits: (rest >> 48) as u16,
        };
        Some((header, body))
    }

    /// Like `read`, for the last frame of a message with this sequence number and for no other.
    #[inline(always)]
    pub(super) fn read_whole_message(frame: &[u8], sequence: u16) -> Option<(Self, &[u8])> {
        let ([_, rest], _) = read_words(frame)?;
        let wanted = Kind::Message as u32 | 1 << 8 | u32::from(sequence) << 16;
        if rest as u32 == wanted { Self::read(frame) } else { None }
    }
}

/// The part of an RMA that is still to come, which the target checks as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Reach {
    pub(super) place: RemoteAddress,
    pub(super) len: u64,
    pub(super) notification: Option<u32>,
}

impl Reach {
    pub(super) const LEN: usize = 32;

    pub(super) fn write(self, body: &mut [u8]) -> &mut [u8] {
        let notification = self.notification.map_or(0, |value| 1 << 32 | u64::from(value));
        write_words(body, [self.place.key, self.place.address, self.len, notification])
    }

    pub(super) fn read(body: &[u8]) -> Option<(Self, &[u8])> {
        let ([key, address, len, notification], data) = read_words(body)?;
        let notification = (notification >> 32 != 0).then_some(notification as u32);
        Some((Self { place: RemoteAddress::new(key, address), len, notification }, data))
    }

    /// What is left after `len` bytes.
    pub(super) fn after(mut self, len: usize) -> Self {
        self.place.address = self.place.address.wrapping_add(len as u64);
        self.len -= len as u64;
        self
    }
}

/// Returns the space after them.
#[inline]
pub(super) fn write_words<const N: usize>(space: &mut [u8], words: [u64; N]) -> &mut [u8] {
    let (head, rest) = space.split_at_mut(N * 8);
    for (place, word) in head.as_chunks_mut().0.iter_mut().zip(words) {
        *place = word.to_le_bytes();
    }
    rest
}

/// Returns the bytes after them too.
#[inline]
pub(super) fn read_words<const N: usize>(bytes: &[u8]) -> Option<([u64; N], &[u8])> {
    let (head, rest) = bytes.split_at_checked(N * 8)?;
    let words = head.as_chunks().0;
    Some((std::array::from_fn(|index| u64::from_le_bytes(words[index])), rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_has_the_documented_bytes() {
        let header = Header {
            mark: Mark::new(0x0201, 0x0807_0605_0403),
            kind: Kind::Write,
            last: true,
            sequence: 0x0b0a,
            consumed: 0x0d0c,
            credits: 0x0f0e,
        };
        let mut frame = [9; 17];
        header.write(&mut frame);
        assert_eq!(frame, [1, 2, 3, 4, 5, 6, 7, 8, 2, 1, 10, 11, 12, 13, 14, 15, 9]);
        assert_eq!(Header::read(&frame), Some((header, &[9][..])));
        assert_eq!(Header::read(&frame[..15]), None);
    }
}
