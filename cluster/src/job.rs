//! One run of a program on all ranks.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::control::connection::Ending;
use crate::control::handshake::Identity;
use crate::coordinator::Coordinator;
use crate::failure::Failure;
use crate::launcher::Launcher;
use crate::membership::Membership;
use crate::tasks::Program;
use crate::{host, member, network, stderr};

/// The command that all ranks run.
#[derive(derive_more::Debug)]
#[debug("Job")]
pub struct Job {
    program: Arc<dyn Program>,
    command: String,
    providers: Vec<String>,
    stops_together: bool,
}

impl Job {
    /// `command` is as the user types it, such as `evfab bench stream`. All ranks must have the same.
    pub fn new(program: Arc<dyn Program>, command: impl Into<String>) -> Self {
        Self { program, command: command.into(), providers: Vec::new(), stops_together: false }
    }

    /// The providers to run on. By default it is the one that is best on most ranks.
    #[must_use]
    pub fn providers(self, providers: Vec<String>) -> Self {
        Self { providers, ..self }
    }

    /// Lets a signal to any rank [interrupt](Coordinator::is_interrupted) the run. Otherwise that
    /// rank is lost.
    #[must_use]
    pub fn stops_together(self) -> Self {
        Self { stops_together: true, ..self }
    }

    /// Plays this rank's part. Rank 0 calls `lead` for the result and the verdict; a rank that
    /// [reports](Membership::reports) calls `show`; and every rank returns the same verdict.
    pub fn run<T: Serialize + DeserializeOwned>(
        &self,
        membership: &Membership,
        lead: impl FnOnce(&Arc<Coordinator>) -> Result<(T, Result<(), Failure>), Failure>,
        show: impl FnOnce(&T) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let identity = Identity {
            version: Identity::version_of(&*self.program),
            rank: membership.rank,
            ranks: membership.ranks,
            host: host::host_name(),
            command: self.command.clone(),
            backends: self.providers.clone(),
        };
        if membership.launcher() == Some(Launcher::Mpich) {
            // Its way of saying that some rank has died.
            signal_hook::flag::register(signal_hook::consts::SIGUSR1, Arc::default())?;
        }
        if membership.rank > 0 {
            return self.follow(membership, &identity, show);
        }
        // Rank 0 holds a few descriptors for each rank.
        network::allow_many_files();
        let listening = membership.listen(&self.command)?;
        let mut coordinator = Coordinator::gather(listening, membership, &identity, &self.program)?;
        let (surveyed, mut result) = (coordinator.survey(), None);
        let coordinator = Arc::new(coordinator);
        let verdict = surveyed.and_then(|()| lead(&coordinator)).and_then(|(made, verdict)| {
            result = membership.is_pair.then(|| serde_json::to_value(&made).ok()).flatten();
            show(&made).and(verdict)
        });
        coordinator.dismiss(&Ending { result, failure: verdict.clone().err() });
        verdict
    }

    fn follow<T: DeserializeOwned>(
        &self,
        membership: &Membership,
        identity: &Identity,
        show: impl FnOnce(&T) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let connection = membership.reach_rank_0(identity)?;
        if membership.is_pair {
            stderr::note(format_args!(
                "joined {}, whose options decide the run",
                connection.1.host
            ));
        }
        let ending =
            member::follow(connection, membership.rank, self.stops_together, &*self.program)?;
        if let Some(result) = ending.result {
            show(&serde_json::from_value(result).map_err(Failure::run)?)?;
        }
        // A thousand ranks need not all repeat what rank 0 has said.
        ending.failure.map_or(Ok(()), |failure| {
            Err(if membership.is_pair { failure } else { failure.without_message() })
        })
    }
}
