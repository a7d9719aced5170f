//! The engine over a scripted provider, for the turns that no fabric can be made to take on demand.

mod closing;
mod connecting;
mod posting;
mod provider;
mod waiting;

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use evfab_api::provider::{ControlEvent, Engine, EngineChannel, OpId, Quirks};
use evfab_api::*;
use provider::{Call, Script, Scripted};

const SECOND: Duration = Duration::from_secs(1);
/// Buffers of this size are not injected.
const SIZE: usize = 100;
const ECONNRESET: i32 = 104;
const ETIMEDOUT: i32 = 110;

type TestChannel = EngineChannel<Scripted>;

struct Rig {
    engine: Engine<Scripted>,
    script: Rc<Script>,
    pool: Pool,
}

fn host(number: u8) -> SocketAddr {
    ([10, 0, 0, number], 7000).into()
}

impl Rig {
    fn new(quirks: Quirks) -> Self {
        Self::with(quirks, |_| ())
    }

    fn with(quirks: Quirks, adjust: impl FnOnce(&mut Limits)) -> Self {
        let (script, mut limits) = (Rc::new(Script::default()), Limits::default());
        (limits.inject_size, limits.connect_data) = (8, 8);
        adjust(&mut limits);
        let provider = Scripted { script: script.clone(), limits, quirks };
        let engine = Engine::new(provider, &TransportOptions::new());
        Self { pool: engine.pool(80, SIZE).unwrap(), engine, script }
    }

    /// Lets time pass, and polls until the script has nothing more.
    fn after(&self, time: Duration) -> Vec<EventKind> {
        let (now, mut events) = (self.script.now.get() + time, Vec::new());
        [&self.script.now, &self.script.coarse_now].iter().for_each(|clock| clock.set(now));
        let polls = 1 + self.script.completions.borrow().len();
        for _ in 0..polls {
            self.engine.poll(&mut events);
        }
        events.into_iter().map(|event| event.kind).collect()
    }

    fn events(&self) -> Vec<EventKind> {
        self.after(Duration::from_nanos(1))
    }

    fn control(&self, event: ControlEvent) -> Vec<EventKind> {
        self.script.control.borrow_mut().push_back(event);
        self.events()
    }

    fn fail(&self, source: HandleId, err: i32, data: &[u8]) -> Vec<EventKind> {
        self.control(ControlEvent::Error { source, raw: RawError::new(err, 0), data: data.into() })
    }

    fn complete(&self, op: OpId, result: Result<usize, i32>) -> Vec<EventKind> {
        let result = result.map_err(|err| RawError::new(err, 0));
        self.script.completions.borrow_mut().push_back((op, result));
        self.events()
    }

    fn calls(&self) -> Vec<Call> {
        self.script.calls.take()
    }

    /// The operation of the only call since the last look.
    #[track_caller]
    fn op(&self) -> OpId {
        use Call::{Discard, Fence, Peek, Receive, Rma, Send};
        match self.calls()[..] {
            [Send { op, .. } | Receive(op) | Rma(op) | Fence(op) | Peek(op) | Discard(op)] => op,
            ref calls => panic!("{calls:?}"),
        }
    }

    fn connecting(&self, options: &ConnectOptions) -> TestChannel {
        self.engine.connect(&host(2).into(), options).unwrap()
    }

    fn channel(&self) -> TestChannel {
        let channel = self.connecting(&ConnectOptions::new());
        let events =
            self.control(ControlEvent::Connected { channel: channel.id(), data: Vec::new() });
        assert!(matches!(events[..], [EventKind::Connected]));
        self.calls();
        channel
    }

    fn message(&self, len: usize) -> Buffer {
        let mut buffer = self.pool.take().unwrap();
        buffer.set_len(len);
        buffer
    }
}

/// The cause in the last event, which is `Closed`.
#[track_caller]
fn cause(events: &[EventKind]) -> Result<(), Error> {
    match events.last() {
        Some(EventKind::Closed(cause)) => *cause,
        _ => panic!("{events:?}"),
    }
}

#[track_caller]
fn failure(events: &[EventKind]) -> (ErrorKind, Step) {
    cause(events).map_err(|error| (error.kind(), error.step())).unwrap_err()
}
