//! Runs across hosts. Every rank keeps one TCP connection to rank 0, which leads: it has the ranks
//! start processes, passes their lines on, and makes the result.

mod args;
mod door;
mod duet;
mod handshake;
mod host;
mod hub;
mod launcher;
mod member;
pub(crate) mod pairing;
mod pals;
mod peer;
mod pmi;
mod seat;
mod supervisor;
mod task;
mod wire;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::args::{PairArgs, RankArgs};
pub(crate) use self::duet::{Duet, TIME_FOR_SECOND_OPINION};
use self::handshake::Identity;
pub(crate) use self::host::{Host, Standing, describe};
pub(crate) use self::hub::Hub;
pub(crate) use self::launcher::{Launch, Launcher, port_of};
pub(crate) use self::seat::{Seat, TIME_FOR_A_PERSON, TIME_TO_START};
pub(crate) use self::supervisor::{Deliver, Supervisor};
pub(crate) use self::task::{Assignment, Exit, Heard, Process, Task};
use self::wire::Ending;
use crate::backend::{Backend, BackendArgs};
use crate::failure::Failure;
use crate::{network, output};

/// The command that all ranks run.
pub(crate) struct Job<'a> {
    /// As the user types it, such as `bench stream`.
    pub(crate) command: &'a str,
    /// Whether a signal to any rank ends the run in good order. Otherwise that rank is lost.
    pub(crate) stops_together: bool,
    pub(crate) backend: &'a BackendArgs,
}

impl Job<'_> {
    /// Plays this rank's part. Rank 0 calls `lead` for the result and the verdict; a rank that
    /// [reports](Seat::reports) calls `show`; and every rank returns the same verdict.
    pub(crate) fn run<T: Serialize + DeserializeOwned>(
        &self,
        seat: &Seat,
        lead: impl FnOnce(&Arc<Hub>) -> Result<(T, Result<(), Failure>), Failure>,
        show: impl FnOnce(&T) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let identity = self.identity(seat)?;
        if seat.launcher() == Some(Launcher::Mpich) {
            // Its way of saying that some rank has died.
            signal_hook::flag::register(signal_hook::consts::SIGUSR1, Arc::default())?;
        }
        if seat.rank > 0 {
            return self.follow(seat, &identity, show);
        }
        // Rank 0 holds a few descriptors for each rank.
        network::allow_many_files();
        let mut hub = Hub::gather(seat.open_door(self.command)?, seat, &identity, self.backend)?;
        let (surveyed, mut result) = (hub.survey(), None);
        let hub = Arc::new(hub);
        let verdict = surveyed.and_then(|()| lead(&hub)).and_then(|(made, verdict)| {
            result = seat.is_pair.then(|| serde_json::to_value(&made).ok()).flatten();
            show(&made).and(verdict)
        });
        hub.dismiss(&Ending { result, failure: verdict.clone().err() });
        verdict
    }

    fn follow<T: DeserializeOwned>(
        &self,
        seat: &Seat,
        identity: &Identity,
        show: impl FnOnce(&T) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let connection = seat.reach_rank_0(identity)?;
        if seat.is_pair {
            output::note(format_args!(
                "joined {}, whose options decide the run",
                connection.1.host
            ));
        }
        let ending = member::follow(connection, seat.rank, self.stops_together, self.backend)?;
        if let Some(result) = ending.result {
            show(&serde_json::from_value(result).map_err(Failure::run)?)?;
        }
        // A thousand ranks need not all repeat what rank 0 has said.
        ending
            .failure
            .map_or(Ok(()), |failure| Err(if seat.is_pair { failure } else { failure.unspoken() }))
    }

    /// Refuses a backend that cannot serve a run across hosts.
    pub(crate) fn check(&self) -> Result<(), Failure> {
        let is_local = |backend: &&Backend| match backend {
            Backend::Sim(_) => true,
            Backend::Fabric(provider) => host::is_local_only(provider),
        };
        if let Some(local) = self.backend.backends.iter().find(is_local) {
            return Err(Failure::Usage(format!(
                "{local} cannot join two hosts; name a provider such as tcp or verbs, or add --alone \
                 to run on each host by itself"
            )));
        }
        Ok(())
    }

    fn identity(&self, seat: &Seat) -> Result<Identity, Failure> {
        self.check()?;
        Ok(Identity {
            version: Identity::this_version(),
            rank: seat.rank,
            ranks: seat.ranks,
            host: host::this_name(),
            command: self.command.into(),
            backends: host::named_providers(self.backend),
        })
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
