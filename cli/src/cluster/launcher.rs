//! What Slurm, MPICH and Open MPI tell a process in its environment.

use std::net::{Ipv4Addr, SocketAddr};

use evfab_api::Address;
use serde::{Deserialize, Serialize};

/// Below Linux's ephemeral ports.
const DERIVED_PORTS: std::ops::Range<u16> = 20_000..30_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Launcher {
    Slurm,
    Mpich,
    OpenMpi,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Launch {
    pub(super) launcher: Launcher,
    pub(crate) rank: usize,
    pub(super) ranks: usize,
    /// Where rank 0 can be expected.
    pub(super) rendezvous: Option<Address>,
    /// Tells this job from others, but other users can look it up.
    pub(super) job: Option<String>,
    pub(super) secret: Option<String>,
    pub(super) pmi_fd: Option<i32>,
}

impl Launch {
    /// The launcher that started this process as one of several.
    pub(crate) fn of_this_process() -> Option<Self> {
        Self::read(|name| std::env::var(name).ok()).filter(|launch| launch.ranks > 1)
    }

    /// An mpiexec inside a Slurm job leaves Slurm's variables set, so Slurm comes last.
    fn read(text: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let number = |name: &str| text(name)?.trim().parse::<usize>().ok();
        let started_by = |launcher, rank, ranks| {
            let (rendezvous, job, secret, pmi_fd) = Default::default();
            let (rank, ranks) = (number(rank)?, number(ranks)?);
            Some(Self { launcher, rank, ranks, rendezvous, job, secret, pmi_fd })
        };
        let open_mpi = || {
            let launch =
                started_by(Launcher::OpenMpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")?;
            let job = text("PMIX_NAMESPACE");
            let is_on_one_host = number("OMPI_COMM_WORLD_LOCAL_SIZE") == Some(launch.ranks);
            let rendezvous = job.as_deref().filter(|_| is_on_one_host).map(on_loopback);
            let secret = text("OMPI_MCA_orte_precondition_transports");
            Some(Self { rendezvous, job, secret, ..launch })
        };
        let mpich = || {
            // `srun --mpi=pmi2` sets the PMI variables too, but not this one.
            text("MPI_LOCALNRANKS")?;
            let pmi_fd = text("PMI_FD").and_then(|fd| fd.parse().ok());
            Some(Self { pmi_fd, ..started_by(Launcher::Mpich, "PMI_RANK", "PMI_SIZE")? })
        };
        let slurm = || {
            // A batch script has SLURM_PROCID and SLURM_NTASKS as well, but is no step.
            let launch = started_by(Launcher::Slurm, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
            let job = format!("{}.{}", text("SLURM_JOB_ID")?, text("SLURM_STEP_ID")?);
            let rendezvous = match number("SLURM_STEP_NUM_NODES") {
                Some(1) => Some(on_loopback(&job)),
                _ => text("SLURM_STEP_NODELIST")
                    .and_then(|hosts| Address::new(&first_host(&hosts), port_of(&job)).ok()),
            };
            Some(Self { rendezvous, job: Some(job), ..launch })
        };
        open_mpi().or_else(mpich).or_else(slurm)
    }
}

fn on_loopback(job: &str) -> Address {
    SocketAddr::from((Ipv4Addr::LOCALHOST, port_of(job))).into()
}

/// Two jobs that share a host seldom share a port.
pub(crate) fn port_of(job: &str) -> u16 {
    let [high, low, ..] = hmac_sha256::Hash::hash(job.as_bytes());
    DERIVED_PORTS.start + u16::from_be_bytes([high, low]) % DERIVED_PORTS.len() as u16
}

/// The first of a list such as `rack[1-2]n[07-09,12],login`.
fn first_host(list: &str) -> String {
    let (mut host, mut in_brackets, mut is_past_first) = (String::new(), false, false);
    for character in list.chars() {
        match character {
            '[' => in_brackets = true,
            ']' => (in_brackets, is_past_first) = (false, false),
            ',' | '-' if in_brackets => is_past_first = true,
            ',' => break,
            _ if is_past_first => {}
            _ => host.push(character),
        }
    }
    host
}

#[cfg(test)]
mod tests {
    use super::*;

    const BATCH: &str = "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=7";
    const STEP: &str = "SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=4 SLURM_JOB_ID=7 SLURM_STEP_ID=0 \
                        SLURM_STEP_NUM_NODES=4 SLURM_STEP_NODELIST=eb-[08-11]";

    fn read(environment: &str) -> Option<Launch> {
        Launch::read(|name| {
            let mut variables = environment.split(' ').filter_map(|pair| pair.split_once('='));
            variables.find(|(key, _)| *key == name).map(|(_, value)| value.into())
        })
    }

    #[test]
    fn a_slurm_step_is_a_launch_and_a_batch_script_is_none() {
        assert_eq!(read(BATCH), None);
        let step = read(&format!("{STEP} PMI_RANK=2 PMI_SIZE=4 PMI_FD=9")).unwrap();
        assert_eq!((step.launcher, step.rank, step.ranks), (Launcher::Slurm, 2, 4));
        assert_eq!(step.rendezvous.unwrap().host_name(), Some("eb-08"));
    }

    #[test]
    fn an_mpiexec_inside_a_slurm_job_gives_the_rank() {
        for (variables, launcher) in [
            ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALNRANKS=2", Launcher::Mpich),
            ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8", Launcher::OpenMpi),
        ] {
            let launch = read(&format!("{STEP} {variables}")).unwrap();
            assert_eq!((launch.launcher, launch.rank, launch.ranks), (launcher, 5, 8));
        }
    }

    #[test]
    fn the_first_host_of_a_list() {
        let lists = ["a", "a-1,b", "n[07-09,12],x", "n[3,5]", "r[1-2]n[10-11]-ib"];
        assert_eq!(lists.map(first_host), ["a", "a-1", "n07", "n3", "r1n10-ib"]);
    }
}
