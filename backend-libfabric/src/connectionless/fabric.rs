//! The `Fabric` trait.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use evfab_api::provider::connectionless::{Fabric, Lease, PeerMemory};
use evfab_api::provider::{ControlEvent, OsSleeper, RegistrationFailure, Segment, Sleeper};
use evfab_api::{Access, HandleId, RawError, Step, Time};

use super::control_sockets::TcpSockets;
use super::endpoint::Endpoint;
use super::plan::Plan;
use super::tagged::Tagged;
use super::{pull, shm};
use crate::blocking_calls::BlockingCalls;
use crate::os::{is_local, os_error, random, resolve, watch};
use crate::process;

pub(crate) struct RdmFabric {
    plan: Plan,
    sockets: TcpSockets,
    lookups: BlockingCalls<ControlEvent>,
    sleeper: Rc<OsSleeper>,
    /// The one local address to listen on, if the user or the provider ties the transport to one.
    source: Option<IpAddr>,
}

impl RdmFabric {
    pub(super) fn new(
        plan: Plan,
        sleeper: Rc<OsSleeper>,
        source: Option<IpAddr>,
    ) -> Result<Self, RawError> {
        let sockets = TcpSockets::new(source).map_err(|error| os_error(&error))?;
        watch(&sleeper, sockets.fd())?;
        let fabric =
            Self { plan, sockets, lookups: BlockingCalls::new(sleeper.waker()), sleeper, source };
        fabric.remove_stale_files();
        Ok(fabric)
    }

    fn remove_stale_files(&self) {
        if self.plan.is_shm {
            shm::sweep();
        }
    }

    /// Fails now, and not at the first channel, if `/dev/shm` cannot take even one endpoint.
    pub(super) fn check_room(&self) -> Result<(), RawError> {
        if self.plan.is_shm && shm::is_nearly_full() {
            Endpoint::open(&self.plan, None)?;
        }
        Ok(())
    }
}

// SAFETY: an endpoint for frames sees only its own buffers. A tagged one passes on libfabric's terms,
// and `pull` reads a peer's lease after its data.
unsafe impl Fabric for RdmFabric {
    type Sockets = TcpSockets;
    type Frames = Endpoint;
    type Tagged = Tagged;

    fn sockets(&mut self) -> &mut TcpSockets {
        &mut self.sockets
    }

    fn sleeper(&self) -> Rc<dyn Sleeper> {
        self.sleeper.clone()
    }

    #[inline]
    fn coarse_now(&self) -> Time {
        OsSleeper::coarse_now()
    }

    fn wake_at(&mut self, time: Time) {
        self.sockets.wake_after(time - OsSleeper::coarse_now());
    }

    fn random(&mut self) -> u64 {
        random()
    }

    fn resolve(&mut self, channel: HandleId, host: &str, port: u16) {
        let host = host.to_owned();
        self.lookups.run(move || ControlEvent::Resolved {
            channel,
            addresses: resolve(&host, port, Step::Connect),
        });
    }

    fn next_event(&mut self) -> Option<ControlEvent> {
        self.lookups.next_result()
    }

    fn has_events(&self) -> bool {
        self.lookups.has_results()
    }

    fn source_for(&self, _: SocketAddr) -> Option<IpAddr> {
        self.source
    }

    fn has_address(&self, ip: IpAddr) -> bool {
        is_local(ip)
    }

    fn endpoint_address(&self, local: IpAddr) -> Option<IpAddr> {
        self.plan.local_ips.contains(local).then_some(local)
    }

    fn open_frames(&mut self, address: Option<IpAddr>) -> Result<Endpoint, RawError> {
        Endpoint::open(&self.plan, address)
    }

    fn has_tagged(&self) -> bool {
        self.plan.has_tagged
    }

    fn open_tagged(&mut self, address: Option<IpAddr>) -> Result<Tagged, RawError> {
        Tagged::open(&self.plan, address)
    }

    fn register(
        &mut self,
        _: usize,
        memory: Segment,
        _: Access,
    ) -> Result<bool, RegistrationFailure> {
        Ok(self.plan.is_shm && pull::is_pullable(memory))
    }

    fn lease(&mut self) -> Option<Lease> {
        self.plan.is_shm.then(pull::new_lease)
    }

    fn peer_memory(&mut self, terms: &[u8]) -> Option<Box<dyn PeerMemory>> {
        Some(Box::new(pull::Process::try_out(terms)?))
    }

    fn on_peer_lost(&mut self) {
        self.remove_stale_files();
    }

    /// rxm connects inside the first send to a peer.
    fn connecting<R>(send: impl FnOnce() -> R) -> R {
        process::uninterrupted(send)
    }
}

impl Drop for RdmFabric {
    fn drop(&mut self) {
        self.remove_stale_files();
    }
}
