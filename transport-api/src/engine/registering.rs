//! Registering memory, and fencing every channel before memory that peers can reach is freed.

use super::Core;
use super::state::regions::Registering;
use crate::SharedMemory;
use crate::memory::Released;
use crate::provider::{Provider, Quirks};

impl<P: Provider> Core<P> {
    pub(super) fn registering(&mut self) -> Registering<'_, P> {
        // Regions that were dropped must not count against the limits.
        self.read_mailbox();
        let Self { regions, provider, properties, mailbox, .. } = self;
        Registering { regions, provider, properties, mailbox }
    }

    pub(super) fn release_region(&mut self, key: usize, released: Released) {
        let region = self.regions.release(&mut self.provider, key);
        let at_risk = region
            .exposed()
            .filter(|_| self.properties.quirks.contains(Quirks::RMA_OUTLIVES_REGION));
        let fence = at_risk.map_or(0, |memory| self.fence_every_channel(memory));
        self.regions.retire_after(fence, region, released);
        self.schedule.defer();
        self.schedule.wake_if_armed();
    }

    /// A fence's acknowledgement follows whatever transfer the peer had begun. That includes
    /// channels that the engine has not seen connect yet.
    fn fence_every_channel(&mut self, exposed: &SharedMemory) -> u64 {
        let fence = self.channels.new_fence();
        for index in self.channels.indices(|channel| channel.has_endpoint) {
            let channel = &mut self.channels[index];
            channel.fences.wanted = fence;
            if self.properties.quirks.contains(Quirks::RMA_OUTLIVES_FENCE) {
                channel.kept_mapped.push(exposed.clone());
            }
            self.advance(index);
        }
        fence
    }
}
