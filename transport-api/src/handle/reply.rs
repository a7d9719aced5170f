//! One value on its way from the transport's thread to a future.

use std::sync::Arc;

use super::shared::{Shared, Topic};

const REPLIED: Topic = Topic(0);

struct State<R> {
    value: Option<R>,
    is_over: bool,
}

/// The sending end. Dropping it unused ends the wait too.
pub(crate) struct Reply<R>(Arc<Shared<State<R>>>);

impl<R> Reply<R> {
    /// The future gives `None` if the reply was dropped.
    pub(crate) fn new() -> (Self, impl Future<Output = Option<R>>) {
        let shared = Shared::new(State { value: None, is_over: false });
        let reply = Self(shared.clone());
        (reply, async move {
            shared.until(REPLIED, |state| state.is_over.then(|| state.value.take())).await
        })
    }

    /// Whether the future still exists.
    pub(crate) fn is_awaited(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub(crate) fn send(self, value: R) {
        self.0.lock().value = Some(value);
    }
}

impl<R> Drop for Reply<R> {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.is_over = true;
        state.wake_all(REPLIED);
    }
}
