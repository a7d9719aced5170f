//! A transport's endpoints, and the peers in their address vectors.
//!
//! An endpoint opens for its first channel and closes after its last. There is usually one. A
//! provider over IP has one for each local address in use, so that it listens on no other. Where an
//! endpoint can have only so many peers in its life, another opens after that.

mod assignment;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use evfab_api::provider::{OsSleeper, errno};
use evfab_api::{Call, RawError};
use slab::Slab;

pub(super) use self::assignment::{Assignment, Ports};
use super::flow::{Halt, Wire};
use super::frame::Mark;
use super::shm::{self, OwnedFile};
use crate::ffi::{Arrival, Destination, Frames, Info, Posted, Query, VerbsDevice};
use crate::interpose::datagrams::SenderFilter;
use crate::interpose::shm_space;
use crate::interpose::sockets::{PortUse, guarding_ports};
use crate::os::{os_error, watch};
use crate::providers::{RXM, Rdm, When};
use crate::workarounds::shm_lock_recovery::{LockRecovery, Watched};
use crate::{Library, process};

/// Frames that the provider holds for one peer, so that a stalled one leaves some for the others.
const MAX_IN_FLIGHT: usize = 32;

/// The addresses for which an endpoint opens on the address of its channel's TCP connection. Other
/// channels use the best offer's.
pub(super) enum LocalIps {
    Any,
    Only(Vec<IpAddr>),
}

impl LocalIps {
    fn contains(&self, ip: IpAddr) -> bool {
        match self {
            Self::Any => true,
            Self::Only(ips) => ips.contains(&ip),
        }
    }
}

/// What endpoints are opened from.
pub(super) struct Plan {
    pub(super) library: Library,
    pub(super) offer: Info,
    /// Bytes in the largest frame that may come.
    pub(super) frame_size: usize,
    /// Bytes in the largest frame that leaves.
    pub(super) sent_size: usize,
    pub(super) is_shm: bool,
    pub(super) local_ips: LocalIps,
    /// Present if completion queues have descriptors.
    pub(super) sleeper: Option<Rc<OsSleeper>>,
}

/// Whose frame the provider holds.
#[derive(Clone, Copy)]
pub(super) struct Sender {
    peer: usize,
    channel: Mark,
}

struct Peer {
    name: Vec<u8>,
    destination: Destination,
    seats: usize,
    in_flight: usize,
    /// Whether the provider ever took a frame for it.
    reached: bool,
    _in_this_process: Option<Arc<OwnedFile>>,
    _watched: Option<Watched>,
}

pub(super) struct Port {
    peers: Slab<Peer>,
    by_name: HashMap<Vec<u8>, usize>,
    filter: Option<SenderFilter>,
    frames: Frames<Sender>,
    name: Vec<u8>,
    ip: Option<IpAddr>,
    seats: usize,
    /// Peers that it ever had, and seats that may still bring one.
    slots_used: usize,
    rdm: Rdm,
    watch: Option<(Rc<OsSleeper>, usize)>,
    file: Option<Arc<OwnedFile>>,
    lock_recovery: Option<LockRecovery>,
}

/// What a read of the completion queue means for channels.
pub(super) enum News<'a> {
    Frame(&'a [u8]),
    SendFailed(Mark, RawError),
}

/// What libfabric must see as an endpoint for `offer` opens.
fn variables_for(offer: &Info) -> Vec<(&'static str, &'static str)> {
    let applies = || {
        offer.provider().ends_with(RXM)
            && VerbsDevice::query(&offer.domain()).is_none_or(|it| it.has_shared_receive_queues)
    };
    let all = offer.known().variables.iter();
    all.filter(|variable| {
        variable.when == When::ForRxm && !process::is_set(variable.name) && applies()
    })
    .map(|variable| (variable.name, variable.value))
    .collect()
}

impl Port {
    fn open(plan: &Plan, ip: Option<IpAddr>) -> Result<Self, RawError> {
        let offer = match ip {
            None => plan.offer.try_clone()?,
            Some(ip) => {
                let (provider, source) = (&plan.offer.provider(), Some(SocketAddr::new(ip, 0)));
                let query = Query { provider, connectionless: true, source, ..Query::default() };
                let mut offers = plan.library.ask(&query)?.into_iter();
                let same = offers.find(|offer| offer.provider() == *provider);
                same.ok_or(RawError::of_call(Call::GetInfo, errno::ENODATA))?
            }
        };
        let name = plan.is_shm.then(shm::new_name);
        let (known, variables) = (offer.known(), variables_for(&offer));
        let open = || Frames::open(offer, plan.frame_size, name.as_deref(), plan.sleeper.is_some());
        let (frames, filter) = process::with_variables(&variables, || {
            if known.rdm.trusts_datagrams {
                SenderFilter::around(plan.library.path(), open)
            } else if plan.is_shm {
                Ok((shm_space::reserving(open)?, None))
            } else {
                Ok((
                    guarding_ports(
                        plan.library.file_and_version(),
                        known.family,
                        PortUse::Data,
                        open,
                    )?,
                    None,
                ))
            }
        })?;
        let endpoint = frames.endpoint();
        let (file, name) =
            (name.map(|name| shm::own(endpoint, name)).transpose()?, endpoint.name()?);
        let recovery = plan.is_shm.then(|| LockRecovery::start(&name, plan.library.version()));
        let lock_recovery = recovery.transpose().map_err(|error| os_error(&error))?.flatten();
        let watch = match &plan.sleeper {
            Some(sleeper) => {
                Some((sleeper.clone(), watch(sleeper, endpoint.completions().wait_fd()?)?))
            }
            None => None,
        };
        let (peers, by_name) = Default::default();
        Ok(Self {
            peers,
            by_name,
            filter,
            frames,
            name,
            ip,
            seats: 0,
            slots_used: 0,
            rdm: known.rdm,
            watch,
            file,
            lock_recovery,
        })
    }

    fn has_free_slot(&self) -> bool {
        self.rdm.peers.is_none_or(|most| self.slots_used < most)
    }

    fn add_peer(&mut self, name: &[u8]) -> Result<usize, RawError> {
        let (endpoint, is_shm) = (self.frames.endpoint(), self.file.is_some());
        if !is_shm && name.len() != self.name.len() {
            return Err(RawError::of_call(Call::AvInsert, errno::EAFNOSUPPORT));
        }
        let _in_this_process = if is_shm { shm::find(name)? } else { None };
        let _watched = self.lock_recovery.as_ref().map(|recovery| recovery.watch(name));
        let _watched = _watched
            .transpose()
            .map_err(|error| RawError::of_call(Call::AvInsert, os_error(&error).err))?;
        let destination = endpoint.insert(name)?;
        // 1.17 maps the file in that call, and does not say so if it has just gone.
        if is_shm {
            shm::find(name)?;
        }
        self.filter.iter().for_each(|filter| filter.set_admitted(name, true));
        let name = name.to_vec();
        self.by_name.insert(name.clone(), self.peers.vacant_key());
        let (seats, in_flight, reached) = Default::default();
        Ok(self.peers.insert(Peer {
            name,
            destination,
            seats,
            in_flight,
            reached,
            _in_this_process,
            _watched,
        }))
    }

    /// Reads the completion queue once, and returns whether it had anything.
    #[inline(always)]
    pub(super) fn read(&mut self, mut take: impl FnMut(News<'_>)) -> Result<bool, RawError> {
        let mut freed_a_peer = false;
        let found = self.frames.read(
            #[inline(always)]
            |arrival| match arrival {
                Arrival::Received(frame) => take(News::Frame(frame)),
                Arrival::Sent(sender, outcome) => {
                    let peer = &mut self.peers[sender.peer];
                    peer.in_flight -= 1;
                    freed_a_peer |= peer.seats == 0 && peer.in_flight == 0;
                    if let Err(raw) = outcome {
                        take(News::SendFailed(sender.channel, raw));
                    }
                }
            },
        );
        if freed_a_peer {
            self.remove_unused_peers();
        }
        found
    }

    fn remove_peer(&self, peer: Peer) {
        self.filter.iter().for_each(|filter| filter.set_admitted(&peer.name, false));
        if let Err(raw) = self.frames.endpoint().remove(peer.destination) {
            tracing::warn!(%raw, "cannot remove an address");
            std::mem::forget(peer._in_this_process);
        }
    }

    #[cold]
    fn remove_unused_peers(&mut self) {
        if self.rdm.keeps_addresses {
            return;
        }
        // On shm 1.17, the slot of a peer that never answered would not work for the next one.
        let is_unused = |peer: &Peer| {
            peer.seats == 0 && peer.in_flight == 0 && (peer.reached || self.file.is_none())
        };
        let unused = self.peers.iter().filter(|(_, peer)| is_unused(peer));
        for key in unused.map(|(key, _)| key).collect::<Vec<_>>() {
            let peer = self.peers.remove(key);
            self.by_name.remove(&peer.name);
            self.remove_peer(peer);
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        // shm would look into its peers' memory as it closes, which may be long after this.
        if self.file.is_some() {
            std::mem::take(&mut self.peers).drain().for_each(|peer| self.remove_peer(peer));
        }
        self.watch.iter().for_each(|(sleeper, key)| sleeper.unwatch(*key));
    }
}

pub(super) struct Route<'a> {
    frames: &'a mut Frames<Sender>,
    peer: &'a mut Peer,
    sender: Sender,
}

impl Wire for Route<'_> {
    #[inline(always)]
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<(), Halt> {
        if self.peer.in_flight == MAX_IN_FLIGHT && !self.frames.is_injected(len) {
            return Err(Halt::Busy);
        }
        match self.frames.send(&self.peer.destination, len, self.sender, fill) {
            Ok(posted) => {
                self.peer.in_flight += usize::from(posted == Posted::InFlight);
                self.peer.reached = true;
                Ok(())
            }
            Err(raw) if raw.err == errno::EAGAIN => Err(Halt::Busy),
            Err(raw) => Err(Halt::Fabric(raw)),
        }
    }
}
