//! Sleeping in virtual time.

use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use evfab_api::Time;
use evfab_api::provider::{Armed, Sleep, Sleeper};

use crate::runtime::Runtime;
use crate::sync::lock;
use crate::world::WakeFlag;

/// Sleeps in virtual time: to block is to run the rest of the simulation.
pub(crate) struct SimSleeper {
    runtime: Rc<Runtime>,
    key: usize,
    wake_flag: Arc<WakeFlag>,
    /// Present if a user's executor may sleep on it.
    _handed_out: Option<Rc<()>>,
}

impl SimSleeper {
    pub(crate) fn new(runtime: Rc<Runtime>, key: usize, process: Option<usize>) -> Self {
        let wake_flag = runtime.world.borrow_mut().adopt_sleeper(key, process);
        Self { runtime, key, wake_flag, _handed_out: None }
    }

    /// One that belongs to no transport.
    pub(crate) fn clock(runtime: &Rc<Runtime>) -> Self {
        let key = runtime.world.borrow_mut().add_sleeper();
        Self::new(runtime.clone(), key, None)
    }

    /// A clock on which a user can build an executor.
    pub(crate) fn users_clock(runtime: &Rc<Runtime>) -> Self {
        let mut clock = Self::clock(runtime);
        clock._handed_out = Some(runtime.foreign.clocks.clone());
        clock
    }

    pub(crate) fn is_over(&self) -> bool {
        self.wake_flag.rung.load(SeqCst) || !self.runtime.world.borrow().is_armed(self.key)
    }
}

impl Sleeper for SimSleeper {
    fn now(&self) -> Time {
        self.runtime.world.borrow().now
    }

    fn waker(&self) -> Waker {
        self.wake_flag.clone().into()
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn is_signalled(&self) -> bool {
        self.runtime.world.borrow().sleeper_is_signalled(self.key)
    }

    fn arm(&self, sleep: Sleep) -> Armed {
        self.runtime.world.borrow_mut().arm(self.key, sleep)
    }

    fn block(&self) {
        self.runtime.run_until(|| self.is_over());
        self.runtime.world.borrow_mut().disarm(self.key);
        self.wake_flag.rung.store(false, SeqCst);
    }

    fn notify(&self, waker: &Waker) {
        let earlier = lock(&self.wake_flag.task).replace(waker.clone());
        drop(earlier);
        if self.is_over() {
            self.wake_flag.wake_task();
        }
    }

    fn check_executor(&self, waker: &Waker) {
        self.runtime.check_executor(waker);
    }
}

impl Drop for SimSleeper {
    fn drop(&mut self) {
        self.runtime.world.borrow_mut().remove_sleeper(self.key);
    }
}
