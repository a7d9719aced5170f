//! The serving side as a pinned process on this host.

use std::net::SocketAddr;
use std::time::Duration;

use evfab_api::TransportInfo;
use evfab_cluster::Failure;
use evfab_cluster::process::{ProcessEvent, Supervisor};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::plan::{Announcement, Plan};
use crate::backend::BackendArgs;
use crate::child_commands::Api;

const TIME_TO_LEAVE: Duration = Duration::from_secs(2);
const TIME_TO_EXPLAIN: Duration = Duration::from_millis(300);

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

pub(super) struct Server {
    process: Supervisor,
    pub(super) address: SocketAddr,
    pub(super) title: String,
}

impl Server {
    pub(super) fn start(
        backend: &BackendArgs,
        info: &TransportInfo,
        plan: &Plan,
        api: Api,
    ) -> Result<Self, Failure> {
        let at = SocketAddr::new(info.local_ip, 0);
        let (task, mut process) =
            (plan.task(api, allowed_cpus().next_back(), at, true), Supervisor::new());
        process.spawn(0, backend.own_task(&info.backend, task));
        let title = process.title(0, "the serving side");
        let problem = loop {
            match process.next_within(plan.patience) {
                Some((_, ProcessEvent::Line(line))) => {
                    if let Ok(Announcement { listening }) = serde_json::from_str(&line) {
                        return Ok(Self { process, address: listening, title });
                    }
                }
                Some((_, ProcessEvent::Ended(exit))) => break format!("did not start: {exit}"),
                None => break format!("did not answer within {:?} of its start", plan.patience),
            }
        };
        Err(Failure::Run(format!("{title} {problem}")))
    }

    /// Adds its own account to a failure. It leaves by itself once its channel has closed. Killed,
    /// it would leave its shm file.
    pub(super) fn finish<T>(mut self, outcome: Result<T, Failure>) -> Result<T, Failure> {
        let patience = if outcome.is_ok() { TIME_TO_LEAVE } else { TIME_TO_EXPLAIN };
        match (outcome, self.process.next_within(patience)) {
            (Err(Failure::Run(ours)), Some((_, ProcessEvent::Ended(exit))))
                if exit.code != Some(0) =>
            {
                Err(Failure::Run(format!("{ours}; the serving side: {exit}")))
            }
            (outcome, _) => outcome,
        }
    }
}
