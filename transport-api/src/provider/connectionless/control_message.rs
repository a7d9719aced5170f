//! What travels over a channel's TCP connection.
//!
//! A message is `evfR`, the version, the kind, the length of the body in two bytes, and the body.
//! Numbers are little-endian, and each run of bytes has its length in two bytes before it.

use super::frame::{Mark, read_words};

const MAGIC: &[u8; 4] = b"evfR";
/// Of the control messages and the frames. All earlier ones are spoken too.
pub(super) const VERSION: u8 = 2;
/// Bytes in the name of an endpoint or of a fabric. No provider's is longer.
pub const MAX_NAME: usize = 256;
const HEAD: usize = 8;
pub(super) const MAX_DATA: usize = 256;
const MAX_BODY: usize = 1024;

/// How to reach one end of a channel over the fabric.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Card {
    pub(super) mark: Mark,
    pub(super) name: Vec<u8>,
}

/// The sender sends no more frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Bye {
    /// Frames that it took.
    pub(super) consumed: u64,
    /// The frame whose RMA it found wrong.
    pub(super) refused: Option<u64>,
    /// Messages that it got in the latest series of tagged ones. Version 1 leaves this out.
    pub(super) delivered: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum ControlMessage {
    /// The connector opens with what it runs on.
    Request {
        fabric: String,
        data: Vec<u8>,
    },
    /// The acceptor runs on something else.
    Mismatch {
        fabric: String,
    },
    /// The listener closed before its application saw the request.
    Gone,
    Reject {
        data: Vec<u8>,
    },
    Accept {
        card: Card,
        data: Vec<u8>,
    },
    /// The connector has the acceptor in its address vector.
    Join {
        card: Card,
    },
    /// The fabric carried a frame each way.
    Ready {
        can_pull: bool,
    },
    Bye(Bye),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Garbled {
    NoMessage,
    OtherVersion(u8),
}

fn put_bytes(body: &mut Vec<u8>, bytes: &[u8]) {
    body.extend((bytes.len() as u16).to_le_bytes());
    body.extend(bytes);
}

fn put_card(body: &mut Vec<u8>, card: &Card) {
    body.extend(card.mark.0.to_le_bytes());
    put_bytes(body, &card.name);
}

struct Body<'a>(&'a [u8]);

impl Body<'_> {
    fn word(&mut self) -> Option<u64> {
        let word;
        ([word], self.0) = read_words(self.0)?;
        Some(word)
    }

    fn bytes(&mut self, most: usize) -> Option<Vec<u8>> {
        let (len, rest) = self.0.split_first_chunk()?;
        let bytes;
        (bytes, self.0) = rest.split_at_checked(u16::from_le_bytes(*len).into())?;
        (bytes.len() <= most).then(|| bytes.to_vec())
    }

    fn text(&mut self) -> Option<String> {
        String::from_utf8(self.bytes(MAX_NAME)?).ok()
    }

    fn card(&mut self) -> Option<Card> {
        Some(Card { mark: Mark(self.word()?), name: self.bytes(MAX_NAME)? })
    }

    fn message(mut self, kind: u8) -> Option<ControlMessage> {
        Some(match kind {
            0 => ControlMessage::Request { fabric: self.text()?, data: self.bytes(MAX_DATA)? },
            1 => ControlMessage::Mismatch { fabric: self.text()? },
            2 => ControlMessage::Gone,
            3 => ControlMessage::Reject { data: self.bytes(MAX_DATA)? },
            4 => ControlMessage::Accept { card: self.card()?, data: self.bytes(MAX_DATA)? },
            5 => ControlMessage::Join { card: self.card()? },
            6 => ControlMessage::Ready { can_pull: self.word()? != 0 },
            7 => ControlMessage::Bye(Bye {
                consumed: self.word()?,
                refused: self.word()?.checked_sub(1),
                delivered: self.word().unwrap_or(0),
            }),
            _ => return None,
        })
    }
}

impl ControlMessage {
    pub(super) fn to_bytes(&self, version: u8) -> Vec<u8> {
        let mut body = Vec::new();
        let kind = match self {
            Self::Request { fabric, data } => {
                put_bytes(&mut body, fabric.as_bytes());
                put_bytes(&mut body, data);
                0
            }
            Self::Mismatch { fabric } => {
                put_bytes(&mut body, fabric.as_bytes());
                1
            }
            Self::Gone => 2,
            Self::Reject { data } => {
                put_bytes(&mut body, data);
                3
            }
            Self::Accept { card, data } => {
                put_card(&mut body, card);
                put_bytes(&mut body, data);
                4
            }
            Self::Join { card } => {
                put_card(&mut body, card);
                5
            }
            Self::Ready { can_pull } => {
                body.extend(u64::from(*can_pull).to_le_bytes());
                6
            }
            Self::Bye(Bye { consumed, refused, delivered }) => {
                body.extend(consumed.to_le_bytes());
                body.extend(refused.map_or(0, |frame| frame + 1).to_le_bytes());
                if version >= 2 {
                    body.extend(delivered.to_le_bytes());
                }
                7
            }
        };
        let mut bytes = [&MAGIC[..], &[version, kind]].concat();
        put_bytes(&mut bytes, &body);
        bytes
    }

    /// Takes the first message out of `inbox`, with its version, if all of it is there.
    pub(super) fn take(inbox: &mut Vec<u8>) -> Result<Option<(Self, u8)>, Garbled> {
        if !MAGIC.starts_with(&inbox[..inbox.len().min(MAGIC.len())]) {
            return Err(Garbled::NoMessage);
        }
        let Some((&[.., version, kind, low, high], rest)) = inbox.split_first_chunk::<HEAD>()
        else {
            return Ok(None);
        };
        let len = usize::from(u16::from_le_bytes([low, high]));
        if !(1..=VERSION).contains(&version) {
            return Err(Garbled::OtherVersion(version));
        }
        if len > MAX_BODY {
            return Err(Garbled::NoMessage);
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        let message = Body(body).message(kind).ok_or(Garbled::NoMessage)?;
        inbox.drain(..HEAD + len);
        Ok(Some((message, version)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_read_back_however_they_are_cut() {
        let card = Card { mark: Mark(7), name: vec![1; MAX_NAME] };
        let sent = [
            ControlMessage::Request { fabric: "shm".into(), data: vec![2; MAX_DATA] },
            ControlMessage::Mismatch { fabric: "tcp".into() },
            ControlMessage::Gone,
            ControlMessage::Reject { data: Vec::new() },
            ControlMessage::Accept { card: card.clone(), data: vec![3; MAX_DATA] },
            ControlMessage::Join { card },
            ControlMessage::Ready { can_pull: true },
            ControlMessage::Bye(Bye { consumed: 9, refused: Some(0), delivered: 5 }),
            ControlMessage::Bye(Bye { consumed: 0, refused: None, delivered: 0 }),
        ];
        let (mut inbox, mut read) = (Vec::new(), Vec::new());
        for byte in sent.iter().flat_map(|message| message.to_bytes(VERSION)) {
            inbox.push(byte);
            read.extend(ControlMessage::take(&mut inbox).unwrap());
        }
        assert_eq!(read, sent.map(|message| (message, VERSION)));
    }

    #[test]
    fn messages_of_version_1_have_fixed_bytes() {
        let (card, data) = (Card { mark: Mark(7), name: b"n".into() }, b"d".to_vec());
        for (message, tail) in [
            (
                ControlMessage::Request { fabric: "f".into(), data: data.clone() },
                "\0\x06\0\x01\0f\x01\0d",
            ),
            (ControlMessage::Mismatch { fabric: "f".into() }, "\x01\x03\0\x01\0f"),
            (ControlMessage::Reject { data: data.clone() }, "\x03\x03\0\x01\0d"),
            (ControlMessage::Join { card: card.clone() }, "\x05\x0b\0\x07\0\0\0\0\0\0\0\x01\0n"),
            (ControlMessage::Accept { card, data }, "\x04\x0e\0\x07\0\0\0\0\0\0\0\x01\0n\x01\0d"),
            (ControlMessage::Ready { can_pull: true }, "\x06\x08\0\x01\0\0\0\0\0\0\0"),
            (
                ControlMessage::Bye(Bye { consumed: 9, refused: Some(1), delivered: 0 }),
                "\x07\x10\0\x09\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0",
            ),
        ] {
            assert_eq!(message.to_bytes(1), [b"evfR\x01", tail.as_bytes()].concat());
        }
    }

    #[test]
    fn what_is_no_message_is_refused_at_once() {
        let take = |bytes: &[u8]| ControlMessage::take(&mut bytes.to_vec());
        assert_eq!(take(b"G"), Err(Garbled::NoMessage));
        assert_eq!(take(b"evfR\x03\x00\x00\x00"), Err(Garbled::OtherVersion(3)));
        assert_eq!(take(b"evfR\x01\x00\xff\xff"), Err(Garbled::NoMessage));
        assert_eq!(take(b"evfR\x01\x03\x02\x00\x01\x00"), Err(Garbled::NoMessage));
        assert_eq!(take(b"evfR\x01\x02\x00\x00"), Ok(Some((ControlMessage::Gone, 1))));
    }
}
