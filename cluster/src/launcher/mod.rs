//! What a launcher tells a process in its environment.

mod pals;
pub(crate) mod pmi;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use evfab_api::Address;
use serde::{Deserialize, Serialize};

use crate::failure::Failure;

/// Below Linux's ephemeral ports.
const DERIVED_PORTS: std::ops::Range<u16> = 20_000..30_000;

/// The rank and the number of ranks under launchers that do not say where rank 0 is. Flux, MVAPICH's
/// mpirun_rsh and LSF's jsrun may run inside a Slurm step.
const INSIDE_A_STEP: [(&str, &str); 3] = [
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
];
/// Slurm and PALS set the first of these too.
const GENERIC: [(&str, &str); 2] = [("PMI_RANK", "PMI_SIZE"), ("RANK", "WORLD_SIZE")];
/// PMIx, Cray's ALPS, Hydra's `-pmi-port` and IBM's POE give only the rank.
const RANK_ONLY: [&str; 4] = ["PMIX_RANK", "ALPS_APP_PE", "PMI_ID", "MP_CHILD"];
/// A batch script has these too, as 0.
const ALSO_IN_A_SCRIPT: [&str; 2] = ["SLURM_PROCID", "PBS_VNODENUM"];

/// What started the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Launcher {
    /// `srun`
    Slurm,
    /// MPICH's `mpiexec`
    Mpich,
    /// Open MPI's `mpiexec`
    OpenMpi,
    /// The `mpiexec` of Cray's PALS
    Pals,
    /// It gives no more than the rank and the number of ranks.
    Other,
}

/// What a launcher says of this process.
#[derive(Debug, PartialEq)]
pub struct Launch {
    pub(crate) launcher: Launcher,
    /// Its rank, from 0.
    pub rank: usize,
    /// Where the rank was found.
    pub(crate) variable: &'static str,
    pub(crate) ranks: Option<usize>,
    /// Where rank 0 can be expected.
    pub(crate) rendezvous: Option<Address>,
    /// Tells this job from others, but other users can look it up.
    pub(crate) job: Option<String>,
    pub(crate) secret: Option<String>,
    pub(crate) pmi_fd: Option<i32>,
}

impl Launch {
    /// The launcher that started this process as one of several. It is an error if there are signs
    /// of one that is not understood, as each rank would then pass a run of its own.
    pub fn of_this_process() -> Result<Option<Self>, Failure> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().trim().to_owned();
        let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        Environment(variables.filter(|(_, value)| !value.is_empty()).collect()).launch()
    }
}

struct Environment(BTreeMap<String, String>);

impl Environment {
    fn text(&self, name: &str) -> Option<String> {
        self.0.get(name).cloned()
    }

    fn number(&self, name: &str) -> Option<usize> {
        self.0.get(name)?.parse().ok()
    }

    /// The innermost launcher counts, and it leaves the variables of the outer ones set.
    fn launch(&self) -> Result<Option<Launch>, Failure> {
        if let Some(launch) = self.open_mpi().or_else(|| self.mpich()) {
            return Ok(Some(launch).filter(|launch| launch.ranks != Some(1)));
        }
        let other = |(rank, ranks)| self.sized(Launcher::Other, rank, ranks);
        let found = (INSIDE_A_STEP.map(other).into_iter())
            .chain([self.slurm(), self.pals()])
            .chain(GENERIC.map(other))
            .chain(RANK_ONLY.map(|rank| self.rank_in(Launcher::Other, rank)));
        // One task, such as an interactive shell, may have started a launcher of several.
        let (single, several): (Vec<_>, Vec<_>) =
            found.flatten().partition(|launch| launch.ranks == Some(1));
        let has_single = !single.is_empty();
        let is_another = |launch: &Launch| !has_single || launch.rank > 0 || launch.ranks.is_some();
        if let Some(launch) = several.into_iter().find(is_another) {
            return Ok(Some(launch));
        }
        match self.0.iter().find(|(name, value)| is_a_rank(name, value, has_single)) {
            None => Ok(None),
            Some((name, value)) => Err(Failure::Usage(format!(
                "{name}={value} looks like a rank from a launcher that evfab does not know. Give \
                 each process --rank R --ranks N --rendezvous HOST:PORT and the same EVFAB_TOKEN, \
                 or add --alone to run on each host by itself"
            ))),
        }
    }

    fn rank_in(&self, launcher: Launcher, variable: &'static str) -> Option<Launch> {
        let (rank, (ranks, rendezvous, job, secret, pmi_fd)) =
            (self.number(variable)?, Default::default());
        Some(Launch { launcher, rank, variable, ranks, rendezvous, job, secret, pmi_fd })
    }

    fn sized(&self, launcher: Launcher, rank: &'static str, ranks: &str) -> Option<Launch> {
        Some(Launch { ranks: Some(self.number(ranks)?), ..self.rank_in(launcher, rank)? })
    }

    fn open_mpi(&self) -> Option<Launch> {
        let launch =
            self.sized(Launcher::OpenMpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")?;
        let job = self.text("PMIX_NAMESPACE");
        let is_on_one_host = self.number("OMPI_COMM_WORLD_LOCAL_SIZE") == launch.ranks;
        let rendezvous = job.as_deref().filter(|_| is_on_one_host).map(on_loopback);
        let secret = self.text("OMPI_MCA_orte_precondition_transports");
        Some(Launch { rendezvous, job, secret, ..launch })
    }

    fn mpich(&self) -> Option<Launch> {
        // `srun --mpi=pmi2` sets the PMI variables too, but not this one.
        self.text("MPI_LOCALNRANKS")?;
        let pmi_fd = self.text("PMI_FD").and_then(|fd| fd.parse().ok());
        Some(Launch { pmi_fd, ..self.sized(Launcher::Mpich, "PMI_RANK", "PMI_SIZE")? })
    }

    fn slurm(&self) -> Option<Launch> {
        // A batch script has SLURM_PROCID and SLURM_NTASKS as well, but is no step.
        let launch = self.sized(Launcher::Slurm, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
        let job = format!("{}.{}", self.text("SLURM_JOB_ID")?, self.text("SLURM_STEP_ID")?);
        let rendezvous = match self.number("SLURM_STEP_NUM_NODES") {
            Some(1) => Some(on_loopback(&job)),
            _ => self
                .text("SLURM_STEP_NODELIST")
                .and_then(|hosts| on_host(&first_host(&hosts), &job)),
        };
        Some(Launch { rendezvous, job: Some(job), ..launch })
    }

    /// `PBS_NODEFILE` lists the hosts of the whole job, so it cannot tell those of one launch.
    fn pals(&self) -> Option<Launch> {
        let launch = self.rank_in(Launcher::Pals, "PALS_RANKID")?;
        let layout = self.text("PALS_APINFO").and_then(|path| pals::read(&path));
        let ranks = layout.as_ref().map(|layout| layout.ranks).or(self.number("PMI_SIZE"));
        let (job, secret) = (self.text("PALS_APID"), self.text("PMI_SHARED_SECRET"));
        let rendezvous = layout.zip(job.as_deref()).and_then(|(layout, job)| {
            layout.host_of_rank_0.map_or(Some(on_loopback(job)), |host| on_host(&host, job))
        });
        Some(Launch { ranks, rendezvous, job, secret, ..launch })
    }
}

/// Whether a variable says that this process may be one of several. Under a launcher that is known
/// to have started only this one, a rank of 0 says nothing.
fn is_a_rank(name: &str, value: &str, is_known_single: bool) -> bool {
    let is_named_so = matches!(name.rsplit('_').next(), Some("RANK" | "RANKID"));
    match value.parse::<usize>() {
        Ok(0) => is_named_so && !is_known_single,
        Ok(_) => is_named_so || ALSO_IN_A_SCRIPT.contains(&name),
        Err(_) => false,
    }
}

fn on_host(host: &str, job: &str) -> Option<Address> {
    Address::new(host, port_of(job)).ok()
}

fn on_loopback(job: &str) -> Address {
    SocketAddr::from((Ipv4Addr::LOCALHOST, port_of(job))).into()
}

/// Two jobs that share a host seldom share a port.
pub(crate) fn port_of(job: &str) -> u16 {
    let [high, low, ..] = hmac_sha256::Hash::hash(job.as_bytes());
    DERIVED_PORTS.start + u16::from_be_bytes([high, low]) % DERIVED_PORTS.len() as u16
}

/// A value as one word of a shell's command.
pub fn shell_word(text: &str) -> String {
    shlex::try_quote(&text.replace('\0', "")).unwrap_or_default().into()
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

    fn try_read(environment: &str) -> Result<Option<Launch>, Failure> {
        let variables = environment.split(' ').filter_map(|pair| pair.split_once('='));
        Environment(variables.map(|(name, value)| (name.into(), value.into())).collect()).launch()
    }

    fn read(environment: &str) -> Option<Launch> {
        try_read(environment).unwrap()
    }

    #[test]
    fn a_slurm_step_is_a_launch_and_a_batch_script_is_none() {
        assert_eq!(read(BATCH), None);
        let step = read(&format!("{STEP} PMI_RANK=2 PMI_SIZE=4 PMI_FD=9")).unwrap();
        assert_eq!((step.launcher, step.rank, step.ranks), (Launcher::Slurm, 2, Some(4)));
        assert_eq!(step.rendezvous.unwrap().host_name(), Some("eb-08"));
    }

    #[test]
    fn an_mpiexec_inside_a_slurm_job_gives_the_rank() {
        for (variables, launcher) in [
            ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALNRANKS=2", Launcher::Mpich),
            ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8", Launcher::OpenMpi),
        ] {
            let launch = read(&format!("{STEP} {variables}")).unwrap();
            assert_eq!((launch.launcher, launch.rank, launch.ranks), (launcher, 5, Some(8)));
        }
    }

    #[test]
    fn slurm_keeps_the_step_whose_mpi_plugin_speaks_for_pals_or_pmix() {
        for plugin in ["PALS_RANKID=2 PALS_APID=7.0", "PMIX_RANK=2"] {
            assert_eq!(read(&format!("{STEP} {plugin}")).unwrap().launcher, Launcher::Slurm);
        }
    }

    #[test]
    fn a_step_of_one_task_runs_alone_but_hides_no_launcher_inside_it() {
        let shell = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_JOB_ID=7 SLURM_STEP_ID=0";
        for plugin in ["", "PMIX_RANK=0", "PMI_RANK=0 PMI_SIZE=1 PALS_RANKID=0 PALS_LOCAL_RANKID=0"]
        {
            assert_eq!(read(&format!("{shell} {plugin}")), None);
        }
        for (inner, rank) in [("PMI_RANK=0 PMI_SIZE=2", 0), ("PMIX_RANK=3", 3)] {
            assert_eq!(read(&format!("{shell} {inner}")).unwrap().rank, rank);
        }
        assert!(try_read(&format!("{shell} NEW_LAUNCHER_RANK=1")).is_err());
    }

    #[test]
    fn only_a_number_under_the_name_of_a_rank_is_taken_for_one() {
        assert_eq!(read("RANK=captain FRANK=3 MPICH_RANK_REORDER_METHOD=1 PBS_VNODENUM=0"), None);
    }

    #[test]
    fn the_first_host_of_a_list() {
        let lists = ["a", "a-1,b", "n[07-09,12],x", "n[3,5]", "r[1-2]n[10-11]-ib"];
        assert_eq!(lists.map(first_host), ["a", "a-1", "n07", "n3", "r1n10-ib"]);
    }
}
