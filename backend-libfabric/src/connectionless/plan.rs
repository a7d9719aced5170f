//! What a transport's endpoints are opened from.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use evfab_api::provider::{OsSleeper, errno};
use evfab_api::{Call, RawError};

use crate::ffi::{Completions, Info, Query, VerbsDevice};
use crate::interpose::accepted::Accepted;
use crate::interpose::sockets::{PortUse, guarding_ports};
use crate::os::watch;
use crate::providers::{Family, RXM, When};
use crate::{Library, process};

/// The addresses for which an endpoint opens on the address of its channel's TCP connection. Other
/// channels use the best offer's.
pub(super) enum LocalIps {
    Any,
    Only(Vec<IpAddr>),
}

impl LocalIps {
    pub(super) fn contains(&self, ip: IpAddr) -> bool {
        match self {
            Self::Any => true,
            Self::Only(ips) => ips.contains(&ip),
        }
    }
}

pub(super) struct Plan {
    pub(super) library: Library,
    pub(super) offer: Info,
    pub(super) traffic_class: Option<u32>,
    /// Bytes in the largest frame that may come.
    pub(super) frame_size: usize,
    pub(super) is_shm: bool,
    pub(super) has_tagged: bool,
    pub(super) local_ips: LocalIps,
    /// Present if completion queues have descriptors.
    pub(super) sleeper: Option<Rc<OsSleeper>>,
}

/// Keeps a completion queue's descriptor in a sleeper.
pub(super) struct Watch(Rc<OsSleeper>, usize);

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.unwatch(self.1);
    }
}

impl Plan {
    /// The offer for an endpoint on `ip`, or else on the device of the transport's own offer.
    fn offer_on(&self, ip: Option<IpAddr>, tagged: bool) -> Result<Info, RawError> {
        if ip.is_none() && !tagged {
            return self.offer.try_clone();
        }
        let (provider, domain) = (&self.offer.provider(), self.offer.domain());
        let source = ip.map(|ip| SocketAddr::new(ip, 0)).or(self.offer.source());
        let query = Query { provider, connectionless: true, tagged, source, ..Query::default() };
        let fits =
            |it: &Info| it.provider() == *provider && (ip.is_some() || it.domain() == domain);
        let found = self.library.ask(&query)?.into_iter().find(fits);
        let mut offer = found.ok_or(RawError::of_call(Call::GetInfo, errno::ENODATA))?;
        self.traffic_class.into_iter().for_each(|label| offer.set_traffic_class(label));
        Ok(offer)
    }

    /// Runs `open` with the offer for an endpoint, and the variables that libfabric must see for it.
    pub(super) fn with_offer<R>(
        &self,
        ip: Option<IpAddr>,
        tagged: bool,
        open: impl FnOnce(Info) -> Result<R, RawError>,
    ) -> Result<R, RawError> {
        let offer = self.offer_on(ip, tagged)?;
        let shares_queues =
            || VerbsDevice::query(&offer.domain()).is_none_or(|it| it.has_shared_receive_queues);
        let set = offer.known().variables.iter().filter(|variable| match variable.when {
            _ if !offer.provider().ends_with(RXM) => false,
            When::ForRxm => !process::is_set(variable.name) && shares_queues(),
            When::ForTaggedRxm => tagged,
            _ => false,
        });
        let variables: Vec<_> = set.map(|variable| (variable.name, variable.value)).collect();
        if variables.is_empty() && offer.provider().ends_with(RXM) {
            // With another thread's, it would refuse its peers.
            return process::with_users_variables(|| open(offer));
        }
        process::with_variables(&variables, || open(offer))
    }

    /// Runs `open`, in which the provider may start to listen on a port of its own.
    pub(super) fn guarding_ports<R>(
        &self,
        open: impl FnOnce() -> Result<R, RawError>,
    ) -> Result<(R, Option<Accepted>), RawError> {
        let family = self.offer.known().family;
        let open = || guarding_ports(self.library.file_and_version(), family, PortUse::Data, open);
        if family != Some(Family::Tcp) || !self.offer.provider().ends_with(RXM) {
            return Ok((open()?, None));
        }
        let (opened, accepted) = Accepted::around(open);
        Ok((opened?, Some(accepted)))
    }

    pub(super) fn watch(&self, completions: &Completions) -> Result<Option<Watch>, RawError> {
        let Some(sleeper) = &self.sleeper else { return Ok(None) };
        Ok(Some(Watch(sleeper.clone(), watch(sleeper, completions.wait_fd()?)?)))
    }
}
