//! What evfab knows of each provider that libfabric does not say.

mod family;
mod marking;
mod table;

use std::ops::Range;

pub(crate) use self::family::Family;
use self::table::{TABLE, UNKNOWN};
use crate::adapters::AdapterKind;

/// A major and a minor number.
pub(crate) type Version = (u32, u32);

/// After a provider's name, asks for its connectionless endpoints.
pub(crate) const CONNECTIONLESS: &str = ":rdm";
/// The layer that makes connectionless endpoints of connected ones.
pub(crate) const RXM: &str = ";ofi_rxm";

/// One row of evfab's table of libfabric providers.
///
/// ```
/// use evfab_libfabric::KnownProvider;
///
/// let tcp = KnownProvider::named("tcp").unwrap();
/// for weakness in tcp.weaknesses_in((1, 17)) {
///     println!("tcp {}. {}.", weakness.finding, weakness.remedy);
/// }
/// ```
#[derive(Debug)]
pub struct KnownProvider {
    name: &'static str,
    /// A shorter name that users may give.
    alias: Option<&'static str>,
    fabric: &'static str,
    /// Whether evfab may pick it when no provider is named.
    automatic: bool,
    /// Present if it has connected endpoints.
    pub(crate) family: Option<Family>,
    pub(crate) addressing: Addressing,
    /// The version of libfabric's behaviour to ask for, if the library is that new.
    pub(crate) api: Version,
    pub(crate) rdm: Rdm,
    pub(crate) marking: Marking,
    pub(crate) adapters: &'static [AdapterKind],
    /// What to do if the host has such an adapter and libfabric does not offer the provider.
    setup: &'static str,
    pub(crate) variables: &'static [Variable],
    weaknesses: &'static [Weakness],
}

/// What an endpoint's address is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Addressing {
    /// Any IP address of the host.
    HostIp,
    /// An IP address of the one device that its domain serves.
    DeviceIp,
    /// An address of the fabric's own.
    Native,
    /// A file in `/dev/shm`.
    SharedMemory,
}

/// How a provider's connectionless endpoints must be used.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rdm {
    /// Bytes in the largest frame. Both ends must agree on it.
    pub(crate) frame_size: usize,
    /// Bytes in the frames that this end sends, if one packet holds fewer than `frame_size`.
    pub(crate) packet_size: Option<usize>,
    /// Whether the completion queue's descriptor, if there is one, wakes for all work.
    pub(crate) wakes: bool,
    /// Whether the provider needs more entries than we have frames, and so picks the queue's size.
    pub(crate) sizes_own_queue: bool,
    /// A message that needs more frames is not copied. `None` if it has no way to do that.
    pub(crate) frames_to_copy: Option<usize>,
    /// Before this version of libfabric, it copies all unless the user sets a size.
    pub(crate) zero_copy_from: Version,
    /// Whether buffers are registered although it does not demand that.
    pub(crate) registers_buffers: bool,
    /// The peers that an endpoint can have in its life.
    pub(crate) peers: Option<usize>,
    /// Whether an address must stay in the address vector until its endpoint closes.
    pub(crate) keeps_addresses: bool,
    /// Whether it aborts on an error that belongs to no operation, unless it has an event queue.
    pub(crate) needs_event_queue: bool,
    /// Whether it must be told not to reach peers on this host through shm.
    pub(crate) remote_only: bool,
    /// Whether it takes any datagram for a packet of its own.
    pub(crate) trusts_datagrams: bool,
}

/// How a provider takes a traffic class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Marking {
    Unsupported,
    /// Nothing leaves the host, so any class is as good as another.
    Needless,
    /// A DSCP value, on connected endpoints.
    Dscp,
    /// These of libfabric's `FI_TC_*` labels.
    Labels(&'static [crate::TrafficClass]),
}

/// An environment variable that libfabric sees, and the rest of the process does not.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Variable {
    pub(crate) name: &'static str,
    pub(crate) value: &'static str,
    pub(crate) when: When,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum When {
    /// As the library starts.
    Always,
    /// As the library starts, if this provider is the one that the host's adapters will be used with.
    ForItsAdapters,
    /// As the library starts, if every adapter is soft-RoCE and the user has not set it.
    ForSoftRoce,
    /// As the library starts for this provider's connectionless endpoints, if the user has not set
    /// it and the host has no adapter, whose other users it would affect.
    ForItsRdm,
    /// As an endpoint opens through rxm, if the device has shared receive queues and the user has
    /// not set it.
    ForRxm,
    /// As an endpoint for tagged messages opens through rxm. Both ends must agree on it.
    ForTaggedRxm,
}

/// Something that is weak in a provider, and that evfab cannot hide.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Weakness {
    /// What the provider does, as the rest of a sentence that begins with its name.
    pub finding: &'static str,
    /// What the user can do, as a sentence without its full stop.
    pub remedy: &'static str,
    versions: Range<Version>,
}

impl AdapterKind {
    /// The providers that can drive such an adapter, best first.
    pub fn providers(self) -> impl Iterator<Item = &'static KnownProvider> {
        KnownProvider::all().iter().filter(move |row| row.adapters.contains(&self))
    }
}

impl KnownProvider {
    /// Every row, best first.
    pub fn all() -> &'static [Self] {
        &TABLE
    }

    /// The row for a name as [`Options::provider`](crate::Options::provider) takes it.
    pub fn named(name: &str) -> Option<&'static Self> {
        let name = name.strip_suffix(CONNECTIONLESS).unwrap_or(name);
        let name = name.strip_suffix(RXM).unwrap_or(name);
        let is_name = |known: &str| known.eq_ignore_ascii_case(name);
        TABLE.iter().find(|row| is_name(row.name) || row.alias.is_some_and(is_name))
    }

    /// A provider without a row is taken at the word of libfabric's manual.
    pub(crate) fn of(name: &str) -> &'static Self {
        Self::named(name).unwrap_or(&UNKNOWN)
    }

    /// libfabric's name for what the user called `name`.
    pub(crate) fn spelled_out(name: &str) -> &str {
        let is_alias =
            |row: &&Self| row.alias.is_some_and(|alias| alias.eq_ignore_ascii_case(name));
        TABLE.iter().find(is_alias).map_or(name, |row| row.name)
    }

    /// libfabric's name for it.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The networks that it runs on.
    pub fn fabric(&self) -> &'static str {
        self.fabric
    }

    /// Whether evfab may pick it when no provider is named.
    pub fn is_automatic(&self) -> bool {
        self.automatic
    }

    /// Whether it has connected endpoints (`FI_EP_MSG`) that evfab uses.
    pub fn has_connected_endpoints(&self) -> bool {
        self.family.is_some()
    }

    /// Whether it can wake a thread that sleeps on its usual endpoints. Where it cannot, evfab
    /// sleeps for at most 10 ms at a time.
    pub fn wakes_a_sleeper(&self) -> bool {
        self.family.map_or(self.rdm.wakes, Family::has_wait_fd)
    }

    /// Whether its devices have IP addresses, by which one can be chosen.
    pub fn has_ip_addresses(&self) -> bool {
        matches!(self.addressing, Addressing::HostIp | Addressing::DeviceIp)
    }

    /// Whether it can reach another host.
    pub fn crosses_hosts(&self) -> bool {
        self.addressing != Addressing::SharedMemory
    }

    /// What to do if a host has its adapter and libfabric does not offer it.
    pub fn setup_advice(&self) -> &'static str {
        self.setup
    }

    /// Its weaknesses in one version of libfabric.
    pub fn weaknesses_in(&self, version: (u32, u32)) -> impl Iterator<Item = &'static Weakness> {
        self.weaknesses.iter().filter(move |weakness| weakness.versions.contains(&version))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_found_by_each_spelling() {
        for (name, row) in [
            ("verbs:rdm", "verbs"),
            ("verbs;ofi_rxm", "verbs"),
            ("TCP", "tcp"),
            ("udp", "udp;ofi_rxd"),
            ("udp;ofi_rxd", "udp;ofi_rxd"),
        ] {
            assert_eq!(KnownProvider::named(name).map(KnownProvider::name), Some(row));
        }
        assert!(KnownProvider::named("verbs;ofi_rxd").is_none());
    }

    #[test]
    fn a_weakness_ends_with_the_version_that_mends_it() {
        let count = |version| KnownProvider::of("verbs").weaknesses_in(version).count();
        assert_eq!([(1, 18), (1, 19), (1, 22)].map(count), [2, 1, 0]);
    }
}
