//! Begins a series of tagged messages, and hands its sends and receives to the fabric.

use super::Tagged;
use super::endpoint::Owner;
use crate::provider::connectionless::flow::{Halt, Receiving, Sending};
use crate::provider::connectionless::{Connectionless, Fabric};
use crate::provider::errno;
use crate::{Queue, Time};

/// Addresses that a tagged endpoint collects before it makes way for a new one.
const MOST_PEERS: usize = 1 << 16;

impl<F: Fabric> Connectionless<F> {
    /// Opens the endpoint if need be. `None` during a pause, or if that fails.
    fn open_tagged(&mut self, index: usize) -> Option<&mut Tagged<F::Tagged>> {
        let (now, endpoint) = (self.fabric.coarse_now(), self.endpoints.get(index)?);
        if endpoint.tagged.is_none() && endpoint.tagged_pause <= now && self.fabric.has_tagged() {
            match self.fabric.open_tagged(endpoint.address) {
                Ok(it) => endpoint.tagged = Some(Box::new(Tagged::new(it, self.fabric.random()))),
                Err(raw) => {
                    tracing::info!(%raw, "cannot open a tagged endpoint; large messages are copied");
                    endpoint.tagged_pause = now + self.settings.pause_after_failure;
                }
            }
        }
        endpoint.tagged.as_deref_mut()
    }

    /// The entry of a peer's tagged endpoint in ours.
    fn meet(&mut self, endpoint: usize, name: &[u8]) -> Option<u64> {
        let most = self.settings.peers.unwrap_or(MOST_PEERS);
        let tagged = self.open_tagged(endpoint)?;
        if tagged.peers_with(name) > most {
            self.close_tagged(endpoint);
            return None;
        }
        let entry = tagged.entry_of(name);
        entry.inspect_err(|raw| tracing::info!(%raw, "cannot add a tagged endpoint's peer")).ok()
    }

    pub(super) fn advance_sends(&mut self, index: usize, endpoint: usize) -> bool {
        let mut posted = false;
        while let Some(channel) = self.channels.get(index) {
            match &channel.flow.outgoing.state {
                Sending::Wanted => self.ask(index, endpoint),
                Sending::Offered { series, name } => {
                    let (series, name) = (*series, name.clone());
                    let entry = self.meet(endpoint, &name);
                    let channel = self.channels.get(index).into_iter();
                    channel.for_each(|channel| channel.flow.outgoing.begin(series, entry));
                }
                &Sending::Tagged { series, entry } => {
                    if !self.post_send(index, endpoint, (series, entry)) {
                        break;
                    }
                    posted = true;
                }
                Sending::Failed | Sending::Stopped => self.take_sends_back(index, endpoint),
                Sending::Frames | Sending::Asking(_) | Sending::Stopping { .. } => break,
            }
        }
        posted
    }

    /// Decides whether the large message at the head of the queue begins a series.
    fn ask(&mut self, index: usize, endpoint: usize) {
        let now = self.fabric.coarse_now();
        let may_ask = self.channels.get(index).is_some_and(|it| it.flow.outgoing.pause <= now);
        if may_ask {
            self.open_tagged(endpoint);
        }
        let tagged = self.endpoints.get(endpoint).and_then(|it| it.tagged.as_mut());
        let Some(Some(channel)) = self.channels.all.get_mut(index) else { return };
        let name = tagged.filter(|_| may_ask).and_then(|tagged| {
            tagged.segments(channel.flow.next_message()?, &self.channels.regions).ok()?;
            Some(tagged.name().to_vec())
        });
        channel.flow.ask(name);
    }

    /// Returns whether there may be more to do.
    fn post_send(&mut self, index: usize, endpoint: usize, to: (u32, u64)) -> bool {
        let tagged = self.endpoints.get(endpoint).and_then(|it| it.tagged.as_mut());
        let (Some(tagged), Some(Some(channel))) = (tagged, self.channels.all.get_mut(index)) else {
            return false;
        };
        let Some((number, message)) = channel.flow.next_tagged() else { return false };
        let owner =
            Owner { channel: channel.mark, queue: Queue::Send, number, is_cancelled: false };
        let mut post = || tagged.post(owner, to, message, &self.channels.regions);
        let posted = if number == 0 { F::connecting(post) } else { post() };
        if self.stall_check == Time::NEVER {
            self.stall_check = self.fabric.coarse_now() + super::taking_back::STALL;
        }
        match posted {
            Ok(_) => channel.flow.on_tagged_posted(),
            Err(raw) if raw.err == errno::EAGAIN => {
                channel.flow.outgoing.is_busy = true;
                self.channels.halt(index, Halt::Busy);
            }
            Err(_) => channel.flow.outgoing.stop_when_idle(true),
        }
        posted.is_ok()
    }

    pub(super) fn advance_receives(&mut self, index: usize, endpoint: usize) {
        while let Some(channel) = self.channels.get(index) {
            match &channel.flow.incoming.state {
                Receiving::Asked(name) => {
                    let name = name.clone();
                    let tagged =
                        self.meet(endpoint, &name).and_then(|_| self.open_tagged(endpoint));
                    let offer = tagged.map(|it| (it.new_series(), it.name().to_vec()));
                    self.channels
                        .get(index)
                        .into_iter()
                        .for_each(|it| it.flow.offer(offer.clone()));
                }
                &Receiving::Tagged { series, .. } => {
                    if !self.grant_receive(index, endpoint, series) {
                        break;
                    }
                }
                Receiving::Stopping => self.take_receives_back(index, endpoint),
                Receiving::Frames | Receiving::Stopped => break,
            }
        }
    }

    /// Returns whether there may be more to do.
    fn grant_receive(&mut self, index: usize, endpoint: usize, series: u32) -> bool {
        let tagged = self.endpoints.get(endpoint).and_then(|it| it.tagged.as_mut());
        let (Some(tagged), Some(Some(channel))) = (tagged, self.channels.all.get_mut(index)) else {
            return false;
        };
        let is_first = channel.flow.incoming.is_empty();
        let next = channel.flow.next_to_grant().filter(|_| is_first || tagged.has_spare_receives());
        let Some((number, space)) = next else { return false };
        let owner =
            Owner { channel: channel.mark, queue: Queue::Receive, number, is_cancelled: false };
        match tagged.post(owner, (series, 0), space, &self.channels.regions) {
            Ok(context) => channel.flow.on_granted(context),
            Err(_) if is_first => channel.flow.incoming.state = Receiving::Stopping,
            // The next completion brings another try.
            Err(_) => return false,
        }
        true
    }
}
