//! A transport's endpoints, and the peers in their address vectors.
//!
//! An endpoint opens for its first channel and closes after its last. There is usually one. A fabric
//! over IP has one for each local address in use, so that it listens on no other. Where an endpoint
//! can have only so many peers in its life, another opens after that.

use std::collections::BTreeMap;
use std::net::IpAddr;

use slab::Slab;

use super::flow::{Halt, Wire};
use super::frame::Mark;
use super::tagged::Tagged;
use super::{AddressRemoval, Arrival, Fabric, FrameEndpoint, Settings};
use crate::provider::errno;
use crate::{RawError, Time};

/// Frames that the fabric holds for one peer, so that a stalled one leaves some for the others.
const MAX_IN_FLIGHT: usize = 32;

/// Says whose frame a [`FrameEndpoint`] holds.
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    peer: usize,
    channel: Mark,
}

/// A channel's share in an endpoint, and then also in an entry of its address vector.
pub(super) struct Assignment {
    endpoint: usize,
    peer: Option<usize>,
}

impl Assignment {
    pub(super) fn endpoint(&self) -> usize {
        self.endpoint
    }

    pub(super) fn has_peer(&self) -> bool {
        self.peer.is_some()
    }
}

struct Peer {
    name: Vec<u8>,
    entry: u64,
    channels: usize,
    in_flight: usize,
    /// Whether the fabric ever took a frame for it.
    reached: bool,
}

/// What a read of the completion queue means for channels.
pub(super) enum News<'a> {
    Frame(&'a [u8]),
    FrameLost,
    SendFailed(Mark, RawError),
}

/// An endpoint for frames, and the one for the large messages of the same channels.
pub(super) struct Endpoint<F: Fabric> {
    /// Opens with the first large message.
    pub(super) tagged: Option<Box<Tagged<F::Tagged>>>,
    /// It does not open again before this.
    pub(super) tagged_pause: Time,
    pub(super) address: Option<IpAddr>,
    frames: F::Frames,
    peers: Slab<Peer>,
    by_name: BTreeMap<Vec<u8>, usize>,
    channels: usize,
    /// Peers that it ever had, and channels that may still bring one.
    slots_used: usize,
    removal: AddressRemoval,
}

impl<F: Fabric> Endpoint<F> {
    /// Reads the completion queue of the frames once, and returns whether it had anything.
    #[inline(always)]
    pub(super) fn read(&mut self, mut take: impl FnMut(News<'_>)) -> Result<bool, RawError> {
        let mut freed_a_peer = false;
        let found = self.frames.read(
            #[inline(always)]
            |arrival| match arrival {
                Arrival::Received(frame) => take(News::Frame(frame)),
                Arrival::Lost => take(News::FrameLost),
                Arrival::Sent(sender, outcome) => {
                    let peer = &mut self.peers[sender.peer];
                    peer.in_flight -= 1;
                    freed_a_peer |= peer.channels == 0 && peer.in_flight == 0;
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

    #[cold]
    fn remove_unused_peers(&mut self) {
        self.peers.retain(|_, peer| {
            let may_go = match self.removal {
                AddressRemoval::WhenUnused => true,
                AddressRemoval::OnceReached => peer.reached,
                AddressRemoval::Never => false,
            };
            let goes = may_go && peer.channels == 0 && peer.in_flight == 0;
            if goes {
                self.by_name.remove(&peer.name);
                self.frames.remove(peer.entry);
            }
            !goes
        });
    }
}

pub(super) struct Endpoints<F: Fabric> {
    open: Vec<Option<Endpoint<F>>>,
    most_peers: usize,
    removal: AddressRemoval,
}

impl<F: Fabric> Endpoints<F> {
    pub(super) fn new(settings: &Settings) -> Self {
        let most_peers = settings.peers.unwrap_or(usize::MAX);
        Self { open: Vec::new(), most_peers, removal: settings.address_removal }
    }

    /// One more than the highest index of an endpoint.
    #[inline]
    pub(super) fn count(&self) -> usize {
        self.open.len()
    }

    #[inline]
    pub(super) fn get(&mut self, index: usize) -> Option<&mut Endpoint<F>> {
        self.open.get_mut(index)?.as_mut()
    }

    pub(super) fn all(&mut self) -> impl Iterator<Item = &mut Endpoint<F>> {
        self.open.iter_mut().flatten()
    }

    /// The endpoint, if there is exactly one.
    #[inline]
    pub(super) fn only(&mut self) -> Option<&mut Endpoint<F>> {
        match &mut self.open[..] {
            [only] => only.as_mut(),
            _ => None,
        }
    }

    fn of(&mut self, assignment: &Assignment) -> &mut Endpoint<F> {
        self.get(assignment.endpoint).expect("an assignment keeps its endpoint open")
    }

    /// For a channel whose control socket has this local address. Returns the endpoint's name too.
    pub(super) fn assign(
        &mut self,
        fabric: &mut F,
        local: IpAddr,
    ) -> Result<(Assignment, Vec<u8>), RawError> {
        let address = fabric.endpoint_address(local.to_canonical());
        let fits = |it: &Endpoint<F>| it.address == address && it.slots_used < self.most_peers;
        let endpoint = match self.open.iter().position(|it| it.as_ref().is_some_and(fits)) {
            Some(index) => index,
            None => self.add(fabric.open_frames(address)?, address),
        };
        let assignment = Assignment { endpoint, peer: None };
        let endpoint = self.of(&assignment);
        endpoint.channels += 1;
        endpoint.slots_used += 1;
        Ok((assignment, endpoint.frames.name().to_vec()))
    }

    fn add(&mut self, frames: F::Frames, address: Option<IpAddr>) -> usize {
        let index = self.open.iter().take_while(|endpoint| endpoint.is_some()).count();
        self.open.resize_with(self.open.len().max(index + 1), || None);
        self.open[index] = Some(Endpoint {
            tagged: None,
            tagged_pause: Time::ZERO,
            address,
            frames,
            peers: Slab::new(),
            by_name: BTreeMap::new(),
            channels: 0,
            slots_used: 0,
            removal: self.removal,
        });
        index
    }

    /// Puts a channel's peer into the address vector, unless it is there.
    pub(super) fn join(
        &mut self,
        assignment: &mut Assignment,
        name: &[u8],
    ) -> Result<(), RawError> {
        let endpoint = self.of(assignment);
        let peer = match endpoint.by_name.get(name) {
            Some(&known) => {
                endpoint.slots_used -= 1;
                known
            }
            None => {
                let (entry, name) = (endpoint.frames.insert(name)?, name.to_vec());
                endpoint.by_name.insert(name.clone(), endpoint.peers.vacant_key());
                let peer = Peer { name, entry, channels: 0, in_flight: 0, reached: false };
                endpoint.peers.insert(peer)
            }
        };
        endpoint.peers[peer].channels += 1;
        assignment.peer = Some(peer);
        Ok(())
    }

    pub(super) fn leave(&mut self, assignment: Assignment) {
        let endpoint = self.of(&assignment);
        endpoint.frames.on_channel_closed();
        endpoint.channels -= 1;
        if let Some(peer) = assignment.peer {
            endpoint.peers[peer].channels -= 1;
            if endpoint.peers[peer].channels == 0 {
                endpoint.remove_unused_peers();
            }
        }
        if endpoint.channels == 0 {
            self.open[assignment.endpoint] = None;
            while self.open.pop_if(|endpoint| endpoint.is_none()).is_some() {}
        }
    }

    /// `channel` comes back if a frame fails later.
    #[inline]
    pub(super) fn route(
        &mut self,
        assignment: &Assignment,
        channel: Mark,
    ) -> Option<Route<'_, F::Frames>> {
        let (endpoint, key) = (self.get(assignment.endpoint)?, assignment.peer?);
        let sender = Sender { peer: key, channel };
        Some(Route { frames: &mut endpoint.frames, peer: endpoint.peers.get_mut(key)?, sender })
    }

    /// Whether it is safe to sleep on the queues.
    pub(super) fn try_wait(&mut self) -> bool {
        self.all().all(|endpoint| {
            endpoint.frames.try_wait() && endpoint.tagged.as_mut().is_none_or(|it| it.try_wait())
        })
    }
}

pub(super) struct Route<'a, E> {
    frames: &'a mut E,
    peer: &'a mut Peer,
    sender: Sender,
}

impl<E: FrameEndpoint> Wire for Route<'_, E> {
    #[inline(always)]
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<(), Halt> {
        let completes = !self.frames.is_injected(len);
        if completes && self.peer.in_flight == MAX_IN_FLIGHT {
            return Err(Halt::Busy);
        }
        match self.frames.send(self.peer.entry, len, self.sender, fill) {
            Ok(()) => {
                self.peer.in_flight += usize::from(completes);
                self.peer.reached = true;
                Ok(())
            }
            Err(raw) if raw.err == errno::EAGAIN => Err(Halt::Busy),
            Err(raw) => Err(Halt::Fabric(raw)),
        }
    }
}
