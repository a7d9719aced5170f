//! This process as one node of a run across hosts.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use evfab_api::{Address, Transport};
use evfab_cluster::{Failure, Interrupt, network, stderr};
use evfab_event_builder::lseb::LsebNode;
use evfab_event_builder::{Drive, Node};
use signal_hook::consts::SIGUSR1;

use super::running_node::RunningNode;
use super::settings::{Pace, Settings};
use super::source::AnySource;
use super::view::Dashboard;
use super::{Outcome, sink};
use crate::failure;

/// A name that only this host takes for loopback is no place to wait for other hosts.
fn listening_address(addresses: &[Address], rank: usize) -> Address {
    let own = &addresses[rank];
    if !network::is_own_name_on_loopback(own) || addresses.iter().all(network::is_on_loopback) {
        return own.clone();
    }
    stderr::note(format_args!(
        "{own} is on loopback here, so this node listens on every interface"
    ));
    SocketAddr::from((Ipv4Addr::UNSPECIFIED, own.port())).into()
}

pub(super) fn run(
    transport: impl Transport,
    settings: &Settings,
    addresses: Vec<Address>,
    rank: usize,
    speaks_lseb: bool,
) -> Result<Outcome, Failure> {
    let here = listening_address(&addresses, rank);
    let mut config = settings.config(addresses);
    let source = AnySource::new(&transport, settings, rank, None, Pace::RealTime)?;
    let sink = sink::new(settings, rank, Pace::RealTime)?;
    if speaks_lseb {
        config.addresses[rank] = here;
        return watch(
            LsebNode::new(transport, &config, rank, source, sink).map_err(failure::of_node)?,
            settings,
            |_| {},
        );
    }
    let acceptor = transport.listen(&here, 0)?;
    let mut node = Node::with_acceptor(transport, acceptor, &config, rank, source, sink)
        .map_err(failure::of_node)?;
    node.start_run(settings.run_number()).map_err(failure::of_node)?;
    let wants_to_retire = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGUSR1, wants_to_retire.clone())?;
    watch(node, settings, |node| {
        if wants_to_retire.load(Ordering::Relaxed) && wants_to_retire.swap(false, Ordering::Relaxed)
        {
            stderr::note("leaving the run, which goes on without this node");
            node.control().retire();
        }
    })
}

/// `steer` is called between steps.
fn watch<N: Drive>(node: N, settings: &Settings, steer: impl Fn(&N)) -> Result<Outcome, Failure> {
    stderr::note(settings);
    let interrupt = Interrupt::watch(node.transport().waker())?;
    let mut dashboard = Dashboard::new(&node.transport().info().backend, settings, 1);
    let result = RunningNode::new(node, settings, None).run(
        |node| {
            steer(node);
            interrupt.has_come()
        },
        |report| {
            dashboard.current[0] = report;
            if interrupt.has_come() {
                dashboard.on_interrupt();
            }
            dashboard.refresh();
        },
    );
    Ok(Outcome { summary: dashboard.close(), failure: result.err() })
}
