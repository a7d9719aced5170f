//! One node on each rank of a launcher, with the sums at rank 0.

use std::net::IpAddr;
use std::time::Duration;

use evfab_cluster::process::{Deliver, Process};
use evfab_cluster::{Coordinator, Failure, Membership, Task, stderr};

use super::processes::{Hosts, supervise};
use super::settings::Settings;
use crate::backend::BackendArgs;
use crate::child_commands::OwnTask;
use crate::output::Output;

struct Ranks<'a> {
    coordinator: &'a Coordinator,
    provider: &'a str,
    /// Each node's rank. The two differ after a rank that takes no part.
    ranks: Vec<usize>,
}

impl Hosts for Ranks<'_> {
    fn provider(&self) -> &str {
        self.provider
    }

    fn addresses(&self) -> Vec<IpAddr> {
        self.ranks
            .iter()
            .filter_map(|rank| self.coordinator.address(*rank, self.provider))
            .collect()
    }

    fn start(&self, node: usize, task: OwnTask, deliver: Deliver) -> Box<dyn Process> {
        self.coordinator.start(self.ranks[node], self.provider, Task::new(task), deliver)
    }

    fn title(&self, node: usize) -> String {
        self.coordinator.host(self.ranks[node]).to_string()
    }

    fn is_interrupted(&self) -> bool {
        self.coordinator.is_interrupted()
    }
}

pub(super) fn run(
    membership: &Membership,
    mut settings: Settings,
    start_timeout: Duration,
    backend: &BackendArgs,
    output: Output,
) -> Result<(), Failure> {
    backend.job("events")?.stops_together().run(
        membership,
        |coordinator| {
            let provider = coordinator.providers.first().map_or("", String::as_str);
            let hosts = Ranks { coordinator, provider, ranks: coordinator.ranks_with(provider) };
            // Ranks that are numbered anew would change their roles.
            if hosts.ranks.len() < 2 || settings.names_ranks() {
                coordinator.check_ranks()?;
            }
            if hosts.ranks.len() < settings.nodes && settings.names_ranks() {
                return Err(Failure::run(format_args!("not every rank has {provider}")));
            }
            if hosts.ranks.len() < settings.nodes {
                stderr::note("the remaining ranks run alone, and are numbered anew from 0");
            }
            settings.nodes = hosts.ranks.len();
            stderr::note(&settings);
            let run = settings.run.clone();
            let (summary, verdict) =
                supervise(settings, &hosts, start_timeout, None).judge(&run)?;
            Ok((summary, coordinator.check_ranks().and(verdict)))
        },
        |summary| output.result(summary, summary),
    )
}
