//! Packed messages that wait for their builder's credit.

use std::collections::VecDeque;

use evfab_api::{Parts, Time};

use crate::Stats;
use crate::builder::Cover;

pub(crate) enum Sending {
    Sent,
    Stalled(Parts),
    /// The builder is gone, and the message with it.
    Dropped,
}

#[derive(Default)]
struct Queue {
    messages: VecDeque<(Cover, Parts)>,
    stalled_since: Option<Time>,
}

/// A builder without credit holds up only its own messages.
pub(crate) struct Outbox {
    /// By rank.
    queues: Vec<Queue>,
    /// The turn and the rank of each builder that has a message waiting.
    waiting: Vec<(usize, usize)>,
}

impl Outbox {
    pub(crate) fn new(nodes: usize) -> Self {
        Self { queues: (0..nodes).map(|_| Queue::default()).collect(), waiting: Vec::new() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// The lowest id that waits for this builder.
    pub(crate) fn first_for(&self, rank: usize) -> Option<u64> {
        self.queues[rank].messages.front().map(|(cover, _)| cover.ids.start)
    }

    pub(crate) fn push(&mut self, rank: usize, turn: usize, cover: Cover, message: Parts) {
        if self.queues[rank].messages.is_empty() {
            self.waiting.push((turn, rank));
        }
        self.queues[rank].messages.push_back((cover, message));
    }

    /// Offers each builder its messages, lower turns first. `send` also gets the lowest id that
    /// then still waits for that builder.
    pub(crate) fn send(
        &mut self,
        stats: &mut Stats,
        now: Time,
        mut send: impl FnMut(usize, &Cover, Parts, Option<u64>, &mut Stats) -> Sending,
    ) {
        self.waiting.sort_unstable();
        self.waiting.retain(|&(_, rank)| {
            let queue = &mut self.queues[rank];
            let was_stalled = queue.stalled_since.take();
            stats.peers[rank].stalled_for += now - was_stalled.unwrap_or(now);
            let mut is_retry = was_stalled.is_some();
            while let Some((cover, message)) = queue.messages.pop_front() {
                let next = queue.messages.front().map(|(cover, _)| cover.ids.start);
                let len = message.total_len() as u64;
                match send(rank, &cover, message, next, stats) {
                    Sending::Sent => stats.peers[rank].bytes_sent += len,
                    Sending::Dropped => {
                        stats.messages_unsent += 1;
                        stats.losses.unsent += cover.count;
                    }
                    Sending::Stalled(message) => {
                        stats.peers[rank].stalls += u64::from(!is_retry);
                        queue.messages.push_front((cover, message));
                        queue.stalled_since = Some(now);
                        return true;
                    }
                }
                is_retry = false;
            }
            false
        });
    }

    pub(crate) fn drop_all(&mut self, stats: &mut Stats, now: Time) {
        self.send(stats, now, |_, _, _, _, _| Sending::Dropped);
    }
}
