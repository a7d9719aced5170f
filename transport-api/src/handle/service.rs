//! What runs on the transport's thread for a handle: a channel, an acceptor, a link or a mesh.
//!
//! This is for evfab's own crates, and can change in any release.

use std::any::Any;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::Waker;

use slab::Slab;

use super::inbox::{Inbox, ServiceWaker};
pub use super::shared::{Guard, Shared, Topic, Waiter};
use super::{Call, TransportHandle, WeakHandle};
use crate::{BoxTransport, Error, Event, EventKind, Time, TimerId};

/// A context has a generation, then the service's index, and then these bits of its own.
const OWN_BITS: u32 = 20;
const INDEX_BITS: u32 = 22;
/// How many contexts a service has.
pub const CONTEXTS: u64 = 1 << OWN_BITS;

/// A state machine that a [`Driver`](super::Driver) runs.
pub trait Service: Any {
    /// Takes an event that has one of its contexts. [`advance`](Self::advance) follows.
    fn handle(&mut self, event: Event, scope: &mut Scope<'_>);

    /// Runs after its start, its events and each use of its waker, and by the time that it returns.
    /// After `Break` the service is dropped.
    fn advance(&mut self, scope: &mut Scope<'_>) -> ControlFlow<(), Time>;

    /// The transport ends. Everyone who waits for the service must get `cause`.
    fn stop(&mut self, cause: Error);
}

/// A service's place in its driver.
#[derive(Clone, Debug)]
pub struct Registration {
    /// The first of its [`CONTEXTS`], which also names it.
    pub context: u64,
    /// Has it advanced, from any thread.
    pub waker: Waker,
}

struct Entry {
    id: u64,
    /// `None` while it runs.
    service: Option<Box<dyn Service>>,
    waker: Arc<ServiceWaker<Call>>,
    timer: Option<TimerId>,
    is_touched: bool,
}

#[derive(Default)]
pub(super) struct Services {
    entries: Slab<Entry>,
    generation: u64,
    /// Those that are to be advanced.
    touched: Vec<u64>,
}

fn index_of(context: u64) -> usize {
    (context >> OWN_BITS) as usize & ((1 << INDEX_BITS) - 1)
}

impl Services {
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The last events of a service that has ended find nothing here.
    fn find(&mut self, context: u64) -> Option<&mut Entry> {
        self.entries
            .get_mut(index_of(context))
            .filter(|entry| entry.id == context & !(CONTEXTS - 1))
    }

    fn touch(&mut self, context: u64) {
        if self.find(context).is_some_and(|entry| !std::mem::replace(&mut entry.is_touched, true)) {
            self.touched.push(context);
        }
    }

    pub(super) fn stop(&mut self, cause: Error) {
        // All hear of it first, since dropping one calls the provider, which may panic.
        let services = self.entries.iter_mut().filter_map(|(_, entry)| entry.service.as_mut());
        services.for_each(|service| service.stop(cause));
        self.entries.clear();
    }
}

/// What a service or a call can reach on the transport's thread.
#[derive(derive_more::Debug)]
#[debug("Scope")]
pub struct Scope<'a> {
    pub(super) transport: &'a BoxTransport,
    pub(super) services: &'a mut Services,
    pub(super) inbox: &'a Arc<Inbox<Call>>,
    pub(super) handle: &'a WeakHandle,
}

/// Gives a service back to its entry, also if it panics, so that it is stopped with the others.
struct Running<'a, 'b> {
    scope: &'a mut Scope<'b>,
    context: u64,
    service: Option<Box<dyn Service>>,
}

impl Drop for Running<'_, '_> {
    fn drop(&mut self) {
        if let Some(entry) = self.scope.services.find(self.context) {
            entry.service = self.service.take();
        }
    }
}

impl<'a> Scope<'a> {
    /// The transport. Do not poll it.
    pub fn transport(&self) -> &'a BoxTransport {
        self.transport
    }

    /// A handle, unless all are gone. A service that kept one would keep its driver for ever.
    pub fn handle(&self) -> Option<TransportHandle> {
        self.handle.upgrade().map(TransportHandle)
    }

    /// Starts the service that `make` gives, and returns what it gives beside that.
    pub fn start<S: Service, R, E>(
        &mut self,
        make: impl FnOnce(Registration) -> Result<(S, R), E>,
    ) -> Result<R, E> {
        let index = self.services.entries.vacant_key() as u64;
        assert!(index < 1 << INDEX_BITS, "a transport has too many channels and timers");
        self.services.generation += 1;
        let id = (self.services.generation << INDEX_BITS | index) << OWN_BITS;
        let waker = self.inbox.service_waker(id);
        let (service, result) = make(Registration { context: id, waker: waker.clone().into() })?;
        let service: Option<Box<dyn Service>> = Some(Box::new(service));
        self.services.entries.insert(Entry { id, service, waker, timer: None, is_touched: false });
        self.services.touch(id);
        Ok(result)
    }

    /// Runs `work` on the service with this context, and has that advanced. `None` if it has ended.
    pub fn with<S: Service, R>(
        &mut self,
        context: u64,
        work: impl FnOnce(&mut S, &mut Self) -> R,
    ) -> Option<R> {
        self.services.touch(context);
        self.run(context, |service, scope| {
            (service as &mut dyn Any).downcast_mut().map(|service| work(service, scope))
        })?
    }

    fn run<R>(
        &mut self,
        context: u64,
        work: impl FnOnce(&mut dyn Service, &mut Self) -> R,
    ) -> Option<R> {
        let service = self.services.find(context)?.service.take();
        let mut running = Running { scope: self, context, service };
        Some(work(running.service.as_deref_mut()?, running.scope))
    }

    pub(super) fn deliver(&mut self, event: Event) {
        let context = event.context;
        self.services.touch(context);
        if !matches!(event.kind, EventKind::Timer) {
            self.run(context, |service, scope| service.handle(event, scope));
        } else if let Some(entry) = self.services.find(context) {
            entry.timer = None;
        }
    }

    pub(super) fn on_woken(&mut self, id: u64) {
        if let Some(entry) = self.services.find(id) {
            entry.waker.rearm();
            self.services.touch(id);
        }
    }

    pub(super) fn advance_touched(&mut self) {
        let mut position = 0;
        while let Some(&context) = self.services.touched.get(position) {
            position += 1;
            self.advance(context);
        }
        self.services.touched.clear();
    }

    fn advance(&mut self, context: u64) {
        let next = self.run(context, |service, scope| service.advance(scope));
        let (Some(next), Some(entry)) = (next, self.services.find(context)) else { return };
        entry.is_touched = false;
        let replaced = match next {
            ControlFlow::Continue(due) if due < entry.timer.map_or(Time::NEVER, TimerId::due) => {
                entry.timer.replace(self.transport.set_timer(due, context))
            }
            ControlFlow::Continue(_) => None,
            ControlFlow::Break(()) => self.services.entries.remove(index_of(context)).timer,
        };
        if let Some(timer) = replaced {
            self.transport.cancel_timer(timer);
        }
    }
}
