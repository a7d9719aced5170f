//! Runs calls that may block, such as name lookups, on other threads.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use crate::sync::lock;

/// Threads of one transport. They start on demand, and end when there is nothing to do. A connect to
/// a dead host can hold one for seconds, so there are enough for a large cluster that is down.
const MAX_THREADS: usize = 1024;

type Job<T> = Box<dyn FnOnce() -> T + Send>;

struct State<T> {
    jobs: VecDeque<Job<T>>,
    results: VecDeque<T>,
    threads: usize,
}

pub(crate) struct BlockingCalls<T> {
    state: Arc<Mutex<State<T>>>,
    waker: Waker,
}

impl<T: Send + 'static> BlockingCalls<T> {
    /// `waker` is woken for each result.
    pub(crate) fn new(waker: Waker) -> Self {
        let state = State { jobs: VecDeque::new(), results: VecDeque::new(), threads: 0 };
        Self { state: Arc::new(Mutex::new(state)), waker }
    }

    pub(crate) fn run(&self, job: impl FnOnce() -> T + Send + 'static) {
        let mut state = lock(&self.state);
        state.jobs.push_back(Box::new(job));
        if state.threads == MAX_THREADS {
            return;
        }
        state.threads += 1;
        drop(state);
        let (shared, waker) = (self.state.clone(), self.waker.clone());
        let thread = std::thread::Builder::new().name("evfab-connect".into());
        if let Err(error) = thread.spawn(move || work(&shared, &waker)) {
            tracing::warn!(%error, "no thread for a blocking call; making it here");
            work(&self.state, &self.waker);
        }
    }

    pub(crate) fn next_result(&self) -> Option<T> {
        lock(&self.state).results.pop_front()
    }

    pub(crate) fn has_results(&self) -> bool {
        !lock(&self.state).results.is_empty()
    }
}

fn work<T>(shared: &Mutex<State<T>>, waker: &Waker) {
    let mut state = lock(shared);
    while let Some(job) = state.jobs.pop_front() {
        drop(state);
        let result = job();
        lock(shared).results.push_back(result);
        waker.wake_by_ref();
        state = lock(shared);
    }
    state.threads -= 1;
}

impl<T> Drop for BlockingCalls<T> {
    fn drop(&mut self) {
        let unstarted = std::mem::take(&mut lock(&self.state).jobs);
        drop(unstarted);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::RwLock;
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn a_call_does_not_wait_for_hundreds_that_block() {
        let (blocking_calls, gate) =
            (BlockingCalls::new(Waker::noop().clone()), Arc::new(RwLock::new(())));
        let _closed = gate.write().unwrap();
        for gate in std::iter::repeat_n(gate.clone(), 300) {
            blocking_calls.run(move || gate.read().map(|_| "dead").unwrap_or_default());
        }
        blocking_calls.run(|| "living");
        let began = Instant::now();
        while !blocking_calls.has_results() && began.elapsed() < Duration::from_secs(60) {
            std::thread::yield_now();
        }
        assert_eq!(blocking_calls.next_result(), Some("living"));
    }
}
