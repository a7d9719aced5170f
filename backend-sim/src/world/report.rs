//! Tells a person who waits for what, and what was left over.

use super::World;
use super::state::{Endpoint, Stage};
use crate::{Fault, PlanError};

/// Lines of one kind in a report. A 500-node run has too many to read.
const MAX_LINES: usize = 24;

/// Joins indented lines, and counts those beyond [`MAX_LINES`].
pub(crate) fn listing(mut lines: impl Iterator<Item = String>) -> String {
    let shown: String = lines.by_ref().take(MAX_LINES).map(|line| format!("\n  {line}")).collect();
    match lines.count() {
        0 => shown,
        more => format!("{shown}\n  and {more} more"),
    }
}

impl World {
    /// What each channel and listener waits for, with the stalls first.
    pub(crate) fn describe_waits(&self) -> String {
        let ids = self.processes.iter().flat_map(|(_, process)| process.channels.iter().flatten());
        let mut endpoints: Vec<_> = ids.map(|id| &self.endpoints[*id]).collect();
        endpoints.sort_by_key(|endpoint| (!endpoint.stalled, endpoint.unanswered.is_empty()));
        let channels = endpoints.into_iter().map(|endpoint| self.describe(endpoint));
        let unpolled = self.processes.iter().filter(|(process, _)| self.has_news(*process));
        let unpolled = unpolled.map(|(_, process)| {
            format!("{} has news, but nothing polls its transport", self.hosts[process.host].name)
        });
        let listeners = self.hosts.iter().flat_map(|host| {
            host.listeners.keys().map(|port| format!("{} listens on port {port}", host.name))
        });
        let down = self.hosts.iter().filter(|host| host.downs > 0);
        let down = down.map(|host| format!("{} is down", host.name));
        let name = |host: Option<usize>| host.map_or("any node", |host| &self.hosts[host].name);
        let blocks = self.outages.blocks.iter().map(|block| {
            format!("a partition drops what {} sends to {}", name(block.from), name(block.to))
        });
        listing(down.chain(blocks).chain(unpolled))
            + &listing(channels.chain(self.describe_sockets()))
            + &listing(listeners)
    }

    fn describe(&self, endpoint: &Endpoint) -> String {
        let (here, peer) = (&self.hosts[endpoint.here.host()], &self.hosts[endpoint.peer.host()]);
        let (sends, receives) = (endpoint.unanswered.len(), endpoint.receives.len());
        let state = match endpoint.stage {
            Stage::Connecting | Stage::Accepting => "waits for the handshake".into(),
            Stage::Abandoned | Stage::Failed => "has failed".into(),
            Stage::Open if endpoint.stalled => {
                "has a message waiting, and no receive posted (a notification needs one too)".into()
            }
            Stage::Open if sends > 0 => format!("waits for the peer to take {sends} operation(s)"),
            Stage::Open if receives > 0 => {
                format!("waits for a message, with {receives} receive(s)")
            }
            Stage::Open => "is idle, with no receive posted".into(),
        };
        let orphaned =
            endpoint.stage == Stage::Open && self.endpoints.get(endpoint.peer.endpoint).is_none();
        let remark = if orphaned { "; the other end is gone" } else { "" };
        format!("{}: channel {:?} to {} {state}{remark}", here.name, endpoint.channel, peer.name)
    }

    /// A fault that names a node which does not exist, and that name.
    pub(crate) fn stray_fault(&self) -> Option<(&Fault, &String)> {
        self.script.unspent().find_map(|fault| {
            let mut names = std::iter::once(&fault.node).chain(&fault.peer);
            Some((fault, names.find(|name| self.host_named(name).is_none())?))
        })
    }

    pub(crate) fn check_fault_names(&self) -> Result<(), PlanError> {
        let Some((fault, node)) = self.stray_fault() else { return Ok(()) };
        let mut known: Vec<_> = self.hosts.iter().take(8).map(|host| &*host.name).collect();
        known.extend((self.hosts.len() > known.len()).then_some("..."));
        let (node, fault, known) = (node.clone(), fault.to_string(), known.join(", "));
        Err(PlanError::UnknownNode { node, fault, known })
    }

    /// Empty if every transport is dropped, and all memory that was ever registered.
    pub(crate) fn describe_leaks(&self) -> String {
        let transports = self.processes.iter().map(|(_, process)| {
            let name = &self.hosts[process.host].name;
            format!("{name}: a transport, or a handle of one, was never dropped")
        });
        let kept = self.witnesses.iter().filter(|witness| witness.alive.strong_count() > 0);
        let memory = kept.map(|witness| {
            let (name, size, time) = (&self.hosts[witness.host].name, witness.size, witness.time);
            format!("{name}: a buffer, pool or region of the {size} bytes registered at {time:?} was never dropped")
        });
        listing(transports.chain(memory))
    }
}
