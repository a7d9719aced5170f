//! Keeps channels supplied with receives from their shared pools.

use super::Core;
use crate::provider::Provider;
use crate::{Access, Error, ReceivePool, Step};

impl<P: Provider> Core<P> {
    pub(super) fn receive_from(&mut self, index: usize, pool: &ReceivePool) -> Result<(), Error> {
        self.properties.check_memory(pool.pool().stamp(), Access::RECEIVE, Step::Receive)?;
        let channel = &mut self.channels[index];
        if !channel.takes_receives() {
            return Err(channel.not_open(Step::Receive));
        }
        self.receive_pools.join(channel, pool)?;
        self.schedule.defer();
        self.refill_receives();
        self.schedule.wake_if_armed();
        Ok(())
    }

    pub(super) fn on_pooled_buffer_used(&mut self, index: usize) {
        self.receive_pools.on_used(&mut self.channels[index]);
        self.schedule.defer();
    }

    pub(super) fn refill_receives(&mut self) {
        for key in self.receive_pools.keys() {
            let Some(pool) = self.receive_pools.get(key) else { continue };
            pool.adjust_targets(&mut self.channels, self.properties.limits.receive_depth);
            while let Some(pool) = self.receive_pools.get(key) {
                let depth = if self.budgets.receive.is_spent() {
                    0
                } else {
                    self.properties.limits.receive_depth
                };
                let Some((index, buffer)) =
                    pool.next_refill(&mut self.channels, depth, self.schedule.waker())
                else {
                    // Busy polling looks again each time; a sleeper is woken by the pool.
                    self.schedule.defer_if(pool.has_empty_channel());
                    break;
                };
                self.receive_pooled(index, buffer);
            }
        }
    }
}
