//! The tasks of one end of a channel.

use std::rc::Rc;
use std::time::Duration;

use evfab_api::{ErrorKind, Parts, Pool, ReceivePool};
use futures_lite::future::or;

use super::api::{Channel, Mishap};
use super::ledger::{Fate, SHORTEST};
use super::{Actor, Greeting};
use crate::torture::event_handling::address_of;
use crate::torture::model::require;

pub(super) const BUFFER_SIZE: usize = 2048;

pub(super) struct End {
    actor: Rc<Actor>,
    channel: Channel,
    /// Its place in the ledger.
    index: usize,
}

impl End {
    pub(super) async fn run(actor: Rc<Actor>, channel: Channel, index: usize) {
        let (outgoing, incoming) = (actor.pool(12).await, actor.pool(3).await);
        let (Some(outgoing), Some(incoming)) = (outgoing, incoming) else { return };
        let end = Rc::new(Self { actor: actor.clone(), channel, index });
        // Its tasks and with them the channel are dropped, whatever they wait for.
        let life = Duration::from_nanos(actor.below(500_000) as u64);
        let is_dropped = actor.one_in(6);
        let spawn = |task: std::pin::Pin<Box<dyn Future<Output = ()>>>| match is_dropped {
            true => actor.spawn(or(task, actor.simulation.sleep(life))),
            false => actor.spawn(task),
        };
        for _ in 0..actor.below(4) {
            spawn(Box::pin(end.clone().send(outgoing.clone())));
        }
        let has_parts = actor.one_in(4);
        let is_pooled = !has_parts && actor.one_in(2);
        let shared = ReceivePool::new(incoming.clone(), 1).expect("it has buffers");
        if is_pooled && end.channel.receive_from(&shared).await.is_err() {
            return;
        }
        for _ in 0..=actor.below(2) {
            spawn(Box::pin(
                end.clone().receive(Some(incoming.clone()).filter(|_| !is_pooled), has_parts),
            ));
        }
        spawn(Box::pin(end.finish()));
    }

    fn check(&self, mishap: &Mishap) {
        let is_kept = mishap.has_value || mishap.was_posted;
        require!(1, is_kept, "end {} lost a buffer that was never posted", self.index);
    }

    async fn send(self: Rc<Self>, pool: Pool) {
        let (actor, window) = (&self.actor, Greeting::read(&self.channel.peer_data()).1);
        for _ in 0..actor.below(40) {
            let Some(mut buffer) = actor.maybe(pool.acquire()).await else { continue };
            buffer.set_len(SHORTEST + (actor.below(BUFFER_SIZE - SHORTEST) >> actor.below(8)));
            let address = buffer.as_ptr().addr();
            let is_same = |parts: &Parts| address_of(parts) == address;
            if let Some(window) = window.filter(|_| actor.one_in(6)) {
                match actor.maybe(self.channel.rma(buffer.into(), &window, actor.one_in(2))).await {
                    Some(Ok(parts)) => require!(1, is_same(&parts), "RMA gave back other memory"),
                    Some(Err(mishap)) => self.check(&mishap),
                    None => {}
                }
                continue;
            }
            let (number, way) =
                (actor.ledger.borrow_mut().fill(self.index, &mut buffer), actor.below(5));
            let fate = match actor.maybe(self.channel.send(buffer, way)).await {
                Some(Ok(parts)) => {
                    require!(1, parts.iter().all(is_same), "a send gave back other memory");
                    Fate::Accepted
                }
                Some(Err(mishap)) => {
                    self.check(&mishap);
                    if mishap.was_posted { Fate::Unknown } else { Fate::NotSent }
                }
                None if way < 2 => Fate::Unknown,
                None => Fate::NotSent,
            };
            actor.ledger.borrow_mut().settle(self.index, number, fate);
            match actor.below(16) {
                0 => drop(actor.maybe(self.channel.flush()).await),
                1 | 2 => actor.pause(100).await,
                _ => {}
            }
        }
    }

    /// Posts from `pool`, unless the channel has a receive pool.
    async fn receive(self: Rc<Self>, pool: Option<Pool>, has_parts: bool) {
        let actor = &self.actor;
        let failure = loop {
            while let Some(buffer) = pool.as_ref().and_then(Pool::take)
                && self.channel.post_receive(buffer, has_parts && actor.one_in(2)).is_ok()
            {
            }
            match actor.maybe(self.channel.receive(has_parts)).await {
                Some(Ok(message)) => {
                    actor.ledger.borrow_mut().receive(self.index, &message.to_bytes())
                }
                Some(Err(error)) => break error,
                None => {}
            }
            if actor.one_in(8) {
                actor.pause(100).await;
            }
        };
        if failure.kind() == ErrorKind::PeerClosed {
            actor.ledger.borrow_mut().ends[self.index].has_read_to_the_end = true;
        }
    }

    async fn finish(self: Rc<Self>) {
        let actor = &self.actor;
        match actor.one_in(2) {
            true => actor.pause(3000).await,
            false => actor.simulation.sleep(Duration::from_millis(20)).await,
        }
        actor.ledger.borrow_mut().leave(self.index);
        if actor.one_in(6) {
            return self.channel.abort();
        }
        let timeout = Duration::from_micros(if actor.one_in(4) { 20 } else { 100_000 });
        let closed = actor.maybe(self.channel.close(timeout)).await;
        actor.ledger.borrow_mut().ends[self.index].has_delivered = closed == Some(Ok(()));
    }
}
