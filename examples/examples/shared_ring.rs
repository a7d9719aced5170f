//! Sends straight from a shared-memory ring that another process fills, as a readout card would.
//!
//! `cargo run --example shared_ring`

use std::error::Error;
use std::fs::File;
use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use evfab::aio::AsyncTransport;
use evfab::aio::try_join;
use evfab::bytes::{Buf, BufMut};
use evfab::prelude::*;
use evfab::{Access, ConnectOptions, ReceivePool, Ring, SharedMemory};
use rustix::fs::{MemfdFlags, memfd_create};

/// The shared file has the two positions, and then the ring.
const WRITTEN: usize = 0;
const FREED: usize = 8;
const DATA: usize = 4096;
const RING: usize = 1 << 20;
/// It does not divide the ring, so some fragments wrap.
const FRAGMENT: usize = 100_000;
const FRAGMENTS: u64 = 200;
const PAUSE: Duration = Duration::from_micros(100);

type Outcome = Result<(), Box<dyn Error>>;

fn play_card(memory: &SharedMemory) -> Outcome {
    for number in 0..FRAGMENTS {
        let end = (number + 1) * FRAGMENT as u64;
        while end - memory.load_u64(FREED)? > RING as u64 {
            std::thread::sleep(PAUSE);
        }
        let (start, fragment) = (number as usize * FRAGMENT % RING, [number as u8; FRAGMENT]);
        let (before_wrap, after_wrap) = fragment.split_at(FRAGMENT.min(RING - start));
        memory.write_at(DATA + start, before_wrap)?;
        memory.write_at(DATA, after_wrap)?;
        memory.store_u64(WRITTEN, end)?;
    }
    Ok(())
}

async fn read_out(
    net: &AsyncTransport<impl Transport>,
    memory: &SharedMemory,
    builder: SocketAddr,
) -> Outcome {
    let region = net.transport().register_shared(memory, Access::SEND)?;
    let (mut ring, headers) =
        (Ring::new(region.slice(DATA..DATA + RING)?, 16)?, net.transport().pool(16, 8)?);
    let channel = net.connect(&builder.into(), &ConnectOptions::new()).await?;
    for number in 0..FRAGMENTS {
        while memory.load_u64(WRITTEN)? < ring.taken_position() + FRAGMENT as u64 {
            memory.store_u64(FREED, ring.free_position())?;
            net.sleep(PAUSE).await;
        }
        let mut header = headers.acquire().await;
        header.put_u64_le(number);
        let mut message = ring.take(FRAGMENT)?;
        message.push_front(header);
        // When the send completes the parts are dropped, and that frees their piece of the ring.
        channel.feed_parts(message).await?;
    }
    Ok(channel.close(Duration::from_secs(60)).await?)
}

fn main() -> Outcome {
    if std::env::args().any(|argument| argument == "card") {
        return play_card(&SharedMemory::map(std::io::stdin(), 0, DATA + RING)?);
    }
    let file = File::from(memfd_create("ring", MemfdFlags::CLOEXEC)?);
    file.set_len((DATA + RING) as u64)?;
    let memory = SharedMemory::map(&file, 0, DATA + RING)?;
    let net = AsyncTransport::new(evfab::libfabric::Options::new().open()?);
    let acceptor = net.listen(&SocketAddr::new(net.transport().info().local_ip, 0).into())?;
    let mut card = Command::new(std::env::current_exe()?).arg("card").stdin(file).spawn()?;

    let build = async {
        let channel = acceptor.accept_next().await?;
        channel.receive_from(&ReceivePool::new(net.transport().pool(8, 8 + FRAGMENT)?, 1)?)?;
        for number in 0..FRAGMENTS {
            let mut message = channel.receive().await?;
            assert!(message.get_u64_le() == number && *message == [number as u8; FRAGMENT]);
        }
        println!("{FRAGMENTS} fragments arrived intact");
        let _peer_closed = channel.closed().await;
        Ok(())
    };
    let outcome = net.block_on(try_join(read_out(&net, &memory, acceptor.local_addr()), build));
    card.kill()?;
    card.wait()?;
    outcome.map(drop)
}
