//! The `Provider` trait.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use super::channels::Stage;
use super::flow::Work;
use super::frame::Reach;
use super::user_memory::{Spans, descriptor};
use super::{Connectionless, ControlSockets, Fabric};
use crate::provider::{
    Batch, ControlEvent, Dialect, Entry, OpId, Polled, Provider, Quirks, Registered,
    RegistrationFailure, RemoteAddress, Segment, SendMode, Sleeper, errno,
};
use crate::{Access, Address, Call, HandleId, RawError, SetupError, Time, TransportInfo};

fn reach(memory: &Spans, place: RemoteAddress, notification: Option<u32>) -> Reach {
    Reach { place, len: memory.len() as u64, notification }
}

impl<F: Fabric> Connectionless<F> {
    #[inline(never)]
    fn post_rare(&mut self, id: HandleId, op: OpId, work: Work) -> Result<(), RawError> {
        self.post(id, op, work, SendMode::Alone)
    }

    #[inline(always)]
    fn post_receive(&mut self, id: HandleId, op: OpId, space: Spans) -> Result<(), RawError> {
        let Some(Some(channel)) = self.channels.all.get_mut(id.index()) else {
            return Err(RawError::of_call(Call::Recv, errno::ENOTCONN));
        };
        if channel.flow.post_receive(op, space) {
            channel.make_due(&mut self.channels.due);
        }
        Ok(())
    }

    /// A channel that has ended takes work too, and never does it: the engine is about to learn why.
    #[inline(always)]
    fn post(&mut self, id: HandleId, op: OpId, work: Work, mode: SendMode) -> Result<(), RawError> {
        let Some(Some(channel)) = self.channels.all.get_mut(id.index()) else {
            return Err(RawError::of_call(Call::Send, errno::ENOTCONN));
        };
        channel.flow.enqueue(op, work);
        if mode == SendMode::More {
            // The next message may share its frame.
            channel.make_due(&mut self.channels.due);
        } else if channel.flow.queued() == 1 || channel.due {
            // Otherwise the work before it waits for the peer.
            self.pump(id.index());
        }
        Ok(())
    }
}

// SAFETY: the user's memory is touched through `Spans` inside calls of this provider, by a peer under
// a lease, and by a tagged endpoint. An operation's spans are dropped as its completion is queued, or
// are not used again once its channel has ended. `close_endpoint` drops the channel with its lease,
// and succeeds only if the tagged endpoint has let go of its operations. A region's spans are checked
// against its rights for each frame, and go in `deregister`.
unsafe impl<F: Fabric> Provider for Connectionless<F> {
    fn info(&self) -> TransportInfo {
        self.settings.info.clone()
    }

    fn dialect(&self) -> Dialect {
        Dialect::Connectionless
    }

    fn quirks(&self) -> Quirks {
        self.settings.quirks
    }

    fn sleeper(&self) -> Rc<dyn Sleeper> {
        self.fabric.sleeper()
    }

    #[inline]
    fn coarse_now(&self) -> Time {
        self.fabric.coarse_now()
    }

    fn was_used(&self) -> bool {
        !self.channels.all.is_empty()
    }

    fn bytes_copied(&self) -> u64 {
        self.channels.bytes_copied()
    }

    unsafe fn register(
        &mut self,
        memory: Segment,
        access: Access,
    ) -> Result<Registered, RegistrationFailure> {
        let is_pullable = self.fabric.register(self.channels.regions.next_id(), memory, access)?;
        // SAFETY: the spans are used only within the remote rights, and only until `deregister`.
        let (id, key) = self.channels.regions.add(unsafe { Spans::new(&[memory]) }, access);
        Ok(Registered::new(id, descriptor(id, is_pullable), key, 0))
    }

    unsafe fn deregister(&mut self, id: usize) -> Result<(), RawError> {
        self.channels.regions.remove(id);
        let all = self.endpoints.all().filter_map(|endpoint| endpoint.tagged.as_mut());
        // SAFETY: the caller's promise is passed on.
        let outcome = all.map(|tagged| unsafe { tagged.deregister(id) }).fold(Ok(()), Result::and);
        self.fabric.deregister(id);
        outcome
    }

    fn leak_witness(&mut self, id: usize) -> Option<Box<dyn Send + Sync>> {
        self.fabric.leak_witness(id)
    }

    fn source_for(&self, peer: SocketAddr) -> Option<IpAddr> {
        self.fabric.source_for(peer)
    }

    fn has_address(&self, ip: IpAddr) -> bool {
        self.fabric.has_address(ip)
    }

    fn listen(&mut self, listener: HandleId, address: &Address) -> Result<SocketAddr, SetupError> {
        self.fabric.sockets().listen(listener, address)
    }

    fn close_listener(&mut self, listener: HandleId) {
        self.stop_listener(listener);
    }

    fn resolve(&mut self, channel: HandleId, host: &str, port: u16) {
        self.sockets_read = None;
        self.fabric.resolve(channel, host, port);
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
        self.close_channel(channel)
    }

    /// Any message may have to wait for a credit, so the inject size is 0.
    unsafe fn inject(&mut self, _: HandleId, _: Segment) -> Result<(), RawError> {
        Err(RawError::of_call(Call::Send, errno::ENOSYS))
    }

    #[inline]
    unsafe fn send(
        &mut self,
        id: HandleId,
        message: &[Segment],
        mode: SendMode,
        op: OpId,
    ) -> Result<(), RawError> {
        let [only] = message else {
            // SAFETY: the caller's promise is passed on, and the spans are only read.
            return self.post_rare(id, op, Work::Message(unsafe { Spans::new(message) }));
        };
        // SAFETY: as above.
        let data = unsafe { Spans::new(&[*only]) };
        if mode == SendMode::Alone
            && let Some(channel) = self.channels.get(id.index())
            && matches!(channel.stage, Stage::Open)
            && let Some(assignment) = &channel.assignment
            && let Some(mut route) = self.endpoints.route(assignment, channel.mark)
        {
            match channel.flow.send_at_once(&mut route, &data) {
                Ok(true) => {
                    self.channels.done.push(Entry::Done { op, len: 0 });
                    return Ok(());
                }
                Ok(false) => {}
                Err(halt) => self.channels.halt(id.index(), halt),
            }
        }
        self.post(id, op, Work::Message(data), mode)
    }

    #[inline]
    unsafe fn receive(
        &mut self,
        id: HandleId,
        space: &[Segment],
        op: OpId,
    ) -> Result<(), RawError> {
        // SAFETY: the caller's promise is passed on. The usual case is compiled on its own.
        unsafe {
            match space {
                [only] => self.post_receive(id, op, Spans::new(&[*only])),
                _ => self.post_receive(id, op, Spans::new(space)),
            }
        }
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
        self.post_rare(channel, op, Work::Write(data, reach))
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
        self.post_rare(channel, op, Work::Read(space, reach))
    }

    fn fence(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError> {
        op.check_housekeeping()?;
        self.post_rare(channel, op, Work::Fence)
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
