//! One provider over several devices, each with its own domain and queues.
//!
//! A channel stays on one device. Memory is registered with the best device at once, and with each
//! other one from that device's first channel on.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use evfab_api::provider::{
    Batch, ControlEvent, Dialect, OpId, OsSleeper, Polled, Provider, Quirks, Registered,
    RegistrationFailure, RemoteAddress, Segment, SendMode, Sleeper, errno,
};
use evfab_api::{
    Access, Address, Call, HandleId, Parts, RawError, RemoteHandle, SetupError, Time, TransportInfo,
};
use slab::Slab;

use super::{Connected, routes};

struct Region {
    memory: Segment,
    access: Access,
    /// By the place of the device.
    on: Vec<Option<Registered>>,
    /// The place of the device whose key is in the region's remote handle.
    home: usize,
}

impl Region {
    fn handle_on(&self, place: usize) -> Option<RemoteHandle> {
        let size = self.memory.len as u64;
        self.on[place].map(|on| RemoteHandle::new(on.key, on.base, size, self.access))
    }
}

pub(crate) struct MultiDevice {
    /// Best first.
    devices: Vec<Connected>,
    /// Whether each has all regions. Only those have channels.
    in_use: Vec<bool>,
    /// By the index of their channels, the place of each endpoint's device.
    places: Vec<usize>,
    /// A descriptor is one more than a key here.
    regions: Slab<Region>,
    /// The place of the device whose completions are read first.
    turn: usize,
    info: TransportInfo,
}

impl MultiDevice {
    pub(crate) fn new(devices: Vec<Connected>) -> Self {
        let mut info = devices[0].info.clone();
        for other in devices.iter().map(|device| device.info.limits) {
            let limits = &mut info.limits;
            for (own, other) in [
                (&mut limits.message_size, other.message_size),
                (&mut limits.connect_data, other.connect_data),
                (&mut limits.parts, other.parts),
                (&mut limits.send_depth, other.send_depth),
                (&mut limits.receive_depth, other.receive_depth),
                (&mut limits.in_flight, other.in_flight),
                (&mut limits.inject_size, other.inject_size),
                (&mut limits.channels, other.channels),
            ] {
                *own = other.min(*own);
            }
        }
        let in_use = (0..devices.len()).map(|place| place == 0).collect();
        Self { devices, in_use, places: Vec::new(), regions: Slab::new(), turn: 0, info }
    }

    #[inline]
    fn place_of(&self, channel: HandleId) -> usize {
        self.places.get(channel.index()).copied().unwrap_or(0)
    }

    fn device_of(&mut self, channel: HandleId) -> &mut Connected {
        let place = self.place_of(channel);
        &mut self.devices[place]
    }

    /// Gives `channel` to a device, which from now on has every region.
    fn assign(&mut self, channel: HandleId, place: usize) -> Result<&mut Connected, RawError> {
        if self.device_of(channel).has_endpoint(channel) {
            return Err(RawError::of_call(Call::Endpoint, errno::EINVAL));
        }
        let device = &mut self.devices[place];
        if !self.in_use[place] {
            for (_, region) in
                self.regions.iter_mut().filter(|(_, region)| region.on[place].is_none())
            {
                // SAFETY: the promise of `register` holds until `deregister`, which is yet to come.
                let registered = unsafe { device.register(region.memory, region.access) };
                region.on[place] = Some(registered.map_err(|failure| {
                    let error = failure.explain(region.memory.len);
                    tracing::error!(device = %device.info, %error, "another device needs the memory too");
                    error.raw().unwrap_or(RawError::of_call(Call::MrReg, errno::ENOSYS))
                })?);
            }
            self.in_use[place] = true;
            if self.regions.iter().any(|(_, region)| region.access.intersects(Access::REMOTE)) {
                tracing::warn!(
                    device = %device.info,
                    "a channel uses another device; give its peer handles from Channel::handle_for_peer"
                );
            }
        }
        self.places.resize(self.places.len().max(channel.index() + 1), 0);
        self.places[channel.index()] = place;
        Ok(device)
    }

    /// The only device that has channels, or else the best.
    fn home(&self) -> usize {
        let mut busy = (0..self.devices.len()).filter(|place| self.devices[*place].has_channels());
        busy.next().filter(|_| busy.next().is_none()).unwrap_or(0)
    }

    /// Runs `post` with the channel's device, and with the segments as that device knows them.
    #[inline]
    fn post(
        &mut self,
        channel: HandleId,
        segments: &[Segment],
        post: impl FnOnce(&mut Connected, &[Segment]) -> Result<(), RawError>,
    ) -> Result<(), RawError> {
        let (place, mut space) = (self.place_of(channel), [Segment::EMPTY; Parts::MAX]);
        let translated = &mut space[..segments.len()];
        for (copy, segment) in translated.iter_mut().zip(segments) {
            let region = self.regions.get(segment.descriptor.wrapping_sub(1));
            let descriptor = region.and_then(|region| region.on[place]).map(|on| on.descriptor);
            *copy = Segment::new(segment.start, segment.len, descriptor.unwrap_or(0));
        }
        post(&mut self.devices[place], translated)
    }

    /// Devices number their requests alike, so ours carry the place too.
    fn split_request(&self, request: u64) -> (usize, u64) {
        let count = self.devices.len() as u64;
        ((request % count) as usize, request / count)
    }
}

// SAFETY: each operation goes to the one device that has its endpoint, with that device's
// descriptors, and each device keeps the terms. A region is deregistered only once every device has
// let go of it.
unsafe impl Provider for MultiDevice {
    fn info(&self) -> TransportInfo {
        self.info.clone()
    }

    fn dialect(&self) -> Dialect {
        self.devices[0].dialect()
    }

    fn quirks(&self) -> Quirks {
        self.devices[0].quirks()
    }

    fn sleeper(&self) -> Rc<dyn Sleeper> {
        self.devices[0].sleeper()
    }

    fn coarse_now(&self) -> Time {
        OsSleeper::coarse_now()
    }

    fn was_used(&self) -> bool {
        !self.places.is_empty()
    }

    unsafe fn register(
        &mut self,
        memory: Segment,
        access: Access,
    ) -> Result<Registered, RegistrationFailure> {
        let (on, home) = (vec![None; self.devices.len()], self.home());
        let id = self.regions.insert(Region { memory, access, on, home });
        let mut ours = Registered::new(id, id + 1, 0, 0);
        for place in (0..self.devices.len()).filter(|place| self.in_use[*place]).collect::<Vec<_>>()
        {
            // SAFETY: the caller's promise is passed on.
            match unsafe { self.devices[place].register(memory, access) } {
                Ok(theirs) => {
                    self.regions[id].on[place] = Some(theirs);
                    if place == home {
                        (ours.key, ours.base) = (theirs.key, theirs.base);
                    }
                }
                Err(failure) => {
                    // SAFETY: nobody has the region yet.
                    let _ = unsafe { self.deregister(id) };
                    return Err(failure);
                }
            }
        }
        Ok(ours)
    }

    unsafe fn deregister(&mut self, id: usize) -> Result<(), RawError> {
        let mut outcome = Ok(());
        let on = self.regions.try_remove(id).map(|region| region.on).unwrap_or_default();
        for (device, registered) in self.devices.iter_mut().zip(on) {
            // SAFETY: the caller's promise is passed on.
            outcome =
                outcome.and(registered.map_or(Ok(()), |on| unsafe { device.deregister(on.id) }));
        }
        outcome
    }

    fn handle_on(&self, channel: HandleId, handle: RemoteHandle) -> RemoteHandle {
        let mut regions = self.regions.iter().map(|(_, region)| region);
        let region = regions.find(|region| region.handle_on(region.home) == Some(handle));
        region.and_then(|region| region.handle_on(self.place_of(channel))).unwrap_or(handle)
    }

    fn source_for(&self, peer: SocketAddr) -> Option<IpAddr> {
        routes::route(&self.devices, peer).1
    }

    fn listen(&mut self, listener: HandleId, address: &Address) -> Result<SocketAddr, SetupError> {
        routes::listen(&mut self.devices, listener, address)
    }

    fn close_listener(&mut self, listener: HandleId) {
        self.devices.iter_mut().for_each(|device| device.close_listener(listener));
    }

    fn resolve(&mut self, channel: HandleId, host: &str, port: u16) {
        self.devices[0].resolve(channel, host, port);
    }

    fn connect(
        &mut self,
        channel: HandleId,
        peer: SocketAddr,
        data: &[u8],
    ) -> Result<(), RawError> {
        let (place, source) = routes::route(&self.devices, peer);
        self.assign(channel, place)?.start_connecting(channel, source, peer, data)
    }

    fn accept(&mut self, request: u64, channel: HandleId, data: &[u8]) -> Result<(), RawError> {
        let (place, request) = self.split_request(request);
        match self.assign(channel, place) {
            Ok(device) => device.accept(request, channel, data),
            Err(raw) => self.devices[place].reject(request, &[]).and(Err(raw)),
        }
    }

    fn reject(&mut self, request: u64, data: &[u8]) -> Result<(), RawError> {
        let (place, request) = self.split_request(request);
        self.devices[place].reject(request, data)
    }

    fn disconnect(&mut self, channel: HandleId) {
        self.device_of(channel).disconnect(channel);
    }

    fn close_endpoint(&mut self, channel: HandleId) -> Result<(), RawError> {
        self.device_of(channel).close_endpoint(channel)
    }

    #[inline]
    unsafe fn inject(&mut self, channel: HandleId, message: Segment) -> Result<(), RawError> {
        // SAFETY: the caller's promise is passed on.
        self.post(channel, &[message], |device, only| unsafe { device.inject(channel, only[0]) })
    }

    #[inline]
    unsafe fn send(
        &mut self,
        channel: HandleId,
        message: &[Segment],
        mode: SendMode,
        op: OpId,
    ) -> Result<(), RawError> {
        // SAFETY: as above.
        self.post(channel, message, |device, message| unsafe {
            device.send(channel, message, mode, op)
        })
    }

    #[inline]
    unsafe fn receive(
        &mut self,
        channel: HandleId,
        space: &[Segment],
        op: OpId,
    ) -> Result<(), RawError> {
        // SAFETY: as above.
        self.post(channel, space, |device, space| unsafe { device.receive(channel, space, op) })
    }

    unsafe fn write(
        &mut self,
        channel: HandleId,
        data: &[Segment],
        target: RemoteAddress,
        notification: Option<u32>,
        op: OpId,
    ) -> Result<(), RawError> {
        // SAFETY: as above.
        self.post(channel, data, |device, data| unsafe {
            device.write(channel, data, target, notification, op)
        })
    }

    unsafe fn read(
        &mut self,
        channel: HandleId,
        space: &[Segment],
        source: RemoteAddress,
        op: OpId,
    ) -> Result<(), RawError> {
        // SAFETY: as above.
        self.post(channel, space, |device, space| unsafe {
            device.read(channel, space, source, op)
        })
    }

    fn fence(&mut self, channel: HandleId, op: OpId) -> Result<(), RawError> {
        self.device_of(channel).fence(channel, op)
    }

    /// Empty only if every device's queue is. A busy one does not keep the others waiting.
    fn read_completions(&mut self, batch: &mut Batch) -> Polled {
        for _ in 0..self.devices.len() {
            let place = self.turn;
            self.turn = if place + 1 == self.devices.len() { 0 } else { place + 1 };
            if self.devices[place].was_used() {
                match self.devices[place].read_completions(batch) {
                    Polled::Empty => {}
                    found => return found,
                }
            }
        }
        Polled::Empty
    }

    fn read_control(&mut self) -> Option<ControlEvent> {
        let count = self.devices.len();
        for place in 0..count {
            while let Some(mut event) = self.devices[place].read_control() {
                match &mut event {
                    ControlEvent::Request { request, .. } => {
                        *request = *request * count as u64 + place as u64;
                    }
                    // The acceptor goes on while any device listens.
                    ControlEvent::Error { source, .. }
                        if self.devices.iter().any(|device| device.listens_for(*source)) =>
                    {
                        continue;
                    }
                    _ => {}
                }
                return Some(event);
            }
        }
        None
    }

    fn try_wait(&mut self) -> bool {
        self.devices.iter_mut().all(Connected::try_wait)
    }
}
