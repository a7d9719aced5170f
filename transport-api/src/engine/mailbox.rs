//! How values that are dropped, on any thread, tell the engine.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use crate::lock;
use crate::memory::Released;

pub(super) enum Letter {
    RegionReleased(usize, Released),
    RequestDropped(u64),
}

pub(super) struct Mailbox {
    /// Changes only under the lock. The waker orders it for a sleeping reader.
    has_mail: AtomicBool,
    letters: Mutex<Vec<Letter>>,
    waker: Waker,
}

impl Mailbox {
    pub(super) fn new(waker: Waker) -> Self {
        Self { has_mail: AtomicBool::new(false), letters: Mutex::default(), waker }
    }

    /// Posts one letter, or drops it if the engine is gone.
    pub(super) fn sender(self: &Arc<Self>) -> impl FnOnce(Letter) + Send + Sync + use<> {
        let mailbox = Arc::downgrade(self);
        move |letter| {
            let Some(mailbox) = mailbox.upgrade() else { return };
            let mut letters = lock(&mailbox.letters);
            letters.push(letter);
            mailbox.has_mail.store(true, Relaxed);
            drop(letters);
            mailbox.waker.wake_by_ref();
        }
    }

    #[inline]
    pub(super) fn has_mail(&self) -> bool {
        self.has_mail.load(Relaxed)
    }

    pub(super) fn take(&self) -> Vec<Letter> {
        let mut letters = lock(&self.letters);
        self.has_mail.store(false, Relaxed);
        std::mem::take(&mut letters)
    }
}
