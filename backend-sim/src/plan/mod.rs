//! A run's faults, as a file that people can read and edit.

mod parse;
mod print;

use std::io::Read;
use std::path::Path;

use crate::{Fault, Profile};

const HEADER: &str = "evfab-plan";
const VERSION: u32 = 1;
const MAX_FILE_SIZE: u64 = 16 << 20;

/// A seed, a profile and a list of faults. It parses from text and displays as text.
///
/// ```
/// let plan: evfab_sim::Plan = "
///     evfab-plan 1
///     seed 7
///     crash node=builder at=5ms for=20ms   # restarts at 25 ms
///     registration-error node=readout nth=3 cause=device
/// ".parse()?;
/// assert_eq!((plan.seed(), plan.faults().len()), (Some(7), 2));
/// # Ok::<(), evfab_sim::PlanError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub(crate) seed: Option<u64>,
    pub(crate) profile: Option<Profile>,
    pub(crate) faults: Vec<Fault>,
}

/// Why a plan cannot be read or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PlanError {
    /// The file cannot be read.
    #[error("cannot read the plan: {0}")]
    Io(std::io::Error),
    /// A line is wrong.
    #[error("line {line} of the plan: {problem}")]
    #[non_exhaustive]
    Syntax {
        /// Counted from 1.
        line: usize,
        /// What is wrong with it.
        problem: String,
    },
    /// A fault names a node that the simulation does not have.
    #[error("the simulation has no node {node:?} for the fault `{fault}`; its nodes are {known}")]
    #[non_exhaustive]
    UnknownNode {
        /// The name.
        node: String,
        /// The fault, as its line.
        fault: String,
        /// Some names that exist.
        known: String,
    },
}

impl Plan {
    /// A plan with these faults, and no seed or profile of its own.
    pub fn new(faults: impl IntoIterator<Item = Fault>) -> Self {
        Self { faults: faults.into_iter().collect(), ..Self::default() }
    }

    /// Reads a file of at most 16 MiB, in UTF-8, or in UTF-16 with a byte order mark.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, PlanError> {
        let path = path.as_ref();
        let named = |error: std::io::Error| {
            PlanError::Io(std::io::Error::new(error.kind(), format!("{path:?}: {error}")))
        };
        let mut bytes = Vec::new();
        let file = std::fs::File::open(path).map_err(named)?;
        file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes).map_err(named)?;
        if bytes.len() as u64 > MAX_FILE_SIZE {
            return Err(named(std::io::Error::other("it is larger than 16 MiB")));
        }
        decode(&bytes).parse()
    }

    /// The seed of the run, if it has one.
    pub fn seed(&self) -> Option<u64> {
        self.seed
    }

    /// The profile of the run, if it has one.
    pub fn profile(&self) -> Option<Profile> {
        self.profile
    }

    /// The faults. A recorded plan has them in the order that they struck.
    pub fn faults(&self) -> &[Fault] {
        &self.faults
    }

    /// Removes faults while `still_fails` holds, until no single one can go. A plan that fails
    /// with just one of its faults always ends up with one.
    #[must_use]
    pub fn shrink(&self, mut still_fails: impl FnMut(&Self) -> bool) -> Self {
        let with = |faults: &[Fault]| Self {
            seed: self.seed,
            profile: self.profile,
            faults: faults.to_vec(),
        };
        let singles = self.faults.chunks(1).map(with);
        if let Some(tiny) = std::iter::once(with(&[])).chain(singles).find(&mut still_fails) {
            return tiny;
        }
        let mut best = self.clone();
        let mut chunk = best.faults.len().div_ceil(2).max(1);
        loop {
            let (before, mut start) = (best.faults.len(), 0);
            while start < best.faults.len() {
                let mut candidate = best.clone();
                candidate.faults.drain(start..(start + chunk).min(best.faults.len()));
                if still_fails(&candidate) { best = candidate } else { start += chunk }
            }
            if chunk == 1 && best.faults.len() == before {
                return best;
            }
            chunk = chunk.div_ceil(2);
        }
    }
}

fn decode(bytes: &[u8]) -> String {
    let (unit, rest): (fn([u8; 2]) -> u16, _) = match bytes {
        [0xff, 0xfe, rest @ ..] => (u16::from_le_bytes, rest),
        [0xfe, 0xff, rest @ ..] => (u16::from_be_bytes, rest),
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
}
