//! Sends ten messages to itself, in a loop that never sleeps and has no runtime.
//!
//! `cargo run --example busy_poll`

use std::net::SocketAddr;

use evfab::prelude::*;
use evfab::{AcceptOptions, ConnectOptions, EventKind, ReceivePool, SetupError};

const SENDER: u64 = 1;
const RECEIVER: u64 = 2;

fn main() -> Result<(), SetupError> {
    let transport = evfab::libfabric::Options::new().open()?;
    let outgoing = transport.pool(10, 4096)?;
    let incoming = ReceivePool::new(transport.pool(4, 4096)?, 1)?;
    let acceptor = transport.listen(&SocketAddr::new(transport.info().local_ip, 0).into(), 0)?;
    let sender =
        transport.connect(&acceptor.local_addr().into(), &ConnectOptions::new().context(SENDER))?;

    let (mut events, mut accepted) = (Vec::new(), Vec::new());
    loop {
        transport.poll(&mut events);
        for event in events.drain(..) {
            match (event.context, event.kind) {
                (_, EventKind::Request(request)) => {
                    let channel =
                        acceptor.accept(request, &AcceptOptions::new().context(RECEIVER))?;
                    channel.receive_from(&incoming)?;
                    accepted.push(channel);
                }
                (SENDER, EventKind::Connected) => {
                    for number in 0..10 {
                        sender.send_copy(
                            &outgoing,
                            format!("fragment {number}").as_bytes(),
                            number,
                        )?;
                    }
                    sender.close(std::time::Duration::from_secs(5));
                }
                (RECEIVER, EventKind::Received(done)) => {
                    println!("{}", done.into_result()?.escape_ascii())
                }
                (SENDER, EventKind::Closed(cause)) => cause?,
                (RECEIVER, EventKind::Closed(_)) => return Ok(()),
                _ => {}
            }
        }
    }
}
