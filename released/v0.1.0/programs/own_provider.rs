//! A third party's providers and sleeper below evfab's engine, and injected faults.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::task::Waker;
use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::provider::{
    Armed, Batch, ControlEvent, Dialect, Engine, Entry, Faulty, OpId, OsSleeper, Polled, Provider,
    Quirks, Registered, RegistrationFailure, RemoteAddress, Segment, SendMode, Sleep, Sleeper,
    errno,
};
use evfab_api::{
    Access, Address, ConnectOptions, ErrorKind, EventKind, HandleId, Queue, RawError, SetupError,
    Step, Time, TransportInfo, TransportOptions,
};
use evfab_sim::{Profile, Simulation};

use super::{Outcome, PATIENCE, polling};

struct OwnSleeper(Rc<dyn Sleeper>);

impl Sleeper for OwnSleeper {
    fn now(&self) -> Time {
        self.0.now()
    }
    fn waker(&self) -> Waker {
        self.0.waker()
    }
    fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.fd()
    }
    fn is_signalled(&self) -> bool {
        self.0.is_signalled()
    }
    fn arm(&self, sleep: Sleep) -> Armed {
        let Sleep { until, back_off, .. } = sleep;
        assert_eq!(sleep.end(), until.min(back_off.unwrap_or(Time::NEVER)));
        match self.0.arm(sleep) {
            armed @ (Armed::Yes | Armed::Woken | Armed::Signalled) => armed,
        }
    }
    fn block(&self) {
        self.0.block()
    }
    fn notify(&self, waker: &Waker) {
        self.0.notify(waker)
    }
}

macro_rules! forward {
    ($($($word:ident)+ ($($argument:ident: $type:ty),*) $(-> $output:ty)? = $name:ident;)*) => {$(
        $($word)+ (&mut self, $($argument: $type),*) $(-> $output)? {
            // SAFETY: the caller's promises pass on unchanged.
            unsafe { self.0.$name($($argument),*) }
        }
    )*};
}

macro_rules! provider {
    ($provider:ident { $($optional:tt)* }) => {
        pub struct $provider<P>(pub P);

        // SAFETY: the inner provider keeps the terms, and is new when it is wrapped.
        unsafe impl<P: Provider> Provider for $provider<P> {
            fn info(&self) -> TransportInfo { self.0.info() }
            fn dialect(&self) -> Dialect { self.0.dialect() }
            fn quirks(&self) -> Quirks { self.0.quirks() }
            fn sleeper(&self) -> Rc<dyn Sleeper> { Rc::new(OwnSleeper(self.0.sleeper())) }
            fn coarse_now(&self) -> Time { self.0.coarse_now() }
            forward! {
                unsafe fn register(memory: Segment, access: Access) -> Result<Registered, RegistrationFailure> = register;
                unsafe fn deregister(id: usize) -> Result<(), RawError> = deregister;
                fn listen(listener: HandleId, address: &Address) -> Result<SocketAddr, SetupError> = listen;
                fn close_listener(listener: HandleId) = close_listener;
                fn resolve(channel: HandleId, host: &str, port: u16) = resolve;
                fn connect(channel: HandleId, peer: SocketAddr, data: &[u8]) -> Result<(), RawError> = connect;
                fn accept(request: u64, channel: HandleId, data: &[u8]) -> Result<(), RawError> = accept;
                fn reject(request: u64, data: &[u8]) -> Result<(), RawError> = reject;
                fn close_endpoint(channel: HandleId) -> Result<(), RawError> = close_endpoint;
                unsafe fn inject(channel: HandleId, message: Segment) -> Result<(), RawError> = inject;
                unsafe fn send(channel: HandleId, message: &[Segment], mode: SendMode, op: OpId)
                    -> Result<(), RawError> = send;
                unsafe fn receive(channel: HandleId, space: &[Segment], op: OpId) -> Result<(), RawError> = receive;
                unsafe fn write(
                    channel: HandleId, data: &[Segment], target: RemoteAddress, notification: Option<u32>, op: OpId
                ) -> Result<(), RawError> = write;
                unsafe fn read(channel: HandleId, space: &[Segment], source: RemoteAddress, op: OpId)
                    -> Result<(), RawError> = read;
                fn fence(channel: HandleId, op: OpId) -> Result<(), RawError> = fence;
                fn read_completions(batch: &mut Batch) -> Polled = read_completions;
                fn read_control() -> Option<ControlEvent> = read_control;
                fn try_wait() -> bool = try_wait;
            }
            $($optional)*
        }
    };
}

provider!(RequiredMethods {});
provider!(AllMethods {
    fn was_used(&self) -> bool { self.0.was_used() }
    forward! {
        fn leak_witness(id: usize) -> Option<Box<dyn Send + Sync>> = leak_witness;
        fn peek(channel: HandleId, op: OpId) -> Result<(), RawError> = peek;
        fn discard(channel: HandleId, op: OpId) -> Result<(), RawError> = discard;
    }
});

#[test]
fn a_provider_with_only_the_required_methods_carries_an_application() -> Outcome {
    let simulation = Simulation::with_profile(1, Profile::Verbs);
    let provider = RequiredMethods(simulation.add_node("host").open_provider());
    polling::talk_to_itself(&Engine::new(provider, &TransportOptions::new()))
}

#[test]
fn a_provider_with_all_methods_carries_an_application() -> Outcome {
    let provider = AllMethods(Simulation::new(1).add_node("host").open_provider());
    polling::talk_to_itself(&Engine::new(provider, &TransportOptions::new()))
}

#[test]
fn a_provider_builds_its_entries_by_literal() {
    let (channel, op, raw) = (HandleId::new(1, 2), OpId(3), RawError::new(errno::EIO, 0));
    let peer = SocketAddr::from(([127, 0, 0, 1], 7000));
    let batch: Batch =
        vec![Entry::Done { op, len: 4 }, Entry::Notification { value: 5, consumed: Some(op) }];
    assert!(matches!(
        batch[..],
        [Entry::Done { op: OpId(3), len: 4 }, Entry::Notification { value: 5, consumed: _ }]
    ));
    let polled = [Polled::Empty, Polled::Entries, Polled::Failed(op, raw), Polled::Broken(raw)];
    assert_ne!(polled[2], polled[3]);
    let events = [
        ControlEvent::Resolved { channel, addresses: Ok(vec![peer]) },
        ControlEvent::Request { listener: channel, request: 6, peer, data: vec![7] },
        ControlEvent::Connected { channel, data: vec![8] },
        ControlEvent::Shutdown { channel },
        ControlEvent::Error { source: channel, raw, data: vec![9] },
    ];
    assert_eq!(events.clone(), events);
    let failures = [
        RegistrationFailure::DeviceMapping { path: "/dev/card".into() },
        RegistrationFailure::ReadOnlyMapping { path: "/data".into() },
        RegistrationFailure::Unmapped { offset: 0 },
        RegistrationFailure::Protected { offset: 0 },
        RegistrationFailure::Memlock { in_use: 1, limit: 2 },
        RegistrationFailure::TooManyRegions { limit: 2 },
        RegistrationFailure::RightsNotEnforced,
        RegistrationFailure::Other(raw),
    ];
    assert!(failures.iter().all(|failure| failure.explain(4096).step() == Step::Register));

    let Segment { start, len, descriptor, .. } = Segment::new(Segment::EMPTY.start, 1, 2);
    assert_eq!((start.is_null(), len, descriptor), (true, 1, 2));
    let Registered { id, descriptor, key, base, .. } = Registered::new(1, 2, 3, 4);
    assert_eq!((id, descriptor, key, base), (1usize, 2usize, 3u64, 4u64));
    let RemoteAddress { key, address, .. } = RemoteAddress::new(5, 6);
    assert_eq!((key, address), (5u64, 6u64));
    assert_ne!(SendMode::Alone, SendMode::More);
    let _: (bool, Option<Queue>, Result<(), RawError>) =
        (op.belongs_to(channel), op.queue(), op.check_housekeeping());
    let _: fn(RawError, Segment, Access) -> RegistrationFailure = RegistrationFailure::diagnose;
    let quirks = Quirks::MESSAGES_OUTLIVE_SHUTDOWN
        | Quirks::HEAD_OF_LINE_BLOCKING
        | Quirks::RMA_OUTLIVES_REGION
        | Quirks::RMA_OUTLIVES_FENCE
        | Quirks::SLOW_ON_SMALL_PAGES;
    assert_eq!(quirks.bits(), 0b11111u32);
    for dialect in [Dialect::Tcp, Dialect::Sockets, Dialect::Verbs, Dialect::Connectionless] {
        let in_use = dialect.decode_control(Step::Listen, RawError::new(errno::EADDRINUSE, 0), &[]);
        assert_eq!(in_use.kind(), ErrorKind::AddressInUse);
        assert_eq!(dialect.decode_completion(Step::Send, raw).raw(), Some(raw));
    }
}

#[test]
fn the_systems_sleeper_sleeps_until_its_time() -> Outcome {
    let (sleeper, (reader, _writer)) = (OsSleeper::new()?, std::io::pipe()?);
    let key = sleeper.watch(reader.as_fd())?;
    let due = sleeper.now() + Duration::from_millis(2);
    while sleeper.now() < due {
        if sleeper.arm(Sleep::until(due)) == Armed::Yes {
            sleeper.block();
        }
    }
    sleeper.unwatch(key);
    assert!(OsSleeper::coarse_now() <= sleeper.now() && sleeper.fd().is_some());
    Ok(())
}

#[test]
fn faults_are_injected_below_the_engine() -> Outcome {
    let host = Simulation::new(1).add_node("host");
    let (provider, faults) = Faulty::new(host.open_provider());
    let transport = Engine::new(provider, &TransportOptions::new());
    faults.fail_registration(1, RegistrationFailure::Unmapped { offset: 0 });
    transport.pool(1, 64)?;
    assert_eq!(transport.pool(1, 64).unwrap_err().kind(), ErrorKind::BadMemory);

    let raw = RawError::new(errno::EHOSTUNREACH, 0);
    let acceptor = transport.listen(&host.address(7000), 0)?;
    faults.fail_next_connect(raw, &[]);
    let channel = transport.connect(&host.address(7000), &ConnectOptions::new())?;
    let mut events = Vec::new();
    transport.next_events(&mut events, Some(PATIENCE));
    assert!(matches!(events[0].kind, EventKind::Closed(Err(error)) if error.raw() == Some(raw)));
    faults.event_queue_error(acceptor.id(), raw, &[]);
    transport.next_events(&mut events, Some(PATIENCE));
    assert!(events.iter().any(|event| matches!(event.kind, EventKind::AcceptorFailed(_))));

    faults.fail_next_completion(channel.id(), Queue::Send, raw);
    faults.fail_registration_of(0..1, RegistrationFailure::Other(raw));
    faults.refuse_posts(1);
    Ok(())
}
