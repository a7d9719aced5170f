//! Frames: short messages that any receive of an endpoint takes, with no word of their sender.

use std::time::Duration;

use evfab_api::provider::connectionless::{Sender, Settings};
use evfab_api::provider::errno;
use evfab_api::{RawError, Time};

use super::{RdmAction, RdmCompletion, RdmPacket, host_of};
use crate::world::World;

/// Frames up to this size have no completion.
pub(crate) const INJECT_SIZE: usize = 128;
/// How long a sender repeats a frame that its peer's interface drops.
const RETRY_TIME: Duration = Duration::from_secs(4);

impl World {
    /// Bytes in the longest packet that a host's interface takes.
    pub(crate) fn packet_size(&self, host: usize) -> usize {
        self.hosts[host].mtu.clamp(Settings::SHORTEST_FRAME, 1 << 16)
    }

    pub(crate) fn send_frame(
        &mut self,
        from: u64,
        to: u64,
        len: usize,
        sender: Sender,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), RawError> {
        let hosts = self.admit_rdm(from, to)?;
        let sender = (len > INJECT_SIZE).then_some(sender);
        self.count_in_flight(from, to, usize::from(sender.is_some()) as isize);
        let mut bytes = self.spares.take();
        bytes.resize(len, 0);
        fill(&mut bytes);
        self.send_rdm(hosts, RdmPacket::Frame { from, to, bytes, sender }, Time::ZERO);
        Ok(())
    }

    fn count_in_flight(&mut self, from: u64, to: u64, change: isize) {
        let entry = self.rdm.endpoints.get_mut(&from).and_then(|it| it.entries.get_mut(&to));
        entry.into_iter().for_each(|it| it.in_flight = it.in_flight.saturating_add_signed(change));
    }

    pub(super) fn on_frame(&mut self, from: u64, to: u64, bytes: Vec<u8>, sender: Option<Sender>) {
        if !self.rdm.endpoints.contains_key(&from) {
            return;
        }
        let receiver = self.rdm.addresses.get(&to).copied();
        let receiver = receiver.filter(|it| self.rdm.endpoints[it].tagged.is_none());
        if let Some(sender) = sender {
            self.count_in_flight(from, to, -1);
            let failure = |err| RdmCompletion::FrameSent(sender, Err(RawError::new(err, 0)));
            if bytes.len() > self.packet_size(host_of(to)) {
                let timed_out = RdmAction::Complete(from, failure(errno::ETIMEDOUT));
                return self.schedule(self.now + RETRY_TIME, timed_out);
            } else if receiver.is_none() {
                return self.enqueue_rdm(from, failure(errno::ECANCELED));
            } else if !self.complete_rdm(from, |sent| RdmCompletion::FrameSent(sender, sent)) {
                return;
            }
        }
        let Some(receiver) = receiver else { return };
        self.complete_rdm(receiver, |outcome| match outcome {
            Ok(()) => RdmCompletion::Frame(bytes),
            Err(_) => RdmCompletion::FrameLost,
        });
    }

    /// Keeps the memory of a frame that was read for a later one.
    pub(crate) fn recycle(&mut self, frame: Vec<u8>) {
        self.spares.give_back(frame);
    }
}
