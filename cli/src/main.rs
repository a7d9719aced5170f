//! The `evfab` command.
#![forbid(unsafe_code)]

mod backend;
mod bench;
mod conformance;
mod doctor;
mod echo;
mod events;
mod failure;
mod interrupt;
mod output;
mod ping;
mod torture;
mod values;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use crate::backend::BackendArgs;
use crate::failure::Failure;
use crate::output::Output;

/// Tests, diagnoses and measures RDMA fabrics, and runs event builders on them.
///
/// Results go to standard output, progress and logs to standard error. EVFAB_LOG sets the log
/// level, as in EVFAB_LOG=debug. Exit status: 0 success, 1 a failed run or check, 2 bad usage or
/// configuration.
#[derive(Parser)]
#[command(name = "evfab", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    backend: BackendArgs,
    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "Common options")]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Check backends against the contract
    Conformance(conformance::Args),
    /// Show what this host offers, and what is wrong with it
    Doctor,
    /// Return each message to its sender
    Echo(echo::Args),
    /// Make round trips to an echo server, checking each byte
    Ping(ping::Args),
    /// Measure latency or throughput
    Bench(bench::Args),
    /// Run the event builder
    Events(Box<events::Args>),
    /// Run random workloads and faults in the simulator
    Torture(torture::Args),
    /// Play one side of conformance cases for a parent process
    #[command(hide = true)]
    ConformanceSide,
}

fn run(cli: &Cli) -> Result<(), Failure> {
    let (backend, output) = (&cli.backend, Output::new(cli.json));
    match &cli.command {
        Command::Conformance(args) => conformance::run(args, backend, output),
        Command::Doctor => doctor::run(backend, output),
        Command::Echo(args) => echo::run(args, backend, output),
        Command::Ping(args) => ping::run(args, backend, output),
        Command::Bench(args) => bench::run(args, backend, output),
        Command::Events(args) => events::run(args, backend, output),
        Command::Torture(args) => torture::run(args, backend, output),
        Command::ConformanceSide => conformance::serve(backend),
    }
}

fn main() -> ExitCode {
    let filter = EnvFilter::try_from_env("EVFAB_LOG").unwrap_or_else(|_| EnvFilter::new("warn"));
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).init();
    match run(&Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            output::note(format_args!("evfab: {failure}"));
            failure.exit_code()
        }
    }
}
