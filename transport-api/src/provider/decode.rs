//! The one place where a provider's numbers become a diagnosis.

use super::Cause;
use crate::error::cause;
use crate::{Call, Error, RawError, Step};

/// The numbers that providers report: Linux's errno values, and libfabric's own from 256 up.
#[allow(missing_docs)]
pub mod errno {
    pub const EPERM: i32 = 1;
    pub const ENOENT: i32 = 2;
    pub const EIO: i32 = 5;
    pub const EAGAIN: i32 = 11;
    pub const ENOMEM: i32 = 12;
    pub const EACCES: i32 = 13;
    pub const EFAULT: i32 = 14;
    pub const EBUSY: i32 = 16;
    pub const ENODEV: i32 = 19;
    pub const EINVAL: i32 = 22;
    pub const ENFILE: i32 = 23;
    pub const EMFILE: i32 = 24;
    pub const ENOSPC: i32 = 28;
    pub const EPIPE: i32 = 32;
    pub const ENOSYS: i32 = 38;
    pub const ENOMSG: i32 = 42;
    pub const ENODATA: i32 = 61;
    pub const ECOMM: i32 = 70;
    pub const EPROTO: i32 = 71;
    pub const EMSGSIZE: i32 = 90;
    pub const ENOPROTOOPT: i32 = 92;
    pub const EPROTONOSUPPORT: i32 = 93;
    pub const EAFNOSUPPORT: i32 = 97;
    pub const EADDRINUSE: i32 = 98;
    pub const EADDRNOTAVAIL: i32 = 99;
    pub const ENETDOWN: i32 = 100;
    pub const ENETUNREACH: i32 = 101;
    pub const ECONNABORTED: i32 = 103;
    pub const ECONNRESET: i32 = 104;
    pub const ENOBUFS: i32 = 105;
    pub const ENOTCONN: i32 = 107;
    pub const ESHUTDOWN: i32 = 108;
    pub const ETIMEDOUT: i32 = 110;
    pub const ECONNREFUSED: i32 = 111;
    pub const EHOSTDOWN: i32 = 112;
    pub const EHOSTUNREACH: i32 = 113;
    pub const ECANCELED: i32 = 125;
    pub const FI_EOTHER: i32 = 256;
    pub const FI_EOPBADSTATE: i32 = 258;
    pub const FI_ETRUNC: i32 = 265;
    pub const FI_ENOKEY: i32 = 266;
    pub const FI_EOVERRUN: i32 = 268;
}

use errno::*;

/// What `prov_errno` means on a provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dialect {
    /// Nothing. A rejection without data looks like a port with no listener.
    Tcp,
    /// Nothing, but a port with no listener fails in the call, and a rejection in the queue.
    Sockets,
    /// On the event queue, the negated InfiniBand reject reason or an errno. On the completion
    /// queue, an `ibv_wc_status`.
    Verbs,
    /// The numbers of evfab's own protocol over connectionless endpoints. With `ECONNREFUSED`,
    /// anything but 0 marks a rejection. With `ENOSPC`, it is the MiB that `/dev/shm` must hold.
    /// With `EPROTONOSUPPORT`, it is the peer's version of the protocol times 256 plus this
    /// side's, or 0 if the fabrics differ.
    Connectionless,
}

impl Dialect {
    /// Explains a failed call or an error entry of the event queue. `data` is the entry's.
    pub fn decode_control(self, step: Step, raw: RawError, data: &[u8]) -> Error {
        if (self, raw.err, raw.call) == (Self::Connectionless, ENOSPC, Some(Call::Enable)) {
            let mebibytes = raw.prov_errno.unsigned_abs() as usize;
            return cause::SHM_FULL.at(step).with_raw(raw).sizes(mebibytes, 0);
        }
        let queued = raw.call.is_none();
        let cause = match (self, raw.err) {
            (Self::Verbs, ECONNREFUSED) if queued => reject_reason(raw.prov_errno, data),
            (_, ECONNREFUSED) if !data.is_empty() => &cause::REJECTED,
            (Self::Sockets, ECONNREFUSED) if queued => &cause::REJECTED,
            (Self::Connectionless, ECONNREFUSED) if raw.prov_errno != 0 => &cause::REJECTED,
            (Self::Connectionless, EPROTONOSUPPORT) if raw.prov_errno != 0 => {
                let [.., theirs, ours] = raw.prov_errno.to_be_bytes().map(usize::from);
                return cause::OTHER_VERSION.at(step).sizes(theirs, ours).with_raw(raw);
            }
            (Self::Connectionless, EPROTONOSUPPORT) => &cause::OTHER_FABRIC,
            (Self::Connectionless, EPROTO) => &cause::BROKEN_PROTOCOL,
            (Self::Connectionless, ECOMM) => &cause::LOST_IN_FABRIC,
            (Self::Connectionless, EACCES) if step == Step::Connected => &cause::PEER_TRESPASSED,
            (Self::Connectionless, ENOENT) if raw.call == Some(Call::AvInsert) => {
                &cause::MEMORY_NOT_SHARED
            }
            (Self::Connectionless, EINVAL) if raw.call == Some(Call::Enable) => &cause::NOT_ENABLED,
            (Self::Tcp, ECONNREFUSED) => &cause::NO_LISTENER_OR_REJECTED,
            // Verbs reports every failure to find the peer as a time-out.
            (Self::Verbs, ETIMEDOUT) if queued && step == Step::Connect => &cause::UNREACHABLE,
            (_, ETIMEDOUT | ENODATA) if raw.call == Some(Call::Endpoint) => &cause::UNREACHABLE,
            (_, ENODATA) if step == Step::Connect => &cause::UNREACHABLE,
            (_, ENODATA | ENODEV | EAFNOSUPPORT) if step == Step::Listen && !queued => {
                &cause::ADDRESS_NOT_LOCAL
            }
            (_, EADDRNOTAVAIL | EAFNOSUPPORT) if step == Step::Connect => &cause::UNREACHABLE,
            (Self::Tcp, EIO | ECONNRESET | EPIPE) | (Self::Connectionless, ECONNRESET | EPIPE)
                if step == Step::Connect =>
            {
                &cause::RESET
            }
            (_, EADDRNOTAVAIL) if step == Step::Connected => &cause::ADDRESS_GONE,
            (_, ENOPROTOOPT) if step == Step::Connect => &cause::NOT_A_PEER,
            (_, err) => by_errno(err),
        };
        cause.at(step).with_raw(raw)
    }

    /// Explains an error entry of the completion queue, or a post that failed.
    pub fn decode_completion(self, step: Step, raw: RawError) -> Error {
        let rma = matches!(step, Step::Write | Step::Read);
        let cause = match (self, raw.err) {
            (Self::Verbs, EIO) if raw.call.is_none() => work_status(raw.prov_errno, step),
            (_, FI_ETRUNC | EMSGSIZE) => &cause::TRUNCATED,
            (_, EACCES | FI_ENOKEY) if rma => &cause::REMOTE_ACCESS,
            (Self::Tcp, ECANCELED) if rma => &cause::PEER_CLOSED_IN_RMA,
            // The engine ignores what its own close flushes, so a flush means the peer is gone.
            (_, ECANCELED | FI_EOPBADSTATE | ENOENT | ECONNREFUSED) => &cause::PEER_CLOSED,
            (Self::Sockets | Self::Tcp, EIO) => &cause::PEER_CLOSED,
            (_, err) => by_errno(err),
        };
        cause.at(step).with_raw(raw)
    }
}

/// InfiniBand's CM reject reasons. iWARP gives an errno in their place.
fn reject_reason(prov_errno: i32, data: &[u8]) -> &'static Cause {
    match prov_errno.wrapping_neg() {
        28 => &cause::REJECTED,
        _ if !data.is_empty() => &cause::REJECTED,
        8 => &cause::NO_LISTENER,
        10 => &cause::REJECTED_STALE,
        4 => &cause::REJECTED_GAVE_UP,
        1..=3 | 27 => &cause::REJECTED_RESOURCES,
        12..=17 => &cause::REJECTED_PATH,
        26 => &cause::REJECTED_MTU,
        5..=33 => &cause::REJECTED_OTHER,
        _ => &cause::NO_LISTENER_OR_REJECTED,
    }
}

/// The values of `enum ibv_wc_status`.
fn work_status(status: i32, step: Step) -> &'static Cause {
    match status {
        // Soft-RoCE has these two for a message that is too long, where adapters have 1 and 9.
        2 if step == Step::Receive => &cause::TRUNCATED,
        11 if step == Step::Send => &cause::PEER_TRUNCATED,
        1 => &cause::TRUNCATED,
        4 | 8 => &cause::LOCAL_PROTECTION,
        5 => &cause::PEER_CLOSED,
        9 => &cause::PEER_TRUNCATED,
        10 => &cause::REMOTE_ACCESS,
        7 | 11 | 16 => &cause::REMOTE_FAILURE,
        12 | 20 => &cause::NOT_ACKNOWLEDGED,
        13 => &cause::PEER_NOT_READY,
        19 => &cause::DEVICE_GONE,
        _ => &cause::PROVIDER,
    }
}

fn by_errno(err: i32) -> &'static Cause {
    match err {
        ECONNREFUSED => &cause::NO_LISTENER,
        ECONNRESET | ECONNABORTED | ENOTCONN | EPIPE | ESHUTDOWN => &cause::PEER_CLOSED,
        ETIMEDOUT => &cause::PEER_SILENT,
        ENETDOWN | ENETUNREACH | EHOSTDOWN | EHOSTUNREACH => &cause::UNREACHABLE,
        EADDRINUSE => &cause::ADDRESS_IN_USE,
        EADDRNOTAVAIL => &cause::ADDRESS_NOT_LOCAL,
        EMFILE | ENFILE => &cause::NO_DESCRIPTORS,
        ENOMEM | ENOSPC | ENOBUFS | EAGAIN => &cause::NO_RESOURCES,
        EPERM | EACCES => &cause::DENIED,
        ENODEV => &cause::DEVICE_GONE,
        ENODATA => &cause::UNAVAILABLE,
        ENOSYS => &cause::UNSUPPORTED,
        EFAULT => &cause::UNMAPPED,
        FI_EOVERRUN => &cause::OVERRUN,
        _ => &cause::PROVIDER,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn reject_reason_8_is_no_exec_format_error() {
        let error = Dialect::Verbs
            .decode_control(Step::Connect, RawError::new(ECONNREFUSED, -8), &[])
            .with_peer("192.0.2.1:7000".parse().ok());
        assert_eq!(
            error.to_string(),
            "cannot connect to 192.0.2.1:7000: connection refused, nothing listens at that \
             address. Start the listener, or check the host and the port \
             [err 111 ECONNREFUSED, prov_errno -8]"
        );
    }

    #[test]
    fn reject_reasons_have_their_kinds() {
        for (reason, kind, retryable) in [
            (28, ErrorKind::Rejected, false),
            (10, ErrorKind::Refused, true),
            (4, ErrorKind::TimedOut, true),
            (1, ErrorKind::Exhausted, true),
            (27, ErrorKind::Exhausted, true),
            (12, ErrorKind::Unreachable, false),
            (26, ErrorKind::Unreachable, false),
            (ECONNREFUSED, ErrorKind::Refused, true),
        ] {
            let raw = RawError::new(ECONNREFUSED, -reason);
            let error = Dialect::Verbs.decode_control(Step::Connect, raw, &[]);
            assert_eq!((error.kind(), error.is_retryable()), (kind, retryable), "{error}");
            assert_eq!(error.raw(), Some(raw));
        }
    }

    #[test]
    fn only_verbs_reads_a_completions_prov_errno() {
        let kind = |dialect: Dialect, status| {
            dialect.decode_completion(Step::Write, RawError::new(EIO, status)).kind()
        };
        assert_eq!(kind(Dialect::Verbs, 10), ErrorKind::RemoteAccess);
        assert_eq!(kind(Dialect::Verbs, 12), ErrorKind::TimedOut);
        assert_eq!(kind(Dialect::Verbs, 1), ErrorKind::Truncated);
        assert_eq!(kind(Dialect::Tcp, 10), ErrorKind::PeerClosed);
    }

    #[test]
    fn any_numbers_decode_and_are_kept() {
        for dialect in [Dialect::Tcp, Dialect::Sockets, Dialect::Verbs, Dialect::Connectionless] {
            for err in (1..300).chain([i32::MIN, -1, i32::MAX]) {
                for prov_errno in [i32::MIN, -28, 0, 21, i32::MAX] {
                    let raw = RawError::new(err, prov_errno);
                    assert_eq!(dialect.decode_control(Step::Connect, raw, &[]).raw(), Some(raw));
                    assert_eq!(dialect.decode_completion(Step::Send, raw).raw(), Some(raw));
                }
            }
        }
    }
}
