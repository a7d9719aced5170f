//! Carries the readout unit's blocks to their builders.

use evfab_api::{ErrorKind, Parts, Time, Transport};

use super::peers::Peers;
use crate::builder::Builder;
use crate::link::SendError;
use crate::mesh::Mesh;
use crate::readout::{LocalShare, Sender, Sending};
use crate::{Error, Sink, Stats};

/// Sends through the mesh, and hands the node's own share straight to its builder.
pub(super) struct MeshOutlet<'a, T: Transport, K> {
    pub(super) mesh: &'a mut Mesh<T>,
    pub(super) roster: &'a Peers,
    pub(super) builder: &'a mut Builder<K>,
    pub(super) local: Option<&'a LocalShare>,
    pub(super) now: Time,
    /// A source's mistake, which no retry mends.
    pub(super) misuse: Option<Error>,
}

impl<T: Transport, K: Sink> Sender for MeshOutlet<'_, T, K> {
    fn living(&self) -> Vec<usize> {
        self.roster.living()
    }

    fn send(&mut self, builder: usize, block: u64, message: Parts, stats: &mut Stats) -> Sending {
        if let Some(local) = self.local.filter(|local| local.rank() == builder) {
            return local.hand_over(self.builder, block, message, stats, self.now);
        }
        if self.mesh.link(builder).is_some_and(|link| link.credit() == 0) {
            return Sending::Stalled(message);
        }
        let len = message.total_len() as u64;
        match self.mesh.link_mut(builder).map(|link| link.send(message, block)) {
            Some(Ok(())) => {
                stats.wire_bytes += len;
                Sending::Sent
            }
            Some(Err(refused)) => match refused.error {
                SendError::Stalled => Sending::Stalled(refused.value),
                SendError::Channel(error) if error.kind() == ErrorKind::InvalidInput => {
                    self.misuse = Some(error.into());
                    Sending::Dropped
                }
                _ => Sending::Dropped,
            },
            None => Sending::Dropped,
        }
    }
}
