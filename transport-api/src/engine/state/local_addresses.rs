//! The local addresses that channels use. A provider reports the loss of one as a silent or
//! unreachable peer, so the engine checks before it passes such an error on.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use super::channel::ChannelState;
use crate::error::cause;
use crate::provider::{Dialect, Provider};
use crate::{Error, ErrorKind, RawError};

#[derive(Default)]
pub(crate) struct LocalAddresses {
    /// Of the channels that are connected, by their index.
    of_channel: BTreeMap<usize, IpAddr>,
    /// Of the latest channel that was connected to each host.
    of_host: BTreeMap<IpAddr, IpAddr>,
}

impl LocalAddresses {
    pub(crate) fn on_connected(&mut self, provider: &impl Provider, channel: &ChannelState) {
        let Some(peer) = channel.peer else { return };
        if let Some(source) = provider.source_for(peer) {
            self.of_channel.insert(channel.id.index(), source);
            self.of_host.insert(peer.ip(), source);
        }
    }

    /// Replaces the cause of a channel that has ended, if its local address is gone.
    pub(crate) fn on_ended(&mut self, provider: &impl Provider, channel: &mut ChannelState) {
        let source = self.of_channel.remove(&channel.id.index());
        let (Err(error), Some(peer)) = (channel.cause, channel.peer) else { return };
        if !may_be_local(error, provider.dialect()) {
            return;
        }
        let suspects =
            source.map_or_else(|| self.towards(provider, peer), |source| [source].into());
        if suspects.into_iter().any(|source| !provider.has_address(source)) {
            let raw = error.raw().unwrap_or(RawError::new(0, 0));
            channel.cause = Err(cause::ADDRESS_GONE.at(error.step()).with_raw(raw));
        }
    }

    /// The addresses that a connect to `peer` may have needed. A route goes with its address.
    fn towards(&self, provider: &impl Provider, peer: SocketAddr) -> BTreeSet<IpAddr> {
        match (provider.source_for(peer), self.of_host.get(&peer.ip())) {
            (None, None) => self.of_host.values().copied().collect(),
            (now, earlier) => now.into_iter().chain(earlier.copied()).collect(),
        }
    }
}

/// Whether the loss of the local address can look like `error`.
pub(crate) fn may_be_local(error: Error, dialect: Dialect) -> bool {
    match error.kind() {
        ErrorKind::TimedOut | ErrorKind::Unreachable | ErrorKind::Provider => true,
        // Verbs finds no device for an address that is gone.
        ErrorKind::Unavailable => error.raw().is_some_and(|raw| raw.call.is_some()),
        // A socket that fails looks like a peer's close. A queue pair hears that from the peer.
        ErrorKind::PeerClosed => dialect != Dialect::Verbs,
        _ => false,
    }
}
