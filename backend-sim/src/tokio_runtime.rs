//! Runs a tokio runtime and the simulation in turn, on one clock.
//!
//! Tokio's clock is paused. Whenever tokio has nothing to do, the simulation runs its next instant
//! and tokio's clock follows. If that instant is beyond tokio's next tick, tokio moves its clock
//! first, to its own next timer at the most, and the simulation follows.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use evfab_api::Time;
use tokio::time::Instant;

use crate::Simulation;
use crate::runtime::Runtime;
use crate::sync::lock;

/// Tokio's timers fire at whole milliseconds since its start.
const TICK: Duration = Duration::from_millis(1);
/// A task that sleeps this long counts as one that never wakes.
const FOR_EVER: Duration = Duration::from_secs(365 * 86_400);

/// What tokio's hooks tell the loop.
#[derive(Default)]
struct Hooks {
    is_idle: AtomicBool,
    /// Whether tokio may sleep, and so move its clock.
    may_sleep: AtomicBool,
    waker: Mutex<Option<Waker>>,
}

impl Hooks {
    fn wake(&self) {
        self.is_idle.store(true, SeqCst);
        lock(&self.waker).iter().for_each(Waker::wake_by_ref);
    }

    /// Ready when tokio is about to sleep, or if it may sleep, when it has.
    async fn next(&self, may_sleep: bool) {
        self.may_sleep.store(may_sleep, SeqCst);
        self.is_idle.store(false, SeqCst);
        poll_fn(|cx| {
            *lock(&self.waker) = Some(cx.waker().clone());
            if self.is_idle.load(SeqCst) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        self.may_sleep.store(false, SeqCst);
    }
}

async fn keep_in_step(runtime: &Runtime, hooks: &Hooks) -> ! {
    let (start, origin) = (runtime.now(), Instant::now());
    let tokios_now = || start + origin.elapsed();
    let last_tick = |time: Time| start + Duration::from_millis((time - start).as_millis() as u64);
    loop {
        hooks.next(false).await;
        let next_tick = last_tick(runtime.now()) + TICK;
        match runtime.next_work() {
            Some(due) if due <= next_tick => runtime.run_instant(next_tick),
            due => {
                let until = due.map_or(next_tick + 2 * FOR_EVER, last_tick);
                let timer = tokio::time::sleep_until(origin + (until - start));
                futures_lite::future::or(timer, hooks.next(true)).await;
                // Tokio stops short of a far timer, at the start of its wheel's slot.
                if due.is_none() && tokios_now() - runtime.now() > FOR_EVER {
                    runtime.fail_as_deadlock();
                }
                runtime.pass_time(tokios_now());
            }
        }
        if runtime.now() > tokios_now() {
            tokio::time::advance(runtime.now() - tokios_now()).await;
        }
    }
}

impl Simulation {
    /// Like [`block_on`](Self::block_on), inside a tokio runtime that keeps the simulation's time.
    /// So code that uses `tokio::spawn`, `tokio::time` and `tokio::sync` runs unchanged, with a
    /// handle from [`Node::open_handle`](crate::Node::open_handle). Needs evfab's feature `sim-tokio`.
    ///
    /// The runtime has one thread and no I/O, and its tasks are dropped when `future` ends. They
    /// belong to no node: a crash stops the node's transport, and its users get errors. Time passes
    /// only while every task waits.
    ///
    /// A seed gives the same run, unless the code uses threads or tokio's own random numbers. So
    /// write `biased;` in `select!`, and do not let several tasks wait on one `watch` channel.
    ///
    /// # Panics
    ///
    /// Inside another tokio runtime, and on a deadlock or a livelock.
    ///
    /// # Examples
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let simulation = evfab::sim::Simulation::new(1);
    /// let net = simulation.add_node("host0").open_handle();
    /// let task = async move {
    ///     tokio::time::sleep(Duration::from_secs(3600)).await; // takes no real time
    ///     net.now()
    /// };
    /// let woke = simulation.block_on_tokio(async { tokio::spawn(task).await.unwrap() });
    /// assert_eq!(woke, evfab::Time::ZERO + Duration::from_secs(3600));
    /// ```
    pub fn block_on_tokio<F: Future>(&self, future: F) -> F::Output {
        let hooks = Arc::new(Hooks::default());
        let (before, after) = (hooks.clone(), hooks.clone());
        let tokio = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .on_thread_park(move || {
                if !before.may_sleep.load(SeqCst) {
                    before.wake();
                }
            })
            .on_thread_unpark(move || {
                if after.may_sleep.load(SeqCst) {
                    after.wake();
                }
            })
            .build()
            .expect("a runtime without I/O needs nothing of the system");
        // A runtime that runs the simulation is no foreign executor.
        let _clock = self.clock();
        let (mut future, mut in_step) = (pin!(future), pin!(keep_in_step(self.runtime(), &hooks)));
        tokio.block_on(poll_fn(|cx| {
            let Poll::Pending = in_step.as_mut().poll(cx);
            future.as_mut().poll(cx)
        }))
    }
}
