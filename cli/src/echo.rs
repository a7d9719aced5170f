//! `evfab echo`

use std::collections::VecDeque;

use evfab_api::prelude::*;
use evfab_api::{AcceptOptions, Address, Buffer, ErrorKind, EventKind, Request, TransportOptions};
use evfab_cluster::{Failure, Interrupt, network, stderr};
use slab::Slab;

use crate::backend::BackendArgs;
use crate::output::Output;

pub(crate) const MAX_MESSAGE: usize = 1 << 20;
/// Each client has its own, so that one that reads no answers holds up nobody else.
const BUFFERS: usize = 2;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to serve: `host:port`, `ip:port` or `[v6]:port`. Port 0 picks a free one
    #[arg(long, alias = "listen", value_name = "ADDR")]
    serve: Address,
}

struct Client<C> {
    channel: C,
    /// Those that wait for room.
    answers: VecDeque<(Buffer, u64)>,
    /// The messages that it had sent at the last search for an idle client.
    messages_seen: u64,
    /// Its place in the order of arrival, or `None` once it has been told to leave.
    arrival: Option<u64>,
}

struct Clients<C> {
    all: Slab<Client<C>>,
    most: usize,
    arrivals: u64,
}

impl<C: Channel> Clients<C> {
    fn admit<T: Transport<Channel = C>>(
        &mut self,
        transport: &T,
        acceptor: &T::Acceptor,
        request: Request,
    ) -> Result<(), Failure> {
        let pool = transport.pool(BUFFERS, MAX_MESSAGE);
        if pool.is_err() || self.all.len() >= self.most {
            self.drop_idlest();
        }
        let (pool, key) = (pool?, self.all.vacant_key() as u64);
        let channel = acceptor.accept(request, &AcceptOptions::new().context(key))?;
        // If the channel has failed already, its Closed event says why.
        std::iter::from_fn(|| pool.take())
            .take(BUFFERS)
            .for_each(|buffer| drop(channel.receive(buffer, 0)));
        self.arrivals += 1;
        let (answers, arrival) = (VecDeque::new(), Some(self.arrivals));
        self.all.insert(Client { channel, answers, messages_seen: 0, arrival });
        Ok(())
    }

    /// So that silent clients keep nobody out. One that never sent goes first, then one that has
    /// sent nothing since the last search, and among equals the oldest.
    fn drop_idlest(&mut self) {
        let staying = self.all.iter_mut().filter(|(_, client)| client.arrival.is_some());
        let ranked = staying.map(|(_, client)| {
            let messages = client.channel.counters().messages_received;
            let is_active = std::mem::replace(&mut client.messages_seen, messages) != messages;
            ((is_active, messages > 0, client.arrival), client)
        });
        if let Some((_, client)) = ranked.min_by_key(|(rank, _)| *rank) {
            tracing::warn!(peer = ?client.channel.peer(), "out of room, so the idlest client is dropped");
            client.arrival = None;
            client.channel.abort();
        }
    }
}

pub(crate) fn run(args: &Args, backend: &BackendArgs, output: Output) -> Result<(), Failure> {
    network::allow_many_files();
    let transport =
        backend.open_fabric(TransportOptions::new().receive_depth(BUFFERS).in_flight(1 << 18))?;
    let interrupt = Interrupt::watch(transport.waker())?;
    let acceptor = transport.listen(&args.serve, 0)?;
    output.listening(acceptor.local_addr())?;

    // Channels that are closing still count against the transport's limit.
    let most = network::most_connections().min(transport.info().limits.channels * 3 / 4);
    let mut clients = Clients { all: Slab::new(), most, arrivals: 0 };
    let mut events = Vec::new();
    while !interrupt.has_come() {
        if transport.poll(&mut events) == 0 {
            transport.wait(None);
        }
        for event in events.drain(..) {
            let key = event.context as usize;
            match event.kind {
                EventKind::Request(request) => {
                    clients.admit(&transport, &acceptor, request).unwrap_or_else(stderr::note);
                }
                EventKind::AcceptorFailed(error) => return Err(error.into()),
                EventKind::Received(done) if done.result.is_ok() => {
                    let Client { channel, answers, .. } = &mut clients.all[key];
                    answers.push_back((done.buffer, 0));
                    let _ = channel.send_batch(answers);
                }
                EventKind::Room(_) => {
                    let Client { channel, answers, .. } = &mut clients.all[key];
                    let _ = channel.send_batch(answers);
                }
                EventKind::Sent(done) => drop(clients.all[key].channel.receive(done.buffer, 0)),
                EventKind::Closed(cause) => {
                    clients.all.remove(key);
                    cause
                        .err()
                        .filter(|error| error.kind() != ErrorKind::PeerClosed)
                        .into_iter()
                        .for_each(stderr::note);
                }
                _ => {}
            }
        }
    }
    Ok(())
}
