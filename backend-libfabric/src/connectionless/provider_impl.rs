//! The `Provider` trait.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use evfab_api::provider::{
    Batch, ControlEvent, Dialect, Entry, OpId, OsSleeper, Polled, Provider, Quirks, Registered,
    RegistrationFailure, RemoteAddress, Segment, SendMode, Sleeper, errno,
};
use evfab_api::{Access, Address, Call, HandleId, RawError, SetupError, Step, Time, TransportInfo};

use super::channels::Stage;
use super::flow::Work;
use super::frame::Reach;
use super::user_memory::Spans;
use super::{Connectionless, pull};
use crate::os::resolve;

/// The descriptor of a region that peers on this host can pull from.
const REACHABLE: usize = 1;

fn reach(memory: &Spans, place: RemoteAddress, notification: Option<u32>) -> Reach {
    Reach { place, len: memory.len() as u64, notification }
}

impl Connectionless {
    /// A link that has ended takes work too, and never does it: the engine is about to learn why.
    fn post(&mut self, channel: HandleId, op: OpId, work: Work) -> Result<(), RawError> {
        let link = self.links.get(channel.index());
        link.ok_or(RawError::of_call(Call::Send, errno::ENOTCONN))?.flow.enqueue(op, work);
        self.pump(channel.index());
        Ok(())
    }
}

// SAFETY: libfabric sees only our own frames. The user's memory is touched through `Spans` alone,
// inside calls of this provider. An operation's spans are dropped as its completion is queued, or
// are not used again once its link has ended; `close_endpoint` drops the link, and with it the
// lease under which a peer reads. A region's spans are checked against its rights for each frame,
// and go in `deregister`.
unsafe impl Provider for Connectionless {
    fn info(&self) -> TransportInfo {
        self.info.clone()
    }

    fn dialect(&self) -> Dialect {
        Dialect::Connectionless
    }

    fn quirks(&self) -> Quirks {
        if self.ports.plan.is_shm { Quirks::SLOW_ON_SMALL_PAGES } else { Quirks::empty() }
    }

    fn sleeper(&self) -> Rc<dyn Sleeper> {
        self.sleeper.clone()
    }

    fn coarse_now(&self) -> Time {
        OsSleeper::coarse_now()
    }

    fn was_used(&self) -> bool {
        !self.links.all.is_empty()
    }

    unsafe fn register(
        &mut self,
        memory: Segment,
        access: Access,
    ) -> Result<Registered, RegistrationFailure> {
        let reachable = self.ports.plan.is_shm && pull::is_reachable(memory);
        // SAFETY: the spans are used only within the remote rights, and only until `deregister`.
        let (id, key) = self.links.regions.add(unsafe { Spans::new(&[memory]) }, access);
        Ok(Registered::new(id, if reachable { REACHABLE } else { 0 }, key, 0))
    }

    unsafe fn deregister(&mut self, id: usize) -> Result<(), RawError> {
        self.links.regions.remove(id);
        Ok(())
    }

    fn source_for(&self, _: SocketAddr) -> Option<IpAddr> {
        self.source
    }

    fn listen(&mut self, listener: HandleId, address: &Address) -> Result<SocketAddr, SetupError> {
        self.start_listener(listener, address)
    }

    fn close_listener(&mut self, listener: HandleId) {
        self.stop_listener(listener);
    }

    fn resolve(&mut self, channel: HandleId, host: &str, port: u16) {
        let host = host.to_owned();
        self.lookups.run(move || ControlEvent::Resolved {
            channel,
            addresses: resolve(&host, port, Step::Connect),
        });
    }

    fn connect(
        &mut self,
        channel: HandleId,
        peer: SocketAddr,
        data: &[u8],
    ) -> Result<(), RawError> {
        self.start_connecting(channel, peer, data)
    }

    fn accept(&mut self, request: u64, channel: HandleId, data: &[u8]) -> Result<(), RawError> {
        self.accept_request(request, channel, data)
    }

    fn reject(&mut self, request: u64, data: &[u8]) -> Result<(), RawError> {
        self.reject_request(request, data);
        Ok(())
    }

    fn close_endpoint(&mut self, channel: HandleId) -> Result<(), RawError> {
        self.close_link(channel);
        Ok(())
    }

    /// Any message may have to wait for a credit, so the inject size is 0.
    unsafe fn inject(&mut self, _: HandleId, _: Segment) -> Result<(), RawError> {
        Err(RawError::of_call(Call::Send, errno::ENOSYS))
    }

    #[inline]
    unsafe fn send(
        &mut self,
        channel: HandleId,
        message: &[Segment],
        _: SendMode,
        op: OpId,
    ) -> Result<(), RawError> {
        if let [only] = message
            && let Some(link) = self.links.get(channel.index())
            && matches!(link.stage, Stage::Open)
            && let Some(seat) = &link.seat
            && let Some(mut route) = self.ports.route(seat, link.mark)
        {
            // SAFETY: the caller's promise is passed on, and the spans are only read.
            match link.flow.send_at_once(&mut route, &unsafe { Spans::new(&[*only]) }) {
                Ok(true) => {
                    self.links.done.push(Entry::Done { op, len: 0 });
                    return Ok(());
                }
                Ok(false) => {}
                Err(halt) => self.links.halt(channel.index(), halt),
            }
        }
        let reachable = message.iter().all(|segment| segment.descriptor == REACHABLE);
        // SAFETY: as above.
        self.post(channel, op, Work::Message { data: unsafe { Spans::new(message) }, reachable })
    }

    #[inline]
    unsafe fn receive(
        &mut self,
        channel: HandleId,
        space: &[Segment],
        op: OpId,
    ) -> Result<(), RawError> {
        let Some(Some(link)) = self.links.all.get_mut(channel.index()) else {
            return Err(RawError::of_call(Call::Recv, errno::ENOTCONN));
        };
        // SAFETY: the caller's promise is passed on.
        link.flow.post_receive(op, unsafe { Spans::new(space) });
        if link.flow.owes_credits() {
            link.make_due(&mut self.links.due);
        }
        Ok(())
    }

    unsafe fn write(
        &mut self,
        channel: HandleId,
        data: &[Segment],
        target: RemoteAddress,
        notification: Option<u32>,
        op: OpId,
    ) -> Result<(), RawError> {
        // SAFETY: as in `send`.
        let data = unsafe { Spans::new(data) };
        let reach = reach(&data, target, notification);
        self.post(channel, op, Work::Write(data, reach))
    }

    unsafe fn read(
        &mut self,
        channel: HandleId,
        space: &[Segment],
        source: RemoteAddress,
        op: OpId,
    ) -> Result<(), RawError> {
        // SAFETY: as in `receive`.
        let space = unsafe { Spans::new(space) };
        let reach = reach(&space, source, None);
        self.post(channel, op, Work::Read(space, reach))
    }

    fn fence(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError> {
        op.check_housekeeping()?;
        self.post(channel, op, Work::Fence)
    }

    #[inline]
    fn read_completions(&mut self, batch: &mut Batch) -> Polled {
        self.poll(batch)
    }

    fn read_control(&mut self) -> Option<ControlEvent> {
        self.next_event()
    }

    fn try_wait(&mut self) -> bool {
        self.may_sleep()
    }
}
