//! Finds out why memory cannot be registered, from what the kernel says of its mapping.

use std::ops::Range;

use rustix::io::Errno;
use rustix::mm::{Advice, madvise};
use rustix::process::{Resource, getrlimit};

use super::{Dialect, Segment, errno};
use crate::error::cause;
use crate::{Access, Call, RawError, SetupError, Step};

/// Why a registration failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RegistrationFailure {
    /// The kernel cannot pin the mapping (`VM_IO` or `VM_PFNMAP`).
    DeviceMapping {
        /// What is mapped, such as `/dev/mem`.
        path: String,
    },
    /// The mapping is shared and read-only, which older kernels cannot pin.
    ReadOnlyMapping {
        /// What is mapped.
        path: String,
    },
    /// There is a hole in the range.
    Unmapped {
        /// Where the hole starts, from the start of the range.
        offset: usize,
    },
    /// A page's protection forbids the access.
    Protected {
        /// Where the page starts, from the start of the range.
        offset: usize,
    },
    /// Pinning it would pass `RLIMIT_MEMLOCK`.
    Memlock {
        /// Bytes pinned already.
        in_use: u64,
        /// Bytes allowed.
        limit: u64,
    },
    /// The cap on regions is reached.
    TooManyRegions {
        /// The cap.
        limit: usize,
    },
    /// The provider cannot keep peers within a region's rights and lifetime.
    RightsNotEnforced,
    /// Anything else.
    Other(RawError),
}

impl RegistrationFailure {
    /// Looks for the cause behind a real provider's `EFAULT`, `ENOMEM` or `EPERM`.
    pub fn diagnose(raw: RawError, memory: Segment, access: Access) -> Self {
        let found = match raw.err {
            errno::EFAULT => {
                let maps = std::fs::read_to_string("/proc/self/smaps").unwrap_or_default();
                inspect(&maps, addresses(memory), access).err()
            }
            errno::ENOMEM | errno::EPERM => over_memlock(memory.len),
            _ => None,
        };
        found.unwrap_or(Self::Other(raw))
    }

    /// The error for a registration of `size` bytes.
    pub fn explain(&self, size: usize) -> SetupError {
        let raw = |err| RawError::of_call(Call::MrReg, err);
        let step = Step::Register;
        match self {
            Self::DeviceMapping { path } => cause::UNPINNABLE
                .at(step)
                .with_raw(raw(errno::EFAULT))
                .explain(format!("{size} bytes of {}", path.escape_debug())),
            Self::ReadOnlyMapping { path } => cause::READ_ONLY_MAPPING
                .at(step)
                .with_raw(raw(errno::EFAULT))
                .explain(format!("{size} bytes of {}", path.escape_debug())),
            Self::Unmapped { offset } => {
                cause::UNMAPPED.at(step).explain(format!("from byte {offset} of {size}"))
            }
            Self::Protected { offset } => {
                cause::PROTECTED.at(step).explain(format!("from byte {offset} of {size}"))
            }
            Self::Memlock { in_use, limit } => {
                cause::MEMLOCK.at(step).with_raw(raw(errno::ENOMEM)).explain(format!(
                    "{size} bytes asked, {in_use} in use, and the memlock limit is {limit}"
                ))
            }
            Self::TooManyRegions { limit } => {
                cause::TOO_MANY_REGIONS.at(step).explain(limit.to_string())
            }
            Self::RightsNotEnforced => cause::RIGHTS_NOT_ENFORCED.at(step).into(),
            Self::Other(raw) => {
                Dialect::Tcp.decode_control(step, *raw, &[]).explain(format!("{size} bytes"))
            }
        }
    }
}

fn addresses(memory: Segment) -> Range<usize> {
    memory.start.addr()..memory.start.addr().saturating_add(memory.len)
}

/// Refuses a range that some providers would accept and later crash on. Passes without `/proc`.
pub(crate) fn check_mapping(memory: Segment, access: Access) -> Result<(), RegistrationFailure> {
    let Ok(maps) = std::fs::read("/proc/self/maps") else { return Ok(()) };
    inspect(&String::from_utf8_lossy(&maps), addresses(memory), access)?;
    // A mapping can reach past the end of its file, where a touch raises SIGBUS.
    let page = rustix::param::page_size();
    let last =
        memory.start.wrapping_add(memory.len.saturating_sub(1)).map_addr(|at| at & !(page - 1));
    // SAFETY: this advice only faults the page in for reading; it changes no contents.
    match unsafe { madvise(last.cast(), page, Advice::LinuxPopulateRead) } {
        Err(Errno::FAULT) => Err(RegistrationFailure::Unmapped {
            offset: last.addr().saturating_sub(memory.start.addr()),
        }),
        _ => Ok(()),
    }
}

/// Checks `range` against the text of `/proc/self/maps`. Only `smaps` shows what cannot be pinned.
fn inspect(maps: &str, range: Range<usize>, access: Access) -> Result<(), RegistrationFailure> {
    let mut covered = range.start;
    let mut current_path = None;
    for line in maps.lines() {
        if let Some(flags) = line.strip_prefix("VmFlags:") {
            let has = |wanted| flags.split_whitespace().any(|flag| flag == wanted);
            match current_path.take().map(String::from) {
                Some(path) if has("io") || has("pf") => {
                    return Err(RegistrationFailure::DeviceMapping { path });
                }
                Some(path) if has("ms") && !has("wr") => {
                    return Err(RegistrationFailure::ReadOnlyMapping { path });
                }
                _ => {}
            }
        } else if let Some((mapping, protection, path)) = parse_mapping(line) {
            if mapping.end <= covered {
                continue;
            }
            if covered >= range.end || mapping.start > covered {
                break;
            }
            if !protection.starts_with(if access.writes() { "rw" } else { "r" }) {
                return Err(RegistrationFailure::Protected { offset: covered - range.start });
            }
            (covered, current_path) = (mapping.end, Some(path));
        }
    }
    if covered < range.end {
        return Err(RegistrationFailure::Unmapped { offset: covered - range.start });
    }
    Ok(())
}

fn parse_mapping(line: &str) -> Option<(Range<usize>, &str, &str)> {
    let mut fields = line.splitn(6, ' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
    Some((range, fields.next()?, fields.nth(3).unwrap_or("").trim()))
}

fn over_memlock(size: usize) -> Option<RegistrationFailure> {
    let limit = getrlimit(Resource::Memlock).current?;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let pinned = status.lines().find_map(|line| line.strip_prefix("VmPin:"));
    let kibibytes = pinned.and_then(|text| text.split_whitespace().next()?.parse::<u64>().ok());
    let in_use = kibibytes.unwrap_or(0) * 1024;
    // The kernel counts whole pages, and an unaligned range touches up to two more.
    let asked = (size + 2 * rustix::param::page_size()) as u64;
    (in_use + asked > limit).then_some(RegistrationFailure::Memlock { in_use, limit })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMAPS: &str = "\
1000-3000 rw-p 00000000 00:00 0
VmFlags: rd wr mr mw me ac
3000-4000 r--p 00000000 00:00 0
VmFlags: rd mr mw me
6000-7000 rw-s 000a0000 00:05 3                          /dev/card 0
Size:                  4 kB
VmFlags: rd wr sh mr mw me ms pf io de dd
";

    #[test]
    fn each_kind_of_bad_range_is_named() {
        use RegistrationFailure::*;
        assert_eq!(inspect(SMAPS, 0x1800..0x4000, Access::SEND), Ok(()));
        assert_eq!(
            inspect(SMAPS, 0x1800..0x4000, Access::LOCAL),
            Err(Protected { offset: 0x1800 })
        );
        assert_eq!(inspect(SMAPS, 0x3000..0x6800, Access::SEND), Err(Unmapped { offset: 0x1000 }));
        assert_eq!(inspect(SMAPS, 0x9000..0x9001, Access::SEND), Err(Unmapped { offset: 0 }));
        let device = DeviceMapping { path: "/dev/card 0".into() };
        assert_eq!(inspect(SMAPS, 0x6000..0x6010, Access::LOCAL), Err(device));
    }
}
