//! Who sleeps, and until when.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use evfab_api::Time;
use evfab_api::provider::{Armed, Sleep};

use super::World;
use crate::sync::lock;

/// The part of a sleeper that any thread may use.
#[derive(Debug, Default)]
pub(crate) struct WakeFlag {
    pub(crate) rung: AtomicBool,
    pub(crate) task: Mutex<Option<Waker>>,
}

thread_local! {
    static ANY_RUNG: Cell<bool> = const { Cell::new(false) };
}

impl WakeFlag {
    /// Uses `waker`, and returns whether it leads to a wake flag.
    pub(crate) fn is_set_by(waker: &Waker) -> bool {
        ANY_RUNG.set(false);
        waker.wake_by_ref();
        ANY_RUNG.get()
    }

    pub(crate) fn wake_task(&self) {
        let task = lock(&self.task).take();
        task.into_iter().for_each(Waker::wake);
    }
}

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        ANY_RUNG.set(true);
        self.rung.store(true, SeqCst);
        self.wake_task();
    }
}

#[derive(Default)]
pub(super) struct SleeperState {
    wake_flag: Arc<WakeFlag>,
    armed: Option<Sleep>,
    /// Whose signal it hears.
    process: Option<usize>,
}

impl World {
    pub(crate) fn add_sleeper(&mut self) -> usize {
        self.sleepers.insert(SleeperState::default())
    }

    /// Gives a sleeper its process, if it has one, and returns its wake flag.
    pub(crate) fn adopt_sleeper(
        &mut self,
        sleeper: usize,
        process: Option<usize>,
    ) -> Arc<WakeFlag> {
        self.sleepers[sleeper].process = process;
        self.sleepers[sleeper].wake_flag.clone()
    }

    pub(super) fn disown_sleeper(&mut self, sleeper: usize) {
        self.disarm(sleeper);
        self.sleepers[sleeper].process = None;
    }

    pub(crate) fn remove_sleeper(&mut self, sleeper: usize) {
        self.disarm(sleeper);
        self.sleepers.remove(sleeper);
    }

    pub(crate) fn is_armed(&self, sleeper: usize) -> bool {
        self.sleepers[sleeper].armed.is_some()
    }

    pub(crate) fn sleeper_is_signalled(&self, sleeper: usize) -> bool {
        self.sleepers[sleeper].process.is_some_and(|process| self.is_signalled(process))
    }

    pub(crate) fn arm(&mut self, sleeper: usize, sleep: Sleep) -> Armed {
        let SleeperState { wake_flag, process, .. } = &self.sleepers[sleeper];
        let process = *process;
        let stands = |process| match sleep.back_off {
            Some(_) => self.has_news(process),
            None => self.is_signalled(process),
        };
        if process.is_some_and(stands) {
            return Armed::Signalled;
        }
        if wake_flag.rung.swap(false, SeqCst) {
            return Armed::Woken;
        }
        process.into_iter().for_each(|process| self.processes[process].empty_polls = 0);
        self.set_alarm(sleeper, sleep);
        Armed::Yes
    }

    fn set_alarm(&mut self, sleeper: usize, sleep: Sleep) {
        if self.sleepers[sleeper].armed == Some(sleep) {
            return;
        }
        self.disarm(sleeper);
        self.sleepers[sleeper].armed = Some(sleep);
        self.timed_sleepers += usize::from(sleep.until < Time::NEVER);
        if sleep.end() < Time::NEVER {
            self.alarms.insert((sleep.end(), sleeper));
        }
    }

    pub(crate) fn disarm(&mut self, sleeper: usize) {
        if let Some(sleep) = self.sleepers[sleeper].armed.take() {
            self.timed_sleepers -= usize::from(sleep.until < Time::NEVER);
            if sleep.end() < Time::NEVER {
                self.alarms.remove(&(sleep.end(), sleeper));
            }
        }
    }

    /// A process has news, so its sleep ends as soon as a thread can wake.
    #[inline]
    pub(super) fn signal(&mut self, process: usize) {
        let state = &self.processes[process];
        let Some(sleep) = self.sleepers[state.sleeper].armed else { return };
        let due = self.now + self.network.wake_time + self.hosts[state.host].slowness;
        if due < sleep.until {
            self.set_alarm(state.sleeper, Sleep::until(due.min(sleep.end())));
        }
    }

    pub(super) fn fire_next_alarm(&mut self) {
        if let Some(&(_, sleeper)) = self.alarms.first() {
            self.disarm(sleeper);
            self.alarm_rang = true;
            self.sleepers[sleeper].wake_flag.wake_task();
        }
    }
}
