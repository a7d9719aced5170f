//! What a run measures. The driving side sends it as connect data.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::{Buf, BufMut};
use evfab_api::Limits;
use evfab_api::aio::ConnectError;
use evfab_conformance::measure::{Pattern, Workload};
use serde::Deserialize;

use crate::child_commands::{Api, BenchSide, Kind, OwnTask};
use crate::option_values::A_YEAR;

const MAGIC: &[u8] = b"evfb";
const VERSION: u8 = 1;
/// How every version starts its refusal of another.
const REFUSAL: &str = "this is evfab bench, protocol";
const MAX_SIZE: usize = 256 << 20;
const MAX_FRAGMENT: usize = 1 << 20;

#[derive(Debug, PartialEq)]
pub(super) struct Plan {
    pub(super) kind: Kind,
    pub(super) size: usize,
    pub(super) duration: Duration,
    /// How long this side waits for any sign of life. Each side has its own.
    pub(super) patience: Duration,
}

impl Plan {
    pub(super) fn new(
        kind: Kind,
        size: Option<usize>,
        duration: Duration,
        patience: Duration,
    ) -> Result<Self, String> {
        let size = size.unwrap_or(match kind {
            Kind::Pingpong => 64,
            Kind::Stream => 128 << 10,
            Kind::Fragments => 200,
        });
        if !(1..=MAX_SIZE).contains(&size) {
            return Err("--size must be from 1 byte to 256 MiB".into());
        }
        if kind == Kind::Fragments && size > MAX_FRAGMENT {
            return Err("fragments have at most 1 MiB; use `bench stream`".into());
        }
        Ok(Self { kind, size, duration: duration.min(A_YEAR), patience })
    }

    /// The error fits every provider's reject data.
    pub(super) fn check_against(&self, limits: &Limits) -> Result<(), String> {
        match limits.message_size {
            most if self.size > most => Err(format!("--size is over the backend's {most} bytes")),
            _ => Ok(()),
        }
    }

    /// `None` for fragments, which go through a link.
    pub(super) fn workload(&self) -> Option<Workload> {
        let pattern = match self.kind {
            Kind::Pingpong => Pattern::PingPong,
            Kind::Stream => Pattern::Stream,
            Kind::Fragments => return None,
        };
        Some(Workload::new(pattern, self.size, self.duration, self.patience))
    }

    pub(super) fn task(
        &self,
        api: Api,
        cpu: Option<usize>,
        address: SocketAddr,
        serves: bool,
    ) -> OwnTask {
        let Self { kind, size, duration, patience } = *self;
        OwnTask::Bench(BenchSide { kind, api, size, duration, patience, cpu, address, serves })
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = [MAGIC, &[VERSION, self.kind as u8]].concat();
        bytes.put_u64_le(self.size as u64);
        bytes.put_u64_le(self.duration.as_micros() as u64);
        bytes
    }

    /// The plan that a driving side asks for. The error fits every provider's reject data.
    pub(super) fn with_terms(&self, bytes: &[u8]) -> Result<Self, String> {
        let served = self.kind;
        match bytes.strip_prefix(MAGIC) {
            Some([VERSION, kind, numbers @ ..]) if numbers.len() == 16 && *kind == served as u8 => {
                let mut numbers = numbers;
                let size = numbers.get_u64_le() as usize;
                Self::new(
                    served,
                    Some(size),
                    Duration::from_micros(numbers.get_u64_le()),
                    self.patience,
                )
            }
            Some([VERSION, ..]) => Err(format!("this host serves {served:?}").to_lowercase()),
            Some([theirs, ..]) => Err(format!("{REFUSAL} {VERSION}, not {theirs}")),
            _ => Err(format!("{REFUSAL} {VERSION}")),
        }
    }
}

/// Words for a connect that failed, with the reason that the serving side gave, if any.
pub(super) fn explain_refusal(failed: &ConnectError) -> String {
    let is_by_version = failed.data.starts_with(REFUSAL.as_bytes());
    if is_by_version {
        format!("{failed}; this side speaks protocol {VERSION}")
    } else {
        failed.to_string()
    }
}

/// The first line of a serving side.
#[derive(Deserialize)]
pub(super) struct Announcement {
    pub(super) listening: SocketAddr,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_reaches_only_a_server_of_its_kind() {
        let plan = |kind, size, millis| {
            Plan::new(kind, size, Duration::from_millis(millis), Duration::MAX).unwrap()
        };
        let (bytes, server) =
            (plan(Kind::Stream, None, 1500).to_bytes(), plan(Kind::Stream, Some(1), 1));
        assert_eq!(server.with_terms(&bytes), Ok(plan(Kind::Stream, None, 1500)));
        assert_eq!(
            plan(Kind::Pingpong, None, 1).with_terms(&bytes),
            Err("this host serves pingpong".into())
        );
        assert!((0..bytes.len()).all(|len| server.with_terms(&bytes[..len]).is_err()));
    }
}
