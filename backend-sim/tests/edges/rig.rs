//! Two providers without an engine, and a transcript of what they report.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use evfab_api::provider::{
    ControlEvent, Dialect, Entry, OpId, Polled, Provider, Quirks, Registered, RemoteAddress,
    Segment, SendMode,
};
use evfab_api::{Access, HandleId, RawError, SharedMemory};

pub const CLIENT: usize = 0;
pub const SERVER: usize = 1;
pub const CHANNEL: HandleId = HandleId::new(0, 1);
pub const LISTENER: HandleId = HandleId::new(0, 2);
pub const MEMORY_SIZE: usize = 1 << 17;
const NAMES: [&str; 2] = ["client", "server"];
/// Operations from this number up are receives, whose length counts.
pub const RECEIVE: u64 = 100;

/// What came out in each step, sorted, as the order between queues is not defined.
pub type Transcript = Vec<Vec<String>>;

/// How to know that a step is over.
pub enum Pace {
    Virtual,
    /// Waits for as many lines as the simulator had, and then a while for more.
    Real {
        expected: Transcript,
        quiet: Duration,
    },
}

pub struct Rig<P: Provider> {
    pub sides: [P; 2],
    memory: [(SharedMemory, Registered); 2],
    /// Outlives the providers.
    pages: Vec<SharedMemory>,
    pub request: Option<u64>,
    pace: Pace,
    lines: Vec<String>,
    pub transcript: Transcript,
}

fn register<P: Provider>(provider: &mut P, memory: &SharedMemory, access: Access) -> Registered {
    // SAFETY: the rig drops its providers before its memory, which lends no references.
    unsafe { provider.register(Segment::new(memory.as_ptr(), memory.size(), 0), access) }.unwrap()
}

impl<P: Provider> Rig<P> {
    pub fn new(mut sides: [P; 2], pace: Pace) -> Self {
        let memory = [CLIENT, SERVER].map(|side| {
            let memory = SharedMemory::allocate(MEMORY_SIZE).unwrap();
            memory.write_at(0, &vec![side as u8 + 1; MEMORY_SIZE]).unwrap();
            let registered = register(&mut sides[side], &memory, Access::all());
            (memory, registered)
        });
        let (pages, lines, transcript) = Default::default();
        Self { sides, memory, pages, request: None, pace, lines, transcript }
    }

    pub fn say(&mut self, line: impl ToString) {
        self.lines.push(line.to_string());
    }

    /// On tcp a completion's `prov_errno` is a leftover.
    fn numbers(&self, raw: RawError) -> String {
        match self.sides[0].dialect() {
            Dialect::Verbs => format!("err {} prov_errno {}", raw.err, raw.prov_errno),
            _ => format!("err {}", raw.err),
        }
    }

    fn poll(&mut self, side: usize) {
        let mut batch = Vec::new();
        let mut lines = match self.sides[side].read_completions(&mut batch) {
            Polled::Failed(op, raw) => vec![format!("op {} failed, {}", op.0, self.numbers(raw))],
            Polled::Broken(raw) => vec![format!("CQ broke, {raw}")],
            _ => Vec::new(),
        };
        lines.extend(batch.into_iter().map(|entry| match entry {
            Entry::Done { op, len } if op.0 >= RECEIVE => format!("op {} got {len} bytes", op.0),
            Entry::Done { op, .. } => format!("op {} done", op.0),
            other => format!("{other:?}"),
        }));
        lines.extend(self.sides[side].read_control().map(|event| match event {
            ControlEvent::Request { request, data, .. } => {
                self.request = Some(request);
                format!("request with {data:?}")
            }
            ControlEvent::Connected { data, .. } => format!("connected with {data:?}"),
            ControlEvent::Shutdown { .. } => "shutdown".into(),
            ControlEvent::Error { raw, data, .. } => format!("EQ {raw} with {data:?}"),
            other => format!("{other:?}"),
        }));
        self.lines.extend(lines.into_iter().map(|line| format!("{}: {line}", NAMES[side])));
    }

    /// Polls both sides until nothing more comes, and ends the step.
    pub fn settle(&mut self) {
        self.settle_only(&[CLIENT, SERVER]);
    }

    pub fn settle_only(&mut self, sides: &[usize]) {
        let (began, start) = (Instant::now(), self.sides[0].sleeper().now());
        let mut complete_since = None;
        loop {
            sides.iter().for_each(|side| self.poll(*side));
            let is_over = match &self.pace {
                Pace::Virtual => self.sides[0].sleeper().now() - start > Duration::from_millis(100),
                Pace::Real { expected, quiet } => {
                    std::thread::sleep(Duration::from_micros(500));
                    let wanted = expected.get(self.transcript.len()).map_or(0, Vec::len);
                    (self.lines.len() >= wanted || began.elapsed() > *quiet * 40)
                        && complete_since.get_or_insert_with(Instant::now).elapsed() > *quiet
                }
            };
            if is_over {
                break;
            }
        }
        self.lines.sort();
        self.transcript.push(std::mem::take(&mut self.lines));
    }

    pub fn listen(&mut self) -> SocketAddr {
        let anywhere = SocketAddr::new(self.sides[SERVER].info().local_ip, 0);
        self.sides[SERVER].listen(LISTENER, &anywhere.into()).unwrap()
    }

    pub fn dial(&mut self, address: SocketAddr) {
        self.sides[CLIENT].connect(CHANNEL, address, b"hi").unwrap();
        self.settle();
    }

    pub fn accept(&mut self) {
        let request = self.request.take().expect("a request has come");
        self.sides[SERVER].accept(request, CHANNEL, b"ok").unwrap();
        self.settle();
    }

    pub fn connect(&mut self) {
        let address = self.listen();
        self.dial(address);
        self.accept();
    }

    fn segments(&self, side: usize, len: usize) -> Vec<Segment> {
        let (memory, registered) = &self.memory[side];
        assert!(len <= memory.size());
        (len > 0)
            .then(|| Segment::new(memory.as_ptr(), len, registered.descriptor))
            .into_iter()
            .collect()
    }

    fn posted(&mut self, side: usize, op: u64, outcome: Result<(), RawError>) {
        if let Err(raw) = outcome {
            self.say(format!("{}: op {op} refused, {raw}", NAMES[side]));
        }
    }

    pub fn send(&mut self, side: usize, len: usize, op: u64) {
        let message = self.segments(side, len);
        // SAFETY: the memory is registered, and outlives the provider.
        let outcome =
            unsafe { self.sides[side].send(CHANNEL, &message, SendMode::Alone, OpId(op)) };
        self.posted(side, op, outcome);
    }

    pub fn receive(&mut self, side: usize, len: usize, op: u64) {
        let space = self.segments(side, len);
        // SAFETY: as in `send`.
        let outcome = unsafe { self.sides[side].receive(CHANNEL, &space, OpId(op)) };
        self.posted(side, op, outcome);
    }

    /// Writes 4,096 bytes from the client as operation 1.
    pub fn write(&mut self, target: RemoteAddress, notification: Option<u32>) {
        let data = self.segments(CLIENT, 4096);
        // SAFETY: as in `send`.
        let outcome =
            unsafe { self.sides[CLIENT].write(CHANNEL, &data, target, notification, OpId(1)) };
        self.posted(CLIENT, 1, outcome);
    }

    /// Reads 4,096 bytes into the client as operation 1.
    pub fn read(&mut self, source: RemoteAddress) {
        let space = self.segments(CLIENT, 4096);
        // SAFETY: as in `send`.
        let outcome = unsafe { self.sides[CLIENT].read(CHANNEL, &space, source, OpId(1)) };
        self.posted(CLIENT, 1, outcome);
    }

    pub fn fence(&mut self, side: usize, op: u64) {
        let outcome = self.sides[side].fence(CHANNEL, OpId(op));
        self.posted(side, op, outcome);
    }

    pub fn disconnect(&mut self, side: usize) {
        if self.sides[side].quirks().contains(Quirks::CLOSE_DROPS_COMPLETIONS) {
            self.sides[side].disconnect(CHANNEL);
        }
    }

    pub fn close(&mut self, side: usize) {
        self.sides[side].close_endpoint(CHANNEL).unwrap();
    }

    /// Registers a zeroed page on the server, and deregisters it again unless it is to `stay`.
    pub fn page(&mut self, access: Access, stay: bool) -> RemoteAddress {
        let page = SharedMemory::allocate(4096).unwrap();
        let registered = register(&mut self.sides[SERVER], &page, access);
        self.pages.push(page);
        if !stay {
            // SAFETY: the server posts nothing on the page.
            unsafe { self.sides[SERVER].deregister(registered.id) }.unwrap();
        }
        RemoteAddress::new(registered.key, registered.base)
    }

    /// A step that says what the page and the client's memory start with.
    pub fn show_memory(&mut self) {
        let [page, client] =
            [&self.pages[0], &self.memory[CLIENT].0].map(|m| m.load_u64(0).unwrap());
        self.transcript.push(vec![format!("page has {page:x}, client has {client:x}")]);
    }
}
