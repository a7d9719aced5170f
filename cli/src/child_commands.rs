//! The child processes that this command starts, on this host or on another rank's.

use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use clap::ValueEnum;
use evfab_api::Transport;
use evfab_cluster::process::ChildCommand;
use evfab_cluster::{Failure, Findings, Job, Offer, Program, Software, Task};
use evfab_conformance::across_hosts::CheckTask;
use evfab_libfabric::KnownProvider;
use serde::{Deserialize, Serialize};

use crate::backend::{Backend, BackendArgs};
use crate::output::Output;

/// The command's own tasks.
#[derive(Serialize, Deserialize)]
pub(crate) enum OwnTask {
    Bench(BenchSide),
    EventNode { address: SocketAddr },
}

/// One side of a benchmark.
#[derive(Serialize, Deserialize)]
pub(crate) struct BenchSide {
    pub(crate) kind: Kind,
    pub(crate) api: Api,
    pub(crate) size: usize,
    pub(crate) duration: Duration,
    pub(crate) patience: Duration,
    pub(crate) cpu: Option<usize>,
    pub(crate) address: SocketAddr,
    pub(crate) serves: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
pub(crate) enum Kind {
    /// The latency of round trips
    Pingpong,
    /// The throughput of messages in one direction
    Stream,
    /// The throughput of small messages that a link batches
    Fragments,
}

/// Each side has its own choice, so it is no part of the plan.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Api {
    /// A loop over the traits, compiled for the backend
    Poll,
    /// The same loop over boxed traits
    Erased,
    /// Futures
    Async,
}

pub(crate) fn spelling(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

impl OwnTask {
    fn arguments(self) -> String {
        match self {
            Self::EventNode { address } => format!("events --child-at={address}"),
            Self::Bench(BenchSide {
                kind,
                api,
                size,
                duration,
                patience,
                cpu,
                address,
                serves,
            }) => format!(
                "bench {} --api={} --size={size} --seconds={} --peer-timeout={} --{}={address}{}",
                spelling(kind),
                spelling(api),
                duration.as_secs_f64(),
                patience.as_secs_f64(),
                if serves { "serve" } else { "drive" },
                cpu.map(|cpu| format!(" --cpu={cpu}")).unwrap_or_default()
            ),
        }
    }
}

/// A provider that evfab does not know is taken to have none.
fn has_ip_addresses(provider: &str) -> bool {
    KnownProvider::named(provider).is_some_and(KnownProvider::has_ip_addresses)
}

fn crosses_hosts(provider: &str) -> bool {
    KnownProvider::named(provider).is_none_or(KnownProvider::crosses_hosts)
}

impl BackendArgs {
    /// This program again, as a child that ends with its parent.
    pub(crate) fn child_for(&self, provider: &str, arguments: &str) -> Command {
        let mut command = self.child(provider);
        command.args(["--json", "--end-with-parent"]).args(arguments.split(' '));
        command
    }

    pub(crate) fn own_task(&self, provider: &str, task: OwnTask) -> Command {
        self.child_for(provider, &task.arguments())
    }

    /// The run of `evfab COMMAND` on all ranks.
    pub(crate) fn job(&self, command: &str) -> Result<Job, Failure> {
        let is_local = |backend: &&Backend| !matches!(backend, Backend::Fabric(provider) if crosses_hosts(provider));
        if let Some(local) = self.backends.iter().find(is_local) {
            return Err(Failure::Usage(format!(
                "{local} cannot join two hosts; name a provider such as tcp or verbs, or add --alone \
                 to run on each host by itself"
            )));
        }
        let providers = self.backends.iter().map(Backend::to_string).collect();
        Ok(Job::new(Arc::new(self.clone()), format!("evfab {command}")).providers(providers))
    }

    /// This host's kernel and libfabric.
    pub(crate) fn software(&self) -> Software {
        let mut software = Software::here();
        if let Ok(library) = self.library() {
            let (major, minor) = library.version();
            software.libfabric = Some(format!("{major}.{minor}"));
            software.libfabric_path = Some(library.path().to_string_lossy().into());
        }
        software
    }
}

impl Program for BackendArgs {
    /// Builds of one version can differ in their cases, so those are part of it.
    fn version(&self) -> String {
        let mut cases = hmac_sha256::Hash::new();
        evfab_conformance::cases().iter().for_each(|case| cases.update(case.name()));
        let [a, b, c, d, ..] = cases.finalize();
        format!("{}, suite {:08x}", env!("CARGO_PKG_VERSION"), u32::from_be_bytes([a, b, c, d]))
    }

    fn describe_host(&self, providers: &[String]) -> Command {
        let mut command = self.this_program();
        command.args(providers.iter().map(|provider| format!("--backend={provider}")));
        command.args(["--json", "--end-with-parent", "describe-host"]);
        command
    }

    fn command(
        &self,
        task: &Task,
        provider: &str,
        address: Option<IpAddr>,
    ) -> Option<ChildCommand> {
        let flag = if has_ip_addresses(provider) { "device" } else { "local-ip" };
        let address = address.map(|ip| format!("--{flag}={ip} ")).unwrap_or_default();
        let child =
            |arguments: &str| ChildCommand::from(self.child_for(provider, &(address + arguments)));
        Some(match task.parse() {
            Some(CheckTask::ConformanceSide) => child("conformance-side").discarding_stdout(),
            Some(CheckTask::ProbeLink) => child("probe-link"),
            _ => child(&task.parse::<OwnTask>()?.arguments()),
        })
    }
}

/// Opens the providers that were named, or else all that can cross hosts, and prints what it finds.
pub(crate) fn describe_host(backend: &BackendArgs, output: Output) -> Result<(), Failure> {
    let mut providers: Vec<_> = backend.backends.iter().map(Backend::to_string).collect();
    if providers.is_empty() {
        providers = backend.library()?.providers()?;
        providers.retain(|provider| crosses_hosts(provider));
    }
    let mut findings = Findings::default();
    findings.software = backend.software();
    for provider in providers {
        match backend.fabric_options(Some(&provider)).and_then(|options| options.open()) {
            Ok(transport) => {
                let mut offer = Offer::new(provider, transport.info());
                // There the address is only that of the TCP connection with which a channel begins.
                offer.takes_any_address |= !has_ip_addresses(&offer.backend);
                findings.software.backends.push(offer);
            }
            Err(error) => findings.errors.push(error.to_string()),
        }
    }
    output.verbatim(&findings, "")
}
