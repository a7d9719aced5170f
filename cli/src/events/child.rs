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
use super::settings::{Pace, Settings};
use super::source::{AnySource, Positions};
use super::{preflight, sink};
use crate::backend::BackendArgs;
use crate::failure;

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
    preflight::outputs(&settings, rank..rank + 1)?;
    let transport = settings.open_placed(backend, rank, address.socket_addr().map(|it| it.ip()))?;
    // Before the others hear of this node, so that a name that is taken ends the run at once.
    let positions = positions.map(|path| Positions::open(&path, settings.nodes)).transpose()?;
    let source = AnySource::new(&transport, &settings, rank, positions, Pace::RealTime)?;
    let sink = sink::new(&settings, rank, Pace::RealTime)?;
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
    let mut node = Node::with_acceptor(transport, acceptor, &config, rank, source, sink)
        .map_err(failure::of_node)?;
    node.start_run(settings.run_number()).map_err(failure::of_node)?;
    RunningNode::new(node, &settings, elapsed).run(
        |_| interrupt.has_come() || stopped.load(Ordering::SeqCst),
        // A parent that has gone also closes the input, which ends this process.
        |report| drop(lines::write(io::stdout(), &Reply::Report(Box::new(report)))),
    )
}
