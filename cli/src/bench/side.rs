//! What a side does around its run, whichever API it uses.

use std::fmt::Display;
use std::net::SocketAddr;
use std::time::Duration;

use evfab_api::{ConnectOptions, Limits, Request};

use super::Plan;
use super::trips::warm_up;
use crate::failure::Failure;
use crate::output::Output;
use crate::watchdog::Watchdog;

const RETRY_EVERY: Duration = Duration::from_millis(200);

pub(super) struct Side<'a> {
    /// From this side's options. A serving side takes the size and duration from its peer.
    pub(super) plan: &'a Plan,
    pub(super) limits: Limits,
    /// How long a serving side waits for its peer.
    pub(super) start_timeout: Duration,
    pub(super) watchdog: Watchdog,
    pub(super) output: Output,
}

impl Side<'_> {
    pub(super) fn announce(&self, address: SocketAddr) -> Result<(), Failure> {
        let value = serde_json::json!({ "listening": address });
        self.output.result(&value, format_args!("listening on {address}"))
    }

    pub(super) fn nobody_came(&self, address: SocketAddr) -> Failure {
        Failure::Run(format!(
            "no driving side connected to {address} within {:?}; --start-timeout sets that time",
            self.start_timeout
        ))
    }

    /// Who asks, and for what. The error is for the peer.
    pub(super) fn judge(&self, request: &Request) -> Result<(String, Plan), String> {
        let plan = self.plan.with_terms(request.data())?;
        plan.check_against(&self.limits)?;
        Ok((format!("the driving side at {}", request.peer()), plan))
    }

    pub(super) fn begin_connecting(&self, peer: &str) -> ConnectOptions {
        let (data, patience) = (self.plan.to_bytes(), self.plan.patience);
        self.watchdog.arm(patience, peer);
        ConnectOptions::new().data(data).timeout(patience).retry(RETRY_EVERY)
    }

    pub(super) fn unreachable(peer: &str, why: impl Display) -> Failure {
        Failure::Run(format!("cannot reach {peer}: {why}"))
    }

    /// Gives a run its deadline, and names the peer in its failure.
    pub(super) fn run<T>(
        &self,
        peer: &str,
        plan: &Plan,
        run: impl FnOnce() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.watchdog.arm(warm_up(plan.duration) + plan.duration + plan.patience, peer);
        run().map_err(|failure| match failure {
            Failure::Run(why) => Failure::Run(format!("the run with {peer} failed: {why}")),
            usage => usage,
        })
    }
}
