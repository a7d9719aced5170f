//! How the two sides meet, with a loop over the traits.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use evfab_api::prelude::*;
use evfab_api::{AcceptOptions, Address, Event, EventKind, Request};

use super::plan::explain_refusal;
use super::side::Side;
use super::{Kind, Measurement, Plan, fragments, pingpong, stream};
use crate::failure::Failure;

/// Empty polls between two looks at the clock.
const POLLS_PER_LOOK: u32 = 1 << 14;

/// Polls until there are events.
#[inline]
pub(super) fn spin(
    transport: &impl Transport,
    events: &mut Vec<Event>,
    plan: &Plan,
) -> Result<(), Failure> {
    let mut idle_since = None;
    loop {
        if (0..POLLS_PER_LOOK).any(|_| transport.poll(events) > 0) {
            return Ok(());
        }
        if idle_since.get_or_insert_with(Instant::now).elapsed() > plan.patience {
            return Err(plan.silence());
        }
    }
}

/// The events before a run. Requests wait their turn, so that a stranger's hides no other.
struct Meeting<'a, T> {
    transport: &'a T,
    requests: VecDeque<Request>,
}

impl<T: Transport> Meeting<'_, T> {
    /// Sleeps until there are events, and returns those that are no requests.
    fn wait(&mut self, timeout: Option<Duration>) -> Result<Vec<Event>, Failure> {
        let (mut events, mut others) = (Vec::new(), Vec::new());
        self.transport.next_events(&mut events, timeout);
        for event in events {
            match event.kind {
                EventKind::Request(request) => self.requests.push_back(request),
                EventKind::AcceptorFailed(error) => return Err(error.into()),
                _ => others.push(event),
            }
        }
        Ok(others)
    }

    /// The channel has its own deadline. The inner error says why it did not open.
    fn open(&mut self, channel: T::Channel) -> Result<Result<T::Channel, String>, Failure> {
        loop {
            let events = self.wait(None)?;
            match events.into_iter().rfind(|event| event.source == channel.id()).map(|e| e.kind) {
                Some(EventKind::Connected) => return Ok(Ok(channel)),
                Some(EventKind::Closed(cause)) => {
                    let error = cause.err().map(|error| error.to_string()).unwrap_or_default();
                    return Ok(Err(explain_refusal(error, &channel.peer_data())));
                }
                _ => {}
            }
        }
    }
}

pub(super) fn serve<T: Transport>(
    transport: &T,
    address: &Address,
    side: &Side<'_>,
) -> Result<(), Failure> {
    let acceptor = transport.listen(address, 0)?;
    side.announce(acceptor.local_addr())?;
    let (mut meeting, began) = (Meeting { transport, requests: VecDeque::new() }, Instant::now());
    let (channel, peer, plan) = loop {
        let left = side.start_timeout.checked_sub(began.elapsed());
        let left = left.ok_or_else(|| side.nobody_came(acceptor.local_addr()))?;
        let Some(request) = meeting.requests.pop_front() else {
            meeting.wait(Some(left))?;
            continue;
        };
        match side.judge(&request) {
            Ok((peer, plan)) => {
                if let Ok(channel) = acceptor.accept(request, &AcceptOptions::new())
                    && let Ok(channel) = meeting.open(channel)?
                {
                    break (channel, peer, plan);
                }
            }
            Err(reason) => drop(acceptor.reject(request, reason.as_bytes())),
        }
    };
    drop((meeting, acceptor));
    side.run(&peer, &plan, || match plan.kind {
        Kind::Pingpong => pingpong::serve(transport, &channel, &plan),
        Kind::Stream => stream::serve(transport, &channel, &plan),
        Kind::Fragments => fragments::serve(transport, channel, &plan),
    })
}

pub(super) fn drive<T: Transport>(
    transport: &T,
    address: &Address,
    peer: &str,
    side: &Side<'_>,
) -> Result<Measurement, Failure> {
    let (mut meeting, plan) = (Meeting { transport, requests: VecDeque::new() }, side.plan);
    let channel = transport.connect(address, &side.begin_connecting(peer))?;
    let channel = meeting.open(channel)?.map_err(|why| Side::unreachable(peer, why))?;
    side.run(peer, plan, || match plan.kind {
        Kind::Pingpong => pingpong::drive(transport, &channel, plan),
        Kind::Stream => stream::drive(transport, &channel, plan),
        Kind::Fragments => fragments::drive(transport, channel, plan),
    })
}
