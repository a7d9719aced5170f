//! What evfab knows of each provider that libfabric does not say.

use evfab_api::Capabilities;
use evfab_api::provider::{Dialect, Quirks};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    Tcp,
    Sockets,
    Verbs,
    /// A provider that evfab has not met, taken at the manual's word.
    Other,
}

impl Family {
    pub(super) fn of(provider: &str) -> Self {
        match provider {
            "tcp" | "net" => Self::Tcp,
            "sockets" => Self::Sockets,
            "verbs" => Self::Verbs,
            _ => Self::Other,
        }
    }

    pub(super) fn dialect(self) -> Dialect {
        match self {
            Self::Tcp | Self::Other => Dialect::Tcp,
            Self::Sockets => Dialect::Sockets,
            Self::Verbs => Dialect::Verbs,
        }
    }

    pub(super) fn quirks(self) -> Quirks {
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

    pub(super) fn capabilities(self, version: (u32, u32)) -> Capabilities {
        let mut capabilities = Capabilities::RMA;
        capabilities.set(Capabilities::BACK_PRESSURE, self != Self::Sockets);
        capabilities.set(Capabilities::REJECT_DATA, self != Self::Tcp || version >= (1, 17));
        capabilities.set(Capabilities::EMPTY_REJECT, matches!(self, Self::Sockets | Self::Verbs));
        capabilities
    }

    /// sockets has a descriptor only with its own progress thread, which spins a whole core for as
    /// long as one message waits for a receive.
    pub(super) fn has_wait_fd(self) -> bool {
        self != Self::Sockets
    }

    /// sockets sends nothing outside a poll, so a message must not look sent before its completion.
    pub(super) fn can_inject(self) -> bool {
        self != Self::Sockets
    }

    /// Whether a domain serves one device only.
    pub(super) fn is_tied_to_device(self) -> bool {
        matches!(self, Self::Verbs | Self::Other)
    }
}
