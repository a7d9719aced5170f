//! One side of a running case: its transport, its events and its notes to the other side.

use std::any::Any;
use std::collections::{HashSet, VecDeque};
use std::fmt;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use evfab_api::handle::Driver;
use evfab_api::handle::proxy::Proxy;
use evfab_api::provider::{Engine, Faults, Faulty, Provider};
use evfab_api::{
    BoxTransport, Event, EventKind, HandleId, SetupError, Time, Transport, TransportOptions, erase,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::side_runtime::{Note, SideRuntime};
use crate::verdict::{Failure, Verdict};

/// Polls in a row after which the other side of a simulated case gets a turn.
const POLLS_PER_TURN: usize = 64;

/// Which end of a case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// The end that usually connects.
    Client,
    /// The end that usually listens.
    Server,
}

impl Role {
    pub(crate) const BOTH: [Self; 2] = [Self::Client, Self::Server];
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Client { "client" } else { "server" })
    }
}

/// A freshly opened transport for the suite to check.
#[derive(derive_more::Debug)]
#[debug("Subject({})", self.transport.info())]
pub struct Subject {
    pub(crate) transport: BoxTransport,
    pub(crate) faults: Option<Faults>,
}

impl Subject {
    /// Any transport. The cases that inject faults are skipped.
    pub fn new(transport: impl Transport) -> Self {
        Self { transport: erase(transport), faults: None }
    }

    /// The engine over `provider`, with the means to inject faults between the two.
    pub fn from_provider(provider: impl Provider, options: &TransportOptions) -> Self {
        let (provider, faults) = Faulty::new(provider);
        Self { transport: erase(Engine::new(provider, options)), faults: Some(faults) }
    }

    /// The engine over the provider that `open` makes on a thread of its own, reached through a
    /// [handle](evfab_api::handle). Faults can be injected. It has no wait descriptor.
    pub fn through_thread<P: Provider>(
        options: &TransportOptions,
        open: impl FnOnce() -> Result<P, SetupError> + Send + 'static,
    ) -> Result<Self, SetupError> {
        let (options, (sender, faults)) = (*options, mpsc::channel());
        let proxy = Proxy::spawn(move || {
            let (provider, faults) = Faulty::new(open()?);
            let _ = sender.send(faults);
            Ok(Engine::new(provider, &options))
        })?;
        Ok(Self { transport: erase(proxy), faults: faults.recv().ok() })
    }

    /// Puts the transport behind a [handle](evfab_api::handle). `run` must keep its driver running
    /// on this thread, as a task of a simulation does.
    #[must_use]
    pub fn through_handle(self, run: impl FnOnce(Driver)) -> Self {
        self.wrap(|transport| {
            let (proxy, driver) = Proxy::new(transport);
            run(driver);
            proxy
        })
    }

    /// Puts a layer around the transport, and keeps the faults.
    #[must_use]
    pub fn wrap<T: Transport>(self, layer: impl FnOnce(BoxTransport) -> T) -> Self {
        Self { transport: erase(layer(self.transport)), faults: self.faults }
    }
}

pub(crate) type Opener = dyn Fn(Role, &TransportOptions) -> Result<Subject, SetupError>;

pub(crate) struct Flag {
    raised: AtomicBool,
    side: Waker,
}

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.raised.store(true, Ordering::SeqCst);
        self.side.wake_by_ref();
    }
}

pub(crate) struct Side {
    role: Role,
    runtime: Rc<dyn SideRuntime>,
    open: Rc<Opener>,
    options: TransportOptions,
    /// Handles that must outlive the body, until the other side has finished too.
    kept: Vec<Rc<dyn Any>>,
    subject: Option<Subject>,
    /// Events that the body has not asked for yet.
    backlog: VecDeque<Event>,
    closed: HashSet<HandleId>,
    polls: u64,
    sleeps: u64,
    peer_finished: bool,
}

impl Side {
    pub(crate) fn new(
        role: Role,
        runtime: Rc<dyn SideRuntime>,
        open: Rc<Opener>,
        options: TransportOptions,
    ) -> Self {
        let (kept, backlog, closed) = Default::default();
        Self {
            role,
            runtime,
            open,
            options,
            kept,
            subject: None,
            backlog,
            closed,
            polls: 0,
            sleeps: 0,
            peer_finished: false,
        }
    }

    pub(crate) fn role(&self) -> Role {
        self.role
    }

    pub(crate) fn open_another(&self) -> Verdict<BoxTransport> {
        Ok((self.open)(self.role, &self.options)?.transport)
    }

    /// Replaces the transport with a new one.
    pub(crate) fn reopen(&mut self) -> Verdict {
        drop(self.take_transport());
        self.subject = Some((self.open)(self.role, &self.options)?);
        Ok(())
    }

    /// Takes the transport away, with the events that were not asked for.
    pub(crate) fn take_transport(&mut self) -> Option<BoxTransport> {
        self.backlog.clear();
        self.closed.clear();
        self.subject.take().map(|subject| subject.transport)
    }

    pub(crate) fn transport(&self) -> &BoxTransport {
        &self.subject.as_ref().expect("the case took the transport away").transport
    }

    pub(crate) fn faults(&self) -> Verdict<Faults> {
        let faults = self.subject.as_ref().and_then(|subject| subject.faults.clone());
        faults.ok_or_else(|| Failure("the subject cannot inject faults".into()))
    }

    pub(crate) fn keep<T: 'static>(&mut self, handle: T) -> Rc<T> {
        let handle = Rc::new(handle);
        self.kept.push(handle.clone());
        handle
    }

    pub(crate) fn now(&self) -> Time {
        self.runtime.now()
    }

    /// How often the transport has been polled, which is once for each wake-up.
    pub(crate) fn polls(&self) -> u64 {
        self.polls
    }

    /// How often it has gone to sleep.
    pub(crate) fn sleeps(&self) -> u64 {
        self.sleeps
    }

    /// The process's open descriptors, if this side has a process to itself.
    pub(crate) fn open_files(&self) -> Option<usize> {
        self.runtime
            .has_own_process()
            .then(|| std::fs::read_dir("/proc/self/fd").ok().map(Iterator::count))?
    }

    /// The process's resident memory, if this side has a process to itself.
    pub(crate) fn resident_bytes(&self) -> Option<usize> {
        let status = std::fs::read_to_string("/proc/self/status");
        let status = status.ok().filter(|_| self.runtime.has_own_process())?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
        line.split_whitespace().next()?.parse().ok().map(|kibibytes: usize| kibibytes << 10)
    }

    pub(crate) fn discard_backlog(&mut self) {
        self.backlog.clear();
    }

    /// Polls once, and returns whether there were events.
    pub(crate) fn poll(&mut self) -> Verdict<bool> {
        let mut events = Vec::new();
        let count = self.subject.as_ref().map_or(0, |subject| subject.transport.poll(&mut events));
        self.polls += 1;
        ensure_eq!(count, events.len(), "the count that poll returned");
        for event in events {
            ensure!(
                !self.closed.contains(&event.source),
                "expected nothing after Closed, observed {event:?}"
            );
            if matches!(event.kind, EventKind::Closed(_)) {
                self.closed.insert(event.source);
            }
            self.backlog.push_back(event);
        }
        Ok(count > 0)
    }

    /// Waits until `check` gives something. Only with `driving` is the transport polled meanwhile,
    /// and then only when it has woken this side.
    async fn wait<R>(
        &mut self,
        what: &str,
        driving: bool,
        mut check: impl FnMut(&mut Self) -> Option<R>,
    ) -> Verdict<R> {
        let mut announced = false;
        poll_fn(|cx| {
            for _ in 0..POLLS_PER_TURN {
                if let Some(found) = check(self) {
                    return Poll::Ready(Ok(found));
                }
                if self.runtime.is_cancelled() {
                    return Poll::Ready(Err(Failure("cancelled".into())));
                }
                if driving && self.poll()? {
                    continue;
                }
                let driven = self.subject.as_ref().filter(|_| driving);
                if driven.is_none_or(|subject| subject.transport.poll_wait(cx).is_pending()) {
                    self.sleeps += 1;
                    if !std::mem::replace(&mut announced, true) {
                        self.runtime.waiting_for(what);
                    }
                    return Poll::Pending;
                }
            }
            cx.waker().wake_by_ref();
            Poll::Pending
        })
        .await
    }

    /// The oldest event that `wanted` picks.
    pub(crate) async fn event(
        &mut self,
        what: &str,
        wanted: impl Fn(&Event) -> bool,
    ) -> Verdict<Event> {
        self.wait(what, true, |side| side.take_event(&wanted)).await
    }

    pub(crate) fn take_event(&mut self, wanted: impl Fn(&Event) -> bool) -> Option<Event> {
        self.backlog.remove(self.backlog.iter().position(wanted)?)
    }

    /// Like `event`, but gives up after `patience`.
    pub(crate) async fn event_within(
        &mut self,
        patience: Duration,
        wanted: impl Fn(&Event) -> bool,
    ) -> Verdict<Option<Event>> {
        let end = self.now() + patience;
        self.wait("an event or a time", true, |side| {
            side.take_event(&wanted)
                .map(Some)
                .or_else(|| side.runtime.has_reached(end).then_some(None))
        })
        .await
    }

    /// Drives the transport for a time.
    pub(crate) async fn idle(&mut self, duration: Duration) -> Verdict {
        self.event_within(duration, |_| false).await.map(drop)
    }

    /// Lets time pass with no poll.
    pub(crate) async fn pause(&mut self, duration: Duration) -> Verdict {
        let end = self.now() + duration;
        self.wait("a pause to end", false, |side| side.runtime.has_reached(end).then_some(())).await
    }

    /// Puts the transport to sleep with a waker that only raises the returned flag.
    pub(crate) fn arm(&mut self) -> Verdict<Arc<Flag>> {
        let flag = Arc::new(Flag { raised: AtomicBool::new(false), side: self.runtime.waker() });
        let waker = Waker::from(flag.clone());
        for _ in 0..10_000 {
            if !self.poll()?
                && self.transport().poll_wait(&mut Context::from_waker(&waker)).is_pending()
            {
                return Ok(flag);
            }
        }
        fail!("expected an idle transport to go to sleep")
    }

    /// Waits for the wake-up that `arm` asked for, with no poll.
    pub(crate) async fn until_set(&mut self, flag: &Flag, what: &str) -> Verdict {
        self.wait(what, false, |_| flag.raised.load(Ordering::SeqCst).then_some(())).await
    }

    pub(crate) fn tell(&self, value: impl Serialize) {
        self.runtime.send(Note::Value(serde_json::to_value(value).unwrap_or_default()));
    }

    async fn note<T: DeserializeOwned>(&mut self, driving: bool) -> Verdict<T> {
        match self.wait("the other side", driving, |side| side.runtime.receive()).await? {
            Note::Value(value) => serde_json::from_value(value)
                .map_err(|error| Failure(format!("a bad note: {error}"))),
            Note::Finished => fail!("the other side finished early"),
        }
    }

    /// What the other side told. The transport is driven meanwhile.
    pub(crate) async fn hear<T: DeserializeOwned>(&mut self) -> Verdict<T> {
        self.note(true).await
    }

    /// Waits until the other side is here too, and drives the transport meanwhile.
    pub(crate) async fn meet(&mut self) -> Verdict {
        self.tell(());
        self.hear().await
    }

    /// Like `meet`, with no poll.
    pub(crate) async fn meet_frozen(&mut self) -> Verdict {
        self.tell(());
        self.note(false).await
    }

    /// Ends this side as a crash would: by SIGKILL if it has a process to itself.
    pub(crate) fn crash(&mut self) {
        self.runtime.crash();
        drop(self.take_transport());
    }

    /// Keeps serving the other side until it has finished too.
    pub(crate) async fn finish(&mut self) -> Verdict {
        self.runtime.send(Note::Finished);
        self.wait("the other side to finish", true, |side| {
            while let Some(note) = side.runtime.receive() {
                side.peer_finished |= matches!(note, Note::Finished);
            }
            side.peer_finished.then_some(())
        })
        .await
    }
}
