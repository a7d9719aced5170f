//! Drives a transport from the program's own epoll loop, beside a descriptor of its own.
//!
//! `cargo run --example epoll`

use std::error::Error;
use std::io::{Read, Write};
use std::mem::MaybeUninit;
use std::net::SocketAddr;

use evfab::prelude::*;
use evfab::{AcceptOptions, ConnectOptions, EventKind};
use rustix::event::epoll::{self, EventData, EventFlags};

const TRANSPORT: u64 = 0;
const TRIGGER: u64 = 1;

fn main() -> Result<(), Box<dyn Error>> {
    let transport = evfab::libfabric::Options::new().open()?;
    let pool = transport.pool(2, 64)?;
    let acceptor = transport.listen(&SocketAddr::new(transport.info().local_ip, 0).into(), 0)?;
    let sender = transport.connect(&acceptor.local_addr().into(), &ConnectOptions::new())?;
    let (mut trigger, mut pull_trigger) = std::io::pipe()?;

    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    let wait_fd = transport.wait_fd().ok_or("this backend has no descriptor")?;
    epoll::add(&epoll, wait_fd, EventData::new_u64(TRANSPORT), EventFlags::IN)?;
    epoll::add(&epoll, &trigger, EventData::new_u64(TRIGGER), EventFlags::IN)?;

    let (mut events, mut accepted) = (Vec::new(), Vec::new());
    loop {
        transport.poll(&mut events);
        for event in events.drain(..) {
            match event.kind {
                EventKind::Request(request) => {
                    let channel = acceptor.accept(request, &AcceptOptions::new())?;
                    channel.receive(pool.take().ok_or("no buffer")?, 0)?;
                    accepted.push(channel);
                }
                EventKind::Connected if event.source == sender.id() => {
                    pull_trigger.write_all(b"!")?
                }
                EventKind::Received(done) => {
                    println!("{}", done.into_result()?.escape_ascii());
                    return Ok(());
                }
                EventKind::Closed(cause) => cause?,
                _ => {}
            }
        }
        // Sleep only with the transport's consent. Otherwise just look at the other descriptors.
        let at_once = rustix::event::Timespec::default();
        let timeout = (!transport.prepare_wait()).then_some(&at_once);
        let mut space = [MaybeUninit::uninit(); 2];
        for ready in epoll::wait(&epoll, &mut space, timeout)?.0 {
            if ready.data.u64() == TRIGGER {
                trigger.read_exact(&mut [0])?;
                sender.send_copy(&pool, &b"triggered"[..], 0)?;
            }
        }
    }
}
