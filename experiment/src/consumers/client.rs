//! A publisher's record of one worker.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use evfab_event_builder::Block;

use super::protocol::{
    self, BUILDER_WAITS, Descriptor, Layout, Phase, Slots, Span, ToConsumer, WORKER_NAPS,
    WORKER_SLEEPS,
};
use crate::Error;
use crate::block::Outline;
use crate::local_socket::Socket;
use crate::page::Page;

/// A piece of the builder's memory that workers can map.
#[derive(Debug)]
pub(super) struct Exported {
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) file: OwnedFd,
}

#[derive(Debug)]
struct Loan {
    block: Block,
    offer: u64,
    offered_at: Instant,
}

#[derive(Debug)]
pub(super) struct Client {
    pub(super) socket: Arc<Socket>,
    slots: Slots,
    /// By slot.
    loans: Vec<Option<Loan>>,
    pub(super) held: usize,
    pub(super) last_offer: u64,
    memories_sent: usize,
    /// It has let an offer wait while another worker was idle, and has shown no life since.
    pub(super) is_lagging: bool,
    pub(super) is_leaving: bool,
}

/// `None` if the block must be copied, as damaged fragments are to be left out.
fn describe(block: &Block, memories: &[Exported]) -> Result<Descriptor, Error> {
    if !block.is_sound() {
        return Ok(None);
    }
    let (outline, messages) = Outline::of(block);
    let locate = |message: &[u8]| {
        // The newest first, since one of an earlier node may have had the same address.
        let mut all = memories.iter().enumerate().rev();
        all.find_map(|(memory, exported)| {
            let start = message.as_ptr().addr().checked_sub(exported.start)?;
            (start + message.len() <= exported.len).then_some(Span {
                memory,
                start,
                len: message.len(),
            })
        })
    };
    let spans = messages
        .iter()
        .map(|message| if message.is_empty() { Some(Span::default()) } else { locate(message) });
    let problem = "a block is not in the publisher's memory: use a Node, and pass Sink::allocate on to the publisher";
    Ok(Some((
        outline,
        spans.collect::<Option<_>>().ok_or_else(|| Error::Settings(problem.into()))?,
    )))
}

impl Client {
    pub(super) fn welcome(socket: Arc<Socket>, rank: usize, layout: Layout) -> Result<Self, Error> {
        let (page, file) = Page::create(layout.page_len().unwrap_or(0))?;
        Ok(Self {
            is_leaving: !socket
                .send(&ToConsumer::Welcome { rank, slots: layout }, Some(file.as_fd())),
            socket,
            slots: Slots { page, layout },
            loans: (0..layout.count).map(|_| None).collect(),
            held: 0,
            last_offer: 0,
            memories_sent: 0,
            is_lagging: false,
        })
    }

    pub(super) fn has_room(&self) -> bool {
        !self.is_leaving && self.held < self.loans.len()
    }

    /// Returns whether the block was offered. If not, this worker gets no more.
    pub(super) fn offer(
        &mut self,
        block: &Block,
        offer: u64,
        memories: &[Exported],
    ) -> Result<bool, Error> {
        let Some(slot) = self.loans.iter().position(Option::is_none) else { return Ok(false) };
        for Exported { len, file, .. } in &memories[self.memories_sent..] {
            self.is_leaving |=
                !self.socket.send(&ToConsumer::Memory { len: *len }, Some(file.as_fd()));
        }
        self.memories_sent = memories.len();
        let descriptor = describe(block, memories)?;
        if descriptor.is_none() {
            self.is_leaving |= !self
                .socket
                .send(&ToConsumer::Copy { slot }, Some(protocol::write_copy(block)?.as_fd()));
        }
        if self.is_leaving {
            return Ok(false);
        }
        let bytes = postcard::to_allocvec(&descriptor)
            .ok()
            .filter(|bytes| bytes.len() + 8 <= self.slots.layout.size);
        let problem = "a block has more sources than the publisher's Config";
        self.slots.write(slot, &bytes.ok_or_else(|| Error::Settings(problem.into()))?)?;
        self.slots.set(slot, Phase::Offered, offer);
        self.loans[slot] = Some(Loan { block: block.clone(), offer, offered_at: Instant::now() });
        (self.held, self.last_offer) = (self.held + 1, offer);
        if self.slots.page.take_flag(WORKER_SLEEPS) {
            self.socket.send(&ToConsumer::Wake, None);
        }
        Ok(true)
    }

    /// Frees the blocks that the worker has finished with, and returns how many.
    pub(super) fn collect(&mut self) -> usize {
        let before = self.held;
        for (slot, place) in self.loans.iter_mut().enumerate() {
            let is =
                |phase| place.as_ref().is_some_and(|loan| self.slots.is(slot, phase, loan.offer));
            let is_abandoned = is(Phase::Abandoned);
            if (is_abandoned || is(Phase::Done))
                && let Some(loan) = place.take()
            {
                is_abandoned.then(|| loan.block.abandon());
                self.held -= 1;
            }
        }
        self.is_lagging =
            self.is_lagging && self.held == before && self.slots.page.get(WORKER_SLEEPS) == 0;
        before - self.held
    }

    /// Takes back what was offered until `time` and is not taken.
    pub(super) fn revoke(&mut self, time: Instant) -> Vec<Block> {
        let revoked = self.loans.iter_mut().enumerate().filter_map(|(slot, place)| {
            place.take_if(|loan| {
                loan.offered_at <= time && self.slots.claim(slot, Phase::Free, loan.offer)
            })
        });
        let blocks: Vec<_> = revoked.map(|loan| loan.block).collect();
        self.held -= blocks.len();
        blocks
    }

    /// Counts what it holds as lost, and returns how many events that is. The buffers stay as they are.
    pub(super) fn abandon_all(&self) -> usize {
        let blocks = self.loans.iter().flatten().map(|loan| &loan.block);
        blocks.inspect(|block| block.abandon()).map(Block::event_count).sum()
    }

    /// Has the worker wake the publisher when it next finishes a block.
    pub(super) fn ask_for_wake(&self) {
        if self.held > 0 && self.slots.page.get(BUILDER_WAITS) == 0 {
            self.slots.page.set_flag(BUILDER_WAITS);
        }
        if self.held > 0 && self.slots.page.take_flag(WORKER_NAPS) {
            self.socket.send(&ToConsumer::Wake, None);
        }
    }
}
