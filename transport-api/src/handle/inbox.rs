//! How other threads get the attention of the transport's thread.

use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use super::shared::{Shared, Topic};
use crate::sync::atomic::AtomicBool;
use crate::sync::atomic::Ordering::{AcqRel, Relaxed};

/// Calls that may wait for the transport's thread. Further callers wait for room.
pub(crate) const MAX_CALLS: usize = 1024;

const ROOM: Topic = Topic(0);

pub(crate) enum Item<C> {
    /// A service's waker was used. Each service has at most one of these in the inbox.
    Woken(u64),
    Call(C),
    /// Every handle is gone.
    Orphaned,
    Stop,
}

struct State<C> {
    items: Vec<Item<C>>,
    calls: usize,
    is_closed: bool,
    is_stopping: bool,
}

pub(crate) struct Inbox<C> {
    shared: Arc<Shared<State<C>>>,
    /// Changes only under the lock. The waker orders it for a reader that sleeps.
    has_items: AtomicBool,
    reader: Waker,
}

impl<C: Send + 'static> Inbox<C> {
    pub(crate) fn new(reader: Waker) -> Arc<Self> {
        let state = State { items: Vec::new(), calls: 0, is_closed: false, is_stopping: false };
        Arc::new(Self { shared: Shared::new(state), has_items: AtomicBool::new(false), reader })
    }

    /// Adds anything but a call.
    pub(crate) fn post(&self, item: Item<C>) {
        let mut state = self.shared.lock();
        let is_repeat =
            matches!(item, Item::Stop) && std::mem::replace(&mut state.is_stopping, true);
        if !state.is_closed && !is_repeat {
            state.items.push(item);
            self.has_items.store(true, Relaxed);
            drop(state);
            self.reader.wake_by_ref();
        }
    }

    /// Adds a call once there is room. A closed inbox drops it.
    pub(crate) async fn call(&self, call: C) {
        let mut call = Some(call);
        let added = self.shared.until(ROOM, |state| {
            if !state.is_closed && state.calls < MAX_CALLS {
                state.calls += 1;
                state.items.extend(call.take().map(Item::Call));
                self.has_items.store(true, Relaxed);
            }
            (state.is_closed || call.is_none()).then_some(())
        });
        added.await;
        self.reader.wake_by_ref();
    }

    #[inline]
    pub(crate) fn has_items(&self) -> bool {
        self.has_items.load(Relaxed)
    }

    /// Swaps all items with `empty`, so that neither list allocates again.
    pub(crate) fn take(&self, empty: &mut Vec<Item<C>>) {
        let mut state = self.shared.lock();
        self.has_items.store(false, Relaxed);
        std::mem::swap(&mut state.items, empty);
        state.calls = 0;
        state.wake_all(ROOM);
    }

    /// Drops what waits, and all that comes later.
    pub(crate) fn close(&self) {
        self.shared.lock().is_closed = true;
        self.take(&mut Vec::new());
    }

    pub(crate) fn service_waker(self: &Arc<Self>, id: u64) -> Arc<ServiceWaker<C>> {
        Arc::new(ServiceWaker {
            id,
            is_queued: AtomicBool::new(false),
            inbox: Arc::downgrade(self),
        })
    }
}

/// Has one service advanced. While that is due already, it takes no lock.
pub(crate) struct ServiceWaker<C> {
    id: u64,
    is_queued: AtomicBool,
    inbox: Weak<Inbox<C>>,
}

impl<C> ServiceWaker<C> {
    /// Comes before the service looks at its state. The swap makes it see all that a waker did.
    pub(crate) fn rearm(&self) {
        self.is_queued.swap(false, AcqRel);
    }
}

impl<C: Send + 'static> Wake for ServiceWaker<C> {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_queued.swap(true, AcqRel)
            && let Some(inbox) = self.inbox.upgrade()
        {
            inbox.post(Item::Woken(self.id));
        }
    }
}
