//! Lets faults strike, and records those that did.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use evfab_api::provider::{ControlEvent, errno};
use evfab_api::{RawError, Time};
use rand::Rng;
use rand::seq::IndexedRandom;

use super::World;
use super::event_queue::Action;
use super::state::EndpointId;
use super::wire::Block;
use crate::chaos::ChaosState;
use crate::fault::{FaultPoint, Trigger};
use crate::{Chaos, Fault, FaultKind};

/// What the executor must do to a node's tasks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    Kill(usize),
    Boot(usize),
}

pub(super) enum Ending {
    Blocks(Vec<Block>),
    Slowness(usize, Duration),
    Down { host: usize, silent: bool },
}

struct Pending {
    fault: Fault,
    /// The end of the chaos that drew it.
    drawn_until: Option<Time>,
}

#[derive(Default)]
pub(crate) struct Script {
    /// Faults that happen at a time, with a serial number.
    timed: BTreeMap<(Time, u64), Pending>,
    /// Faults that wait for their node to pass their point, by its name in lower case.
    lurking: BTreeMap<String, Vec<Pending>>,
    /// A bit for each point that some fault has waited at.
    sites: u8,
    chaos_state: Option<ChaosState>,
    pub(crate) struck: Vec<Fault>,
    /// Faults whose time came when their node did not exist.
    strays: Vec<Fault>,
    /// The plan has all faults, so the code's own are ignored.
    pub(crate) replaying: bool,
}

impl Script {
    #[inline]
    pub(super) fn next_due(&self) -> Time {
        self.timed.first_key_value().map_or(Time::NEVER, |((due, _), _)| *due)
    }

    /// Those that have not struck.
    pub(super) fn unspent(&self) -> impl Iterator<Item = &Fault> {
        let pending = self.timed.values().chain(self.lurking.values().flatten());
        pending.map(|pending| &pending.fault).chain(&self.strays)
    }
}

impl World {
    pub(crate) fn inject(&mut self, mut fault: Fault, drawn_until: Option<Time>) {
        match (fault.kind.point(), &mut fault.trigger) {
            (None, Trigger::At(time)) => {
                // Never now: a replay could not tell what the code had done at this instant.
                *time = (*time).max(self.now + Duration::from_nanos(1));
                let key = (*time, 0);
                let ties = self.script.timed.range(key..=(key.0, u64::MAX)).next_back();
                let serial = ties.map_or(0, |((_, serial), _)| serial + 1);
                self.script.timed.insert((key.0, serial), Pending { fault, drawn_until });
            }
            (point, _) => {
                self.script.sites |= point.map_or(0, |point| 1 << point as u8);
                let lurking = self.script.lurking.entry(fault.node.to_ascii_lowercase());
                lurking.or_default().push(Pending { fault, drawn_until });
            }
        }
    }

    pub(crate) fn unleash(&mut self, chaos: Chaos) {
        self.script.chaos_state = Some(ChaosState::new(chaos, self.seed, self.profile, self.now));
        (0..self.hosts.len()).for_each(|host| self.draw_faults(host));
    }

    pub(super) fn draw_faults(&mut self, host: usize) {
        let Some(chaos_state) = &mut self.script.chaos_state else { return };
        let (host, end) = (&self.hosts[host], chaos_state.end);
        for fault in chaos_state.draw(&host.name, &host.site_counts, self.now) {
            self.inject(fault, Some(end));
        }
    }

    fn record(&mut self, host: usize, fault: &Fault) {
        self.note(host, format_args!("fault: {fault}"));
        self.witness(host, fault.kind as u64);
        self.script.struck.push(fault.clone());
    }

    /// Counts that a host passes a point, and returns the fault that strikes there.
    #[inline]
    pub(super) fn pass(&mut self, host: usize, point: FaultPoint) -> Option<Fault> {
        self.hosts[host].site_counts[point as usize] += 1;
        if self.script.sites & 1 << point as u8 == 0 {
            None
        } else {
            self.take_fault_for(host, point, 0..0)
        }
    }

    pub(super) fn pass_registration(&mut self, host: usize, memory: Range<usize>) -> Option<Fault> {
        self.hosts[host].site_counts[FaultPoint::Registration as usize] += 1;
        self.take_fault_for(host, FaultPoint::Registration, memory)
    }

    #[inline(never)]
    fn take_fault_for(
        &mut self,
        host: usize,
        point: FaultPoint,
        memory: Range<usize>,
    ) -> Option<Fault> {
        let (count, now) = (self.hosts[host].site_counts[point as usize], self.now);
        let lurking = self.script.lurking.get_mut(&self.hosts[host].key)?;
        let place = lurking.iter().position(|Pending { fault, drawn_until }| {
            fault.kind.point() == Some(point)
                && match &fault.trigger {
                    Trigger::At(time) => *time <= now,
                    Trigger::Nth(nth) => *nth == count,
                    Trigger::Addresses(bad) => bad.start < memory.end && memory.start < bad.end,
                }
                && drawn_until.is_none_or(|end| match fault.kind {
                    FaultKind::LateCompletion => now + fault.delay < end,
                    _ => now < end,
                })
        })?;
        let fault = match lurking[place].fault.trigger {
            Trigger::Addresses(_) => lurking[place].fault.clone(),
            _ => lurking.remove(place).fault,
        };
        let fault = fault.nth(count);
        self.record(host, &fault);
        Some(fault)
    }

    pub(super) fn strike_next(&mut self) {
        let Some((_, Pending { mut fault, drawn_until })) = self.script.timed.pop_first() else {
            return;
        };
        let peer = fault.peer.as_deref().map(|name| self.host_named(name));
        let (Some(host), None | Some(Some(_))) = (self.host_named(&fault.node), peer) else {
            return self.script.strays.push(fault);
        };
        let mut peer = peer.flatten();
        if drawn_until.is_some() && fault.kind.settings().contains(&"peer") {
            peer = self.draw_peer(host, fault.kind);
            fault.peer = peer.map(|peer| self.hosts[peer].name.to_string());
        }
        self.strike(host, peer, &fault);
    }

    fn open_endpoints(&self, host: usize) -> impl Iterator<Item = EndpointId> {
        let processes = self.processes.iter().filter(move |(_, process)| process.host == host);
        let all = processes.flat_map(|(_, process)| process.channels.iter().flatten().copied());
        all.filter(|id| self.endpoints.is_open(*id))
    }

    /// Mostly one that the host talks to. Some partitions have none, and so cut off all.
    fn draw_peer(&mut self, host: usize, kind: FaultKind) -> Option<usize> {
        let peers = self.open_endpoints(host).map(|id| self.endpoints[id].peer.host());
        let peers: Vec<_> = peers.chain(self.sockets_on(host).map(|(_, peer)| peer)).collect();
        let random = &mut self.script.chaos_state.as_mut()?.random;
        let one = kind == FaultKind::ChannelError || random.random();
        peers.choose(random).copied().filter(|_| one)
    }

    fn strike(&mut self, host: usize, peer: Option<usize>, fault: &Fault) {
        let raw = |err| fault.raw.unwrap_or(RawError::new(err, 0));
        let ending = match fault.kind {
            FaultKind::ListenerError => {
                let Some(&listener) = self.hosts[host].listeners.values().next() else { return };
                self.record(host, fault);
                let (source, raw) = (listener.id, raw(errno::ENODEV));
                let event = ControlEvent::Error { source, raw, data: Vec::new() };
                return self.raise(listener.process, None, event);
            }
            FaultKind::ChannelError if self.profile.is_connectionless() => {
                let fits = |(_, other): &(usize, usize)| peer.is_none_or(|peer| peer == *other);
                let Some((socket, _)) = self.sockets_on(host).find(fits) else { return };
                self.record(host, fault);
                return self.break_socket(socket, raw(errno::EIO));
            }
            FaultKind::ChannelError => {
                let fits =
                    |id: &EndpointId| peer.is_none_or(|p| self.endpoints[*id].peer.host() == p);
                let Some(id) = self.open_endpoints(host).find(fits) else { return };
                self.record(host, fault);
                return self.fail_with_event(id, raw(errno::EIO), Vec::new());
            }
            FaultKind::SlowNode => {
                self.hosts[host].slowness = self.hosts[host].slowness.saturating_add(fault.delay);
                Ending::Slowness(host, fault.delay)
            }
            FaultKind::Partition | FaultKind::OneWayPartition => {
                let mut blocks = vec![Block { from: Some(host), to: peer }];
                if fault.kind == FaultKind::Partition {
                    blocks.push(Block { from: peer, to: Some(host) });
                }
                self.outages.blocks.extend(&blocks);
                self.expect_keepalives();
                Ending::Blocks(blocks)
            }
            _ => {
                let silent = fault.kind == FaultKind::PowerLoss;
                self.take_down(host, silent);
                Ending::Down { host, silent }
            }
        };
        self.record(host, fault);
        if let Some(duration) = fault.duration {
            self.event_queue.add(self.now + duration, Action::End(ending));
        }
    }

    pub(crate) fn take_down(&mut self, host: usize, silent: bool) {
        self.hosts[host].downs += 1;
        if silent {
            self.hosts[host].power_losses += 1;
            self.forget_retransmissions(host);
            self.expect_keepalives();
        }
        let living = self.processes.iter().filter(|(_, p)| p.host == host && !p.dead);
        for process in living.map(|(process, _)| process).collect::<Vec<_>>() {
            self.kill_and_tell(process);
        }
        self.orders.push(Order::Kill(host));
    }

    /// Ends every crash and power loss of a host.
    pub(crate) fn bring_up(&mut self, host: usize) {
        let state = &mut self.hosts[host];
        if std::mem::take(&mut state.downs) > 0 {
            (state.power_losses, state.busy_posts) = (0, 0);
            state.restarts += 1;
            self.note(host, format_args!("restart"));
            self.orders.push(Order::Boot(host));
            self.retransmit();
        }
    }

    pub(super) fn end_fault(&mut self, ending: Ending) {
        match ending {
            Ending::Blocks(blocks) => {
                for block in blocks {
                    let place = self.outages.blocks.iter().position(|other| *other == block);
                    place.into_iter().for_each(|place| _ = self.outages.blocks.remove(place));
                }
            }
            Ending::Slowness(host, delay) => {
                self.hosts[host].slowness = self.hosts[host].slowness.saturating_sub(delay);
            }
            Ending::Down { host, .. } if self.hosts[host].downs <= 1 => self.bring_up(host),
            Ending::Down { host, silent } => {
                let state = &mut self.hosts[host];
                state.downs -= 1;
                state.power_losses = state.power_losses.saturating_sub(silent.into());
            }
        }
        self.retransmit();
    }
}
