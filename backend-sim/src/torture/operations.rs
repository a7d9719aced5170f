//! The random things that a node does while faults strike.

use std::collections::VecDeque;
use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::provider::EngineChannel;
use evfab_api::{
    Access, Address, Buffer, ConnectOptions, Parts, Queue, RemoteHandle, SharedMemory,
};
use rand::Rng;
use rand::seq::IteratorRandom;

use super::actor::{Actor, BUFFER_SIZE, Handle, MAX_CHANNELS, PORT};
use super::event_handling::{address_of, encode};
use super::model::{Model, Posted, message_tag};
use super::rma_model::{SLOT, SLOTS};
use super::{Phase, node_name, pattern};
use crate::SimProvider;

impl Actor {
    pub(super) fn random_operation(&mut self, model: &mut Model) {
        let end = self.handles.keys().copied().choose(&mut self.random);
        let is_mishap = self.random.random_ratio(1, self.setup.mishap_odds);
        let roll = self.random.random_range(0..16);
        let Some(end) = end.filter(|_| roll > 0) else { return self.connect_somewhere(model) };
        match (is_mishap, roll) {
            (false, 1..=5) => self.want_sends(end),
            (false, 6..=8) => _ = self.receive(model, end),
            (false, 9..=13) => self.rma(model, end, false),
            (false, _) => self.add_window(model),
            (true, 1..=5) => {
                let timeout = Duration::from_micros(20 << self.random.random_range(0..12u32));
                self.close(model, end, timeout);
            }
            (true, 6) => {
                model.ends[end].aborted = true;
                self.handles[&end].channel.abort();
            }
            (true, 7) => {
                model.ends[end].aborted |= !model.ends[end].closing;
                self.handles.remove(&end);
            }
            (true, 8) => _ = self.send_parts(model, end, BUFFER_SIZE + 1),
            (true, 9) => self.rma(model, end, true),
            (true, 10) => self.acceptor = None,
            (true, _) => self.retire_window(model),
        }
    }

    fn want_sends(&mut self, end: usize) {
        let most = if self.random.random_ratio(1, 16) { 40 } else { 4 };
        let count = self.random.random_range(1..=most);
        self.handles.entry(end).and_modify(|handle| handle.sends_wanted = count);
    }

    fn connect_somewhere(&mut self, model: &mut Model) {
        if self.handles.len() < MAX_CHANNELS / 2 {
            let target = self.random.random_range(0..self.setup.nodes);
            let timeout = Duration::from_micros(50 << self.random.random_range(0..10u32));
            let retries = self.random.random_ratio(1, 4);
            self.connect(model, target, timeout, retries);
        }
    }

    pub(super) fn connect(
        &mut self,
        model: &mut Model,
        target: usize,
        timeout: Duration,
        retries: bool,
    ) -> &mut Handle {
        let end = model.open(self.life, target, None, timeout);
        let mut options =
            ConnectOptions::new().context(end as u64).data(encode(end)).timeout(timeout);
        options.retry = retries.then_some(Duration::from_millis(1));
        let address = Address::new(&node_name(target), PORT).expect("the name is valid");
        let channel = self.transport.connect(&address, &options).expect("nothing is wrong locally");
        self.adopt(model, end, channel)
    }

    /// While faults strike, a channel may be slow to post receives, or want more than its queue takes.
    pub(super) fn adopt(
        &mut self,
        model: &mut Model,
        end: usize,
        channel: EngineChannel<SimProvider>,
    ) -> &mut Handle {
        let borrows = !self.setup.tight && self.random.random_ratio(1, 4);
        model.ends[end].borrows_receives =
            borrows && channel.receive_from(&self.shared_pool).is_ok();
        let receives_wanted = match self.phase {
            Phase::Faults => self.random.random_range(0..=6usize).saturating_sub(1),
            _ => 1,
        };
        let sends_wanted = usize::from(self.phase == Phase::Recover);
        let handle = Handle { channel, sends_wanted, receives_wanted, closes_when_sent: false };
        self.handles.entry(end).or_insert(handle)
    }

    pub(super) fn close(&mut self, model: &mut Model, end: usize, timeout: Duration) {
        model.closing(end, timeout);
        self.handles[&end].channel.close(timeout);
    }

    /// Often at the edge of being injected, or of filling a frame.
    fn length(&mut self) -> usize {
        let edge = self.transport.info().limits.inject_size;
        let edge = if edge > 0 { edge } else { 240 << self.random.random_range(0..3u32) };
        match self.random.random_range(0..8) {
            0 => 0,
            1 => self.random.random_range(edge - 1..=edge + 1),
            2 | 3 => self.random.random_range(edge..=BUFFER_SIZE),
            _ => self.random.random_range(1..64),
        }
    }

    fn buffer_of(&self, bytes: &[u8]) -> Option<Buffer> {
        let mut buffer = self.send_pool.take()?;
        buffer.set_len(bytes.len());
        buffer.copy_from_slice(bytes);
        Some(buffer)
    }

    /// Sends in one of the three ways, and returns whether all was accepted.
    pub(super) fn send_some(&mut self, model: &mut Model, end: usize) -> bool {
        let (before, wanted) = (model.ends[end].sent.len(), self.handles[&end].sends_wanted);
        let accepted = match (self.random.random_range(0..8), self.length()) {
            (0, len) => self.send_parts(model, end, len),
            (1, _) => self.send_buffers(model, end, wanted.min(5)),
            _ => self.send_buffers(model, end, 1),
        };
        let left = wanted - (model.ends[end].sent.len() - before);
        self.handles.entry(end).and_modify(|handle| handle.sends_wanted = left);
        accepted
    }

    fn send_buffers(&mut self, model: &mut Model, end: usize, count: usize) -> bool {
        let (mut batch, mut records) = (VecDeque::new(), Vec::new());
        for sequence in (model.ends[end].sent.len()..).take(count) {
            let bytes = pattern::of(message_tag(end, sequence), self.length());
            let Some(buffer) = self.buffer_of(&bytes) else { return false };
            let token = model.new_token();
            records.push((token, buffer.as_ptr().addr(), bytes.len()));
            batch.push_back((buffer, token));
        }
        let channel = &self.handles[&end].channel;
        let outcome = match batch.pop_front_if(|_| count == 1) {
            Some((buffer, token)) => channel.send(buffer, token).map_err(|refused| {
                batch.push_back((refused.value, token));
                refused.error
            }),
            None => channel.send_batch(&mut batch),
        };
        for (token, address, len) in records.drain(..count - batch.len()) {
            model.accepted(end, token, Posted { queue: Queue::Send, address, rma: None });
            model.ends[end].sent.push(len);
        }
        model.check_depth(end, Queue::Send, channel.counters().sends_in_flight);
        outcome.map_err(|error| model.refused(end, Queue::Send, error)).is_ok()
    }

    /// Two parts, so that it can be longer than any receive.
    fn send_parts(&mut self, model: &mut Model, end: usize, len: usize) -> bool {
        let bytes = pattern::of(message_tag(end, model.ends[end].sent.len()), len);
        let (head, tail) = bytes.split_at(len / 3);
        let Some(parts) = [head, tail].map(|part| self.buffer_of(part)).into_iter().collect()
        else {
            return false;
        };
        let posted = Posted { queue: Queue::Send, address: address_of(&parts), rma: None };
        let token = model.new_token();
        if let Err(refused) = self.handles[&end].channel.send_parts(parts, token) {
            model.refused(end, Queue::Send, refused.error);
            return false;
        }
        model.accepted(end, token, posted);
        model.ends[end].sent.push(len);
        model.ends[end].poisoned |= len > BUFFER_SIZE;
        true
    }

    fn add_window(&mut self, model: &mut Model) {
        let is_spent = |(window, _): &(usize, _)| model.windows.all[*window].slots_used == SLOTS;
        if self.windows.len() < 8 && self.windows.iter().all(is_spent) {
            let memory = SharedMemory::from(vec![0; SLOTS * SLOT]);
            let access =
                if self.random.random_ratio(1, 8) { Access::REMOTE_READ } else { Access::REMOTE };
            if let Ok(region) = self.transport.register_shared(&memory, access) {
                let handle = region.remote_handle().expect("the region has a remote right");
                self.windows.push((model.windows.add(self.life, memory, handle), region));
            }
        }
    }

    pub(super) fn retire_window(&mut self, model: &mut Model) {
        if let Some((window, mut region)) = self.windows.pop() {
            model.retire_window(window);
            region.deregister(window as u64);
        }
    }

    /// A bad one has a forged handle, which gets past the initiator's own checks.
    fn rma(&mut self, model: &mut Model, end: usize, is_bad: bool) {
        let Some(peer) = model.ends[end].peer.map(|peer| model.ends[peer].life) else { return };
        let windows = &model.windows.all;
        let usable = |w: &usize| {
            let window = &windows[*w];
            window.life == peer && window.slots_used < SLOTS && (is_bad || !window.retiring)
        };
        let Some(window) = (0..windows.len()).rfind(usable) else { return };
        let (real, is_retiring) = (windows[window].handle, windows[window].retiring);
        let is_writable = real.access().contains(Access::REMOTE_WRITE);
        let is_write = (is_writable || is_bad) && self.random.random_ratio(3, 4);
        let (mut key, mut base) = (real.key(), real.base());
        let is_forged = is_bad && !is_retiring;
        if is_forged && (is_writable || !is_write) {
            if self.random.random() { key += 1 } else { base += real.size() }
        }
        let handle = RemoteHandle::new(key, base, real.size(), Access::REMOTE);

        let len = self.random.random_range(1..=SLOT);
        let rma = model.windows.take_slot(window, len, is_write, is_forged);
        let Some(parts) = self.buffer_of(&pattern::of(rma.tag(), len)).map(Parts::from) else {
            return;
        };
        let posted = Posted { queue: Queue::Send, address: address_of(&parts), rma: Some(rma) };
        let (channel, token) = (&self.handles[&end].channel, model.new_token());
        let offset = (rma.slot * SLOT) as u64;
        let notice = (is_write && self.random.random()).then_some(token as u32);
        let outcome = match is_write {
            true => channel.write(parts, &handle, offset, notice, token),
            false => channel.read(parts, &handle, offset, token),
        };
        if let Err(refused) = outcome {
            return model.refused(end, Queue::Send, refused.error);
        }
        model.accepted(end, token, posted);
        model.ends[end].poisoned |= is_bad;
        notice.into_iter().for_each(|value| model.windows.expect_notice(value, rma));
    }
}
