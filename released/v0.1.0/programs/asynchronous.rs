//! An application of futures, and one of boxed async traits.

use std::net::SocketAddr;
use std::time::Duration;

use async_trait::async_trait;
use bytes::{BufMut, Bytes};
use evfab_api::aio::boxed::{MessageAcceptor, MessageChannel, MessageNetwork, Messages};
use evfab_api::aio::{AsyncAcceptor, AsyncChannel, AsyncTransport, ConnectError, Elapsed};
use evfab_api::prelude::*;
use evfab_api::{
    AcceptOptions, Access, Address, ConnectOptions, Error, ErrorKind, ReceivePool, SetupError,
    SharedMemory,
};
use evfab_sim::Simulation;
use futures_lite::future::{pending, zip};

use super::{Outcome, PATIENCE};

/// Connects a transport to itself, and awaits every kind of operation.
pub async fn talk_to_itself<T: Transport>(net: &AsyncTransport<T>) -> Outcome {
    net.set_spin(Duration::ZERO);
    let pool = net.transport().pool(8, 64)?;
    let buffer = async |bytes: &[u8]| {
        let mut buffer = pool.acquire().await;
        buffer.put_slice(bytes);
        buffer
    };
    let acceptor: AsyncAcceptor<T> =
        net.listen(&SocketAddr::new(net.transport().info().local_ip, 0).into())?;
    let (address, options) =
        (acceptor.local_addr().into(), ConnectOptions::new().timeout(PATIENCE));

    let reject = async { acceptor.reject(acceptor.request().await.unwrap(), b"no").unwrap() };
    let ConnectError { error, .. } =
        zip(net.connect(&address, &options), reject).await.0.unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::Rejected | ErrorKind::Refused));

    let welcome = AcceptOptions::new().data("hello").timeout(PATIENCE);
    let accept = async { acceptor.accept(acceptor.request().await?, &welcome).await };
    let (client, server) = zip(net.connect(&address, &options), accept).await;
    let (client, server): (AsyncChannel<T>, AsyncChannel<T>) = (client?, server?);
    assert_eq!((client.peer_data(), client.peer()), (b"hello".into(), Some(acceptor.local_addr())));

    server.post_receive(buffer(b"").await)?;
    assert_eq!(&client.send(buffer(b"one").await).await?[..], b"one");
    assert_eq!(&server.receive().await?[..], b"one");
    let (space, message) = (buffer(b"").await.into(), buffer(b"two").await.into());
    let (received, sent) = zip(server.receive_parts(space), client.send_parts(message)).await;
    assert_eq!(received?.to_bytes(), sent?.to_bytes());
    server.receive_from(&ReceivePool::new(net.transport().pool(4, 64)?, 1)?)?;
    client.feed(buffer(b"3").await).await?;
    client.feed_parts(buffer(b"4").await.into()).await?;
    client.flush().await?;
    assert_eq!([server.receive().await?[0], server.receive().await?[0]], *b"34");

    let window = net.transport().register_shared(&SharedMemory::allocate(64)?, Access::REMOTE)?;
    let handle = window.remote_handle()?;
    client.write(buffer(b"far").await.into(), &handle, 1, Some(5)).await?;
    assert_eq!(net.notification().await, 5);
    assert_eq!(client.read(buffer(b"....").await.into(), &handle, 0).await?.to_bytes(), b"\0far");
    assert!(net.deregister(window).await.is_none());

    let (start, pause) = (net.transport().now(), Duration::from_millis(1));
    net.sleep_until(start + pause).await;
    net.sleep(pause).await;
    let _: Elapsed = net.timeout(pause, pending::<()>()).await.unwrap_err();
    assert!(net.transport().now() - start >= 3 * pause);

    assert_eq!(client.counters().messages_sent, 4);
    client.close(PATIENCE).await?;
    assert_eq!(server.closed().await.unwrap_err().kind(), ErrorKind::PeerClosed);
    server.abort();
    Ok(())
}

#[test]
fn futures_run_as_a_simulated_task() -> Outcome {
    let simulation = Simulation::new(1);
    let host = simulation.add_node("host");
    let net = AsyncTransport::new(host.open());
    simulation.block_on(host.spawn(async move { net.drive(talk_to_itself(&net)).await })).unwrap()
}

#[test]
fn the_readmes_example_runs() -> Result<(), SetupError> {
    let transport = Simulation::new(1).add_node("builder").open();
    let pool = transport.pool(2, 4096)?;
    let net = AsyncTransport::new(transport);
    let address = "builder:7000".parse()?;
    let acceptor = net.listen(&address)?;
    let readout = async {
        let channel = net.connect(&address, &ConnectOptions::new()).await?;
        let mut fragment = pool.acquire().await;
        fragment.put_slice(b"event 1");
        channel.send(fragment).await?;
        Ok::<_, SetupError>(channel.close(Duration::from_secs(5)).await?)
    };
    let builder = async {
        let channel = acceptor.accept_next().await?;
        channel.post_receive(pool.acquire().await)?;
        assert_eq!(&channel.receive().await?[..], b"event 1");
        Ok(channel)
    };
    net.block_on(futures_lite::future::try_zip(readout, builder)).map(drop)
}

/// A layer of the user's own, which sends in upper case.
#[derive(Debug)]
struct Loud<T: ?Sized>(Box<T>);

#[async_trait(?Send)]
impl MessageNetwork for Loud<dyn MessageNetwork> {
    async fn connect(
        &self,
        address: &Address,
        options: &ConnectOptions,
    ) -> Result<Box<dyn MessageChannel>, ConnectError> {
        Ok(Box::new(Loud(self.0.connect(address, options).await?)))
    }

    fn listen(&self, address: &Address) -> Result<Box<dyn MessageAcceptor>, SetupError> {
        Ok(Box::new(Loud(self.0.listen(address)?)))
    }
}

#[async_trait(?Send)]
impl MessageAcceptor for Loud<dyn MessageAcceptor> {
    fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    async fn accept(&self) -> Result<Box<dyn MessageChannel>, SetupError> {
        Ok(Box::new(Loud(self.0.accept().await?)))
    }
}

#[async_trait(?Send)]
impl MessageChannel for Loud<dyn MessageChannel> {
    fn peer(&self) -> Option<SocketAddr> {
        self.0.peer()
    }

    async fn send_copy(&self, message: Bytes) -> Result<(), Error> {
        self.0.send_copy(message.to_ascii_uppercase().into()).await
    }

    async fn receive(&self) -> Result<Bytes, Error> {
        self.0.receive().await
    }

    async fn close(&self, timeout: Duration) -> Result<(), Error> {
        self.0.close(timeout).await
    }
}

#[test]
fn boxed_async_traits_are_used_and_implemented() -> Outcome {
    let host = Simulation::new(1).add_node("host");
    let net = AsyncTransport::new(host.open());
    let network = Loud::<dyn MessageNetwork>(Box::new(Messages::new(net.clone(), 64)));
    net.block_on(async {
        let acceptor = network.listen(&host.address(7000))?;
        let (address, options) = (acceptor.local_addr().into(), ConnectOptions::new());
        let (client, server) = zip(network.connect(&address, &options), acceptor.accept()).await;
        let (client, server) = (client?, server?);
        client.send_copy(Bytes::from("hello")).await?;
        assert_eq!(server.receive().await?, "HELLO");
        assert_eq!(client.peer(), Some(acceptor.local_addr()));
        Ok(client.close(PATIENCE).await?)
    })
}
