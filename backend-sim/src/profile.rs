//! Which real provider the simulator behaves like.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use evfab_api::provider::{Dialect, Quirks, errno};
use evfab_api::{Capabilities, RawError, TransportInfo};

/// What the engine may have in a send queue beyond its depth: injected messages and a fence.
const SEND_QUEUE_SPARE: usize = 33;

/// The provider whose limits, error numbers and quirks a simulation has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Profile {
    /// `sim`: the lower of each limit and the harsher of each quirk, with the numbers of verbs.
    #[default]
    Strict,
    /// `sim:verbs`: libfabric's verbs provider.
    Verbs,
    /// `sim:tcp`: the tcp provider of libfabric 1.17.
    Tcp,
    /// `sim:rdm`: evfab's connectionless protocol, over a fabric as harsh as efa, cxi, shm and rxm
    /// together.
    Rdm,
}

impl Profile {
    /// Every profile.
    pub const ALL: &[Self] = &[Self::Strict, Self::Verbs, Self::Tcp, Self::Rdm];
    /// Those with connected endpoints.
    pub const CONNECTED: &[Self] = &[Self::Strict, Self::Verbs, Self::Tcp];

    /// The name as the command line spells it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Strict => "sim",
            Self::Verbs => "sim:verbs",
            Self::Tcp => "sim:tcp",
            Self::Rdm => "sim:rdm",
        }
    }

    pub(crate) fn is_connectionless(self) -> bool {
        self == Self::Rdm
    }

    /// Queue pairs: a send completes on receipt, a notification uses a receive, memory is pinned,
    /// and a disconnect overtakes messages that wait. Otherwise there are socket buffers.
    pub(crate) fn has_queue_pairs(self) -> bool {
        matches!(self, Self::Strict | Self::Verbs)
    }

    /// One byte stream that is read only inside the application's calls.
    pub(crate) fn reads_a_stream(self) -> bool {
        matches!(self, Self::Strict | Self::Tcp)
    }

    /// A receiver goes on after a message that was too long, as sockets and tcp from 1.22 do.
    pub(crate) fn outlives_truncation(self) -> bool {
        self == Self::Strict
    }

    /// What a disconnect flushes comes at the worst time that libfabric allows: once another
    /// endpoint has taken the closed one's place.
    pub(crate) fn flushes_late(self) -> bool {
        self == Self::Strict
    }

    /// The event queue can get ahead of the completion queue, as it does on an adapter that adds to
    /// both between a poll's two reads.
    pub(crate) fn lets_events_overtake(self) -> bool {
        self == Self::Strict
    }

    pub(crate) fn dialect(self) -> Dialect {
        match self {
            Self::Strict | Self::Verbs => Dialect::Verbs,
            Self::Tcp => Dialect::Tcp,
            Self::Rdm => Dialect::Connectionless,
        }
    }

    pub(crate) fn quirks(self) -> Quirks {
        let mut quirks = Quirks::empty();
        quirks.set(Quirks::HEAD_OF_LINE_BLOCKING, self.reads_a_stream());
        quirks.set(Quirks::RMA_OUTLIVES_REGION, self.reads_a_stream());
        quirks.set(Quirks::CLOSE_DROPS_COMPLETIONS, self.has_queue_pairs());
        quirks
    }

    pub(crate) fn queue_depth(self) -> usize {
        if self == Self::Verbs { 384 } else { 256 }
    }

    pub(crate) fn inject_size(self) -> usize {
        match self {
            Self::Strict | Self::Tcp => 128,
            Self::Verbs => 256,
            Self::Rdm => 0,
        }
    }

    /// How long a sender retransmits to a silent peer.
    pub(crate) fn retry_time(self) -> Duration {
        Duration::from_secs(if self.has_queue_pairs() { 4 } else { 900 })
    }

    /// `verbs` if the profile has its error numbers, and else `tcp`. Each is `err`, `prov_errno`.
    pub(crate) fn raw(self, verbs: (i32, i32), tcp: (i32, i32)) -> RawError {
        let (err, prov_errno) = if self.has_queue_pairs() { verbs } else { tcp };
        RawError::new(err, prov_errno)
    }

    /// The error of an operation that its endpoint's end took along.
    pub(crate) fn flushed(self) -> RawError {
        self.raw((errno::ECANCELED, 5), (errno::ECANCELED, 0))
    }

    pub(crate) fn info(self, ip: IpAddr, in_flight: usize) -> TransportInfo {
        let mut info = TransportInfo::new(self.name(), ip);
        info.capabilities = Capabilities::RMA
            | Capabilities::PROVIDER_WAKES
            | Capabilities::BACK_PRESSURE
            | Capabilities::REJECT_DATA;
        info.capabilities.set(Capabilities::EMPTY_REJECT, self.has_queue_pairs());
        let limits = &mut info.limits;
        limits.connect_data = if self.has_queue_pairs() { 55 } else { 256 };
        limits.inject_size = self.inject_size();
        limits.parts = crate::dma::MAX_SPANS;
        limits.send_depth = self.queue_depth() - SEND_QUEUE_SPARE;
        limits.receive_depth = self.queue_depth();
        limits.in_flight = in_flight;
        limits.channels = 1 << 16;
        info
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A name that is no [`Profile`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the simulator has no profile {0:?}; use one of {names}", names = Profile::ALL.iter().map(|profile| profile.name()).collect::<Vec<_>>().join(", "))]
pub struct UnknownProfile(String);

impl FromStr for Profile {
    type Err = UnknownProfile;

    fn from_str(text: &str) -> Result<Self, UnknownProfile> {
        let found = Self::ALL.iter().copied().find(|p| p.name().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| UnknownProfile(text.chars().take(64).collect()))
    }
}
