//! What a run measures. The driving side sends it as connect data.

use std::fmt::Display;
use std::time::Duration;

use bytes::{Buf, BufMut};
use evfab_api::Limits;
use serde::{Deserialize, Serialize};

use crate::failure::Failure;
use crate::values::A_YEAR;

const MAGIC: &[u8] = b"evfb";
const VERSION: u8 = 1;
/// How every version starts its refusal of another.
const REFUSAL: &str = "this is evfab bench, protocol";
const MAX_SIZE: usize = 256 << 20;
const MAX_FRAGMENT: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
pub(super) enum Kind {
    /// The latency of round trips
    Pingpong,
    /// The throughput of messages in one direction
    Stream,
    /// The throughput of small messages that a link batches
    Fragments,
}

/// Each side has its own choice, so it is no part of the plan.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Api {
    /// A loop over the traits, compiled for the backend
    Poll,
    /// The same loop over boxed traits
    Erased,
    /// Futures
    Async,
}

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

    pub(super) fn silence(&self) -> Failure {
        Failure::Run(format!("it did not answer within {:?}", self.patience))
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
pub(super) fn explain_refusal(error: impl Display, reason: &[u8]) -> String {
    match String::from_utf8_lossy(reason) {
        said if said.is_empty() => error.to_string(),
        said if said.starts_with(REFUSAL) => {
            format!("{error}: {said:?}; this side speaks protocol {VERSION}")
        }
        said => format!("{error}: {said:?}"),
    }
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
