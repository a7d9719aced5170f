//! An endpoint for frames, and the care that its peers need on some providers.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use evfab_api::provider::connectionless::{Arrival, FrameEndpoint, Sender};
use evfab_api::provider::errno;
use evfab_api::{Call, RawError};

use super::plan::{Plan, Watch};
use super::shm::{self, OwnedFile};
use crate::ffi::Frames;
use crate::interpose::accepted::Accepted;
use crate::interpose::datagrams::SenderFilter;
use crate::interpose::shm_space;
use crate::os::os_error;
use crate::workarounds::shm_lock_recovery::{LockRecovery, Watched};

struct Peer {
    name: Vec<u8>,
    in_this_process: Option<Arc<OwnedFile>>,
    _watched: Option<Watched>,
}

pub(crate) struct Endpoint {
    watch: Option<Watch>,
    /// By their entries.
    peers: HashMap<u64, Peer>,
    filter: Option<SenderFilter>,
    frames: Frames,
    _accepted: Option<Accepted>,
    name: Vec<u8>,
    file: Option<Arc<OwnedFile>>,
    lock_recovery: Option<LockRecovery>,
}

impl Endpoint {
    pub(super) fn open(plan: &Plan, ip: Option<IpAddr>) -> Result<Self, RawError> {
        let name = plan.is_shm.then(shm::new_name);
        let ((frames, _accepted), filter) = plan.with_offer(ip, false, |offer| {
            let trusts_datagrams = offer.known().rdm.trusts_datagrams;
            let open =
                || Frames::open(offer, plan.frame_size, name.as_deref(), plan.sleeper.is_some());
            if trusts_datagrams {
                SenderFilter::around(plan.library.path(), || Ok((open()?, None)))
            } else if plan.is_shm {
                Ok(((shm_space::reserving(open)?, None), None))
            } else {
                Ok((plan.guarding_ports(open)?, None))
            }
        })?;
        let endpoint = frames.endpoint();
        let (file, name) =
            (name.map(|name| shm::own(endpoint, name)).transpose()?, endpoint.name()?);
        let recovery = plan.is_shm.then(|| LockRecovery::start(&name, plan.library.version()));
        let lock_recovery = recovery.transpose().map_err(|error| os_error(&error))?.flatten();
        let watch = plan.watch(endpoint.completions())?;
        Ok(Self {
            watch,
            peers: HashMap::new(),
            filter,
            frames,
            _accepted,
            name,
            file,
            lock_recovery,
        })
    }
}

impl FrameEndpoint for Endpoint {
    fn name(&self) -> &[u8] {
        &self.name
    }

    fn insert(&mut self, name: &[u8]) -> Result<u64, RawError> {
        let (endpoint, is_shm) = (self.frames.endpoint(), self.file.is_some());
        if !is_shm && name.len() != self.name.len() {
            return Err(RawError::of_call(Call::AvInsert, errno::EAFNOSUPPORT));
        }
        let in_this_process = if is_shm { shm::find(name)? } else { None };
        let _watched = self.lock_recovery.as_ref().map(|recovery| recovery.watch(name));
        let _watched = _watched
            .transpose()
            .map_err(|error| RawError::of_call(Call::AvInsert, os_error(&error).err))?;
        let entry = endpoint.insert(name)?;
        // 1.17 maps the file in that call, and does not say so if it has just gone.
        if is_shm {
            shm::find(name)?;
        }
        self.filter.iter().for_each(|filter| filter.set_admitted(name, true));
        self.peers.insert(entry, Peer { name: name.to_vec(), in_this_process, _watched });
        Ok(entry)
    }

    fn remove(&mut self, entry: u64) {
        let Some(peer) = self.peers.remove(&entry) else { return };
        self.filter.iter().for_each(|filter| filter.set_admitted(&peer.name, false));
        if let Err(raw) = self.frames.endpoint().remove(entry) {
            tracing::warn!(%raw, "cannot remove an address");
            std::mem::forget(peer.in_this_process);
        }
    }

    #[inline]
    fn is_injected(&self, len: usize) -> bool {
        self.frames.is_injected(len)
    }

    #[inline(always)]
    fn send(
        &mut self,
        entry: u64,
        len: usize,
        sender: Sender,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), RawError> {
        self.frames.send(entry, len, sender, fill)
    }

    #[inline(always)]
    fn read(&mut self, take: impl FnMut(Arrival<'_>)) -> Result<bool, RawError> {
        self.frames.read(take)
    }

    fn try_wait(&mut self) -> bool {
        self.frames.post_receives().is_ok()
            && (self.watch.is_none()
                || self.frames.endpoint().completions().try_wait(std::iter::empty()))
    }

    fn on_channel_closed(&mut self) {
        self.frames.endpoint().log_errors();
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // shm would look into its peers' memory as it closes, which may be long after this.
        if self.file.is_some() {
            let entries: Vec<_> = self.peers.keys().copied().collect();
            entries.into_iter().for_each(|entry| self.remove(entry));
        }
    }
}
