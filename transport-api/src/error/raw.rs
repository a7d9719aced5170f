//! A provider's own numbers for a failure.

use std::fmt;

/// A provider's own report of a failure, as it gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct RawError {
    /// The call that failed; `None` for an entry of the event or completion queue.
    pub call: Option<Call>,
    /// A positive errno, or one of libfabric's own numbers from 256 up.
    pub err: i32,
    /// The provider's number. Its meaning varies, and it is often no errno.
    pub prov_errno: i32,
}

impl RawError {
    /// An error entry of the event or completion queue.
    pub const fn new(err: i32, prov_errno: i32) -> Self {
        Self { call: None, err, prov_errno }
    }

    /// A call that failed with the positive number `err`.
    pub const fn of_call(call: Call, err: i32) -> Self {
        Self { call: Some(call), err, prov_errno: 0 }
    }
}

/// Names of the numbers that providers report, from Linux and from `fi_errno.h`.
const NAMES: &[(i32, &str)] = &[
    (1, "EPERM"),
    (2, "ENOENT"),
    (5, "EIO"),
    (11, "EAGAIN"),
    (12, "ENOMEM"),
    (13, "EACCES"),
    (14, "EFAULT"),
    (16, "EBUSY"),
    (19, "ENODEV"),
    (22, "EINVAL"),
    (24, "EMFILE"),
    (32, "EPIPE"),
    (38, "ENOSYS"),
    (61, "ENODATA"),
    (70, "ECOMM"),
    (71, "EPROTO"),
    (92, "ENOPROTOOPT"),
    (93, "EPROTONOSUPPORT"),
    (98, "EADDRINUSE"),
    (99, "EADDRNOTAVAIL"),
    (101, "ENETUNREACH"),
    (104, "ECONNRESET"),
    (107, "ENOTCONN"),
    (110, "ETIMEDOUT"),
    (111, "ECONNREFUSED"),
    (113, "EHOSTUNREACH"),
    (125, "ECANCELED"),
    (256, "FI_EOTHER"),
    (258, "FI_EOPBADSTATE"),
    (265, "FI_ETRUNC"),
    (266, "FI_ENOKEY"),
    (268, "FI_EOVERRUN"),
];

impl fmt::Display for RawError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(call) = self.call {
            write!(f, "{}: ", call.name())?;
        }
        write!(f, "err {}", self.err)?;
        if let Some((_, name)) = NAMES.iter().find(|(err, _)| *err == self.err) {
            write!(f, " {name}")?;
        }
        if self.call.is_none() || self.prov_errno != 0 {
            write!(f, ", prov_errno {}", self.prov_errno)?;
        }
        Ok(())
    }
}

macro_rules! calls {
    ($($variant:ident = $name:literal,)*) => {
        /// A call into a provider, named as in libfabric.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Call {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl Call {
            /// The name in C.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

calls! {
    GetInfo = "fi_getinfo",
    DupInfo = "fi_dupinfo",
    Fabric = "fi_fabric",
    Domain = "fi_domain",
    EqOpen = "fi_eq_open",
    CqOpen = "fi_cq_open",
    AvOpen = "fi_av_open",
    AvInsert = "fi_av_insert",
    AvRemove = "fi_av_remove",
    Control = "fi_control",
    GetOpt = "fi_getopt",
    GetName = "fi_getname",
    SetName = "fi_setname",
    PassiveEp = "fi_passive_ep",
    Endpoint = "fi_endpoint",
    Bind = "fi_bind",
    Enable = "fi_enable",
    Listen = "fi_listen",
    Connect = "fi_connect",
    Accept = "fi_accept",
    Reject = "fi_reject",
    MrReg = "fi_mr_reg",
    Send = "fi_send",
    Recv = "fi_recv",
    Write = "fi_writemsg",
    Read = "fi_readmsg",
    EqRead = "fi_eq_read",
    CqRead = "fi_cq_read",
    Close = "fi_close",
}
