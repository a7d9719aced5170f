//! A server task and a client on one tokio thread.
//!
//! `cargo run --example tokio`

use std::net::SocketAddr;
use std::time::Duration;

use evfab::aio::{AsyncAcceptor, AsyncTransport};
use evfab::bytes::BufMut;
use evfab::prelude::*;
use evfab::{ConnectOptions, Pool, SetupError};

async fn shout_back(acceptor: AsyncAcceptor<impl Transport>, pool: Pool) -> Result<(), SetupError> {
    let channel = acceptor.accept_next().await?;
    channel.post_receive(pool.acquire().await)?;
    let mut message = channel.receive().await?;
    message.make_ascii_uppercase();
    channel.send(message).await?;
    // The client may hang up before it confirms, which is no failure here.
    let _ = channel.close(Duration::from_secs(5)).await;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), SetupError> {
    let net = AsyncTransport::new(evfab::libfabric::Options::new().open()?);
    let pool = net.transport().pool(3, 64)?;
    let acceptor = net.listen(&SocketAddr::new(net.transport().info().local_ip, 0).into())?;
    let address = acceptor.local_addr().into();

    let tasks = tokio::task::LocalSet::new();
    tasks.spawn_local(shout_back(acceptor, pool.clone()));
    let client = async {
        let channel = net.connect(&address, &ConnectOptions::new()).await?;
        channel.post_receive(pool.acquire().await)?;
        let mut message = pool.acquire().await;
        message.put_slice(b"hello");
        channel.send(message).await?;
        println!("{}", channel.receive().await?.escape_ascii());
        Ok(())
    };
    tasks.run_until(net.drive_on_tokio(client)).await
}
