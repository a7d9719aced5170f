//! What depends on libfabric's private layouts.
//!
//! Each module names the versions whose source it was checked against. With any other it is switched
//! off, and [`Library::workarounds_off`](crate::Library::workarounds_off) says so.

pub(crate) mod shm_lock_recovery;
#[allow(unsafe_code)]
pub(crate) mod sockets_request;
pub(crate) mod sockets_strangers;
#[allow(unsafe_code)]
pub(crate) mod tcp_handshakes;

use std::ops::RangeInclusive;

use crate::providers::Version;

/// A way around a fault of one provider.
#[derive(Debug)]
#[non_exhaustive]
pub struct Workaround {
    /// The provider.
    pub provider: &'static str,
    /// What can happen without it, as a sentence without its full stop.
    pub without: &'static str,
    checked: &'static [RangeInclusive<Version>],
}

static ALL: [&Workaround; 4] = [
    &shm_lock_recovery::WORKAROUND,
    &sockets_request::WORKAROUND,
    &sockets_strangers::WORKAROUND,
    &tcp_handshakes::WORKAROUND,
];

impl Workaround {
    pub(crate) fn is_on(&self, version: Version) -> bool {
        self.checked.iter().any(|versions| versions.contains(&version))
    }
}

pub(crate) fn off(provider: &str, version: Version) -> impl Iterator<Item = &'static Workaround> {
    ALL.into_iter().filter(move |known| known.provider == provider && !known.is_on(version))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_workaround_is_off_on_a_version_that_was_not_checked() {
        for (provider, all) in [("shm", 1), ("sockets", 2), ("tcp", 1)] {
            let versions = [(1, 15), (1, 22), (2, 6), (2, 7), (3, 0)];
            assert_eq!(versions.map(|version| off(provider, version).count()), [0, 0, 0, all, all]);
        }
    }
}
