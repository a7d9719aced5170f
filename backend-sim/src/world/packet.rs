//! What travels between endpoints. One packet is one whole operation.

use std::net::SocketAddr;

use evfab_api::RawError;
use evfab_api::provider::{OpId, RemoteAddress};

use super::rdm::RdmPacket;
use super::state::EndpointId;
use crate::dma::{Spans, prefetch};

/// What every packet costs on a link besides its payload.
pub(super) const HEADER_BYTES: usize = 64;

pub(super) enum Payload {
    /// The sender's own memory, valid while its endpoint is open and the operation unanswered.
    Lent(Spans),
    Copied(Vec<u8>),
}

impl Payload {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Lent(spans) => spans.len(),
            Self::Copied(bytes) => bytes.len(),
        }
    }
}

/// Vectors for copies to come, so that a steady stream allocates nothing.
#[derive(Default)]
pub(super) struct Spares {
    all: Vec<Vec<u8>>,
    bytes: usize,
}

impl Spares {
    const MAX_BYTES: usize = 32 << 20;

    pub(super) fn take(&mut self) -> Vec<u8> {
        let spare = self.all.pop().unwrap_or_default();
        self.bytes -= spare.capacity();
        if let Some(later) = self.all.iter().nth_back(4) {
            prefetch(later.as_ptr(), 64);
        }
        spare
    }

    pub(super) fn give_back(&mut self, spare: Vec<u8>) {
        if spare.capacity() > 0 && self.bytes + spare.capacity() <= Self::MAX_BYTES {
            self.bytes += spare.capacity();
            self.all.push(spare);
        }
    }
}

pub(super) struct Connecting {
    pub(super) target: SocketAddr,
    pub(super) source: SocketAddr,
    pub(super) data: Vec<u8>,
}

pub(super) struct Write {
    pub(super) data: Spans,
    pub(super) target: RemoteAddress,
    pub(super) notification: Option<u32>,
    pub(super) op: OpId,
    /// Where it goes, once the key was checked and the first half copied.
    pub(super) begun: Option<Spans>,
}

pub(super) enum Body {
    Request(Box<Connecting>),
    Accept(Vec<u8>),
    /// The connecting side has seen the `Accept`.
    Ready,
    Reject(RawError, Vec<u8>),
    /// The operation is `None` if the sender waits for no answer.
    Message(Payload, Option<OpId>),
    Write(Box<Write>),
    Read(Box<Spans>, RemoteAddress, OpId),
    Fence(OpId),
    /// The answer to a message, which never waits behind anything.
    Receipt(OpId),
    /// The answer to a write or a fence.
    Done(OpId),
    ReadData(Box<Spans>, Vec<u8>, OpId),
    /// A queue pair's answer to something that it cannot do.
    Refusal(Option<OpId>, RawError),
    /// An orderly end: FIN, or a disconnect request.
    Disconnect,
    /// A socket's end that throws away what waits.
    Reset,
    /// All that travels on `sim:rdm`, between hosts and not between endpoints.
    Rdm(Box<RdmPacket>),
}

impl Body {
    pub(super) fn payload_len(&self) -> usize {
        match self {
            Self::Message(payload, _) => payload.len(),
            Self::Write(write) => write.data.len(),
            Self::ReadData(_, bytes, _) => bytes.len(),
            Self::Rdm(packet) => packet.payload_len(),
            _ => 0,
        }
    }

    /// Whether it is the destination, and not the sender, that times out if it is lost.
    pub(super) fn is_answer(&self) -> bool {
        matches!(self, Self::Receipt(_) | Self::Done(_) | Self::ReadData(..) | Self::Refusal(..))
    }

    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Request(_) => "request",
            Self::Accept(_) => "accept",
            Self::Ready => "ready",
            Self::Reject(..) => "reject",
            Self::Message(..) => "message",
            Self::Write(_) => "write",
            Self::Read(..) => "read",
            Self::Fence(_) => "fence",
            Self::Receipt(_) | Self::Done(_) => "acknowledgement",
            Self::ReadData(..) => "read data",
            Self::Refusal(..) => "refusal",
            Self::Disconnect => "disconnect",
            Self::Reset => "reset",
            Self::Rdm(packet) => packet.name(),
        }
    }
}

/// One end of a connection, which need not exist any more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct End {
    pub(super) host: u32,
    pub(super) endpoint: EndpointId,
}

impl End {
    pub(super) fn new(host: usize, endpoint: EndpointId) -> Self {
        Self { host: host as u32, endpoint }
    }

    pub(super) fn host(self) -> usize {
        self.host as usize
    }
}

pub(super) struct Packet {
    pub(super) from: End,
    pub(super) to: End,
    pub(super) body: Body,
}
