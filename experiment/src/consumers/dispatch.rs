//! Which worker gets a block, and what becomes of those of a worker that goes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use evfab_event_builder::Block;

use super::client::{Client, Exported};
use crate::local_socket::Socket;

/// An offer that has waited this long goes to a worker that is idle.
const LONGEST_OFFER: Duration = Duration::from_millis(2);

#[derive(Debug)]
pub(super) struct Dispatch {
    pub(super) workers: Vec<Client>,
    pub(super) memories: Vec<Exported>,
    /// Blocks that no worker has been offered.
    waiting: VecDeque<Block>,
    /// The most blocks here and at the workers.
    limit: usize,
    offers: u64,
    /// The node, while it waits for room or for the last block.
    pub(super) waiter: Option<Waker>,
}

impl Dispatch {
    pub(super) fn new(limit: usize) -> Self {
        let (workers, memories, waiting, offers, waiter) = Default::default();
        Self { workers, memories, waiting, limit, offers, waiter }
    }

    pub(super) fn outstanding(&self) -> usize {
        self.waiting.len() + self.workers.iter().map(|worker| worker.held).sum::<usize>()
    }

    pub(super) fn offers(&self) -> u64 {
        self.offers
    }

    pub(super) fn has_room(&self) -> bool {
        self.outstanding() < self.limit && self.workers.iter().any(Client::has_room)
    }

    pub(super) fn push(&mut self, block: Block) {
        self.waiting.push_back(block);
        self.offer_waiting();
        // Until then, the thread's tick brings credits back soon enough, and costs less.
        if 2 * self.outstanding() >= self.limit {
            self.ask_for_wake();
        }
    }

    pub(super) fn ask_for_wake(&self) {
        self.workers.iter().for_each(Client::ask_for_wake);
    }

    /// Frees finished blocks, and returns whether there were any.
    pub(super) fn collect(&mut self) -> bool {
        self.workers.iter_mut().map(Client::collect).sum::<usize>() > 0
    }

    fn offer_waiting(&mut self) {
        while !self.waiting.is_empty() {
            let with_room = self.workers.iter_mut().filter(|worker| worker.has_room());
            let Some(worker) =
                with_room.min_by_key(|worker| (worker.is_lagging, worker.held, worker.last_offer))
            else {
                return;
            };
            let Some(block) = self.waiting.pop_front() else { return };
            self.offers += 1;
            match worker.offer(&block, self.offers, &self.memories) {
                Ok(true) => {}
                Ok(false) => self.waiting.push_front(block),
                Err(error) => block.fail(error),
            }
        }
    }

    /// Moves offers from workers that are busy, stopped or leaving to those that are idle.
    pub(super) fn rebalance(&mut self) {
        let is_idle = |worker: &Client| worker.held == 0 && worker.has_room() && !worker.is_lagging;
        let (has_idle, now) = (self.workers.iter().any(is_idle), Instant::now());
        for worker in self.workers.iter_mut().filter(|worker| has_idle || worker.is_leaving) {
            let revoked = worker.revoke(if worker.is_leaving { now } else { now - LONGEST_OFFER });
            worker.is_lagging |= !revoked.is_empty();
            self.waiting.extend(revoked);
        }
        self.offer_waiting();
    }

    pub(super) fn worker_at(&mut self, socket: &Arc<Socket>) -> Option<&mut Client> {
        self.workers.iter_mut().find(|worker| Arc::ptr_eq(&worker.socket, socket))
    }

    /// The worker's socket has closed, so nothing reads its blocks any more.
    pub(super) fn remove(&mut self, socket: &Arc<Socket>, rank: usize) {
        let is_it = |worker: &mut Client| Arc::ptr_eq(&worker.socket, socket);
        let Some(mut worker) = self.workers.extract_if(.., is_it).next() else { return };
        worker.collect();
        self.waiting.extend(worker.revoke(Instant::now()));
        match worker.abandon_all() {
            0 => tracing::info!(rank, process = socket.process, "a worker has left"),
            events => tracing::warn!(
                rank,
                process = socket.process,
                events,
                "a worker has died, and its events are lost"
            ),
        }
    }

    /// Counts all that is outstanding as lost.
    pub(super) fn give_up(&mut self) {
        self.collect();
        for worker in &mut self.workers {
            self.waiting.extend(worker.revoke(Instant::now()));
            worker.abandon_all();
        }
        self.waiting.drain(..).for_each(|block| block.abandon());
    }
}
