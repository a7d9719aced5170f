//! The providers, in the order of the default choice.

use super::{Addressing, Family, KnownProvider, Marking, Rdm, Variable, Version, Weakness, When};
use crate::TrafficClass;
use crate::adapters::AdapterKind;

const FIRST: Version = (0, 0);
const NEVER: Version = (u32::MAX, 0);

const RDM: Rdm = Rdm {
    frame_size: 16 << 10,
    packet_size: None,
    wakes: true,
    sizes_own_queue: false,
    frames_to_copy: None,
    zero_copy_from: FIRST,
    registers_buffers: false,
    peers: None,
    keeps_addresses: false,
    needs_event_queue: false,
    remote_only: false,
    trusts_datagrams: false,
};

const DEFAULTS: KnownProvider = KnownProvider {
    name: "",
    alias: None,
    fabric: "",
    automatic: true,
    family: None,
    addressing: Addressing::Native,
    api: (1, 15),
    rdm: RDM,
    marking: Marking::Unsupported,
    adapters: &[],
    setup: "Install a libfabric that was built with this provider",
    variables: &[],
    weaknesses: &[],
};

const NAPS: Weakness = Weakness {
    versions: FIRST..NEVER,
    finding: "cannot wake a sleeper, so an event can be 10 ms late",
    remedy: "Poll without sleeping where latency matters",
};

const ABORTS: Weakness = Weakness {
    versions: FIRST..NEVER,
    finding: "blocks while it connects to a peer, and aborts the process if the peer does not answer",
    remedy: "Where nodes may fail during a run, use verbs or tcp",
};

/// A descriptor that does not wake would hang a sleeper, so none is trusted until it was tested.
pub(super) static UNKNOWN: KnownProvider =
    KnownProvider { automatic: false, rdm: Rdm { wakes: false, ..RDM }, ..DEFAULTS };

/// A host with Slingshot or EFA may have a management port that speaks verbs, so they come first.
/// psm3 also runs over plain TCP, so it comes after tcp.
pub(super) static TABLE: [KnownProvider; 11] = [
    KnownProvider {
        name: "cxi",
        fabric: "HPE Slingshot",
        // It would otherwise map and unmap each buffer wherever the registration cache is off.
        rdm: Rdm {
            wakes: false,
            sizes_own_queue: true,
            registers_buffers: true,
            frames_to_copy: Some(1),
            ..RDM
        },
        marking: Marking::Labels(&[
            TrafficClass::BestEffort,
            TrafficClass::LowLatency,
            TrafficClass::DedicatedAccess,
            TrafficClass::BulkData,
        ]),
        adapters: &[AdapterKind::Slingshot],
        setup: "Use the site's libfabric (`module load libfabric`), and start the job so that it \
                gets a VNI",
        weaknesses: &[NAPS],
        ..DEFAULTS
    },
    KnownProvider {
        name: "efa",
        fabric: "AWS Elastic Fabric Adapter",
        // With an older API it guesses whether the device has RDMA, and aborts on a wrong guess.
        api: (1, 18),
        rdm: Rdm {
            packet_size: Some(8 << 10),
            frames_to_copy: Some(2),
            // Until then, closing an endpoint waits without a limit for a peer that does not poll.
            zero_copy_from: (2, 6),
            // Its descriptor says nothing of packets that wait to be sent again.
            wakes: false,
            // It numbers each peer's messages, and starts anew for an address that is inserted
            // again. Two ends cannot agree on when that is.
            keeps_addresses: true,
            peers: Some(4096),
            needs_event_queue: true,
            // Its own shm endpoint would get none of the care that shm needs.
            remote_only: true,
            ..RDM
        },
        marking: Marking::Labels(&[TrafficClass::BestEffort, TrafficClass::LowLatency]),
        adapters: &[AdapterKind::Efa],
        setup: "Install AWS's EFA software, and name its libfabric with --libfabric or \
                EVFAB_LIBFABRIC",
        weaknesses: &[NAPS],
        ..DEFAULTS
    },
    KnownProvider {
        name: "verbs",
        fabric: "InfiniBand, RoCE, iWARP",
        family: Some(Family::Verbs),
        addressing: Addressing::DeviceIp,
        rdm: Rdm { frames_to_copy: Some(1), ..RDM },
        marking: Marking::Dscp,
        adapters: &[
            AdapterKind::InfiniBandOrRoce,
            AdapterKind::SoftRoce,
            AdapterKind::Iwarp,
            AdapterKind::OmniPath,
        ],
        setup: "Install the device's user-space driver (`apt install ibverbs-providers`), and give \
                its interface an IP address",
        variables: &[
            // With the cache, verbs grants peers every right, also after deregistration.
            Variable { name: "FI_MR_CACHE_MAX_COUNT", value: "0", when: When::ForItsAdapters },
            // rxm's default queues are several times what soft-RoCE has room for.
            Variable { name: "FI_UNIVERSE_SIZE", value: "127", when: When::ForSoftRoce },
            Variable { name: "FI_OFI_RXM_MSG_RX_SIZE", value: "128", when: When::ForSoftRoce },
            // Otherwise rxm posts to a connection that it has just freed, if a message comes as it
            // closes (`rxm_close_conn`).
            Variable { name: "FI_OFI_RXM_USE_SRX", value: "1", when: When::ForRxm },
        ],
        weaknesses: &[
            Weakness {
                versions: FIRST..(1, 22),
                finding: "leaks a connection id with each request that is rejected",
                remedy: "If a listener rejects many, use libfabric 1.22 or later",
            },
            Weakness {
                versions: FIRST..Family::VERBS_STOPS_RESERVING,
                finding: "sets aside completion queue space for every channel's whole receive \
                          queue, which limits the channels",
                remedy: "Lower the receive depth, or use libfabric 1.19 or later",
            },
        ],
        ..DEFAULTS
    },
    KnownProvider {
        name: "opx",
        fabric: "Omni-Path",
        rdm: Rdm { wakes: false, ..RDM },
        adapters: &[AdapterKind::OmniPath],
        weaknesses: &[NAPS],
        ..DEFAULTS
    },
    KnownProvider {
        name: "psm2",
        fabric: "Omni-Path",
        rdm: Rdm { wakes: false, ..RDM },
        adapters: &[AdapterKind::OmniPath],
        // Otherwise libinfinipath takes over six signals.
        variables: &[Variable { name: "IPATH_NO_BACKTRACE", value: "1", when: When::Always }],
        weaknesses: &[NAPS, ABORTS],
        ..DEFAULTS
    },
    KnownProvider {
        name: "tcp",
        fabric: "Any IP network",
        family: Some(Family::Tcp),
        addressing: Addressing::HostIp,
        rdm: Rdm { frame_size: 64 << 10, frames_to_copy: Some(1), ..RDM },
        marking: Marking::Dscp,
        variables: &[
            // Every message has its receive, so rxm's rendezvous would only cost time. It would
            // also leave a key to the buffer behind if the endpoint closes.
            Variable {
                name: "FI_OFI_RXM_EAGER_LIMIT",
                value: "1073741824",
                when: When::ForTaggedRxm,
            },
            // rxm fills 4,096 buffers as an endpoint opens, 1,024 at a time. Over tcp, only a
            // message that has arrived in part holds one.
            Variable { name: "FI_OFI_RXM_MSG_RX_SIZE", value: "896", when: When::ForItsRdm },
        ],
        weaknesses: &[
            Weakness {
                versions: FIRST..(1, 17),
                finding: "loses the data of a rejection",
                remedy: "Use libfabric 1.17 or later",
            },
            Weakness {
                versions: FIRST..(1, 22),
                finding: "visits every channel in each poll, and cannot sleep while a message \
                          waits for a receive",
                remedy: "With hundreds of peers, use libfabric 1.22 or later",
            },
        ],
        ..DEFAULTS
    },
    KnownProvider {
        name: "sockets",
        fabric: "Any IP network",
        family: Some(Family::Sockets),
        addressing: Addressing::HostIp,
        weaknesses: &[Weakness {
            versions: FIRST..NEVER,
            finding: "is deprecated and slow, cannot wake a sleeper, buffers unreceived messages \
                      without bound, and lets one frozen peer stall all channels",
            remedy: "Use tcp",
        }],
        ..DEFAULTS
    },
    KnownProvider {
        name: "psm3",
        fabric: "Intel Ethernet, or any IP network",
        rdm: Rdm {
            // Above 16,000 bytes it uses a rendezvous with peers on this host, and crashes if both
            // ends close in the middle of one.
            frame_size: 15 << 10,
            // It offers a descriptor that never wakes.
            wakes: false,
            ..RDM
        },
        weaknesses: &[NAPS, ABORTS],
        ..DEFAULTS
    },
    KnownProvider {
        name: "shm",
        fabric: "Shared memory on one host",
        addressing: Addressing::SharedMemory,
        // 256 is its limit at one time, and 2.6 crashes on a slot that is used twice.
        rdm: Rdm {
            frame_size: 4 << 10,
            wakes: false,
            peers: Some(256),
            frames_to_copy: Some(2),
            ..RDM
        },
        marking: Marking::Needless,
        weaknesses: &[NAPS],
        ..DEFAULTS
    },
    KnownProvider {
        name: "udp;ofi_rxd",
        alias: Some("udp"),
        fabric: "Any IP network",
        automatic: false,
        addressing: Addressing::HostIp,
        rdm: Rdm { trusts_datagrams: true, ..RDM },
        ..DEFAULTS
    },
    KnownProvider {
        name: "net",
        fabric: "Any IP network; tcp's successor in libfabric 1.16 and 1.17",
        automatic: false,
        family: Some(Family::Tcp),
        addressing: Addressing::HostIp,
        marking: Marking::Dscp,
        ..DEFAULTS
    },
];

impl Rdm {
    /// Bytes in a frame that rxm sends without a rendezvous of its own.
    pub(crate) const RXM_FRAME_SIZE: usize = RDM.frame_size;
}
