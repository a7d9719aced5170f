//! Decides which channel gets the next buffer of a shared receive pool.
//!
//! A posted receive cannot be taken back, so every channel must always be able to have one buffer.
//! The pool's other buffers are its surplus. A channel takes one of those only while it holds fewer
//! of them than remain: the first busy channel gets at most half, and some are left for the next.

use std::collections::VecDeque;
use std::ops::Range;
use std::task::{Context, Poll, Waker};

use slab::Slab;

use super::channel::{ChannelState, PoolShare};
use super::channels::Channels;
use crate::error::cause;
use crate::{Buffer, Error, HandleId, ReceivePool, Step};

pub(crate) struct SharedPool {
    pool: ReceivePool,
    members: usize,
    /// Buffers that channels hold beyond their first.
    extras: usize,
    /// Channels that used a buffer since the last round.
    active: VecDeque<HandleId>,
    /// Channels with no buffer, in the order that they ran out.
    empty: VecDeque<HandleId>,
}

#[derive(Default)]
pub(crate) struct ReceivePools(Slab<SharedPool>);

impl ReceivePools {
    pub(crate) fn join(
        &mut self,
        channel: &mut ChannelState,
        pool: &ReceivePool,
    ) -> Result<(), Error> {
        if channel.pool_share.is_some() {
            return Err(cause::POOL_TWICE.at(Step::Receive));
        }
        let known = self.0.iter().find(|(_, shared)| shared.pool.shares_buffers_with(pool));
        let (members, places) = known
            .map_or((0, pool.channels()), |(_, shared)| (shared.members, shared.pool.channels()));
        if members >= places {
            return Err(cause::POOL_TAKEN.at(Step::Receive).sizes(places, 0));
        }
        let key = known.map(|(key, _)| key).unwrap_or_else(|| {
            let (pool, (members, extras, active, empty)) = (pool.clone(), Default::default());
            self.0.insert(SharedPool { pool, members, extras, active, empty })
        });
        self.0[key].members += 1;
        self.0[key].empty.push_back(channel.id);
        channel.pool_share = Some(PoolShare { pool: key, held: 0, target: 1, queued: true });
        Ok(())
    }

    pub(crate) fn leave(&mut self, channel: &mut ChannelState) {
        let Some(share) = channel.pool_share.take() else { return };
        self.0[share.pool].members -= 1;
        if self.0[share.pool].members == 0 {
            self.0.remove(share.pool);
        }
    }

    /// One of a pool's buffers has left the channel's queue.
    pub(crate) fn on_used(&mut self, channel: &mut ChannelState) {
        let Some(share) = &mut channel.pool_share else { return };
        let shared = &mut self.0[share.pool];
        share.held -= 1;
        if share.held > 0 {
            shared.extras -= 1;
        }
        if !std::mem::replace(&mut share.queued, true) {
            shared.active.push_back(channel.id);
        }
    }

    pub(crate) fn keys(&self) -> Range<usize> {
        0..self.0.capacity()
    }

    pub(crate) fn get(&mut self, key: usize) -> Option<&mut SharedPool> {
        self.0.get_mut(key)
    }
}

/// The share of a channel that can still take receives, and how many receives it has.
fn share_of(channels: &mut Channels, id: HandleId) -> Option<(&mut PoolShare, usize)> {
    let channel = channels
        .find(id)
        .map(|index| &mut channels[index])
        .filter(|channel| channel.takes_receives())?;
    Some((channel.pool_share.as_mut()?, channel.receives.len()))
}

impl SharedPool {
    /// Begins a round: a channel that ran out should hold more, and one that used few, fewer.
    pub(crate) fn adjust_targets(&mut self, channels: &mut Channels, depth: usize) {
        for _ in 0..self.active.len() {
            let Some(id) = self.active.pop_front() else { break };
            let Some((share, _)) = share_of(channels, id) else { continue };
            if share.held == 0 {
                share.target = (share.target * 2).min(depth);
                self.empty.push_back(id);
            } else {
                if share.held * 4 > share.target * 3 {
                    share.target -= 1;
                }
                self.active.push_back(id);
            }
        }
    }

    /// The next buffer to post, and its channel. None goes beyond a channel's first unless it has
    /// fewer than `depth` receives. If the pool has none for an empty channel, it wakes `waker` later.
    pub(crate) fn next_refill(
        &mut self,
        channels: &mut Channels,
        depth: usize,
        waker: &Waker,
    ) -> Option<(usize, Buffer)> {
        let pool = self.pool.pool();
        while let Some(&id) = self.empty.front() {
            if let Some((share, _)) = share_of(channels, id) {
                let Poll::Ready(buffer) = pool.poll_take(&mut Context::from_waker(waker)) else {
                    break;
                };
                share.held = 1;
                self.active.extend(self.empty.pop_front());
                return Some((id.index(), buffer));
            }
            self.empty.pop_front();
        }
        let surplus = pool.count() - self.pool.channels();
        while let Some(&id) = self.active.front() {
            if let Some((share, receives)) = share_of(channels, id) {
                share.queued = false;
                let may_take = share.held < share.target
                    && share.held - 1 < surplus - self.extras
                    && self.empty.is_empty()
                    && receives < depth;
                if let Some(buffer) = may_take.then(|| pool.take()).flatten() {
                    (share.held, self.extras) = (share.held + 1, self.extras + 1);
                    return Some((id.index(), buffer));
                }
            }
            self.active.pop_front();
        }
        None
    }

    pub(crate) fn has_empty_channel(&self) -> bool {
        !self.empty.is_empty()
    }
}
