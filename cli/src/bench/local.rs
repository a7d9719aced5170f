//! The serving side as a pinned process on this host.

use std::net::SocketAddr;
use std::time::Duration;

use evfab_api::TransportInfo;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::across::Announcement;
use super::{Api, Part, Plan};
use crate::backend::BackendArgs;
use crate::cluster::{Assignment, Heard, Supervisor, TIME_FOR_SECOND_OPINION, Task};
use crate::failure::Failure;

const TIME_TO_LEAVE: Duration = Duration::from_secs(2);

pub(super) fn allowed_cpus() -> impl DoubleEndedIterator<Item = usize> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(move |cpu| allowed.is_set(*cpu))
}

pub(super) fn pin(cpu: usize) -> Result<(), Failure> {
    let refused = || Failure::Usage(format!("CPU {cpu} is not one that this process may run on"));
    if cpu >= CpuSet::MAX_CPU {
        return Err(refused());
    }
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only).map_err(|_| refused())
}

/// Whether `pin` would work. The thread stays where it may run.
pub(super) fn check_cpu(cpu: usize) -> Result<(), Failure> {
    let allowed = sched_getaffinity(None).map_err(Failure::run)?;
    pin(cpu)?;
    sched_setaffinity(None, &allowed).map_err(Failure::run)
}

pub(super) struct Peer {
    process: Supervisor,
    pub(super) address: SocketAddr,
    pub(super) title: String,
}

impl Peer {
    pub(super) fn start(
        backend: &BackendArgs,
        info: &TransportInfo,
        plan: &Plan,
        api: Api,
    ) -> Result<Self, Failure> {
        let at = SocketAddr::new(info.local_ip, 0);
        let task = Task::Bench(Part::new(plan, api, allowed_cpus().next_back(), at, true));
        let assignment = Assignment { task, providers: vec![info.backend.clone()], device: None };
        let (mut process, mut title) = (Supervisor::new(), "the serving side".to_owned());
        process.start(0, |deliver| {
            let (started, id) = assignment.start_here(backend, deliver);
            title.extend(id.map(|id| format!(" (process {id})")));
            started
        });
        let problem = loop {
            match process.hear_within(plan.patience) {
                Some((_, Heard::Line(line))) => {
                    if let Ok(Announcement { listening }) = serde_json::from_str(&line) {
                        return Ok(Self { process, address: listening, title });
                    }
                }
                Some((_, Heard::Ended(exit))) => break format!("did not start: {exit}"),
                None => break format!("did not answer within {:?} of its start", plan.patience),
            }
        };
        Err(Failure::Run(format!("{title} {problem}")))
    }

    /// Adds its own account to a failure. It leaves by itself once its channel has closed. Killed,
    /// it would leave its shm file.
    pub(super) fn finish<T>(mut self, outcome: Result<T, Failure>) -> Result<T, Failure> {
        let patience = if outcome.is_ok() { TIME_TO_LEAVE } else { TIME_FOR_SECOND_OPINION };
        match (outcome, self.process.hear_within(patience)) {
            (Err(Failure::Run(ours)), Some((_, Heard::Ended(exit)))) if exit.code != Some(0) => {
                Err(Failure::Run(format!("{ours}; the serving side: {exit}")))
            }
            (outcome, _) => outcome,
        }
    }
}
