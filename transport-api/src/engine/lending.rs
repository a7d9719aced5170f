//! Keeps channels supplied with receives from a shared pool.
//!
//! A posted receive cannot be taken back, so lending must never eat into the floor of one buffer a
//! channel. A channel takes a further buffer only while it holds fewer extras than remain of the
//! surplus: the first busy channel gets at most half of it, and some is left for the next.

use std::collections::VecDeque;
use std::task::{Context, Poll};

use super::Core;
use crate::error::cause;
use crate::provider::Provider;
use crate::{Error, HandleId, ReceivePool, Step};

pub(super) struct Lender {
    pool: ReceivePool,
    members: usize,
    /// Buffers lent beyond each channel's first.
    extras: usize,
    /// Channels that used a buffer since the last round.
    active: VecDeque<HandleId>,
    /// Channels with no buffer, in the order that they ran out.
    starved: VecDeque<HandleId>,
}

pub(super) struct Loan {
    lender: usize,
    held: usize,
    /// How many it should hold, going by its recent use.
    target: usize,
    /// It is in `active` or `starved`.
    queued: bool,
}

impl<P: Provider> Core<P> {
    pub(super) fn receive_from(&mut self, index: usize, pool: &ReceivePool) -> Result<(), Error> {
        self.check_lendable(pool.pool().stamp())?;
        let channel = &mut self.channels[index];
        if !channel.takes_receives() {
            return Err(channel.not_open(Step::Receive));
        }
        if channel.loan.is_some() {
            return Err(cause::POOL_TWICE.at(Step::Receive));
        }
        let known = self.lenders.iter().find(|(_, lender)| lender.pool.shares_buffers_with(pool));
        let (members, places) = known
            .map_or((0, pool.channels()), |(_, lender)| (lender.members, lender.pool.channels()));
        if members >= places {
            return Err(cause::POOL_TAKEN.at(Step::Receive).sizes(places, 0));
        }
        let key = known.map(|(key, _)| key).unwrap_or_else(|| {
            let (active, starved) = Default::default();
            self.lenders.insert(Lender {
                pool: pool.clone(),
                members: 0,
                extras: 0,
                active,
                starved,
            })
        });
        self.lenders[key].members += 1;
        self.lenders[key].starved.push_back(channel.id);
        channel.loan = Some(Loan { lender: key, held: 0, target: 1, queued: true });
        self.chores = true;
        self.lend();
        self.stir();
        Ok(())
    }

    /// A lent buffer has left the channel's queue.
    pub(super) fn on_loan_returned(&mut self, index: usize) {
        let channel = &mut self.channels[index];
        let Some(loan) = &mut channel.loan else { return };
        let lender = &mut self.lenders[loan.lender];
        loan.held -= 1;
        if loan.held > 0 {
            lender.extras -= 1;
        }
        if !std::mem::replace(&mut loan.queued, true) {
            lender.active.push_back(channel.id);
        }
        self.chores = true;
    }

    pub(super) fn end_loan(&mut self, index: usize) {
        let Some(loan) = self.channels[index].loan.take() else { return };
        self.lenders[loan.lender].members -= 1;
        if self.lenders[loan.lender].members == 0 {
            self.lenders.remove(loan.lender);
        }
    }

    pub(super) fn lend(&mut self) {
        for key in 0..self.lenders.capacity() {
            if self.lenders.contains(key) {
                self.adjust_targets(key);
                self.feed_starved(key);
                self.top_up(key);
            }
        }
    }

    /// The loan of a channel that can still take receives.
    fn loan(&mut self, id: HandleId) -> Option<&mut Loan> {
        let index = self.find(id)?;
        let channel = &mut self.channels[index];
        channel.takes_receives().then_some(channel.loan.as_mut()?)
    }

    fn adjust_targets(&mut self, key: usize) {
        let depth = self.limits.receive_depth;
        for _ in 0..self.lenders[key].active.len() {
            let Some(id) = self.lenders[key].active.pop_front() else { break };
            let Some(loan) = self.loan(id) else { continue };
            if loan.held == 0 {
                loan.target = (loan.target * 2).min(depth);
                self.lenders[key].starved.push_back(id);
            } else {
                if loan.held * 4 > loan.target * 3 {
                    loan.target -= 1;
                }
                self.lenders[key].active.push_back(id);
            }
        }
    }

    fn feed_starved(&mut self, key: usize) {
        while let Some(&id) = self.lenders[key].starved.front() {
            if self.loan(id).is_some() {
                let taken =
                    self.lenders[key].pool.pool().poll_take(&mut Context::from_waker(&self.waker));
                let Poll::Ready(buffer) = taken else {
                    // Busy polling looks again each time; a sleeper is woken by the pool.
                    self.chores = true;
                    return;
                };
                self.loan(id).into_iter().for_each(|loan| loan.held = 1);
                self.lend_receive(id.index(), buffer);
                self.lenders[key].active.push_back(id);
            }
            self.lenders[key].starved.pop_front();
        }
    }

    fn top_up(&mut self, key: usize) {
        while let Some(id) = self.lenders[key].active.pop_front() {
            while let Some(loan) = self.loan(id) {
                loan.queued = false;
                let (held, target) = (loan.held, loan.target);
                let lender = &self.lenders[key];
                let surplus = lender.pool.pool().count() - lender.pool.channels();
                let may_borrow = held < target
                    && held - 1 < surplus - lender.extras
                    && lender.starved.is_empty()
                    && self.channels[id.index()].receives.len() < self.limits.receive_depth
                    && self.receive_budget.free() > 0;
                let Some(buffer) = may_borrow.then(|| lender.pool.pool().take()).flatten() else {
                    break;
                };
                self.lenders[key].extras += 1;
                self.loan(id).into_iter().for_each(|loan| loan.held += 1);
                self.lend_receive(id.index(), buffer);
            }
        }
    }
}
