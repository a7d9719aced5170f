//! Finds an executor that waits for the simulation and does not run it, as tokio would for ever.
//!
//! From inside one poll, that looks like a test that polls by hand and runs the simulation next. So
//! the future is woken at once. Only a foreign executor then polls it again and again, with no run
//! in between.

use std::cell::Cell;
use std::rc::Rc;
use std::task::Waker;
use std::time::Instant;

use crate::runtime::Runtime;
use crate::world::WakeFlag;

/// Polls with no run in between, after which an executor may count as foreign.
const POLLS: u32 = 1000;
/// They must also have taken this part of the simulation's patience.
const PART_OF_PATIENCE: u32 = 10;

/// What has polled futures from outside since the simulation last ran.
#[derive(Clone, Copy, Default)]
enum Poller {
    #[default]
    Nobody,
    /// It sleeps in a simulated transport, which runs the simulation.
    Simulated,
    Unknown {
        polls: u32,
        since: Instant,
    },
}

#[derive(Default)]
pub(crate) struct ForeignWatch {
    poller: Cell<Poller>,
    /// Each clock that was handed out to build an executor on holds a clone.
    pub(crate) clocks: Rc<()>,
}

impl ForeignWatch {
    #[inline]
    pub(crate) fn on_run(&self) {
        self.poller.set(Poller::Nobody);
    }
}

impl Runtime {
    /// For a future that is about to wait for the simulation.
    pub(crate) fn check_executor(&self, waker: &Waker) {
        let watch = &self.foreign;
        if self.executor.is_in_task() || Rc::strong_count(&watch.clocks) > 1 {
            return;
        }
        let (polls, since) = match watch.poller.get() {
            Poller::Simulated => return,
            Poller::Nobody => (1, Instant::now()),
            Poller::Unknown { polls, since } => (polls.saturating_add(1), since),
        };
        if polls > POLLS && since.elapsed() >= self.patience.get() / PART_OF_PATIENCE {
            watch.on_run();
            panic!(
                "a future waits for the simulator under an executor that does not run the \
                 simulation, such as tokio, so virtual time would never pass. Run it with \
                 Simulation::block_on, Simulation::spawn or Node::spawn, or with block_on of a \
                 simulated AsyncTransport"
            );
        }
        let is_simulated = WakeFlag::is_set_by(waker);
        watch.poller.set(if is_simulated {
            Poller::Simulated
        } else {
            Poller::Unknown { polls, since }
        });
    }
}
