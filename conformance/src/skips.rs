//! The only skips that a strict run allows.

use evfab_api::Capabilities;

pub(crate) struct KnownGap {
    backend: &'static str,
    /// The first libfabric that is known not to have the gap.
    closed_in: Option<(u32, u32)>,
    capability: Capabilities,
    pub(crate) evidence: &'static str,
}

const TCP_EMPTY_REJECT: &str =
    "tcp reports it as err 111 with prov_errno 0 and no data, just like a port with no listener";

const KNOWN_GAPS: &[KnownGap] = &[
    KnownGap {
        backend: "tcp",
        closed_in: None,
        capability: Capabilities::EMPTY_REJECT,
        evidence: TCP_EMPTY_REJECT,
    },
    KnownGap {
        backend: "sim:tcp",
        closed_in: None,
        capability: Capabilities::EMPTY_REJECT,
        evidence: TCP_EMPTY_REJECT,
    },
    KnownGap {
        backend: "tcp",
        closed_in: Some((1, 17)),
        capability: Capabilities::REJECT_DATA,
        evidence: "in 1.15, tcpx_ep_disable takes no error data, so the entry comes without it",
    },
    KnownGap {
        backend: "sockets",
        closed_in: None,
        capability: Capabilities::BACK_PRESSURE,
        evidence: "sockets acknowledges every message and buffers it without bound (sock_rx_new_buffered_entry)",
    },
    KnownGap {
        backend: "sockets",
        closed_in: None,
        capability: Capabilities::FINAL_DEREGISTRATION,
        evidence: "sockets checks a key once, and may use one TCP connection for each direction, so no fence follows a peer's write (sock_pe_process_rx_conn_msg)",
    },
];

pub(crate) fn known_gap(
    backend: &str,
    version: Option<(u32, u32)>,
    missing: Capabilities,
) -> Option<&'static KnownGap> {
    KNOWN_GAPS.iter().find(|gap| {
        let still_open =
            gap.closed_in.is_none_or(|fixed| version.is_some_and(|version| version < fixed));
        gap.backend == backend && gap.capability.contains(missing) && still_open
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_holds_for_its_provider_and_versions_only() {
        assert!(known_gap("tcp", Some((1, 15)), Capabilities::REJECT_DATA).is_some());
        assert!(known_gap("tcp", Some((1, 17)), Capabilities::REJECT_DATA).is_none());
        assert!(known_gap("verbs", Some((1, 15)), Capabilities::REJECT_DATA).is_none());
        assert!(known_gap("sockets", Some((1, 17)), Capabilities::RMA).is_none());
    }
}
