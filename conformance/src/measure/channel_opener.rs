//! Connecting and accepting in calls that block.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use evfab_api::aio::ConnectError;
use evfab_api::prelude::*;
use evfab_api::{AcceptOptions, Address, ConnectOptions, Error, Event, EventKind, Request};

/// Opens channels one at a time, before a measurement.
///
/// Requests wait their turn in it, so that a stranger's hides no other. The events of channels that
/// are open already are dropped.
#[derive(Debug)]
pub struct ChannelOpener<'a, T> {
    transport: &'a T,
    requests: VecDeque<Result<Request, Error>>,
}

impl<'a, T: Transport> ChannelOpener<'a, T> {
    /// With no request waiting.
    pub fn new(transport: &'a T) -> Self {
        Self { transport, requests: VecDeque::new() }
    }

    /// Returns once the channel is connected, or the options' time-out has passed.
    pub fn connect(
        &mut self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<T::Channel, ConnectError> {
        let channel = self.transport.connect(address, options).map_err(|error| (error, Vec::new()));
        channel.and_then(|channel| self.until_connected(channel)).map_err(|(error, data)| {
            let name = address.host_name().map(|_| address.to_string());
            ConnectError::new(name.map_or(error.into(), |name| error.explain(name)), data)
        })
    }

    /// Accepts the first request that `judge` agrees to, and returns what `judge` made of it. The
    /// others are rejected with its words. `None` means that `timeout` has passed.
    pub fn accept<R>(
        &mut self,
        acceptor: &T::Acceptor,
        timeout: Duration,
        mut judge: impl FnMut(&Request) -> Result<R, String>,
    ) -> Result<Option<(T::Channel, R)>, Error> {
        let began = Instant::now();
        while let Some(left) = timeout.checked_sub(began.elapsed()) {
            let Some(request) = self.requests.pop_front().transpose()? else {
                self.wait(Some(left));
                continue;
            };
            match judge(&request) {
                Ok(judged) => {
                    if let Ok(channel) = acceptor.accept(request, &AcceptOptions::new())
                        && let Ok(channel) = self.until_connected(channel)
                    {
                        return Ok(Some((channel, judged)));
                    }
                }
                Err(reason) => drop(acceptor.reject(request, reason.as_bytes())),
            }
        }
        Ok(None)
    }

    /// Sleeps until there are events, and returns those of channels.
    fn wait(&mut self, timeout: Option<Duration>) -> Vec<Event> {
        let (mut events, mut others) = (Vec::new(), Vec::new());
        self.transport.next_events(&mut events, timeout);
        for event in events {
            match event.kind {
                EventKind::Request(request) => self.requests.push_back(Ok(request)),
                EventKind::AcceptorFailed(error) => self.requests.push_back(Err(error)),
                _ => others.push(event),
            }
        }
        others
    }

    /// The channel has its own deadline. The error comes with what the peer said.
    fn until_connected(&mut self, channel: T::Channel) -> Result<T::Channel, (Error, Vec<u8>)> {
        loop {
            let event = self.wait(None).into_iter().rfind(|event| event.source == channel.id());
            match event.map(|event| event.kind) {
                Some(EventKind::Connected) => return Ok(channel),
                Some(EventKind::Closed(Err(error))) => {
                    return Err((error, channel.peer_data()));
                }
                _ => {}
            }
        }
    }
}
