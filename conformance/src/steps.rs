//! The steps and checks that cases are made of.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{
    AcceptOptions, Access, Address, BoxAcceptor, BoxChannel, BoxRegion, Buffer, Completion,
    ConnectOptions, Error, ErrorKind, Event, EventKind, Limits, Parts, Pool, Queue, Refused,
    RemoteHandle, Request, SharedMemory,
};

use crate::side::{Role, Side};
use crate::verdict::{Failure, Verdict};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
/// Long enough for something that should not happen to have happened.
pub(crate) const A_WHILE: Duration = Duration::from_millis(150);
/// Longer than any case's deadline, so that only the harness can end a wait.
pub(crate) const FOR_EVER: Duration = Duration::from_secs(3600);

/// Bytes that differ from one seed to the next, and from one place to the next.
pub(crate) fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    for (place, word) in (0..).zip(bytes.chunks_exact_mut(8)) {
        let mixed = (seed << 32 ^ place).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        word.copy_from_slice(&(mixed ^ mixed >> 32).to_le_bytes());
    }
    bytes.truncate(len);
    bytes
}

pub(crate) fn check_bytes(observed: &[u8], expected: &[u8], what: &str) -> Verdict {
    ensure_eq!(observed.len(), expected.len(), "the length of {what}");
    if observed != expected {
        let at = observed.iter().zip(expected).take_while(|(a, b)| a == b).count();
        ensure_eq!(observed[at], expected[at], "byte {at} of {what}");
    }
    Ok(())
}

pub(crate) fn take(pool: &Pool) -> Verdict<Buffer> {
    pool.take().ok_or_else(|| Failure("expected a free buffer, observed an empty pool".into()))
}

/// A buffer with message number `seed`.
pub(crate) fn message(pool: &Pool, seed: u64, len: usize) -> Verdict<Buffer> {
    let mut buffer = take(pool)?;
    buffer.set_len(len);
    buffer.copy_from_slice(&pattern(seed, len));
    Ok(buffer)
}

pub(crate) fn check_all_back(pool: &Pool) -> Verdict {
    ensure_eq!(pool.available(), pool.count(), "the buffers back in the pool");
    Ok(())
}

pub(crate) fn contents(memory: &SharedMemory, range: Range<usize>) -> Verdict<Vec<u8>> {
    let mut bytes = vec![0; range.len()];
    memory.read_at(range.start, &mut bytes)?;
    Ok(bytes)
}

/// The error of `result`, which must be of one of these kinds.
pub(crate) fn fails_with<T>(
    result: Result<T, impl Into<Error>>,
    kinds: &[ErrorKind],
) -> Verdict<Error> {
    match result.map_err(Into::into) {
        Err(error) if kinds.contains(&error.kind()) => Ok(error),
        Err(error) => fail!("expected an error of {kinds:?}, observed {error:?}"),
        Ok(_) => fail!("expected an error of {kinds:?}, observed success"),
    }
}

/// The value that a refused call gave back.
pub(crate) fn refused<T, V: Debug>(result: Result<T, Refused<V>>, kind: ErrorKind) -> Verdict<V> {
    let Err(refused) = result else { fail!("expected a refusal as {kind:?}, observed success") };
    fails_with(Err::<(), _>(refused.error), &[kind])?;
    Ok(refused.value)
}

pub(crate) fn patient() -> ConnectOptions {
    ConnectOptions::new().timeout(FOR_EVER)
}

pub(crate) fn is_closed(channel: &BoxChannel) -> impl Fn(&Event) -> bool + use<> {
    let id = channel.id();
    move |event| event.source == id && matches!(event.kind, EventKind::Closed(_))
}

/// Posts every buffer of `pool` as a receive, with tokens from 0.
pub(crate) fn post_all(channel: &BoxChannel, pool: &Pool) -> Verdict {
    for (token, buffer) in (0..).zip(std::iter::from_fn(|| pool.take())) {
        channel.receive(buffer, token)?;
    }
    Ok(())
}

/// Sends numbered messages until the queue or the pool gives out, and returns how many.
pub(crate) fn fill_queue(channel: &BoxChannel, pool: &Pool, first: u64) -> Verdict<u64> {
    let mut number = first;
    while pool.available() > 0 {
        match channel.send(message(pool, number, pool.buffer_size())?, number) {
            Err(refused) if refused.error.kind() == ErrorKind::QueueFull => break,
            sent => sent?,
        }
        number += 1;
    }
    Ok(number - first)
}

/// Defines `Side::$name`, which waits for a channel's next event of the given kinds.
macro_rules! waits {
    ($($name:ident: $pattern:pat => $value:expr, $output:ty;)*) => {$(
        #[allow(unused_variables)]
        pub(crate) async fn $name(&mut self, channel: &BoxChannel) -> Verdict<$output> {
            let (id, closed) = (channel.id(), is_closed(channel));
            let wanted = |event: &Event| event.source == id && matches!(&event.kind, $pattern) || closed(event);
            match self.event(concat!("a channel's event: ", stringify!($name)), wanted).await?.kind {
                $pattern => Ok($value),
                other => fail!("expected the event {}, observed {other:?}", stringify!($name)),
            }
        }
    )*};
}

impl Side {
    waits! {
        connected: EventKind::Connected => (), ();
        sent: EventKind::Sent(done) => done, Completion;
        received: EventKind::Received(done) => done, Completion;
        sent_parts: EventKind::SentParts(done) => done, Completion<Parts>;
        received_parts: EventKind::ReceivedParts(done) => done, Completion<Parts>;
        written: EventKind::Written(done) => done, Completion<Parts>;
        read: EventKind::Read(done) => done, Completion<Parts>;
        room: EventKind::Room(queue) => queue, Queue;
        closed: EventKind::Closed(cause) => cause, Result<(), Error>;
    }

    pub(crate) fn limits(&self) -> Limits {
        self.transport().info().limits
    }

    pub(crate) fn pool(&self, count: usize, buffer_size: usize) -> Verdict<Pool> {
        Ok(self.transport().pool(count, buffer_size)?)
    }

    pub(crate) fn any_port(&self) -> Address {
        SocketAddr::new(self.transport().info().local_ip, 0).into()
    }

    /// Listens, and tells the other side where.
    pub(crate) fn listen(&self) -> Verdict<BoxAcceptor> {
        let acceptor = self.transport().listen(&self.any_port(), 0)?;
        self.tell(acceptor.local_addr());
        Ok(acceptor)
    }

    pub(crate) async fn hear_address(&mut self) -> Verdict<Address> {
        Ok(self.hear::<SocketAddr>().await?.into())
    }

    pub(crate) async fn request(&mut self) -> Verdict<Request> {
        let wanted = |event: &Event| {
            matches!(event.kind, EventKind::Request(_) | EventKind::AcceptorFailed(_))
        };
        match self.event("a request", wanted).await?.kind {
            EventKind::Request(request) => Ok(request),
            other => fail!("expected a request, observed {other:?}"),
        }
    }

    pub(crate) async fn accept(&mut self, acceptor: &BoxAcceptor) -> Verdict<BoxChannel> {
        let channel =
            acceptor.accept(self.request().await?, &AcceptOptions::new().timeout(FOR_EVER))?;
        self.connected(&channel).await.map(|()| channel)
    }

    pub(crate) async fn connect(&mut self, address: &Address) -> Verdict<BoxChannel> {
        let channel = self.transport().connect(address, &patient())?;
        self.connected(&channel).await.map(|()| channel)
    }

    /// Connects, and expects that to end in one of these errors.
    pub(crate) async fn fail_to_connect(
        &mut self,
        address: &Address,
        options: &ConnectOptions,
        kinds: &[ErrorKind],
    ) -> Verdict<(Error, BoxChannel)> {
        let channel = self.transport().connect(address, options)?;
        let id = channel.id();
        match self.event("connecting to fail", |event| event.source == id).await?.kind {
            EventKind::Closed(cause) => Ok((fails_with(cause, kinds)?, channel)),
            other => fail!("expected connecting to fail as {kinds:?}, observed {other:?}"),
        }
    }

    /// `count` channels between the sides, in the same order on both, for the body to drop.
    pub(crate) async fn own_channels(&mut self, count: usize) -> Verdict<Vec<BoxChannel>> {
        let mut channels = Vec::new();
        if self.role() == Role::Server {
            let acceptor = self.listen()?;
            while channels.len() < count {
                channels.push(self.accept(&acceptor).await?);
            }
        } else {
            let address = self.hear_address().await?;
            while channels.len() < count {
                channels.push(self.connect(&address).await?);
            }
        }
        self.meet().await.map(|()| channels)
    }

    pub(crate) async fn own_channel(&mut self) -> Verdict<BoxChannel> {
        Ok(self.own_channels(1).await?.remove(0))
    }

    /// Channels that stay open until both sides have finished.
    pub(crate) async fn channels(&mut self, count: usize) -> Verdict<Rc<Vec<BoxChannel>>> {
        let channels = self.own_channels(count).await?;
        Ok(self.keep(channels))
    }

    pub(crate) async fn channel(&mut self) -> Verdict<Rc<BoxChannel>> {
        let channel = self.own_channel().await?;
        Ok(self.keep(channel))
    }

    /// Sends messages numbered from 0 with these lengths, several at a time, until all completed.
    pub(crate) async fn send_all(&mut self, channel: &BoxChannel, lengths: &[usize]) -> Verdict {
        let pool = self.window(lengths)?;
        let mut completed = 0;
        for (number, len) in (0..).zip(lengths) {
            if pool.available() == 0 {
                self.sent(channel).await?.result?;
                completed += 1;
            }
            channel.send(message(&pool, number, *len)?, number)?;
        }
        for _ in completed..lengths.len() {
            self.sent(channel).await?.result?;
        }
        Ok(())
    }

    /// Receives and checks what `send_all` sends, and leaves no receive posted.
    pub(crate) async fn receive_all(&mut self, channel: &BoxChannel, lengths: &[usize]) -> Verdict {
        let pool = self.window(lengths)?;
        post_all(channel, &pool)?;
        for (number, len) in lengths.iter().enumerate() {
            let buffer = self.expect_message(channel, number as u64, *len).await?;
            if number + pool.count() < lengths.len() {
                channel.receive(buffer, 0)?;
            }
        }
        Ok(())
    }

    fn window(&self, lengths: &[usize]) -> Verdict<Pool> {
        let largest = lengths.iter().copied().fold(1, usize::max);
        self.pool((4 * MIB / largest).clamp(1, 16).min(lengths.len()), largest)
    }

    pub(crate) async fn expect_message(
        &mut self,
        channel: &BoxChannel,
        number: u64,
        len: usize,
    ) -> Verdict<Buffer> {
        let buffer = self.received(channel).await?.into_result()?;
        check_bytes(&buffer, &pattern(number, len), &format!("message {number}")).map(|()| buffer)
    }

    /// Shows that a channel works, with one message each way. Both sides call it.
    pub(crate) async fn exchange(&mut self, channel: &BoxChannel) -> Verdict {
        let pool = self.pool(2, KIB)?;
        channel.receive(take(&pool)?, 0)?;
        channel.send(message(&pool, 77, KIB)?, 0)?;
        self.expect_message(channel, 77, KIB).await?;
        Ok(self.sent(channel).await?.result?)
    }

    /// Checks that no event is left over, and that none follows.
    pub(crate) async fn expect_silence(&mut self) -> Verdict {
        match self.event_within(A_WHILE, |event| !matches!(event.kind, EventKind::Room(_))).await? {
            Some(event) => fail!("expected no further event, observed {event:?}"),
            None => Ok(()),
        }
    }

    /// Waits for `Closed`, and checks that exactly these tokens came back before it, in order.
    pub(crate) async fn closed_after(
        &mut self,
        channel: &BoxChannel,
        sends: Range<u64>,
        receives: Range<u64>,
    ) -> Verdict<Result<(), Error>> {
        let cause = self.closed(channel).await?;
        let (mut sent, mut received) = (Vec::new(), Vec::new());
        while let Some(event) = self.take_event(|event| event.source == channel.id()) {
            match event.kind {
                EventKind::Sent(done) => sent.push(done.token),
                EventKind::Received(done) => received.push(done.token),
                _ => {}
            }
        }
        received.sort_unstable();
        ensure_eq!(sent, Vec::from_iter(sends), "the sends that came back before Closed");
        ensure_eq!(received, Vec::from_iter(receives), "the receives that came back before Closed");
        Ok(cause)
    }

    /// Registers `bytes` for the other side, and tells it the handle.
    pub(crate) fn expose(
        &mut self,
        bytes: Vec<u8>,
        access: Access,
    ) -> Verdict<(SharedMemory, BoxRegion)> {
        let memory = SharedMemory::from(bytes);
        let region = self.transport().register_shared(&memory, access)?;
        self.tell(region.remote_handle()?.to_bytes());
        Ok((memory, region))
    }

    pub(crate) async fn hear_handle(&mut self) -> Verdict<RemoteHandle> {
        Ok(RemoteHandle::from_bytes(&self.hear::<Vec<u8>>().await?)?)
    }
}
