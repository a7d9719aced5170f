//! Tells a service when its last handle is gone.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;

use evfab_api::handle::TransportHandle;

/// What all handles of one link or mesh share. It keeps the transport running.
#[derive(Debug)]
pub(super) struct Owner {
    pub(super) transport: TransportHandle,
    pub(super) service: Waker,
    is_gone: IsGone,
}

#[derive(Clone, Debug, Default)]
pub(super) struct IsGone(Arc<AtomicBool>);

impl IsGone {
    pub(super) fn get(&self) -> bool {
        self.0.load(SeqCst)
    }
}

impl Owner {
    pub(super) fn new(transport: TransportHandle, service: Waker) -> (Arc<Self>, IsGone) {
        let is_gone = IsGone::default();
        (Arc::new(Self { transport, service, is_gone: is_gone.clone() }), is_gone)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.is_gone.0.store(true, SeqCst);
        self.service.wake_by_ref();
    }
}
