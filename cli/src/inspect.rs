//! `evfab inspect`

use std::path::PathBuf;

use evfab_cluster::Failure;
use evfab_experiment::files::Recording;

use crate::failure;
use crate::output::Output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A run file, or a folder of them
    path: PathBuf,
    /// Only the files of this run
    #[arg(long, value_name = "N")]
    run_number: Option<u64>,
}

pub(crate) fn run(args: &Args, output: Output) -> Result<(), Failure> {
    // A file of each builder is open at a time.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let _ = rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    );
    let recording = Recording::open(&args.path)
        .and_then(|all| args.run_number.into_iter().try_fold(all, Recording::of_run));
    let inspection = recording.map_err(failure::usage)?.inspect();
    output.result(&inspection, &inspection)?;
    match (inspection.damaged_places, inspection.duplicates) {
        (0, 0) => Ok(()),
        (0, duplicates) => {
            Err(Failure::Run(format!("{duplicates} events are there more than once")))
        }
        _ => Err(Failure::run("the files are damaged; the sums are those of the whole blocks")),
    }
}
