//! How the providers with connected endpoints differ.

use evfab_api::Capabilities;
use evfab_api::provider::{Dialect, Quirks};

use super::Version;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Tcp,
    Sockets,
    Verbs,
    /// A provider that evfab has not met, taken at the manual's word.
    Other,
}

impl Family {
    /// Older versions set aside each endpoint's whole receive queue in the completion queue.
    pub(crate) const VERBS_STOPS_RESERVING: Version = (1, 19);
    /// Older versions block in `fi_endpoint` until they have found the peer.
    const VERBS_STOPS_BLOCKING: Version = (1, 21);

    pub(crate) fn dialect(self) -> Dialect {
        match self {
            Self::Tcp | Self::Other => Dialect::Tcp,
            Self::Sockets => Dialect::Sockets,
            Self::Verbs => Dialect::Verbs,
        }
    }

    pub(crate) fn quirks(self) -> Quirks {
        match self {
            Self::Tcp => Quirks::HEAD_OF_LINE_BLOCKING | Quirks::RMA_OUTLIVES_REGION,
            // Each direction may have a TCP connection of its own, and a fence takes only one.
            Self::Sockets => {
                Quirks::MESSAGES_OUTLIVE_SHUTDOWN
                    | Quirks::RMA_OUTLIVES_REGION
                    | Quirks::RMA_OUTLIVES_FENCE
            }
            Self::Verbs => Quirks::CLOSE_DROPS_COMPLETIONS,
            Self::Other => Quirks::RMA_OUTLIVES_REGION | Quirks::CLOSE_DROPS_COMPLETIONS,
        }
    }

    pub(crate) fn capabilities(self, version: Version) -> Capabilities {
        let mut capabilities = Capabilities::RMA;
        capabilities.set(Capabilities::BACK_PRESSURE, self != Self::Sockets);
        capabilities.set(Capabilities::REJECT_DATA, self != Self::Tcp || version >= (1, 17));
        capabilities.set(Capabilities::EMPTY_REJECT, matches!(self, Self::Sockets | Self::Verbs));
        capabilities
    }

    /// Where this holds, `fi_getinfo` must not look for the peer: from 2.2 it does so under a lock of
    /// the whole process, and every other connect would wait for a dead host.
    pub(crate) fn connects_without_blocking(self, version: Version) -> bool {
        self == Self::Tcp || self == Self::Verbs && version >= Self::VERBS_STOPS_BLOCKING
    }

    /// sockets has a descriptor only with its own progress thread, which spins a whole core for as
    /// long as one message waits for a receive.
    pub(crate) fn has_wait_fd(self) -> bool {
        self != Self::Sockets
    }

    /// sockets sends nothing outside a poll, so a message must not look sent before its completion.
    pub(crate) fn can_inject(self) -> bool {
        self != Self::Sockets
    }

    /// Whether a domain serves one device only.
    pub(crate) fn is_tied_to_device(self) -> bool {
        matches!(self, Self::Verbs | Self::Other)
    }
}
