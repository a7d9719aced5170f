//! One node on each rank of a launcher, with the sums at rank 0.

use std::net::IpAddr;
use std::time::Duration;

use super::processes::{Site, supervise};
use super::settings::Settings;
use crate::backend::BackendArgs;
use crate::cluster::{Deliver, Hub, Job, Process, Seat, Task};
use crate::failure::Failure;
use crate::output::{self, Output};

struct Ranks<'a> {
    hub: &'a Hub,
    provider: &'a str,
    /// Each node's rank. The two differ after a rank that takes no part.
    ranks: Vec<usize>,
}

impl Site for Ranks<'_> {
    fn provider(&self) -> &str {
        self.provider
    }

    fn addresses(&self) -> Vec<IpAddr> {
        self.ranks.iter().filter_map(|rank| self.hub.address(*rank, self.provider)).collect()
    }

    fn start(&self, node: usize, task: Task, deliver: Deliver) -> Box<dyn Process> {
        self.hub.start(self.ranks[node], self.provider, task, deliver)
    }

    fn title(&self, node: usize) -> String {
        self.hub.host(self.ranks[node]).to_string()
    }

    fn is_interrupted(&self) -> bool {
        self.hub.is_interrupted()
    }
}

pub(super) fn job(backend: &BackendArgs) -> Job<'_> {
    Job { command: "events", stops_together: true, backend }
}

pub(super) fn run(
    seat: &Seat,
    mut settings: Settings,
    start_timeout: Duration,
    backend: &BackendArgs,
    output: Output,
) -> Result<(), Failure> {
    job(backend).run(
        seat,
        |hub| {
            let provider = hub.providers.first().map_or("", String::as_str);
            let site = Ranks { hub, provider, ranks: hub.ranks_with(provider) };
            if site.ranks.len() < 2 {
                hub.check_ranks()?;
            }
            if site.ranks.len() < settings.nodes {
                output::note("the remaining ranks run alone, and are numbered anew from 0");
            }
            settings.nodes = site.ranks.len();
            output::note(&settings);
            let (summary, verdict) = supervise(settings, &site, start_timeout, None).judge()?;
            Ok((summary, hub.check_ranks().and(verdict)))
        },
        |summary| output.result(summary, summary),
    )
}
