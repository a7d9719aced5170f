//! How the sockets provider's own connections begin.
//!
//! Other bytes at a listener make it follow a null pointer, and at an endpoint's port they stop all
//! receives. So a caller whose first byte is wrong is hung up on.

use super::Workaround;
use crate::providers::Version;

pub(crate) static WORKAROUND: Workaround = Workaround {
    provider: "sockets",
    without: "Junk at one of its ports can crash or stall the process",
    checked: &[(1, 15)..=(2, 6)],
};

const SOCK_CONN_REQ: u8 = 0;
const SOCK_WIRE_PROTO_VERSION: u8 = 2;

/// What a provider listens for.
#[derive(Clone, Copy)]
pub(crate) enum PortUse {
    Requests,
    Data,
}

pub(crate) fn first_byte(port: PortUse, version: Version) -> Option<u8> {
    WORKAROUND.is_on(version).then_some(match port {
        PortUse::Requests => SOCK_CONN_REQ,
        PortUse::Data => SOCK_WIRE_PROTO_VERSION,
    })
}
