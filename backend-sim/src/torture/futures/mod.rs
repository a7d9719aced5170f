//! Torture for the futures of `aio` and of handles, which are dropped at random.
//!
//! Each node uses one of the two. Every end of a channel has several tasks that send, write and
//! receive, and one that ends the channel. In the end every task must have ended, and every buffer
//! must be back.

mod api;
mod end;
mod ledger;

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use evfab_api::{
    AcceptOptions, Access, ConnectOptions, MemoryRegion, Pool, Region, RemoteHandle, SharedMemory,
    Time, TransportOptions,
};
use futures_lite::future::or;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::api::{Acceptor, Net};
use self::end::{BUFFER_SIZE, End};
use self::ledger::Ledger;
use super::model::require;
use super::{FAULT_PHASE, Phase, Setup, node_name, setup_random};
use crate::{Node, Simulation};

const PORT: u16 = 7000;
const CONNECTS: usize = 3;

/// One life of a node.
struct Actor {
    simulation: Simulation,
    node: Node,
    net: Net,
    random: RefCell<ChaCha8Rng>,
    ledger: Rc<RefCell<Ledger>>,
    /// Tasks that have not ended.
    tasks: Cell<usize>,
    pools: RefCell<Vec<Pool>>,
}

impl Actor {
    fn below(&self, limit: usize) -> usize {
        self.random.borrow_mut().random_range(0..limit)
    }

    fn one_in(&self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    /// Often nothing, and at most `micros`.
    fn pause(&self, micros: usize) -> impl Future<Output = ()> + use<> {
        let nanos = self.below(micros * 1000) >> self.below(12);
        self.simulation.sleep(Duration::from_nanos(nanos as u64))
    }

    fn spawn(self: &Rc<Self>, task: impl Future<Output = ()> + 'static) {
        let actor = self.clone();
        self.tasks.update(|tasks| tasks + 1);
        self.node.spawn(async move {
            task.await;
            actor.tasks.update(|tasks| tasks - 1);
        });
    }

    /// Polls `future` at once. While faults strike, it may drop it after some polls or some time.
    async fn maybe<F: Future>(&self, future: F) -> Option<F::Output> {
        if self.simulation.now() >= Time::ZERO + 2 * FAULT_PHASE || self.below(3) > 0 {
            return Some(future.await);
        }
        if self.one_in(2) {
            return self.net.timeout(Duration::from_nanos(self.below(50_000) as u64), future).await;
        }
        let (mut future, mut polls) = (pin!(future), 1 + self.below(3));
        // It is dropped when it has been woken, or at the end of a poll.
        let is_dropped_when_woken = self.one_in(2);
        poll_fn(|cx| {
            if polls == 0 {
                return Poll::Ready(None);
            }
            polls -= 1;
            match future.as_mut().poll(cx) {
                Poll::Pending if polls == 0 && !is_dropped_when_woken => Poll::Ready(None),
                polled => polled.map(Some),
            }
        })
        .await
    }

    /// Tries again after an injected failure. `None` once the transport has stopped.
    async fn pool(&self, count: usize) -> Option<Pool> {
        for _ in 0..100 {
            if let Some(Ok(pool)) = self.maybe(self.net.pool(count, BUFFER_SIZE)).await {
                self.pools.borrow_mut().push(pool.clone());
                return Some(pool);
            }
        }
        None
    }

    async fn window(&self) -> Option<Region> {
        let memory = SharedMemory::from(vec![0; BUFFER_SIZE]);
        self.net.register_shared(&memory, Access::REMOTE).await.ok()
    }

    async fn connect(self: Rc<Self>, peer: usize, greeting: Greeting) {
        self.pause(1000).await;
        let id = self.ledger.borrow_mut().new_channel();
        let options =
            ConnectOptions::new().data(greeting.with(id)).timeout(Duration::from_millis(50));
        let address = format!("{}:{PORT}", node_name(peer)).parse().expect("it is well-formed");
        if let Some(Ok(channel)) = self.maybe(self.net.connect(&address, &options)).await {
            End::run(self, channel, 2 * id).await;
        }
    }

    async fn serve(self: Rc<Self>, acceptor: Acceptor, greeting: Greeting) {
        let (looks_first, options) = (self.one_in(2), AcceptOptions::new().data(greeting.with(0)));
        loop {
            let accepted = match looks_first {
                true => self.maybe(acceptor.answer(&options)).await,
                false => self.maybe(acceptor.accept_next()).await.map(|next| next.map(Some)),
            };
            match accepted {
                Some(Ok(Some(channel))) => {
                    let id = Greeting::read(&channel.peer_data()).0;
                    self.spawn(End::run(self.clone(), channel, 2 * id + 1));
                }
                Some(Err(_)) => return,
                Some(Ok(None)) | None => {}
            }
        }
    }

    async fn live(self: Rc<Self>, index: usize, setup: Setup) {
        let window = self.window().await;
        let greeting = Greeting(window.as_ref().and_then(|it| it.remote_handle().ok()));
        let Ok(acceptor) = self.net.listen(&self.node.address(PORT)).await else { return };
        for _ in 0..CONNECTS {
            let peer = (index + 1 + self.below(setup.nodes - 1)) % setup.nodes;
            self.spawn(self.clone().connect(peer, greeting));
        }
        let quiet = self.simulation.sleep(Duration::from_millis(100));
        let stop = async {
            if self.one_in(8) {
                self.pause(4000).await;
                self.net.shutdown().await;
            }
            quiet.await;
        };
        or(self.clone().serve(acceptor, greeting), stop).await;
    }

    fn audit(&self) {
        let (name, tasks) = (self.node.name(), self.tasks.get());
        require!(15, tasks == 0, "{name} has {tasks} tasks that were never woken");
        for pool in self.pools.borrow().iter() {
            let missing = pool.count() - pool.available();
            require!(14, missing == 0, "{name} lacks {missing} buffers after every channel's end");
        }
        let channels = self.simulation.block_on(self.net.open_channels());
        require!(5, channels == 0, "{name} has {channels} channels that never closed");
    }
}

/// Connect and accept data: the channel's number, and the node's memory for RMA.
#[derive(Clone, Copy)]
struct Greeting(Option<RemoteHandle>);

impl Greeting {
    fn with(self, id: usize) -> Vec<u8> {
        let handles = RemoteHandle::encode_list(self.0.as_slice()).expect("it is one at most");
        [&[id as u8][..], &handles].concat()
    }

    fn read(data: &[u8]) -> (usize, Option<RemoteHandle>) {
        let Some((id, handles)) = data.split_first() else { return (0, None) };
        let handles = RemoteHandle::decode_list(handles).expect("connect data arrives unchanged");
        ((*id).into(), handles.first().copied())
    }
}

/// One run of torture for futures in a new simulation; the test for a [`Campaign`](crate::Campaign).
///
/// # Panics
///
/// If the contract is broken, with the number of its line, or if a future is not cancel safe.
pub fn run_futures(simulation: &Simulation) {
    let mut random = setup_random(simulation.seed());
    let setup = Setup::draw(simulation, &mut random);
    super::disturb(simulation, &mut random, (1, 2));
    let (ledger, actors) = (Rc::<RefCell<Ledger>>::default(), Rc::new(RefCell::new(Vec::new())));
    for index in 0..setup.nodes {
        let (simulation, ledger, actors) = (simulation.clone(), ledger.clone(), actors.clone());
        simulation.add_node(&node_name(index)).boot(move |node| {
            let mut random = ChaCha8Rng::seed_from_u64(setup.seed);
            random.set_stream(!(node.restarts() << 8 | index as u64));
            // A receive that `aio` refuses for want of budget would never be posted again.
            let net = match random.random() {
                true => Net::handle(&node, &setup.options),
                false => Net::local(&node, &TransportOptions::in_flight(setup.options, 4096)),
            };
            let (simulation, ledger, random) = (simulation.clone(), ledger.clone(), random.into());
            let (tasks, pools) = Default::default();
            let actor = Rc::new(Actor { simulation, node, net, random, ledger, tasks, pools });
            actors.borrow_mut().push((actor.node.restarts(), Rc::downgrade(&actor)));
            async move {
                actor.spawn(actor.clone().live(index, setup));
                // Keeps the actor until the node crashes.
                std::future::pending::<()>().await;
            }
        });
    }
    // A channel whose handles were dropped has 10 seconds to deliver.
    simulation
        .run_for(Phase::Close.start(setup.profile) + Duration::from_secs(11) - simulation.now());
    let actors = actors.take();
    for (restarts, actor) in actors {
        actor.upgrade().filter(|it| it.node.restarts() == restarts).inspect(|actor| actor.audit());
    }
    ledger.borrow().audit(simulation.plan().faults.is_empty());
}
