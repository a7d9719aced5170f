//! Gets buffers back from a tagged endpoint, by closing it if nothing else does.

use std::time::Duration;

use crate::provider::connectionless::channels::Channel;
use crate::provider::connectionless::progress::DRAINING_READS;
use crate::provider::connectionless::{Connectionless, Fabric};
use crate::{RawError, Time};

/// Sends that get no further between two looks, this far apart, are taken back.
pub(super) const STALL: Duration = Duration::from_secs(5);

impl<F: Fabric> Connectionless<F> {
    fn drain_tagged(&mut self, endpoint: usize) {
        for _ in 0..DRAINING_READS {
            if !self.read_tagged(endpoint) {
                return;
            }
        }
    }

    /// Ends the series of all the endpoint's channels, which go on in frames.
    pub(super) fn close_tagged(&mut self, index: usize) -> Option<RawError> {
        let endpoint = self.endpoints.get(index)?;
        let error = endpoint.tagged.take()?.close().err();
        endpoint.tagged_pause = self.fabric.coarse_now() + self.settings.pause_after_failure;
        for place in 0..self.channels.all.len() {
            let Some(channel) = &mut self.channels.all[place] else { continue };
            let is_here = channel.assignment.as_ref().is_some_and(|it| it.endpoint() == index);
            match error {
                _ if !(is_here && channel.flow.is_tagging()) => {}
                None => {
                    channel.flow.on_tagged_closed();
                    channel.make_due(&mut self.channels.due);
                }
                Some(raw) => {
                    channel.buffers_lost = error;
                    self.channels.fail(place, raw);
                }
            }
        }
        tracing::debug!(?error, "closed a tagged endpoint to get its buffers back");
        error
    }

    /// A message that was never confirmed could hold up others on its way, so it counts too.
    pub(super) fn take_sends_back(&mut self, index: usize, endpoint: usize) {
        let is_idle =
            |this: &mut Self| this.channels.get(index).is_none_or(|it| it.flow.outgoing.is_idle());
        if !is_idle(self) {
            self.drain_tagged(endpoint);
        }
        if !is_idle(self) {
            self.close_tagged(endpoint);
        }
        let (now, pause) = (self.fabric.coarse_now(), self.settings.pause_after_failure);
        let Some(Some(channel)) = self.channels.all.get_mut(index) else { return };
        if channel.buffers_lost.is_some() {
            return channel.flow.forget_tagged();
        }
        channel.flow.on_sends_back(now, pause, &mut self.channels.done);
    }

    pub(super) fn take_receives_back(&mut self, index: usize, endpoint: usize) {
        let Some(channel) = self.channels.get(index) else { return };
        let (mark, incoming) = (channel.mark, &channel.flow.incoming);
        let (contexts, capacity) = (incoming.contexts(), incoming.capacity());
        let tagged = self.endpoints.get(endpoint).and_then(|it| it.tagged.as_mut());
        let is_clear = |it: &mut Box<super::Tagged<_>>| {
            it.abandon(capacity) && it.cancel_receives(&contexts, mark, &mut self.channels)
        };
        if !tagged.is_none_or(is_clear) {
            self.close_tagged(endpoint);
        }
        let Some(channel) = self.channels.get(index) else { return };
        match channel.buffers_lost {
            Some(_) => channel.flow.forget_tagged(),
            None => channel.flow.on_receives_back(),
        }
    }

    /// The peer has closed, and got `delivered` messages of the series.
    pub(in crate::provider::connectionless) fn finish_tagged_sends(
        &mut self,
        index: usize,
        delivered: u64,
    ) {
        let Some(channel) = self.channels.get(index) else { return };
        let Some(endpoint) = channel.assignment.as_ref().map(|it| it.endpoint()) else { return };
        if channel.flow.outgoing.on_goodbye(delivered) {
            self.take_sends_back(index, endpoint);
        }
    }

    /// For a channel that has just been removed.
    pub(in crate::provider::connectionless) fn take_all_back(
        &mut self,
        channel: &Channel,
    ) -> Result<(), RawError> {
        channel.buffers_lost.map_or(Ok(()), Err)?;
        let Some(index) = channel.assignment.as_ref().map(|it| it.endpoint()) else {
            return Ok(());
        };
        let (incoming, outgoing) = (&channel.flow.incoming, &channel.flow.outgoing);
        if incoming.is_empty() && outgoing.is_idle() {
            return Ok(());
        }
        let Some(tagged) = self.endpoints.get(index).and_then(|it| it.tagged.as_mut()) else {
            return Ok(());
        };
        let is_clear = outgoing.is_idle()
            && tagged.abandon(incoming.capacity())
            && tagged.cancel_receives(&incoming.contexts(), channel.mark, &mut self.channels);
        if is_clear { Ok(()) } else { self.close_tagged(index).map_or(Ok(()), Err) }
    }

    /// A fabric may lose a tagged message without a word, or never reach the peer's second endpoint.
    pub(in crate::provider::connectionless) fn look_for_stalls(&mut self, now: Time) {
        if now < self.stall_check {
            return;
        }
        self.stall_check = Time::NEVER;
        for channel in self.channels.all.iter_mut().flatten().filter(|it| it.is_flowing()) {
            if channel.flow.outgoing.check_for_stall() {
                self.stall_check = now + STALL;
                channel.flow.has_other_work = true;
                channel.make_due(&mut self.channels.due);
            }
        }
    }
}
