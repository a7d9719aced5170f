//! The hidden first lines of the examples in rustdoc.

use std::error::Error;
use std::net::SocketAddr;

use evfab_api::aio::{AsyncChannel, AsyncTransport, try_join};
use evfab_api::handle::{ChannelHandle, TransportHandle};
use evfab_api::{ConnectOptions, Pool, SetupError, TransportExt};
use evfab_sim::{SimTransport, Simulation};

type Channel = AsyncChannel<SimTransport>;

/// A simulated transport on the host `host0`.
pub fn transport() -> SimTransport {
    Simulation::new(0).add_node("host0").open()
}

/// Runs an example that gets a transport, both ends of a channel, and a pool.
pub fn connected(
    example: impl AsyncFnOnce(
        &AsyncTransport<SimTransport>,
        Channel,
        Channel,
        Pool,
    ) -> Result<(), SetupError>,
) {
    let net = AsyncTransport::new(transport());
    let run = async {
        let (address, options) = ("host0:1".parse()?, ConnectOptions::new());
        let acceptor = net.listen(&address)?;
        let connect = async { Ok::<_, SetupError>(net.connect(&address, &options).await?) };
        let (channel, peer) =
            try_join(connect, async { Ok(acceptor.accept_next().await?) }).await?;
        example(&net, channel, peer, net.transport().pool(8, 4096)?).await
    };
    net.block_on(run).unwrap();
}

/// Both ends of a new channel from `client` to `server`.
pub async fn channel_between(
    client: &TransportHandle,
    server: &TransportHandle,
) -> Result<(ChannelHandle, ChannelHandle), SetupError> {
    let acceptor = server.listen(&SocketAddr::new(server.info().local_ip, 0).into()).await?;
    let (address, options) = (acceptor.local_addr().into(), ConnectOptions::new());
    let connect = async { Ok::<_, SetupError>(client.connect(&address, &options).await?) };
    try_join(connect, async { Ok(acceptor.accept_next().await?) }).await
}

/// Like [`connected`], with handles.
pub fn with_handles(
    example: impl AsyncFnOnce(
        &TransportHandle,
        ChannelHandle,
        ChannelHandle,
        Pool,
    ) -> Result<(), Box<dyn Error>>,
) {
    let simulation = Simulation::new(0);
    let net = simulation.add_node("host0").open_handle();
    let run = async {
        let (channel, peer) = channel_between(&net, &net).await?;
        example(&net, channel, peer, net.pool(8, 4096).await?).await
    };
    simulation.block_on(run).unwrap();
}
