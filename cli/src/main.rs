//! The `evfab` command.

mod backend;
mod bench;
mod child_commands;
mod conformance;
mod consume;
mod doctor;
mod echo;
mod events;
mod failure;
mod files;
mod inspect;
mod log;
mod option_values;
mod output;
mod ping;
mod placement;
mod produce;
mod ranks;
mod torture;

use std::process::ExitCode;

use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};
use evfab_api::TransportOptions;
use evfab_cluster::{Failure, stderr};
use evfab_conformance::across_hosts;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::backend::BackendArgs;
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
    /// The form of the log on standard error
    #[arg(long, global = true, env = log::FORMAT_VARIABLE, value_name = "FORM", default_value = "text", help_heading = "Common options")]
    log_format: log::Format,
    /// Be killed when the thread that started this process ends. That process reads the log
    #[arg(long, hide = true)]
    end_with_parent: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Check backends against the contract
    Conformance(Box<conformance::Args>),
    /// Show what this host offers, and what is wrong with it
    Doctor(doctor::Args),
    /// Return each message to its sender
    Echo(echo::Args),
    /// Make round trips to an echo server, checking each byte
    Ping(ping::Args),
    /// Measure latency or throughput
    Bench(bench::Args),
    /// Run the event builder
    Events(Box<events::Args>),
    /// Check and sum up a run file, or a folder of them
    Inspect(inspect::Args),
    /// Take blocks from the builders of this host that publish them
    Consume(consume::Args),
    /// Write made-up fragments into the ring of a source on this host
    Produce(produce::Args),
    /// Run random workloads and faults in the simulator
    Torture(torture::Args),
    /// Play one side of conformance cases for a parent process
    #[command(hide = true)]
    ConformanceSide,
    /// Tell a parent process what this host offers
    #[command(hide = true)]
    DescribeHost,
    /// Be one end of the check of a link, for a parent process
    #[command(hide = true)]
    ProbeLink,
}

fn run(cli: &Cli) -> Result<(), Failure> {
    let (backend, output) = (&cli.backend, Output::new(cli.json));
    if cli.end_with_parent {
        set_parent_process_death_signal(Some(Signal::KILL)).map_err(Failure::run)?;
    } else {
        stderr::relay()?;
    }
    match &cli.command {
        Command::Conformance(args) => conformance::run(args, backend, output),
        Command::Doctor(args) => doctor::run(args, backend, output),
        Command::Echo(args) => echo::run(args, backend, output),
        Command::Ping(args) => ping::run(args, backend, output),
        Command::Bench(args) => bench::run(args, backend, output),
        Command::Events(args) => events::run(args, backend, output),
        Command::Inspect(args) => inspect::run(args, output),
        Command::Consume(args) => consume::run(args, output),
        Command::Produce(args) => produce::run(args, output),
        Command::Torture(args) => torture::run(args, backend, output),
        Command::ConformanceSide => conformance::serve(backend),
        Command::DescribeHost => child_commands::describe_host(backend, output),
        Command::ProbeLink => across_hosts::probe(&backend.open_fabric(TransportOptions::new())?),
    }
}

/// clap's errors name an option by its main spelling. So an older one becomes that if it was typed.
fn parse() -> Cli {
    let is_typed = |old: &&str| {
        std::env::args_os()
            .any(|word| word.to_string_lossy().split('=').next() == Some(&format!("--{old}")))
    };
    let older = ["listen", "connect", "timeout", "liveness", "deadline", "patience"];
    let typed: Vec<_> = older.into_iter().filter(is_typed).collect();
    let respell = |option: Arg| match typed
        .iter()
        .find(|old| option.get_all_aliases().is_some_and(|all| all.contains(old)))
    {
        Some(old) => option.alias(None).long(old),
        None => option,
    };
    let matches = Cli::command().mut_subcommands(|command| command.mut_args(respell)).get_matches();
    Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

fn main() -> ExitCode {
    log::survive_file_limit();
    let cli = parse();
    log::trace(cli.log_format, cli.end_with_parent);
    ExitCode::from(run(&cli).map_or_else(Failure::report, |()| {
        stderr::flush();
        0
    }))
}
