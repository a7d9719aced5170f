//! What a driver tells all its handles: notifications, and its end.

use std::collections::VecDeque;
use std::sync::Arc;

use super::shared::{Guard, Shared, Topic};
use crate::error::cause;
use crate::{Error, Step};

/// Notifications that can wait. A peer cannot be made to stop sending them.
pub(super) const MAX_NOTIFICATIONS: usize = 1 << 16;

pub(super) const NOTIFIED: Topic = Topic(0);
const STOPPED: Topic = Topic(1);

#[derive(Default)]
pub(super) struct Status {
    /// An error is the count of those that found no room.
    notifications: VecDeque<Result<u32, usize>>,
    end: Option<Error>,
}

impl Status {
    pub(super) fn notify(shared: &Shared<Self>, value: u32) {
        let mut status = shared.lock();
        let is_full = status.notifications.len() >= MAX_NOTIFICATIONS;
        match status.notifications.back_mut() {
            Some(Err(lost)) if is_full => *lost += 1,
            _ => status.notifications.push_back(if is_full { Err(1) } else { Ok(value) }),
        }
        status.wake_all(NOTIFIED);
    }

    pub(super) fn stop(shared: &Shared<Self>, cause: Error) {
        let mut status = shared.lock();
        status.end = Some(cause);
        status.wake_all(NOTIFIED);
        status.wake_all(STOPPED);
    }

    pub(super) fn next_notification(status: &mut Guard<'_, Self>) -> Option<Result<u32, Error>> {
        let lost = |count| cause::NOTIFICATIONS_LOST.at(Step::Wait).sizes(count, MAX_NOTIFICATIONS);
        status.notifications.pop_front().map(|next| next.map_err(lost)).or(status.end.map(Err))
    }

    pub(super) async fn stopped(shared: &Arc<Shared<Self>>) -> Error {
        shared.until(STOPPED, |status| status.end).await
    }
}
