//! The handle by which other threads watch and steer a node.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::Duration;

use evfab_api::Time;

use crate::Stats;

const PUBLISH_EVERY: Duration = Duration::from_millis(1);

/// Where a node is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Phase {
    /// It waits for the other nodes.
    Joining,
    /// It takes part in a run.
    Running,
    /// Its run is ending, or it retires.
    Stopping,
    /// Its run is over, and it [keeps its links](crate::Node::keep_links) for the next.
    BetweenRuns,
    /// Its last run is over.
    Closed,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Order {
    Stop { within: Option<Duration> },
    Retire,
    Start(u64),
    Close,
}

#[derive(Debug)]
struct Shared {
    has_orders: AtomicBool,
    orders: Mutex<VecDeque<Order>>,
    view: Mutex<(Phase, Stats)>,
    waker: Waker,
}

/// Watches and steers a [`Node`](crate::Node) from any thread. No call waits for the node, and the
/// node never waits for a watcher during a run. Orders take effect in turn, at the node's next step.
///
/// ```
/// use evfab::event_builder::{Config, Drive, Generator, Node, Phase};
///
/// let host = evfab::sim::Simulation::new(1).add_node("host");
/// let config = Config::new(vec![host.address(7000)]);
/// let mut node = Node::new(host.open(), &config, 0, Generator::default(), drop)?;
/// let control = node.control();
/// let shifter = std::thread::spawn(move || {
///     while control.stats().events_built < 1000 {
///         std::thread::yield_now();
///     }
///     control.stop();
///     control
/// });
/// node.run()?;
/// assert_eq!(shifter.join().unwrap().phase(), Phase::Closed);
/// assert!(node.stats().is_lossless());
/// # Ok::<(), evfab::event_builder::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Control(Arc<Shared>);

impl Control {
    /// The node's counts, as of a millisecond ago at most. After a run they are final.
    pub fn stats(&self) -> Stats {
        lock(&self.0.view).1.clone()
    }

    /// Where the node is.
    pub fn phase(&self) -> Phase {
        lock(&self.0.view).0
    }

    /// Ends the run on all nodes, after the last event that any source has read. It loses nothing,
    /// and so waits for slow sinks.
    pub fn stop(&self) {
        self.order(Order::Stop { within: None });
    }

    /// Like [`stop`](Self::stop), but after `limit` all nodes drop what they hold, and count it as lost.
    pub fn stop_within(&self, limit: Duration) {
        self.order(Order::Stop { within: Some(limit) });
    }

    /// Has this node leave the run without loss, while the others go on. Later events lack its
    /// source's fragment. When the last builder retires, the run ends.
    pub fn retire(&self) {
        self.order(Order::Retire);
    }

    /// Stops the current run, and has [`Node::next_run`](crate::Node::next_run) start this one on all
    /// nodes. Later orders apply to the new run, but for a `stop_within` that comes while the old
    /// run is still ending.
    pub fn start_run(&self, run_number: u64) {
        self.order(Order::Start(run_number));
    }

    /// Stops the current run, and tells all nodes that none follows.
    pub fn close(&self) {
        self.order(Order::Close);
    }

    fn order(&self, order: Order) {
        lock(&self.0.orders).push_back(order);
        self.0.has_orders.store(true, Ordering::Release);
        self.0.waker.wake_by_ref();
    }
}

/// The node's end.
#[derive(Debug)]
pub(super) struct Controlled {
    control: Control,
    pub(super) orders: VecDeque<Order>,
    publish_at: Time,
}

impl Controlled {
    pub(super) fn new(stats: &Stats, waker: Waker) -> Self {
        let (has_orders, orders) = Default::default();
        let view = Mutex::new((Phase::Joining, stats.clone()));
        let control = Control(Arc::new(Shared { has_orders, orders, view, waker }));
        Self { control, orders: VecDeque::new(), publish_at: Time::ZERO }
    }

    pub(super) fn control(&self) -> &Control {
        &self.control
    }

    pub(super) fn collect_orders(&mut self) {
        let shared = &self.control.0;
        if shared.has_orders.load(Ordering::Relaxed)
            && shared.has_orders.swap(false, Ordering::Acquire)
        {
            self.orders.append(&mut lock(&shared.orders));
        }
    }

    /// Shows the counts if that is due and nobody is reading. Returns when to try again.
    pub(super) fn publish_soon(&mut self, phase: Phase, stats: &Stats, now: Time) -> Time {
        if Arc::strong_count(&self.control.0) == 1 {
            return Time::NEVER;
        }
        if now < self.publish_at {
            return self.publish_at;
        }
        let Ok(mut view) = self.control.0.view.try_lock() else { return now + PUBLISH_EVERY };
        if (view.0, &view.1) != (phase, stats) {
            (*view, self.publish_at) = ((phase, stats.clone()), now + PUBLISH_EVERY);
        }
        Time::NEVER
    }

    pub(super) fn publish(&self, phase: Phase, stats: &Stats) {
        *lock(&self.control.0.view) = (phase, stats.clone());
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
