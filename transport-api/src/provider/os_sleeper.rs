//! Sleeping on Linux: one epoll descriptor over the provider's descriptors, a timer and a waker.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime,
    timerfd_create, timerfd_settime,
};
use slab::Slab;

use super::wake_state::WakeState;
use super::{Armed, Sleep, Sleeper};
use crate::Time;
use crate::sync::lock;

const WAKER: u64 = 0;
const TIMER: u64 = 1;
const PROVIDER: u64 = 2;

const AT_ONCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// The waker. It makes a system call only while a sleep is armed.
#[derive(Debug)]
struct EventfdWaker {
    state: WakeState,
    fd: OwnedFd,
}

impl EventfdWaker {
    fn signal(&self) {
        let _ = rustix::io::write(&self.fd, &1u64.to_ne_bytes());
    }
}

impl Wake for EventfdWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.wake() {
            self.signal();
        }
    }
}

/// A thread that turns the descriptor's readiness into a wake-up, for executors with no reactor.
#[derive(Debug)]
struct Watcher {
    waker: Arc<Mutex<Option<Waker>>>,
    orders: Sender<()>,
    thread: JoinHandle<()>,
}

impl Watcher {
    fn start(epoll: Arc<OwnedFd>) -> io::Result<Self> {
        let waker = Arc::new(Mutex::new(None::<Waker>));
        let (orders, inbox) = mpsc::channel();
        let slot = waker.clone();
        let thread = thread::Builder::new().name("evfab-wait".into()).spawn(move || {
            for () in inbox {
                wait_readable(&epoll);
                let waker = lock(&slot).take();
                waker.into_iter().for_each(Waker::wake);
            }
        })?;
        Ok(Self { waker, orders, thread })
    }
}

fn wait_readable(fd: &OwnedFd) {
    // A signal ends the wait early, which callers allow for.
    let _ = poll(&mut [PollFd::new(fd, PollFlags::IN)], None);
}

fn clear(fd: &OwnedFd) {
    let _ = rustix::io::read(fd, &mut [0; 8]);
}

#[inline]
fn read_clock(clock: ClockId) -> Time {
    let time = clock_gettime(clock);
    Time::from_nanos(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// The [`Sleeper`] for providers whose queues have descriptors, on the monotonic clock.
#[derive(Debug)]
pub struct OsSleeper {
    epoll: Arc<OwnedFd>,
    eventfd_waker: Arc<EventfdWaker>,
    timer: OwnedFd,
    timer_due: Cell<Time>,
    watched: RefCell<Slab<OwnedFd>>,
    edge_triggered: Cell<bool>,
    watcher: OnceCell<Option<Watcher>>,
}

impl OsSleeper {
    /// A sleeper that watches nothing yet. It takes three descriptors.
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let eventfd_waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let timer_flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = timerfd_create(TimerfdClockId::Monotonic, timer_flags)?;
        epoll::add(&epoll, &eventfd_waker, EventData::new_u64(WAKER), EventFlags::IN)?;
        epoll::add(&epoll, &timer, EventData::new_u64(TIMER), EventFlags::IN)?;
        Ok(Self {
            epoll: Arc::new(epoll),
            eventfd_waker: Arc::new(EventfdWaker {
                state: WakeState::default(),
                fd: eventfd_waker,
            }),
            timer,
            timer_due: Cell::new(Time::NEVER),
            watched: RefCell::default(),
            edge_triggered: Cell::new(false),
            watcher: OnceCell::new(),
        })
    }

    /// The time as of the kernel's last tick, which is several times cheaper to read.
    #[inline]
    pub fn coarse_now() -> Time {
        read_clock(ClockId::MonotonicCoarse)
    }

    /// Takes input on `fd` as the provider's signal. Returns a key for [`unwatch`](Self::unwatch).
    pub fn watch(&self, fd: BorrowedFd<'_>) -> io::Result<usize> {
        let fd = fd.try_clone_to_owned()?;
        epoll::add(&self.epoll, &fd, EventData::new_u64(PROVIDER), self.trigger())?;
        Ok(self.watched.borrow_mut().insert(fd))
    }

    /// Stops watching a descriptor.
    pub fn unwatch(&self, key: usize) {
        if let Some(fd) = self.watched.borrow_mut().try_remove(key) {
            let _ = epoll::delete(&self.epoll, fd);
        }
    }

    fn trigger(&self) -> EventFlags {
        if self.edge_triggered.get() { EventFlags::IN | EventFlags::ET } else { EventFlags::IN }
    }

    /// Clears the waker and the timer, and returns whether the provider signalled.
    fn collect(&self) -> bool {
        let mut space = [MaybeUninit::uninit(); 16];
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut space, Some(&AT_ONCE)) else {
            return true;
        };
        let mut signalled = false;
        for event in ready {
            match event.data.u64() {
                WAKER => clear(&self.eventfd_waker.fd),
                TIMER => {
                    clear(&self.timer);
                    self.timer_due.set(Time::NEVER);
                }
                _ => signalled = true,
            }
        }
        signalled
    }

    fn set_timer(&self, due: Time) {
        if self.timer_due.replace(due) == due {
            return;
        }
        // Zero disarms the timer.
        let nanos = if due == Time::NEVER { 0 } else { due.as_nanos().max(1) };
        let it_value = Timespec {
            tv_sec: (nanos / 1_000_000_000) as _,
            tv_nsec: (nanos % 1_000_000_000) as _,
        };
        let setting = Itimerspec { it_interval: AT_ONCE, it_value };
        if timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &setting).is_err() {
            self.eventfd_waker.signal();
        }
    }
}

impl Sleeper for OsSleeper {
    fn now(&self) -> Time {
        read_clock(ClockId::Monotonic)
    }

    fn waker(&self) -> Waker {
        self.eventfd_waker.clone().into()
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn is_signalled(&self) -> bool {
        let readable = |fd| poll(&mut [PollFd::new(fd, PollFlags::IN)], Some(&AT_ONCE)) != Ok(0);
        self.watched.borrow().iter().any(|(_, fd)| readable(fd))
    }

    fn arm(&self, sleep: Sleep) -> Armed {
        let edge = sleep.back_off.is_some();
        if self.edge_triggered.replace(edge) != edge {
            for (_, fd) in self.watched.borrow().iter() {
                let _ =
                    epoll::modify(&self.epoll, fd, EventData::new_u64(PROVIDER), self.trigger());
            }
            // The change itself reports a standing signal once.
            self.collect();
        }
        if self.collect() {
            return Armed::Signalled;
        }
        self.set_timer(sleep.end());
        if self.eventfd_waker.state.arm() { Armed::Yes } else { Armed::Woken }
    }

    fn block(&self) {
        wait_readable(&self.epoll);
        self.eventfd_waker.state.end_sleep();
    }

    fn notify(&self, waker: &Waker) {
        let started = self.watcher.get_or_init(|| {
            Watcher::start(self.epoll.clone())
                .inspect_err(
                    |error| tracing::warn!(%error, "no thread to wait on; polling instead"),
                )
                .ok()
        });
        match started {
            Some(watcher) if lock(&watcher.waker).replace(waker.clone()).is_some() => {}
            Some(watcher) if watcher.orders.send(()).is_ok() => {}
            _ => waker.wake_by_ref(),
        }
    }
}

impl Drop for OsSleeper {
    fn drop(&mut self) {
        if let Some(Some(Watcher { orders, thread, .. })) = self.watcher.take() {
            drop(orders);
            self.eventfd_waker.signal();
            let _ = thread.join();
        }
    }
}
