//! Waiting for a future without an executor.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use super::TransportHandle;
use super::driver::Local;

/// The flag keeps a wake-up, should the future itself park and use up the thread's token.
struct Unparker {
    thread: Thread,
    is_woken: AtomicBool,
}

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_woken.swap(true, Release) {
            self.thread.unpark();
        }
    }
}

fn new_unparker() -> Arc<Unparker> {
    Arc::new(Unparker { thread: thread::current(), is_woken: AtomicBool::new(false) })
}

thread_local! {
    /// Taken while in use, so that a nested call makes its own.
    static UNPARKER: std::cell::Cell<Option<Arc<Unparker>>> = const { std::cell::Cell::new(None) };
}

impl TransportHandle {
    /// Blocks this thread until `future` ends. The `blocking_` methods are short for this.
    ///
    /// On the thread that has the [`Driver`](super::Driver), it runs the driver meanwhile. So it
    /// works in the simulator too, whose other nodes then run. In a task of tokio it holds up the
    /// other tasks of that thread, as any blocking call does.
    ///
    /// # Examples
    ///
    /// ```
    /// # let simulation = evfab::sim::Simulation::new(1);
    /// # let net = simulation.add_node("host0").open_handle();
    /// let pool = net.block_on(net.pool(16, 4096))?;
    /// assert_eq!(net.block_on(pool.acquire()).capacity(), 4096);
    /// # Ok::<(), evfab::SetupError>(())
    /// ```
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        let mut future = pin!(future);
        let mut poll = |waker: &Waker| future.as_mut().poll(&mut Context::from_waker(waker));
        if let Some(output) = Local::find(&self.0.inbox).and_then(|local| local.block_on(&mut poll))
        {
            return output;
        }
        let kept = UNPARKER.try_with(|kept| kept.take()).ok().flatten();
        let unparker = kept.unwrap_or_else(new_unparker);
        let waker = Waker::from(unparker.clone());
        loop {
            if let Poll::Ready(output) = poll(&waker) {
                let _ = UNPARKER.try_with(|kept| kept.set(Some(unparker)));
                return output;
            }
            while !unparker.is_woken.swap(false, Acquire) {
                thread::park();
            }
        }
    }
}
