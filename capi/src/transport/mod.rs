//! Opening a transport, polling it and sleeping on it.

mod backend;
pub mod buffer;
pub mod channel;
pub mod connecting;
pub mod counters;
pub mod event;
pub mod region;
pub mod waker;

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use evfab_api::{BoxTransport, Capabilities, Time, TimerId, Transport, TransportOptions};

use self::backend::Backend;
use self::event::{Pending, evfab_event};
use crate::boundary::{self, Thread, c_string, create, duration, given, guard, need, value};
use crate::error::{EVFAB_UNSUPPORTED, Result, evfab_error, evfab_status, invalid};
use crate::sim::program::Program;

/// A timeout or a time that never comes.
pub const EVFAB_FOREVER: u64 = u64::MAX;

/// For a thread that never sleeps, which is faster on tcp. Sleeping then goes in short steps.
pub const EVFAB_OPEN_BUSY_POLL: u64 = 1;
/// Withholds RMA, so that no memory can be opened to peers.
pub const EVFAB_OPEN_NO_RMA: u64 = 2;

/// RMA reads and writes.
pub const EVFAB_CAN_RMA: u64 = 1;
/// evfab_wait_fd gives a descriptor. The simulator has none.
pub const EVFAB_CAN_WAIT_FD: u64 = 2;
/// The provider itself ends a sleep. Without this, an event can be up to 10 ms late.
pub const EVFAB_CAN_WAKE: u64 = 4;
/// A receiver that posts no receives stalls its sender.
pub const EVFAB_CAN_BACK_PRESSURE: u64 = 8;
/// The data of a rejection reaches the connecting side.
pub const EVFAB_CAN_REJECT_DATA: u64 = 16;
/// A rejection without data is told apart from a port with no listener.
pub const EVFAB_CAN_EMPTY_REJECT: u64 = 32;
/// EVFAB_EVENT_DEREGISTERED also waits for every RMA that had begun.
pub const EVFAB_CAN_FINAL_DEREGISTRATION: u64 = 64;

const _: () = assert!(
    EVFAB_CAN_RMA == Capabilities::RMA.bits()
        && EVFAB_CAN_WAIT_FD == Capabilities::WAIT_FD.bits()
        && EVFAB_CAN_WAKE == Capabilities::PROVIDER_WAKES.bits()
        && EVFAB_CAN_BACK_PRESSURE == Capabilities::BACK_PRESSURE.bits()
        && EVFAB_CAN_REJECT_DATA == Capabilities::REJECT_DATA.bits()
        && EVFAB_CAN_EMPTY_REJECT == Capabilities::EMPTY_REJECT.bits()
        && EVFAB_CAN_FINAL_DEREGISTRATION == Capabilities::FINAL_DEREGISTRATION.bits()
);

/// What to open. What is left out, evfab picks.
#[repr(C)]
#[derive(Debug, Default)]
pub struct evfab_options {
    /// Set by EVFAB_INIT.
    pub struct_size: usize,
    /// libfabric's provider, such as "verbs", "tcp", "tcp:rdm" or "shm".
    pub provider: *const c_char,
    /// A device ("mlx5_0"), a network interface ("ib0") or a local IP address.
    pub device: *const c_char,
    /// The file of libfabric, in place of the system's.
    pub library: *const c_char,
    /// The class of service, such as "dscp:26".
    pub traffic_class: *const c_char,
    /// Sends, writes and reads in flight on one channel. Default 128.
    pub send_depth: usize,
    /// Receives posted on one channel. Default 128.
    pub receive_depth: usize,
    /// Operations in flight on all channels. Default 65,536.
    pub in_flight: usize,
    /// EVFAB_OPEN_ flags.
    pub flags: u64,
}

/// What a transport runs on, and its limits. Its strings last as long as the transport.
#[repr(C)]
#[derive(Debug)]
pub struct evfab_info {
    /// Set by EVFAB_INIT.
    pub struct_size: usize,
    /// Such as "verbs", "tcp" or "sim".
    pub backend: *const c_char,
    /// The device or interface, or "".
    pub device: *const c_char,
    /// The IP address for a run on this host alone.
    pub local_ip: *const c_char,
    /// EVFAB_CAN_ flags.
    pub capabilities: u64,
    /// Bytes in one message, read or write.
    pub message_size: usize,
    /// Bytes of connect, accept or reject data.
    pub connect_data: usize,
    /// Parts in one operation.
    pub parts: usize,
    /// Sends, writes and reads in flight on one channel.
    pub send_depth: usize,
    /// Receives posted on one channel.
    pub receive_depth: usize,
    /// Messages up to this size are copied when they are posted.
    pub inject_size: usize,
}

/// Names a timer, to cancel it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct evfab_timer {
    /// When it fires.
    pub due: u64,
    /// Tells timers with the same time apart.
    pub serial: u64,
}

/// One thread's way into a fabric: its queues, its clock and its registered memory.
#[derive(derive_more::Debug)]
#[debug("evfab_transport")]
pub struct evfab_transport {
    /// `thread` while a poll needs no other check, and else 0.
    poller: AtomicUsize,
    backend: Box<dyn Backend>,
    thread: Thread,
    pub(crate) erased: BoxTransport,
    pending: Rc<Pending>,
    /// A node has it.
    is_lent: Cell<bool>,
    is_simulated: bool,
    strings: [CString; 3],
}

impl evfab_transport {
    /// Hands any transport to C, such as one of a backend of your own.
    pub fn new(transport: impl Transport) -> Self {
        let (info, pending) = (transport.info().clone(), Rc::<Pending>::default());
        let backend = backend::of(transport, pending.clone());
        Self {
            poller: AtomicUsize::new(0),
            erased: backend.share(),
            backend,
            thread: Thread::current(),
            pending,
            is_lent: Cell::new(false),
            is_simulated: Program::current().is_some(),
            strings: [info.backend, info.device.unwrap_or_default(), info.local_ip.to_string()]
                .map(c_string),
        }
    }

    pub(crate) fn here(transport: Option<&Self>) -> Result<&Self> {
        need(transport, "transport").and_then(|it| it.thread.check().map(|()| it))
    }

    /// For the calls that lead to events, which a node would take.
    pub(crate) fn not_lent(transport: Option<&Self>) -> Result<&Self> {
        let transport = Self::here(transport)?;
        if transport.is_lent.get() {
            return Err(invalid("a node has the transport").advise("Open another"));
        }
        Ok(transport)
    }

    /// Gives it to the node that `make` makes. That is for good, as its last events would be a node's.
    pub(crate) fn lend<N>(&self, make: impl FnOnce(BoxTransport) -> Result<N>) -> Result<N> {
        if self.erased.counters().channels > 0 || !self.pending.is_empty() {
            let in_use = invalid("the transport has channels or events, which a node would take");
            return Err(in_use.advise("Open another"));
        }
        let node = make(self.backend.share())?;
        self.poller.store(0, Relaxed);
        self.is_lent.set(true);
        Ok(node)
    }

    fn program(&self) -> Option<Rc<Program>> {
        Program::current().filter(|_| self.is_simulated)
    }
}

/// Opens a transport, for evfab_transport_free. In a simulated program it is on that program's node,
/// and only the options' sizes and EVFAB_OPEN_NO_RMA count. Elsewhere it loads libfabric.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_open(
    options: *const evfab_options,
    out: Option<&mut MaybeUninit<*mut evfab_transport>>,
) -> evfab_status {
    create(out, || {
        // SAFETY: the header's terms.
        let (options, provider, device, library, class) = unsafe {
            let options = boundary::read_struct(options)?;
            let evfab_options { provider, device, library, traffic_class, .. } = options;
            let text = |text, name| boundary::optional_text(text, name);
            let library = boundary::path(library, "library").ok();
            (
                options,
                text(provider, "provider")?,
                text(device, "device")?,
                library,
                text(traffic_class, "traffic_class")?,
            )
        };
        boundary::check_flags(options.flags, EVFAB_OPEN_BUSY_POLL | EVFAB_OPEN_NO_RMA)?;
        let sizes = TransportOptions::new();
        let mut sizes = sizes
            .send_depth(given(options.send_depth).unwrap_or(sizes.send_depth))
            .receive_depth(given(options.receive_depth).unwrap_or(sizes.receive_depth))
            .in_flight(given(options.in_flight).unwrap_or(sizes.in_flight));
        sizes.rma = options.flags & EVFAB_OPEN_NO_RMA == 0;
        if let Some(program) = Program::current() {
            return Ok(evfab_transport::new(program.node()?.open_with(&sizes)));
        }
        let mut open = evfab_libfabric::Options::new().transport(sizes);
        open = provider.into_iter().fold(open, |open, name| open.provider(name));
        open = device.into_iter().fold(open, |open, name| open.device(name));
        open = library.into_iter().fold(open, |open, path| open.library_file(path));
        if let Some(class) = class {
            open = open.traffic_class(class.parse().map_err(invalid)?);
        }
        if options.flags & EVFAB_OPEN_BUSY_POLL != 0 {
            open = open.for_busy_polling();
        }
        Ok(evfab_transport::new(open.open()?))
    })
}

/// Aborts its channels, stops its acceptors and ends its registrations, unless a node still has it.
/// Posted buffers return to their pools. Objects that remain refuse work, and must still be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_transport_free(transport: *mut evfab_transport) -> evfab_status {
    // SAFETY: the header's terms.
    unsafe { boundary::free_if(transport, |it| it.thread.check().map(|()| it.pending.clear())) }
}

/// Fills `out`, which you have made with EVFAB_INIT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_transport_info(
    transport: Option<&evfab_transport>,
    out: *mut evfab_info,
) -> evfab_status {
    guard(|| {
        let transport = evfab_transport::here(transport)?;
        let (info, [backend, device, local_ip]) = (transport.erased.info(), &transport.strings);
        let info = evfab_info {
            struct_size: 0,
            backend: backend.as_ptr(),
            device: device.as_ptr(),
            local_ip: local_ip.as_ptr(),
            capabilities: info.capabilities.bits(),
            message_size: info.limits.message_size,
            connect_data: info.limits.connect_data,
            parts: info.limits.parts,
            send_depth: info.limits.send_depth,
            receive_depth: info.limits.receive_depth,
            inject_size: info.limits.inject_size,
        };
        // SAFETY: the header's terms.
        unsafe { boundary::write_struct(out, &info) }
    })
}

/// What the macro evfab_poll calls. `event_size` is that of the header's evfab_event. Events beyond
/// `capacity` stay for the next call. In a simulated program, other programs run if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_poll_sized(
    transport: Option<&evfab_transport>,
    events: *mut evfab_event,
    capacity: usize,
    event_size: usize,
) -> c_int {
    // SAFETY: the header's terms, and the checks that `poll_with_checks` has.
    unsafe {
        match transport {
            Some(transport)
                if transport.poller.load(Relaxed) == Thread::current().0
                    && !events.is_null()
                    && capacity > 0
                    && event_size == size_of::<evfab_event>() =>
            {
                transport.backend.poll(events, capacity)
            }
            _ => poll_with_checks(transport, events, capacity, event_size),
        }
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn poll_with_checks(
    transport: Option<&evfab_transport>,
    events: *mut evfab_event,
    capacity: usize,
    event_size: usize,
) -> c_int {
    let poll = || {
        let transport = evfab_transport::not_lent(transport)?;
        need((!events.is_null()).then_some(()), "events")?;
        if capacity == 0 || event_size < size_of::<evfab_event>() || !event_size.is_multiple_of(8) {
            return Err(invalid(format!(
                "there is room for {capacity} events of {event_size} bytes"
            )));
        }
        let program = transport.program();
        match &program {
            Some(program) => program.check_alive()?,
            None => transport.poller.store(transport.thread.0, Relaxed),
        }
        // SAFETY: the header's terms.
        let count =
            unsafe { transport.pending.poll(&transport.erased, events, capacity, event_size) };
        program.filter(|_| count == 0).map_or(Ok(()), |program| program.let_others_run())?;
        Ok(count)
    };
    boundary::or_else(poll, |code| code)
}

/// Sleeps until a poll may find something, a waker is used, or `timeout_ns` has passed. It may return
/// early. In a simulated program, other programs run meanwhile.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_wait(transport: Option<&evfab_transport>, timeout_ns: u64) -> evfab_status {
    guard(|| {
        let transport = evfab_transport::here(transport)?;
        match transport.program() {
            Some(program) if transport.pending.is_empty() => {
                program.wait(&transport.erased, duration(timeout_ns))?
            }
            Some(program) => program.let_others_run()?,
            None if !transport.pending.is_empty() => {}
            None => transport.erased.wait(Some(duration(timeout_ns))),
        }
        Ok(())
    })
}

/// The one descriptor for your own epoll loop, which stays the transport's. Watch it for input,
/// level-triggered. It covers traffic, timers and wakers. The simulator gives EVFAB_UNSUPPORTED.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_wait_fd(transport: Option<&evfab_transport>) -> c_int {
    let none = || {
        evfab_error::new(EVFAB_UNSUPPORTED, "this backend has no wait descriptor")
            .advise("Use evfab_wait")
    };
    let fd =
        || Ok(evfab_transport::here(transport)?.erased.wait_fd().ok_or_else(none)?.as_raw_fd());
    boundary::or_else(fd, |code| code)
}

/// Call it before each sleep on the wait descriptor. It gives 1 if you may sleep, 0 if you must poll
/// again first, or a negative code.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_prepare_wait(transport: Option<&evfab_transport>) -> c_int {
    let may_sleep =
        |it: &evfab_transport| c_int::from(it.pending.is_empty() && it.erased.prepare_wait());
    boundary::or_else(|| evfab_transport::here(transport).map(may_sleep), |code| code)
}

/// The time on the transport's clock: monotonic on real fabrics, and virtual in the simulator.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_now(transport: Option<&evfab_transport>) -> u64 {
    value(|| Ok(evfab_transport::here(transport)?.erased.now().as_nanos()))
}

/// Sleeps without polling: in virtual time in a simulated program, and elsewhere in real time. Use it
/// for every pause in code that also runs in the simulator.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_sleep(duration_ns: u64) -> evfab_status {
    guard(|| match Program::current() {
        Some(program) => program.sleep(duration(duration_ns)),
        None => {
            std::thread::sleep(duration(duration_ns));
            Ok(())
        }
    })
}

/// Asks for an EVFAB_EVENT_TIMER with `context` at the time `due`. `out` may be NULL, and needs no freeing.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_set_timer(
    transport: Option<&evfab_transport>,
    due: u64,
    context: u64,
    out: Option<&mut MaybeUninit<evfab_timer>>,
) -> evfab_status {
    boundary::write(out.or(Some(&mut MaybeUninit::uninit())), || {
        let timer =
            evfab_transport::not_lent(transport)?.erased.set_timer(Time::from_nanos(due), context);
        Ok(evfab_timer { due, serial: timer.serial() })
    })
}

/// Stops a timer. It gives false if that has fired, though its event may still come.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_cancel_timer(
    transport: Option<&evfab_transport>,
    timer: evfab_timer,
) -> bool {
    let timer = TimerId::new(Time::from_nanos(timer.due), timer.serial);
    value(|| Ok(evfab_transport::not_lent(transport)?.erased.cancel_timer(timer)))
}
