//! The two CPUs that the programs run on.
//!
//! A virtual machine's host moves its CPUs between cores that share a cache and cores that do not,
//! mostly when they wake. That changes every figure by more than the programs differ.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use rustix::process::setpriority_process;
use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_setaffinity};

use crate::Result;

const LOWEST_PRIORITY: i32 = 19;
const BURSTS: u32 = 21;
const TRIPS: u32 = 50;

/// The first and the last that this process may use.
#[derive(Clone, Copy)]
pub struct Cpus {
    pub driving: usize,
    pub serving: usize,
}

fn pin(cpus: &[usize]) {
    let mut only = CpuSet::new();
    cpus.iter().for_each(|cpu| only.set(*cpu));
    sched_setaffinity(None, &only).expect("the CPU was allowed at the start");
}

/// Of this process, and of its children that have ended.
fn seconds_used() -> Result<f64> {
    let mut micros = 0;
    for who in [UsageWho::RUSAGE_SELF, UsageWho::RUSAGE_CHILDREN] {
        let usage = getrusage(who)?;
        micros += (usage.user_time() + usage.system_time()).num_microseconds();
    }
    Ok(micros as f64 * 1e-6)
}

/// Runs `job`, and also returns the share of the [occupied](Cpus::occupy) CPUs that others took.
pub fn with_disturbance<R>(job: impl FnOnce() -> Result<R>) -> Result<(R, f64)> {
    let (start, used) = (Instant::now(), seconds_used()?);
    let result = job()?;
    Ok((result, 1.0 - (seconds_used()? - used) / (2.0 * start.elapsed().as_secs_f64())))
}

impl Cpus {
    pub fn choose() -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let mut allowed = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu));
        let (driving, serving) =
            allowed.next().zip(allowed.next_back()).ok_or("this needs 2 CPUs")?;
        Ok(Self { driving, serving })
    }

    /// Keeps this process and its children on both, and both from halting between runs, with threads
    /// that give way to any other.
    pub fn occupy(self) {
        pin(&[self.driving, self.serving]);
        for cpu in [self.driving, self.serving] {
            std::thread::spawn(move || {
                pin(&[cpu]);
                setpriority_process(Some(gettid()), LOWEST_PRIORITY).expect("anyone may give way");
                loop {
                    std::thread::yield_now();
                }
            });
        }
    }

    /// The nanoseconds that a cache line takes from one to the other just now.
    pub fn distance(self) -> f64 {
        let turn = AtomicU32::new(0);
        let play = |cpu, side| {
            pin(&[cpu]);
            let bursts = (0..BURSTS).map(|_| {
                let start = Instant::now();
                for _ in 0..TRIPS {
                    while turn.load(Acquire) != side {}
                    turn.store(1 - side, Release);
                }
                start.elapsed()
            });
            let mut bursts = Vec::from_iter(bursts);
            bursts.sort();
            bursts[bursts.len() / 2].as_nanos() as f64 / f64::from(2 * TRIPS)
        };
        std::thread::scope(|scope| {
            scope.spawn(|| play(self.serving, 1));
            scope.spawn(|| play(self.driving, 0)).join().expect("it does not panic")
        })
    }
}
