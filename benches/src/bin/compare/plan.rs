//! What is compared with what.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub const SMALL: usize = 64;
pub const MEDIUM: usize = 16 << 10;
pub const BLOCK: usize = 128 << 10;
pub const LARGE: usize = 1 << 20;
pub const SIZES: [usize; 7] = [8, SMALL, 1 << 10, MEDIUM, BLOCK, LARGE, 4 << 20];
/// The bytes in each message that goes through a link.
pub const FRAGMENT: usize = 200;
/// `ucx_perftest` gives one percentile a run.
pub const PERCENTILES: [f64; 3] = [50.0, 99.0, 99.9];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    C,
    /// The C loop, copying fragments into each buffer as a link does.
    BatchingC,
    Poll,
    Erased,
    Async,
    /// evfab's link, which batches small messages into the stream's large ones.
    Link,
    FiPingpong,
    Ucx,
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::C => "C",
            Self::BatchingC => "C that batches",
            Self::Poll => "evfab",
            Self::Erased => "evfab, erased",
            Self::Async => "evfab, async",
            Self::Link => "evfab, link",
            Self::FiPingpong => "fi_pingpong",
            Self::Ucx => "UCX",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Pingpong,
    Stream,
}

impl Kind {
    pub const ALL: [Self; 2] = [Self::Pingpong, Self::Stream];

    pub fn name(self) -> &'static str {
        match self {
            Self::Pingpong => "pingpong",
            Self::Stream => "stream",
        }
    }

    /// The programs that can run it.
    pub fn programs(self) -> &'static [Program] {
        use Program::*;
        match self {
            Self::Pingpong => &[C, Poll, Erased, Async, FiPingpong, Ucx],
            Self::Stream => &[C, Poll, Erased, Async, Ucx],
        }
    }
}

/// A provider of one version of libfabric.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display,
)]
#[display("{} {}", self.provider, self.version)]
pub struct Fabric {
    pub provider: String,
    pub version: String,
}

impl Fabric {
    /// Whether the targets against UCX apply at every size.
    pub fn meets_ucx(&self) -> bool {
        self.provider == "tcp" && !self.version.starts_with("1.")
    }

    pub fn is_shm(&self) -> bool {
        self.provider == "shm"
    }
}

/// A fabric, and the file that has it. `None` is the system's libfabric.
#[derive(Clone)]
pub struct Setup {
    pub fabric: Fabric,
    pub library: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// Few measures, in many rounds.
    Targets,
    /// Every program at every size, in few rounds.
    Sweep,
}

/// Programs that do the same job, one straight after the other.
pub struct Heat<'a> {
    pub setup: &'a Setup,
    pub kind: Kind,
    pub size: usize,
    pub programs: Vec<Program>,
}

/// One round of `part` on one fabric. `sizes` are those of the sweep.
pub fn heats<'a>(part: Part, setup: &'a Setup, sizes: &[usize]) -> Vec<Heat<'a>> {
    use Program::*;
    let heat = |kind, size, programs: &[_]| Heat { setup, kind, size, programs: programs.to_vec() };
    if part == Part::Sweep {
        let each = sizes.iter().flat_map(|size| Kind::ALL.map(|kind| (kind, *size)));
        // For the table of percentiles.
        let more = PERCENTILES[1..].iter().map(|_| (Kind::Pingpong, SMALL));
        let more = more.filter(|_| sizes.contains(&SMALL));
        return each.chain(more).map(|(kind, size)| heat(kind, size, kind.programs())).collect();
    }
    let mut heats = vec![
        heat(Kind::Pingpong, SMALL, &[C, Poll]),
        heat(Kind::Stream, BLOCK, &[C, Poll, Async, Link, BatchingC]),
        heat(Kind::Stream, LARGE, &[C, Poll]),
    ];
    if setup.fabric.meets_ucx() {
        heats.push(heat(Kind::Stream, SMALL, &[C, Poll]));
        heats.iter_mut().for_each(|heat| heat.programs.push(Ucx));
    }
    if setup.fabric.is_shm() {
        heats.push(heat(Kind::Stream, SMALL, &[C, Poll, Ucx]));
        heats.extend([MEDIUM, BLOCK].map(|size| heat(Kind::Pingpong, size, &[C, Poll])));
    }
    heats
}

pub fn bytes(size: usize) -> String {
    match size {
        ..1024 => format!("{size} B"),
        1024..LARGE => format!("{} KiB", size >> 10),
        _ => format!("{} MiB", size >> 20),
    }
}
