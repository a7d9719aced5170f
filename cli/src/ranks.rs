//! The options of a run across hosts.

use std::time::Duration;

use evfab_api::Address;
use evfab_cluster::{Failure, Membership, RankOptions};

use crate::option_values;

#[derive(clap::Args)]
#[command(
    next_help_heading = "Across hosts (launchers such as srun and mpiexec are noticed by themselves)"
)]
pub(crate) struct RankArgs {
    /// Where rank 0 waits for the others [default: from the launcher]
    #[arg(long, value_name = "ADDR", env = "EVFAB_RENDEZVOUS")]
    rendezvous: Option<Address>,
    /// This process's rank [default: from the launcher]
    #[arg(long, value_name = "N")]
    pub(crate) rank: Option<usize>,
    /// The number of ranks [default: from the launcher]
    #[arg(long, value_name = "N")]
    pub(crate) ranks: Option<usize>,
    /// The secret that admits a rank to this run [default: from the launcher]
    #[arg(long, value_name = "TEXT", env = "EVFAB_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// How long to wait for all ranks to start [default: 60, or 600 for a rank 0 with no launcher]
    #[arg(long, value_name = "S", value_parser = option_values::time_limit)]
    pub(crate) start_timeout: Option<Duration>,
    /// Silence after which a rank counts as lost; at least 1
    #[arg(long, value_name = "S", default_value = "15", value_parser = at_least_a_second)]
    rank_timeout: Duration,
    /// Run on this host only, even under a launcher
    #[arg(long, conflicts_with_all = ["rank", "ranks"])]
    pub(crate) alone: bool,
}

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Two hosts, by hand")]
pub(crate) struct PairArgs {
    /// Wait here for the other host. This host's options decide the run
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["connect", "rank", "ranks", "alone"])]
    listen: Option<Address>,
    /// Join the host that listens there
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["rank", "ranks", "alone"])]
    connect: Option<Address>,
}

impl RankArgs {
    /// `None` for a run on this host alone.
    pub(crate) fn membership(&self, pair: &PairArgs) -> Result<Option<Membership>, Failure> {
        let mut options = RankOptions::default();
        (options.rank, options.ranks, options.alone) = (self.rank, self.ranks, self.alone);
        (options.rendezvous, options.token) = (self.rendezvous.clone(), self.token.clone());
        (options.start_timeout, options.rank_timeout) =
            (self.start_timeout, Some(self.rank_timeout));
        (options.listen, options.connect) = (pair.listen.clone(), pair.connect.clone());
        Membership::find(&options)
    }
}

impl PairArgs {
    pub(crate) fn is_given(&self) -> bool {
        self.listen.is_some() || self.connect.is_some()
    }
}

fn at_least_a_second(text: &str) -> Result<Duration, String> {
    let time = option_values::seconds(text)?;
    if time < Duration::from_secs(1) { Err("give at least 1 second".into()) } else { Ok(time) }
}
