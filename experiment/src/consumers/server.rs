//! The publisher's thread, which listens to the consumers.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use evfab_event_builder::Block;

use super::client::Client;
use super::dispatch::Dispatch;
use super::protocol::{self, Layout, ToBuilder, ToConsumer};
use crate::local_socket::{self, Listener, Received, Signal, Socket};
use crate::lock;

const MOST_CONSUMERS: usize = 256;
/// How often the thread looks for finished blocks while any are out.
const TICK: Duration = Duration::from_millis(1);
/// After a copy for monitors, the next waits this many times as long as that took.
const SAMPLE_PAUSE: u32 = 100;

#[derive(Debug)]
pub(super) struct State {
    pub(super) dispatch: Dispatch,
    /// The first takes consumers, and the second claims the rank. None once the publisher is dropped.
    pub(super) listeners: Option<Arc<[Listener; 2]>>,
    pub(super) sockets: Vec<Arc<Socket>>,
    /// The monitors that wait for a block.
    pub(super) sampling: Vec<Arc<Socket>>,
    pub(super) sample: Option<Block>,
    pub(super) sample_from: Instant,
    pub(super) takes_workers: bool,
    /// The thread sleeps with no time limit.
    pub(super) is_parked: bool,
}

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) rank: usize,
    pub(super) layout: Layout,
    pub(super) state: Mutex<State>,
    pub(super) signal: Signal,
}

impl Shared {
    pub(super) fn serve(&self) {
        let mut offers_seen = 0;
        loop {
            let mut state = lock(&self.state);
            let (listeners, sockets) = (state.listeners.clone(), state.sockets.clone());
            let is_idle = state.dispatch.outstanding() == 0;
            if is_idle && listeners.is_none() {
                return;
            }
            state.is_parked = is_idle
                && std::mem::replace(&mut offers_seen, state.dispatch.offers()) == offers_seen;
            let timeout = (!state.is_parked).then_some(TICK);
            drop(state);

            let own = [self.signal.as_fd()]
                .into_iter()
                .chain(listeners.iter().map(|both| both[0].as_fd()));
            let ready =
                local_socket::wait(sockets.iter().map(|socket| socket.as_fd()).chain(own), timeout);
            let (ready_sockets, ready_own) = ready.split_at(sockets.len());
            let listening = listeners.filter(|_| ready_own[1]);
            // A publisher that is being dropped waits for this, and then says goodbye to all.
            if let Some(socket) = listening.as_ref().and_then(|both| both[0].accept()) {
                lock(&self.state).add(socket);
            }
            drop(listening);
            if ready_own[0] {
                self.signal.clear();
                self.send_sample();
            }
            let mut state = lock(&self.state);
            for (socket, _) in sockets.iter().zip(ready_sockets).filter(|(_, is_ready)| **is_ready)
            {
                self.read(socket, &mut state);
            }
            let has_news = state.dispatch.collect() | ready.contains(&true);
            state.dispatch.rebalance();
            state.dispatch.waiter.take_if(|_| has_news).into_iter().for_each(Waker::wake);
        }
    }

    fn read(&self, socket: &Arc<Socket>, state: &mut State) {
        // A consumer that never stops talking must not keep the lock.
        for _ in 0..64 {
            let is_worker = state.dispatch.worker_at(socket).is_some();
            match socket.receive() {
                Received::Nothing => return,
                Received::Message(ToBuilder::JoinAsWorker, _) if !is_worker => {
                    self.admit(socket, state)
                }
                Received::Message(ToBuilder::JoinAsMonitor, _) => {
                    socket.send(&ToConsumer::Welcome { rank: self.rank, slots: self.layout }, None);
                }
                Received::Message(ToBuilder::Sample, _) => {
                    state.sampling.retain(|other| !Arc::ptr_eq(other, socket));
                    state.sampling.push(socket.clone());
                }
                Received::Message(ToBuilder::JoinAsWorker | ToBuilder::Wake, _) => {}
                // It may still be reading its blocks, so only its own close ends a worker.
                Received::Message(ToBuilder::Leave, _) | Received::Wrong(_) if is_worker => {
                    state
                        .dispatch
                        .worker_at(socket)
                        .into_iter()
                        .for_each(|worker| worker.is_leaving = true);
                }
                Received::Wrong(error) => {
                    socket.send(&ToConsumer::Refused(error.to_string()), None);
                    return state.forget(socket, self.rank);
                }
                Received::Message(ToBuilder::Leave, _) | Received::Closed => {
                    return state.forget(socket, self.rank);
                }
            }
        }
    }

    fn admit(&self, socket: &Arc<Socket>, state: &mut State) {
        let welcome = || {
            Client::welcome(socket.clone(), self.rank, self.layout)
                .map_err(|error| error.to_string())
        };
        match if state.takes_workers { welcome() } else { Err("it serves only monitors".into()) } {
            Ok(worker) => {
                tracing::info!(rank = self.rank, process = socket.process, "a worker has joined");
                state.dispatch.workers.push(worker);
            }
            Err(reason) => drop(socket.send(&ToConsumer::Refused(reason), None)),
        }
    }

    fn send_sample(&self) {
        let Some(block) = lock(&self.state).sample.clone() else { return };
        let (began, copy) = (Instant::now(), protocol::write_copy(&block));
        drop(block);
        let mut state = lock(&self.state);
        (state.sample, state.sample_from) = (None, began + began.elapsed() * SAMPLE_PAUSE);
        if let Ok(copy) = copy {
            for monitor in state.sampling.drain(..) {
                monitor.send(&ToConsumer::Copy { slot: 0 }, Some(copy.as_fd()));
            }
        }
    }
}

impl State {
    fn add(&mut self, socket: Socket) {
        if self.sockets.len() < MOST_CONSUMERS {
            self.sockets.push(Arc::new(socket));
        } else {
            socket.send(&ToConsumer::Refused(format!("it has {MOST_CONSUMERS} consumers")), None);
        }
    }

    fn forget(&mut self, socket: &Arc<Socket>, rank: usize) {
        self.sockets.retain(|other| !Arc::ptr_eq(other, socket));
        self.sampling.retain(|other| !Arc::ptr_eq(other, socket));
        self.dispatch.remove(socket, rank);
    }
}
