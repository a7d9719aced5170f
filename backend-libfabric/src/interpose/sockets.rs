//! libfabric's sockets: none survives an `exec`, and no stranger can hold up a handshake.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, RawFd};
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use libc::{SOCK_CLOEXEC, sockaddr, socklen_t};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::{accepted, data_sockets, datagrams, imports, scoped, set_errno, type_of_service};
use crate::providers::Family;
use crate::providers::Version;
use crate::sync::lock;
pub(crate) use crate::workarounds::sockets_strangers::PortUse;
use crate::workarounds::sockets_strangers::first_byte;

/// How long the sockets provider waits for the rest of a request, on a thread of its own.
const LONGEST_READ: Duration = Duration::from_secs(1);

/// How the connections to one listener are kept from doing harm.
#[derive(Clone, Copy)]
enum Guard {
    NeverBlock,
    TimeOut { first_byte: Option<u8> },
}

thread_local! {
    /// For the listeners that this thread is opening.
    static LISTENING: Cell<Option<Guard>> = const { Cell::new(None) };
}

/// Of listeners, and of their connections until the first byte. A new socket clears its number.
static GUARDS: Mutex<BTreeMap<RawFd, Guard>> = Mutex::new(BTreeMap::new());

fn set_guard(fd: RawFd, guard: Option<Guard>) {
    match guard {
        Some(guard) => lock(&GUARDS).insert(fd, guard),
        None => lock(&GUARDS).remove(&fd),
    };
}

pub(crate) fn install(library: &Path) {
    // SAFETY: each has the signature of the C function, and does what that does.
    unsafe {
        imports::replace(
            library,
            &[
                (c"socket", socket as _),
                (c"socketpair", socketpair as _),
                (c"epoll_create", epoll_create as _),
                (c"listen", listen as _),
                (c"accept", accept as _),
            ],
        );
    }
}

/// Runs `open`, in which a provider may start to listen.
///
/// tcp reads a request with blocking calls on our thread, so a stranger who sent half of one would
/// stop it for good. A real peer sends its request in one piece, so these calls need not block.
///
/// sockets reads on its own thread, and tries again for ever after a time-out. It gets a time-out
/// that reads as an error. That costs a system call, so only a process that uses sockets pays it.
pub(crate) fn guarding_ports<R>(
    (library, version): (&Path, Version),
    family: Option<Family>,
    port: PortUse,
    open: impl FnOnce() -> R,
) -> R {
    let guard = match family {
        Some(Family::Tcp) => Some(Guard::NeverBlock),
        Some(Family::Sockets) => {
            let replacements = [(c"recv", recv as _), (c"send", data_sockets::send as _)];
            // SAFETY: as in `install`.
            unsafe { imports::replace(library, &replacements) };
            Some(Guard::TimeOut { first_byte: first_byte(port, version) })
        }
        _ => None,
    };
    scoped(&LISTENING, guard, open).0
}

extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    // SAFETY: it takes only numbers.
    let fd = unsafe { libc::socket(domain, kind | SOCK_CLOEXEC, protocol) };
    if fd < 0 {
        return fd;
    }
    set_guard(fd, None);
    if kind == libc::SOCK_STREAM {
        // SAFETY: it was just opened, and nobody else has it.
        type_of_service::mark_socket(unsafe { BorrowedFd::borrow_raw(fd) }, domain);
    } else if kind == libc::SOCK_DGRAM {
        datagrams::note_socket(fd);
    }
    fd
}

unsafe extern "C" fn socketpair(
    domain: c_int,
    kind: c_int,
    protocol: c_int,
    pair: *mut c_int,
) -> c_int {
    // SAFETY: the caller's arguments are passed on, and a success has filled both places.
    unsafe {
        let returned = libc::socketpair(domain, kind | SOCK_CLOEXEC, protocol, pair);
        if returned == 0 {
            [*pair, *pair.add(1)].into_iter().for_each(|fd| set_guard(fd, None));
        }
        returned
    }
}

extern "C" fn epoll_create(_size: c_int) -> c_int {
    // SAFETY: it takes only a number.
    let fd = unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) };
    data_sockets::note_epoll(fd);
    fd
}

unsafe extern "C" fn listen(fd: c_int, backlog: c_int) -> c_int {
    accepted::note_listener(fd);
    let guard = LISTENING.get();
    set_guard(fd, guard);
    if matches!(guard, Some(Guard::TimeOut { .. })) && fd >= 0 {
        // SAFETY: the caller's socket is open during its call. Accepted ones inherit the time-out.
        let socket = unsafe { BorrowedFd::borrow_raw(fd) };
        let _ = set_socket_timeout(socket, Timeout::Recv, Some(LONGEST_READ));
    }
    // SAFETY: the caller's arguments are passed on.
    unsafe { libc::listen(fd, backlog) }
}

unsafe extern "C" fn accept(fd: c_int, peer: *mut sockaddr, len: *mut socklen_t) -> c_int {
    let guard = lock(&GUARDS).get(&fd).copied();
    let mode = if matches!(guard, Some(Guard::NeverBlock)) { libc::SOCK_NONBLOCK } else { 0 };
    // SAFETY: the caller's arguments are passed on.
    let accepted = unsafe { libc::accept4(fd, peer, len, SOCK_CLOEXEC | mode) };
    if accepted >= 0 {
        set_guard(accepted, guard);
        accepted::note_socket(fd, accepted);
    }
    accepted
}

/// Whether `byte`, which `fd` brought, is its first and is not what a peer would send.
fn is_from_stranger(fd: RawFd, byte: u8) -> bool {
    let mut guards = lock(&GUARDS);
    let is_wrong = matches!(
        guards.get(&fd),
        Some(Guard::TimeOut { first_byte: Some(expected) }) if *expected != byte
    );
    if !is_wrong {
        guards.remove(&fd);
    }
    is_wrong
}

unsafe extern "C" fn recv(fd: c_int, space: *mut c_void, len: usize, flags: c_int) -> isize {
    // SAFETY: the caller's arguments are passed on.
    let count = unsafe { libc::recv(fd, space, len, flags) };
    // SAFETY: the call has filled at least this byte.
    if count > 0 && is_from_stranger(fd, unsafe { *space.cast() }) {
        return 0;
    }
    if count < 0
        && flags & libc::MSG_DONTWAIT == 0
        && std::io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN)
    {
        // SAFETY: the caller's socket is open during its call.
        let mode = fcntl_getfl(unsafe { BorrowedFd::borrow_raw(fd) });
        let blocked = mode.is_ok_and(|mode| !mode.contains(OFlags::NONBLOCK));
        set_errno(if blocked { libc::ETIMEDOUT } else { libc::EAGAIN });
    }
    count
}
