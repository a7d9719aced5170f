//! The futures of `aio` and of handles, behind one set of names.

use std::time::Duration;

use evfab_api::aio::{AsyncAcceptor, AsyncChannel, AsyncTransport, ConnectError};
use evfab_api::handle::{AcceptorHandle, ChannelHandle, Failed, TransportHandle};
use evfab_api::prelude::*;
use evfab_api::{
    AcceptOptions, Access, Address, Buffer, ConnectOptions, Error, Parts, Pool, ReceivePool,
    Refused, Region, RemoteHandle, SetupError, SharedMemory, TransportOptions,
};

use crate::{Node, SimTransport};

pub(super) enum Either<L, H> {
    Local(L),
    Handle(H),
}

use Either::{Handle, Local};

pub(super) type Net = Either<AsyncTransport<SimTransport>, TransportHandle>;
pub(super) type Acceptor = Either<AsyncAcceptor<SimTransport>, AcceptorHandle>;
pub(super) type Channel = Either<AsyncChannel<SimTransport>, ChannelHandle>;

/// The same expression for both.
macro_rules! both {
    ($value:expr, $name:ident => $call:expr) => {
        match $value {
            Local($name) => $call,
            Handle($name) => $call,
        }
    };
}

impl Net {
    pub(super) fn handle(node: &Node, options: &TransportOptions) -> Self {
        Handle(node.open_handle_with(options))
    }

    pub(super) fn local(node: &Node, options: &TransportOptions) -> Self {
        let net = AsyncTransport::new(node.open_with(options));
        let driver = net.clone();
        node.spawn(async move { driver.drive(std::future::pending::<()>()).await });
        Local(net)
    }

    pub(super) async fn timeout<F: Future>(&self, time: Duration, future: F) -> Option<F::Output> {
        both!(self, net => net.timeout(time, future).await.ok())
    }

    pub(super) async fn pool(&self, count: usize, size: usize) -> Result<Pool, SetupError> {
        match self {
            Local(net) => net.transport().pool(count, size),
            Handle(net) => net.pool(count, size).await,
        }
    }

    pub(super) async fn register_shared(
        &self,
        memory: &SharedMemory,
        access: Access,
    ) -> Result<Region, SetupError> {
        match self {
            Local(net) => net.transport().register_shared(memory, access),
            Handle(net) => net.register_shared(memory, access).await,
        }
    }

    pub(super) async fn listen(&self, address: &Address) -> Result<Acceptor, SetupError> {
        match self {
            Local(net) => net.listen(address).map(Local),
            Handle(net) => net.listen(address).await.map(Handle),
        }
    }

    pub(super) async fn connect(
        &self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<Channel, ConnectError> {
        match self {
            Local(net) => net.connect(address, options).await.map(Local),
            Handle(net) => net.connect(address, options).await.map(Handle),
        }
    }

    pub(super) async fn shutdown(&self) {
        if let Handle(net) = self {
            net.shutdown().await;
        }
    }

    pub(super) async fn open_channels(&self) -> u64 {
        match self {
            Local(net) => net.transport().counters().channels,
            Handle(net) => net.counters().await.map_or(0, |counters| counters.channels),
        }
    }
}

impl Acceptor {
    pub(super) async fn accept_next(&self) -> Result<Channel, Error> {
        match self {
            Local(acceptor) => acceptor.accept_next().await.map(Local),
            Handle(acceptor) => acceptor.accept_next().await.map(Handle),
        }
    }

    /// Accepts the next request. `None` if its handshake fails.
    pub(super) async fn answer(&self, options: &AcceptOptions) -> Result<Option<Channel>, Error> {
        Ok(match self {
            Local(it) => it.accept(it.request().await?, options).await.ok().map(Local),
            Handle(it) => it.accept(it.request().await?, options).await.ok().map(Handle),
        })
    }
}

/// What a failed operation says of itself.
pub(super) struct Mishap {
    pub(super) was_posted: bool,
    pub(super) has_value: bool,
}

impl<V> From<Refused<V>> for Mishap
where
    V: Into<Parts>,
{
    fn from(refused: Refused<V>) -> Self {
        Self { was_posted: refused.was_posted(), has_value: true }
    }
}

fn of_handle<V>(failed: Failed<V>) -> Mishap {
    Mishap { was_posted: failed.was_posted(), has_value: failed.value.is_some() }
}

/// An operation that waits for its completion.
macro_rules! complete {
    ($value:expr, $name:ident => $call:expr) => {
        match $value {
            Local($name) => $call.await.map(Parts::from).map_err(Mishap::from),
            Handle($name) => $call.await.map(Parts::from).map_err(of_handle),
        }
    };
}

impl Channel {
    pub(super) fn peer_data(&self) -> Vec<u8> {
        both!(self, it => it.peer_data())
    }

    /// Gives the memory back, unless it feeds.
    pub(super) async fn send(&self, buffer: Buffer, way: usize) -> Result<Option<Parts>, Mishap> {
        match way {
            0 => complete!(self, it => it.send(buffer)).map(Some),
            1 => complete!(self, it => it.send_parts(buffer.into())).map(Some),
            2 => Ok(both!(self, it => it.feed_parts(buffer.into()).await).map(|()| None)?),
            _ => Ok(both!(self, it => it.feed(buffer).await).map(|()| None)?),
        }
    }

    pub(super) async fn rma(
        &self,
        parts: Parts,
        at: &RemoteHandle,
        writes: bool,
    ) -> Result<Parts, Mishap> {
        match writes {
            true => complete!(self, it => it.write(parts, at, 0, None)),
            false => complete!(self, it => it.read(parts, at, 0)),
        }
    }

    pub(super) async fn flush(&self) -> Result<(), Error> {
        both!(self, it => it.flush().await)
    }

    pub(super) fn post_receive(&self, buffer: Buffer, in_parts: bool) -> Result<(), Error> {
        match in_parts {
            true => Ok(both!(self, it => it.post_receive_parts(buffer.into()))?),
            false => Ok(both!(self, it => it.post_receive(buffer))?),
        }
    }

    pub(super) async fn receive_from(&self, pool: &ReceivePool) -> Result<(), Error> {
        match self {
            Local(channel) => channel.receive_from(pool),
            Handle(channel) => channel.receive_from(pool).await,
        }
    }

    pub(super) async fn receive(&self, takes_parts: bool) -> Result<Parts, Error> {
        match takes_parts {
            true => both!(self, it => it.next_parts().await),
            false => both!(self, it => it.receive().await).map(Parts::from),
        }
    }

    pub(super) async fn close(&self, timeout: Duration) -> Result<(), Error> {
        both!(self, it => it.close(timeout).await)
    }

    pub(super) fn abort(&self) {
        both!(self, it => it.abort());
    }
}
