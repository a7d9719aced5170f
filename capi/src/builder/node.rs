//! One node of a run.

use std::cell::{RefCell, RefMut};
use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use evfab_api::BoxTransport;
use evfab_event_builder::{Control, Drive, Node, Progress, Sink, Source, Stats, Unused};

use super::config::evfab_config;
use super::sink::evfab_sink;
use super::source::evfab_source;
use crate::boundary::{self, Thread, create, duration, guard, need};
use crate::error::{Result, evfab_status, invalid};
use crate::sim::program::Program;
use crate::transport::{EVFAB_FOREVER, evfab_transport};

/// Keeps the links open when a run ends, for evfab_node_next_run. Give it to all nodes.
pub const EVFAB_NODE_KEEP_LINKS: u64 = 1;

/// There may be more to do at once.
pub const EVFAB_STEP_BUSY: c_int = 0;
/// Nothing is to do until the transport's wait ends.
pub const EVFAB_STEP_IDLE: c_int = 1;
/// The run is over on this node.
pub const EVFAB_STEP_FINISHED: c_int = 2;

/// What only this node needs.
#[repr(C)]
#[derive(Debug, Default)]
pub struct evfab_node_options {
    /// Set by EVFAB_INIT.
    pub struct_size: usize,
    /// Where it listens, such as "0.0.0.0:7000", if that is not the address that the others connect to.
    pub listen_at: *const c_char,
    /// The number of its first run.
    pub run_number: u64,
    /// EVFAB_NODE_ flags.
    pub flags: u64,
}

/// One node's counts in its current or last run.
#[repr(C)]
#[derive(Debug)]
pub struct evfab_stats {
    /// Set by EVFAB_INIT.
    pub struct_size: usize,
    /// The number of the run.
    pub run_number: u64,
    /// Events that it delivered whole.
    pub events_built: u64,
    /// Events that it delivered without some source.
    pub events_incomplete: u64,
    /// Events that it delivered with a damaged fragment.
    pub events_corrupt: u64,
    /// Fragments that its source supplied.
    pub fragments_read: u64,
    /// Fragment bytes that it sent through the transport.
    pub wire_bytes: u64,
    /// Fragments that it saw lost. The fields below have them by cause.
    pub fragments_lost: u64,
    /// They were at a node, or on a link, that failed. Some of these may have been delivered.
    pub lost_in_flight: u64,
    /// Their source had no builder to send them to, or was stopped first.
    pub lost_unsent: u64,
    /// Their events had been built without them.
    pub lost_late: u64,
    /// Their builder had heard from too few sources.
    pub lost_no_majority: u64,
    /// Their sink failed, hung, or was stopped first.
    pub lost_not_taken: u64,
    /// They could not be found in a damaged message.
    pub lost_damaged: u64,
    /// Their sink or consumer gave them up.
    pub lost_abandoned: u64,
}

impl From<Stats> for evfab_stats {
    fn from(stats: Stats) -> Self {
        Self {
            struct_size: 0,
            run_number: stats.run_number,
            events_built: stats.events_built,
            events_incomplete: stats.events_incomplete,
            events_corrupt: stats.events_corrupt,
            fragments_read: stats.fragments_read,
            wire_bytes: stats.wire_bytes,
            fragments_lost: stats.losses.total(),
            lost_in_flight: stats.losses.in_flight,
            lost_unsent: stats.losses.unsent,
            lost_late: stats.losses.late,
            lost_no_majority: stats.losses.no_majority,
            lost_not_taken: stats.losses.not_taken,
            lost_damaged: stats.losses.damaged,
            lost_abandoned: stats.losses.abandoned,
        }
    }
}

type AnyNode = Node<BoxTransport, Box<dyn Source>, Box<dyn Sink>>;

/// One rank of an event builder: a source, a builder or both. A run starts once all nodes are connected.
/// After that, nodes may die and come back.
#[derive(derive_more::Debug)]
#[debug("evfab_node")]
pub struct evfab_node {
    thread: Thread,
    control: Control,
    node: RefCell<AnyNode>,
}

impl evfab_node {
    fn borrow(node: Option<&Self>) -> Result<RefMut<'_, AnyNode>> {
        let node = need(node, "node")?;
        node.thread.check()?;
        node.node
            .try_borrow_mut()
            .map_err(|_| invalid("a node's own source or sink cannot run or free it"))
    }
}

fn order(node: Option<&evfab_node>, give: impl FnOnce(&Control)) -> evfab_status {
    guard(|| need(node, "node").map(|node| give(&node.control)))
}

/// Listens, registers the run's memory, and gives a node for evfab_node_free. It takes `source` and `sink`,
/// also if it fails; pass NULL for the one that its role does not need.
///
/// The transport must have no channels, and its events are the node's for good: you get none from it again,
/// not even of a timer or a deregistration. You can still register memory with it, wait on it, and free it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_node_new(
    transport: Option<&evfab_transport>,
    config: Option<&evfab_config>,
    rank: usize,
    source: Option<Box<evfab_source>>,
    sink: Option<Box<evfab_sink>>,
    options: *const evfab_node_options,
    out: Option<&mut MaybeUninit<*mut evfab_node>>,
) -> evfab_status {
    create(out, || {
        let (transport, config) =
            (evfab_transport::not_lent(transport)?, &need(config, "config")?.config);
        // SAFETY: the header's terms.
        let options = unsafe { boundary::read_struct(options) }?;
        // SAFETY: the header's terms.
        let listen_at = unsafe { boundary::optional_text(options.listen_at, "listen_at") }?;
        boundary::check_flags(options.flags, EVFAB_NODE_KEEP_LINKS)?;
        let role = (rank < config.addresses.len()).then(|| config.role(rank));
        if role.is_some_and(|role| {
            (role.is_source() && source.is_none()) || (role.is_builder() && sink.is_none())
        }) {
            return Err(invalid(format!(
                "rank {rank} has a role for which its source or its sink is NULL"
            )));
        }
        let lacks_lockstep = source.as_ref().is_some_and(|it| it.lacks_lockstep)
            || sink.as_ref().is_some_and(|it| it.lacks_lockstep);
        if lacks_lockstep && Program::current().is_some() {
            let outside = invalid(
                "the source or the sink was made outside the simulation, which would not wait for it",
            );
            return Err(outside.advise("Make it in the simulated program"));
        }
        let source = source.map_or(Box::new(Unused) as Box<dyn Source>, |source| source.source);
        let sink = sink.map_or(Box::new(Unused) as Box<dyn Sink>, |sink| sink.sink);
        let node = transport.lend(|transport| {
            let mut node = match listen_at {
                Some(address) => {
                    let acceptor = transport.listen(&address.parse()?, 0)?;
                    Node::with_acceptor(transport, acceptor, config, rank, source, sink)?
                }
                None => Node::new(transport, config, rank, source, sink)?,
            };
            if options.run_number != 0 {
                node.start_run(options.run_number)?;
            }
            Ok(if options.flags & EVFAB_NODE_KEEP_LINKS == 0 { node } else { node.keep_links() })
        })?;
        Ok(evfab_node { thread: Thread::current(), control: node.control(), node: node.into() })
    })
}

/// Works and sleeps until the run is over.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_node_run(node: Option<&evfab_node>) -> evfab_status {
    guard(|| {
        let mut node = evfab_node::borrow(node)?;
        Ok(match Program::current() {
            Some(program) => program.block_on(node.run_async())?,
            None => node.run(),
        }?)
    })
}

/// Does a bounded amount of work, for a loop of your own, and never blocks. It gives an EVFAB_STEP_ value or a
/// negative code. After EVFAB_STEP_IDLE you may sleep on the transport.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_node_step(node: Option<&evfab_node>) -> c_int {
    let step = || {
        Program::current().map_or(Ok(()), |program| program.let_others_run())?;
        Ok(match evfab_node::borrow(node)?.step()? {
            Progress::Busy => EVFAB_STEP_BUSY,
            Progress::Idle => EVFAB_STEP_IDLE,
            Progress::Finished => EVFAB_STEP_FINISHED,
        })
    };
    boundary::or_else(step, |code| code)
}

/// With EVFAB_NODE_KEEP_LINKS: keeps the links alive until any node starts a run. It gives 1 with that run's
/// number in `run_number`, which may be NULL; 0 once the links are closed; or a negative code.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_node_next_run(
    node: Option<&evfab_node>,
    run_number: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    let next = || {
        let mut node = evfab_node::borrow(node)?;
        let next = match Program::current() {
            Some(program) => program.block_on(node.next_run_async())?,
            None => node.next_run(),
        }?;
        run_number.map(|out| out.write(next.unwrap_or(0)));
        Ok(next.is_some().into())
    };
    boundary::or_else(next, |code| code)
}

/// From any thread: ends the run on all nodes, after the last event that any source has read. After
/// `limit_ns` they drop what they hold, and count it as lost; with EVFAB_FOREVER nothing is lost.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_node_stop(node: Option<&evfab_node>, limit_ns: u64) -> evfab_status {
    order(node, |control| match limit_ns {
        EVFAB_FOREVER => control.stop(),
        limit => control.stop_within(duration(limit)),
    })
}

/// From any thread: has this node leave the run without loss, while the others go on.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_node_retire(node: Option<&evfab_node>) -> evfab_status {
    order(node, Control::retire)
}

/// From any thread: stops the current run, and has evfab_node_next_run start this one on all nodes.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_node_start_run(node: Option<&evfab_node>, run_number: u64) -> evfab_status {
    order(node, |control| control.start_run(run_number))
}

/// From any thread: stops the current run, and tells all nodes that none follows.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_node_close(node: Option<&evfab_node>) -> evfab_status {
    order(node, Control::close)
}

/// From any thread: fills `out`, which you have made with EVFAB_INIT. The counts are a millisecond old at
/// most, and final after a run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_node_stats(
    node: Option<&evfab_node>,
    out: *mut evfab_stats,
) -> evfab_status {
    // SAFETY: the header's terms.
    guard(|| unsafe { boundary::write_struct(out, &need(node, "node")?.control.stats().into()) })
}

/// Frees the node with its source and its sink. To the others, a node that is freed during a run has died.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_node_free(node: *mut evfab_node) -> evfab_status {
    // SAFETY: the header's terms.
    unsafe { boundary::free_if(node, |node| evfab_node::borrow(Some(node)).map(drop)) }
}
