//! How values that are dropped, on any thread, tell the engine.

use std::sync::Arc;
use std::task::Waker;

use crate::memory::Released;
use crate::sync::atomic::AtomicBool;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::{Mutex, lock};

pub(crate) enum Dropped {
    Region(usize, Released),
    Request(u64),
}

pub(crate) struct Mailbox {
    /// Changes only under the lock. The waker orders it for a sleeping reader.
    has_messages: AtomicBool,
    messages: Mutex<Vec<Dropped>>,
    waker: Waker,
}

impl Mailbox {
    pub(crate) fn new(waker: Waker) -> Self {
        Self { has_messages: AtomicBool::new(false), messages: Mutex::default(), waker }
    }

    /// Posts one message, or drops it if the engine is gone.
    pub(crate) fn sender(self: &Arc<Self>) -> impl FnOnce(Dropped) + Send + Sync + use<> {
        let mailbox = Arc::downgrade(self);
        move |message| {
            let Some(mailbox) = mailbox.upgrade() else { return };
            let mut messages = lock(&mailbox.messages);
            messages.push(message);
            mailbox.has_messages.store(true, Relaxed);
            drop(messages);
            mailbox.waker.wake_by_ref();
        }
    }

    #[inline]
    pub(crate) fn has_messages(&self) -> bool {
        self.has_messages.load(Relaxed)
    }

    pub(crate) fn take(&self) -> Vec<Dropped> {
        let mut messages = lock(&self.messages);
        self.has_messages.store(false, Relaxed);
        std::mem::take(&mut messages)
    }
}
