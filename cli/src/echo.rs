//! `evfab echo`

use std::collections::VecDeque;

use evfab_api::prelude::*;
use evfab_api::{
    AcceptOptions, Address, ErrorKind, EventKind, Request, SetupError, TransportOptions,
};
use slab::Slab;

use crate::backend::BackendArgs;
use crate::failure::Failure;
use crate::interrupt::Interrupt;
use crate::output::{self, Output};

pub(crate) const MAX_MESSAGE: usize = 1 << 20;
/// Each client has its own, so that one that reads no answers holds up nobody else.
const BUFFERS: usize = 2;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to listen: `host:port`, `ip:port` or `[v6]:port`. Port 0 picks a free one
    #[arg(long, value_name = "ADDR")]
    listen: Address,
}

fn admit<T: Transport>(
    transport: &T,
    acceptor: &T::Acceptor,
    request: Request,
    key: usize,
) -> Result<T::Channel, SetupError> {
    let pool = transport.pool(BUFFERS, MAX_MESSAGE)?;
    let channel = acceptor.accept(request, &AcceptOptions::new().context(key as u64))?;
    // If the channel has failed already, its Closed event says why.
    std::iter::from_fn(|| pool.take())
        .take(BUFFERS)
        .for_each(|buffer| drop(channel.receive(buffer, 0)));
    Ok(channel)
}

pub(crate) fn run(args: &Args, backend: &BackendArgs, output: Output) -> Result<(), Failure> {
    let transport =
        backend.open_fabric(TransportOptions::new().receive_depth(BUFFERS).in_flight(1 << 18))?;
    let interrupt = Interrupt::watch(transport.waker())?;
    let acceptor = transport.listen(&args.listen, 0)?;
    let address = acceptor.local_addr();
    output.result(
        &serde_json::json!({ "listening": address }),
        format_args!("listening on {address}"),
    )?;

    // Each client, with the answers that wait for room.
    let mut clients = Slab::new();
    let mut events = Vec::new();
    while !interrupt.has_come() {
        if transport.poll(&mut events) == 0 {
            transport.wait(None);
        }
        for event in events.drain(..) {
            let key = event.context as usize;
            match event.kind {
                EventKind::Request(request) => {
                    match admit(&transport, &acceptor, request, clients.vacant_key()) {
                        Ok(channel) => drop(clients.insert((channel, VecDeque::new()))),
                        Err(error) => output::note(error),
                    }
                }
                EventKind::AcceptorFailed(error) => return Err(error.into()),
                EventKind::Received(done) if done.result.is_ok() => {
                    let (channel, answers) = &mut clients[key];
                    answers.push_back((done.buffer, 0));
                    let _ = channel.send_batch(answers);
                }
                EventKind::Room(_) => {
                    let (channel, answers) = &mut clients[key];
                    let _ = channel.send_batch(answers);
                }
                EventKind::Sent(done) => drop(clients[key].0.receive(done.buffer, 0)),
                EventKind::Closed(cause) => {
                    clients.remove(key);
                    cause
                        .err()
                        .filter(|error| error.kind() != ErrorKind::PeerClosed)
                        .into_iter()
                        .for_each(output::note);
                }
                _ => {}
            }
        }
    }
    Ok(())
}
