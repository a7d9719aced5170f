//! How values that are dropped, on any thread, tell the engine.

use std::sync::Arc;
use std::task::Waker;

use crate::memory::Released;
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::{Mutex, lock};

pub(crate) enum Dropped {
    Region(usize, Released),
    Request(u64),
}

pub(crate) struct Mailbox {
    /// Changes only under the lock. The waker orders it for a sleeping reader.
    unread: AtomicU64,
    messages: Mutex<Vec<Dropped>>,
    waker: Waker,
}

impl Mailbox {
    pub(crate) fn new(waker: Waker) -> Self {
        Self { unread: AtomicU64::new(0), messages: Mutex::default(), waker }
    }

    /// Posts one message, or drops it if the engine is gone.
    pub(crate) fn sender(self: &Arc<Self>) -> impl FnOnce(Dropped) + Send + Sync + use<> {
        let mailbox = Arc::downgrade(self);
        move |message| {
            let Some(mailbox) = mailbox.upgrade() else { return };
            let mut messages = lock(&mailbox.messages);
            messages.push(message);
            mailbox.unread.store(messages.len() as u64, Relaxed);
            drop(messages);
            mailbox.waker.wake_by_ref();
        }
    }

    #[inline]
    pub(crate) fn unread(&self) -> usize {
        self.unread.load(Relaxed) as usize
    }

    #[inline]
    pub(crate) fn has_messages(&self) -> bool {
        self.unread() > 0
    }

    pub(crate) fn take(&self) -> Vec<Dropped> {
        let mut messages = lock(&self.messages);
        self.unread.store(0, Relaxed);
        std::mem::take(&mut messages)
    }
}
