//! A transport's endpoints, and the peers in their address vectors.
//!
//! An endpoint opens for its first channel and closes after its last. There is usually one. A
//! provider over IP has one for each local address in use, so that it listens on no other. shm gets
//! a new one after 256 peers: that is its limit, and 2.6 crashes on a slot that is used twice.
//!
//! efa numbers each peer's messages, and starts anew for an address that is inserted again. Two ends
//! cannot agree on when that is, so it keeps every address, and gets a new endpoint after 4,096.

mod seating;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use evfab_api::provider::{OsSleeper, errno};
use evfab_api::{Call, RawError};
use slab::Slab;

pub(super) use self::seating::{Ports, Seat};
use super::flow::{Halt, Wire};
use super::frame::Mark;
use super::locksmith::{Locksmith, Watched};
use super::shm::{self, OwnedFile};
use crate::ffi::{Arrival, Destination, Frames, Info, Posted, Query};
use crate::os::{os_error, watch};
use crate::{Library, host};

const SHM_PEERS: usize = 256;
const EFA_PEERS: usize = 4096;
/// Frames that the provider holds for one peer, so that a stalled one leaves some for the others.
const MAX_IN_FLIGHT: usize = 32;
/// Without this, rxm over verbs posts to a connection that it has just freed, if a message comes as
/// it closes (`rxm_close_conn`).
const SHARED_RECEIVES: (&str, &str) = ("FI_OFI_RXM_USE_SRX", "1");

/// What endpoints are opened from.
pub(super) struct Plan {
    pub(super) library: Library,
    pub(super) offer: Info,
    pub(super) frame_size: usize,
    pub(super) is_shm: bool,
    /// Whether an endpoint takes the address of its channels' TCP connections.
    pub(super) follows_tcp: bool,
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
    frames: Frames<Sender>,
    name: Vec<u8>,
    ip: Option<IpAddr>,
    seats: usize,
    /// Peers that it ever had, and seats that may still bring one.
    slots_used: usize,
    keeps_peers: bool,
    watch: Option<(Rc<OsSleeper>, usize)>,
    file: Option<Arc<OwnedFile>>,
    locksmith: Option<Locksmith>,
}

/// What a read of the completion queue means for channels.
pub(super) enum News<'a> {
    Frame(&'a [u8]),
    SendFailed(Mark, RawError),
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
        let keeps_peers = offer.is_efa();
        let is_rxm = offer.provider() == "verbs;ofi_rxm";
        let setting = (is_rxm && !host::is_set(SHARED_RECEIVES.0)).then_some(SHARED_RECEIVES);
        let frames = host::with_variables(setting.as_slice(), || {
            Frames::open(offer, plan.frame_size, name.as_deref(), plan.sleeper.is_some())
        })?;
        let station = frames.station();
        let (file, name) = (name.map(|name| shm::own(station, name)).transpose()?, station.name()?);
        let locksmith = plan.is_shm.then(|| Locksmith::start(&name, plan.library.version()));
        let locksmith = locksmith.transpose().map_err(|error| os_error(&error))?.flatten();
        let watch = match &plan.sleeper {
            Some(sleeper) => {
                Some((sleeper.clone(), watch(sleeper, station.completions().wait_fd()?)?))
            }
            None => None,
        };
        let (peers, by_name) = Default::default();
        Ok(Self {
            peers,
            by_name,
            frames,
            name,
            ip,
            seats: 0,
            slots_used: 0,
            keeps_peers,
            watch,
            file,
            locksmith,
        })
    }

    fn has_free_slot(&self) -> bool {
        match (self.file.is_some(), self.keeps_peers) {
            (true, _) => self.slots_used < SHM_PEERS,
            (_, true) => self.slots_used < EFA_PEERS,
            _ => true,
        }
    }

    fn add_peer(&mut self, name: &[u8]) -> Result<usize, RawError> {
        let (station, is_shm) = (self.frames.station(), self.file.is_some());
        if !is_shm && name.len() != self.name.len() {
            return Err(RawError::of_call(Call::AvInsert, errno::EAFNOSUPPORT));
        }
        let _in_this_process = if is_shm { shm::find(name)? } else { None };
        let _watched = self.locksmith.as_ref().map(|locksmith| locksmith.watch(name));
        let _watched = _watched
            .transpose()
            .map_err(|error| RawError::of_call(Call::AvInsert, os_error(&error).err))?;
        let destination = station.insert(name)?;
        // 1.17 maps the file in that call, and does not say so if it has just gone.
        if is_shm {
            shm::find(name)?;
        }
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
        if let Err(raw) = self.frames.station().remove(peer.destination) {
            tracing::warn!(%raw, "cannot remove an address");
            std::mem::forget(peer._in_this_process);
        }
    }

    #[cold]
    fn remove_unused_peers(&mut self) {
        if self.keeps_peers {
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
