//! What can go wrong, and when.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use evfab_api::{RawError, Time};

/// Something that a node does again and again, and that a fault can hit the nth time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FaultPoint {
    Resolve,
    Connect,
    Accept,
    Handshake,
    Registration,
    Post,
    Completion,
}

impl FaultPoint {
    pub(crate) const COUNT: usize = Self::Completion as usize + 1;
}

macro_rules! kinds {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $point:expr, $keys:expr;)*) => {
        /// A kind of [`Fault`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum FaultKind {
            $($(#[$doc])* $variant,)*
        }

        impl FaultKind {
            /// Every kind.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The name in a plan.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// `None` for the kinds that happen at a time, whatever the node does.
            pub(crate) const fn point(self) -> Option<FaultPoint> {
                match self {
                    $(Self::$variant => $point,)*
                }
            }

            /// The settings that it has in a plan, besides its node and its moment.
            pub(crate) const fn settings(self) -> &'static [&'static str] {
                match self {
                    $(Self::$variant => $keys,)*
                }
            }
        }
    };
}

kinds! {
    /// Looking up a host name fails.
    ResolveError = "resolve-error", Some(FaultPoint::Resolve), &[];
    /// An attempt to connect ends in an EQ error before its request leaves.
    ConnectError = "connect-error", Some(FaultPoint::Connect), &["err", "prov_errno", "data"];
    /// An accepted endpoint gets an EQ error before its answer leaves.
    AcceptError = "accept-error", Some(FaultPoint::Accept), &["err", "prov_errno"];
    /// The last step of a handshake, on either side, gives an EQ error in place of "connected".
    HandshakeError = "handshake-error", Some(FaultPoint::Handshake), &["err", "prov_errno", "data"];
    /// The node's listener on the lowest port gets an EQ error.
    ListenerError = "listener-error", None, &["err", "prov_errno"];
    /// A connected channel gets an EQ error.
    ChannelError = "channel-error", None, &["peer", "err", "prov_errno"];
    /// A completion becomes a CQ error, and its endpoint fails.
    CompletionError = "completion-error", Some(FaultPoint::Completion), &["err", "prov_errno"];
    /// A registration fails.
    RegistrationError = "registration-error", Some(FaultPoint::Registration), &["cause"];
    /// A burst of posts is answered with `EAGAIN`.
    Busy = "busy", Some(FaultPoint::Post), &["count"];
    /// A completion shows up late, and others overtake it.
    LateCompletion = "late-completion", Some(FaultPoint::Completion), &["delay"];
    /// The node's packets and wake-ups are delayed.
    SlowNode = "slow-node", None, &["for", "delay"];
    /// Nothing passes between the node and a peer, or all peers, and nobody is told.
    Partition = "partition", None, &["peer", "for"];
    /// Like a partition, for what the node sends only.
    OneWayPartition = "one-way-partition", None, &["peer", "for"];
    /// The node's processes are killed, and its peers are told. It restarts when the fault ends.
    Crash = "crash", None, &["for"];
    /// Like a crash, but the node goes silent and nobody is told.
    PowerLoss = "power-loss", None, &["for"];
}

impl fmt::Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Why an injected registration fault says that it failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RegistrationCause {
    /// The memlock limit is reached.
    #[default]
    Memlock,
    /// The memory is a device mapping that cannot be pinned.
    Device,
    /// The range has a hole.
    Unmapped,
    /// A page is protected.
    Protected,
    /// The device has no room for another region.
    Regions,
}

impl RegistrationCause {
    pub(crate) const NAMES: [(Self, &str); 5] = [
        (Self::Memlock, "memlock"),
        (Self::Device, "device"),
        (Self::Unmapped, "unmapped"),
        (Self::Protected, "protected"),
        (Self::Regions, "regions"),
    ];
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Trigger {
    At(Time),
    Nth(u64),
    Addresses(Range<usize>),
}

/// One fault on one node, for [`Simulation::inject`](crate::Simulation::inject).
///
/// Without [`at`](Self::at) or [`nth`](Self::nth) it strikes at its first chance. Settings that
/// its kind does not have are ignored. It displays as a line of a [`Plan`](crate::Plan).
///
/// ```
/// use std::time::Duration;
/// use evfab_sim::{Fault, FaultKind};
///
/// let third = Fault::new(FaultKind::RegistrationError, "node2").nth(3);
/// assert_eq!(third.to_string(), "registration-error node=node2 nth=3 cause=memlock");
/// let crash = Fault::new(FaultKind::Crash, "node1").at(Duration::from_millis(5));
/// assert_eq!(crash.to_string(), "crash node=node1 at=5ms");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub(crate) kind: FaultKind,
    pub(crate) node: String,
    pub(crate) trigger: Trigger,
    pub(crate) peer: Option<String>,
    pub(crate) duration: Option<Duration>,
    pub(crate) delay: Duration,
    pub(crate) count: u64,
    pub(crate) raw: Option<RawError>,
    pub(crate) data: Vec<u8>,
    pub(crate) cause: RegistrationCause,
}

impl Fault {
    /// A fault on the node of this name.
    pub fn new(kind: FaultKind, node: impl Into<String>) -> Self {
        Self {
            kind,
            node: node.into(),
            trigger: Trigger::At(Time::ZERO),
            peer: None,
            duration: None,
            delay: Duration::from_millis(1),
            count: 1,
            raw: None,
            data: Vec::new(),
            cause: RegistrationCause::default(),
        }
    }

    /// Its kind.
    pub fn kind(&self) -> FaultKind {
        self.kind
    }

    /// The name of its node.
    pub fn node(&self) -> &str {
        &self.node
    }

    /// How long it lasts, if it was given [an end](Self::lasting).
    pub fn duration(&self) -> Option<Duration> {
        self.duration
    }

    /// Strikes this long after the simulation's start, or at the first chance from then on.
    #[must_use]
    pub fn at(self, time: Duration) -> Self {
        Self { trigger: Trigger::At(Time::ZERO + time), ..self }
    }

    /// Strikes the node's `nth` lookup, connect, accept, handshake, registration, post or
    /// completion, counted from 1 over the whole run. Other kinds have nothing to count.
    #[must_use]
    pub fn nth(self, nth: u64) -> Self {
        if self.kind.point().is_none() {
            return self;
        }
        Self { trigger: Trigger::Nth(nth.max(1)), ..self }
    }

    /// Makes a registration fault strike every registration that overlaps these addresses.
    #[must_use]
    pub fn addresses(self, addresses: Range<usize>) -> Self {
        if self.kind != FaultKind::RegistrationError {
            return self;
        }
        Self { trigger: Trigger::Addresses(addresses), ..self }
    }

    /// Limits a partition or a channel error to this peer.
    #[must_use]
    pub fn peer(self, peer: impl Into<String>) -> Self {
        Self { peer: Some(peer.into()), ..self }
    }

    /// Ends a partition, slowness, crash or power loss after this long. The default is never.
    #[must_use]
    pub fn lasting(self, duration: Duration) -> Self {
        Self { duration: Some(duration), ..self }
    }

    /// Sets the delay of a late completion or a slow node. The default is 1 ms.
    #[must_use]
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Sets how many posts a burst of `EAGAIN` refuses: at least 1, which is the default.
    #[must_use]
    pub fn count(self, count: u64) -> Self {
        Self { count: count.max(1), ..self }
    }

    /// Sets the numbers of an EQ or CQ error. The default is typical of the profile.
    #[must_use]
    pub fn error(self, err: i32, prov_errno: i32) -> Self {
        Self { raw: Some(RawError::new(err, prov_errno)), ..self }
    }

    /// Sets the data of an EQ error while connecting, as a rejection has.
    #[must_use]
    pub fn data(self, data: impl Into<Vec<u8>>) -> Self {
        Self { data: data.into(), ..self }
    }

    /// Sets why a registration fails.
    #[must_use]
    pub fn cause(self, cause: RegistrationCause) -> Self {
        Self { cause, ..self }
    }
}
