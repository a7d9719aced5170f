//! This process as one node of a parent's run.
//!
//! A child listens and writes its address, then reads one line of [`Orders`], then writes a
//! [`Report`] a line. Its next orders stop the run. If its parent goes, it ends as if killed.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use evfab_api::{Acceptor, Address, Transport};
use evfab_cluster::{Failure, Interrupt, lines};
use evfab_event_builder::Node;
use serde::{Deserialize, Serialize};

use super::running_node::{Report, RunningNode};
use super::settings::{Settings, failure};
use super::sink::Discard;
use super::source::{MadeUp, Positions};
use crate::backend::BackendArgs;

#[derive(Serialize, Deserialize)]
pub(super) enum Orders {
    Listen {
        settings: Box<Settings>,
        rank: usize,
        positions: Option<PathBuf>,
    },
    /// `elapsed` is how long the run has lasted, if it has begun.
    Run {
        addresses: Vec<SocketAddr>,
        elapsed: Option<Duration>,
    },
    Stop,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Listening(SocketAddr),
    Report(Box<Report>),
}

pub(super) fn run(address: &Address, backend: &BackendArgs) -> Result<(), Failure> {
    let mut parent = lines::from_parent();
    let mut read_orders = move || parent.message().ok();
    let Some(Orders::Listen { settings, rank, positions }) = read_orders() else { return Ok(()) };
    settings.check_memory(rank..rank + 1)?;
    let transport = backend.open_tuned(|options| settings.fabric_options(options))?;
    let acceptor = transport.listen(address, 0)?;
    lines::write(io::stdout(), &Reply::Listening(acceptor.local_addr()))?;
    let Some(Orders::Run { addresses, elapsed }) = read_orders() else { return Ok(()) };

    let interrupt = Interrupt::watch(transport.waker())?;
    let (stopped, waker) = (Arc::new(AtomicBool::new(false)), transport.waker());
    let stop = stopped.clone();
    std::thread::spawn(move || {
        let Some(Orders::Stop) = read_orders() else { std::process::exit(1) };
        stop.store(true, Ordering::SeqCst);
        waker.wake();
    });
    let config = settings.config(addresses.into_iter().map(Address::from).collect());
    let positions = positions.map(|path| Positions::open(&path, settings.nodes)).transpose()?;
    let (source, sink) =
        (MadeUp::new(&transport, &settings, rank, positions)?, Discard::new(&settings, rank)?);
    let node = Node::with_acceptor(transport, acceptor, &config, rank, source, sink);
    RunningNode::new(node.map_err(failure)?, &settings, elapsed).run(
        || interrupt.has_come() || stopped.load(Ordering::SeqCst),
        // A parent that has gone also closes the input, which ends this process.
        |report| drop(lines::write(io::stdout(), &Reply::Report(Box::new(report)))),
    )
}
