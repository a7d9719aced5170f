//! All channels of a transport, by the index in their ids.

use std::net::SocketAddr;
use std::ops::{Index, IndexMut};

use super::channel::{ChannelState, Phase};
use crate::error::cause;
use crate::provider::OpId;
use crate::{Counters, Error, HandleId, Step};

#[derive(Default)]
pub(crate) struct Channels {
    /// A free place holds a closed channel, so that the data path need not ask whether it is free.
    all: Vec<ChannelState>,
    free_places: Vec<usize>,
    /// Those whose endpoint is stopped, and whose buffers the next poll gives back.
    reaping: Vec<usize>,
    /// Of the channels that were freed.
    past_traffic: Counters,
    last_serial: u32,
    last_fence: u64,
    is_shut_down: bool,
}

impl Channels {
    /// Acceptors take their ids here too, so that no two handles have the same.
    pub(crate) fn new_id(&mut self, index: usize) -> HandleId {
        self.last_serial = self.last_serial.wrapping_add(1);
        HandleId::new(index as u32, self.last_serial)
    }

    pub(crate) fn new_fence(&mut self) -> u64 {
        self.last_fence += 1;
        self.last_fence
    }

    /// Makes a channel that is `Opening`, unless there are `most` already.
    pub(crate) fn add(
        &mut self,
        context: u64,
        peer: Option<SocketAddr>,
        most: usize,
        step: Step,
    ) -> Result<HandleId, Error> {
        if self.is_shut_down {
            return Err(cause::TRANSPORT_CLOSED.at(step));
        }
        if self.len() >= most {
            return Err(cause::TOO_MANY_CHANNELS.at(step).sizes(most, 0));
        }
        let index = self.free_places.pop().unwrap_or_else(|| {
            self.all.push(ChannelState::vacant());
            self.all.len() - 1
        });
        let id = self.new_id(index);
        self.all[index] = ChannelState::new(id, context, peer);
        Ok(id)
    }

    pub(crate) fn free(&mut self, index: usize) {
        let freed = std::mem::replace(&mut self.all[index], ChannelState::vacant());
        assert!(!freed.is_vacant(), "a channel is freed once");
        self.free_places.push(index);
        self.past_traffic += freed.counters;
    }

    pub(crate) fn len(&self) -> usize {
        self.all.len() - self.free_places.len()
    }

    #[inline]
    fn get(&self, index: usize) -> Option<&ChannelState> {
        self.all.get(index).filter(|channel| !channel.is_vacant())
    }

    fn iter(&self) -> impl Iterator<Item = &ChannelState> {
        self.all.iter().filter(|channel| !channel.is_vacant())
    }

    /// A channel, or the closed one in a free place.
    #[inline(always)]
    pub(crate) fn get_mut(&mut self, index: usize) -> Option<&mut ChannelState> {
        self.all.get_mut(index)
    }

    /// The index of a channel, unless it was freed.
    pub(crate) fn find(&self, id: HandleId) -> Option<usize> {
        self.get(id.index()).filter(|channel| channel.id == id).map(|_| id.index())
    }

    /// The index of an operation's channel, unless the entry outlived it.
    #[inline]
    pub(crate) fn owner_of(&self, op: OpId) -> Option<usize> {
        let index = op.channel_index();
        self.get(index).filter(|channel| op.belongs_to(channel.id)).map(|_| index)
    }

    pub(crate) fn indices(&self, wanted: impl Fn(&ChannelState) -> bool) -> Vec<usize> {
        self.iter().filter(|channel| wanted(channel)).map(|channel| channel.id.index()).collect()
    }

    pub(crate) fn begin_reaping(&mut self, index: usize) {
        self.all[index].enter(Phase::Reaping);
        self.reaping.push(index);
    }

    pub(crate) fn has_reaping(&self) -> bool {
        !self.reaping.is_empty()
    }

    pub(crate) fn take_reaping(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.reaping)
    }

    /// The latest fence that every endpoint has completed, if it wanted it.
    pub(crate) fn fenced(&self) -> u64 {
        let unfenced = self.iter().filter_map(|ChannelState { has_endpoint, fences, .. }| {
            (*has_endpoint && fences.wanted > fences.done).then_some(fences.done)
        });
        unfenced.min().unwrap_or(u64::MAX)
    }

    /// How many have yet to emit `Closed`, and the traffic of all that there ever were.
    pub(crate) fn totals(&self) -> (u64, Counters) {
        let mut traffic = self.past_traffic;
        self.iter().for_each(|channel| traffic += channel.counters());
        (self.iter().filter(|channel| channel.phase() != Phase::Closed).count() as u64, traffic)
    }

    pub(crate) fn refuse_new(&mut self) {
        self.is_shut_down = true;
    }

    /// Whether no endpoint is open, and none can be made.
    pub(crate) fn are_closed_for_good(&self) -> bool {
        self.is_shut_down && self.iter().all(|channel| !channel.has_endpoint)
    }

    pub(crate) fn leak_operations(&mut self) {
        self.all.iter_mut().for_each(ChannelState::leak_operations);
    }
}

impl Index<usize> for Channels {
    type Output = ChannelState;

    #[inline(always)]
    fn index(&self, index: usize) -> &ChannelState {
        &self.all[index]
    }
}

impl IndexMut<usize> for Channels {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut ChannelState {
        &mut self.all[index]
    }
}
