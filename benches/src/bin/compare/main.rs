//! Runs evfab, a bare C loop, `fi_pingpong` and `ucx_perftest` in short alternating rounds, and
//! reports their ratios. `benches/compare` builds and starts it.

mod cpus;
mod plan;
mod plots;
mod process;
mod programs;
mod samples;
mod tables;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Instant;

use clap::Parser;

use self::plan::{Fabric, Part, SIZES, Setup};
use self::process::output;
use self::programs::{Programs, sibling, with_library};
use self::samples::{Race, Sample, Samples};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const BACKENDS: [&str; 3] = ["tcp", "tcp:rdm", "shm"];

/// Compare evfab with a bare C loop, fi_pingpong and ucx_perftest
#[derive(Parser)]
struct Args {
    /// Measure only the targets, and leave out the sweep over sizes
    #[arg(long)]
    quick: bool,
    /// A libfabric provider; may be repeated
    #[arg(long, value_parser = BACKENDS, default_values = BACKENDS)]
    backend: Vec<String>,
    /// A libfabric.so.1, or "system"; may be repeated [default: the system's, and the 2.6 that
    /// scripts/test installs]
    #[arg(long, value_name = "PATH")]
    libfabric: Vec<PathBuf>,
    /// Rounds for the targets
    #[arg(long, value_name = "N", default_value_t = 15)]
    rounds: u16,
    /// Rounds for the sweep, whose runs are half as long
    #[arg(long, value_name = "N", default_value_t = 3)]
    sweep_rounds: u16,
    /// A size for the sweep; may be repeated
    #[arg(long, value_name = "BYTES", value_parser = size, default_values_t = SIZES)]
    size: Vec<usize>,
    /// Seconds of each run, at most 10
    #[arg(long, value_name = "S", default_value_t = 0.2, value_parser = seconds)]
    seconds: f64,
    /// Tries for a run during which other jobs take more than 2% of the CPUs
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    tries: u8,
    /// TCP's congestion control, for every program. Under bbr, rates on loopback jump between runs
    #[arg(long, value_name = "NAME", default_value = "reno")]
    congestion_control: String,
    /// Add the samples to this file, and report on all that it holds
    #[arg(long, value_name = "FILE")]
    samples: Option<PathBuf>,
    /// Rewrite the tables of performance.md, and the plots, in this folder (docs)
    #[arg(long, value_name = "FOLDER")]
    docs: Option<PathBuf>,
    /// The evfab binary [default: the one beside this program]
    #[arg(long, value_name = "PATH")]
    evfab: Option<PathBuf>,
}

fn seconds(text: &str) -> std::result::Result<f64, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=10.0).contains(seconds));
    seconds.ok_or("it must be from 0.001 to 10")
}

fn size(text: &str) -> std::result::Result<usize, String> {
    let size = text.parse().ok().filter(|size| SIZES.contains(size));
    size.ok_or(format!("it must be one of {SIZES:?}"))
}

/// `None` is the system's.
fn libraries(named: &[PathBuf]) -> Result<Vec<Option<PathBuf>>> {
    if !named.is_empty() {
        let file = |path: &PathBuf| (path != "system").then(|| std::path::absolute(path));
        return named.iter().map(|path| Ok(file(path).transpose()?)).collect();
    }
    let home = std::env::home_dir().unwrap_or_default();
    let cache = std::env::var_os("XDG_CACHE_HOME").map_or(home.join(".cache"), PathBuf::from);
    let newest = cache.join("evfab/libfabric/2.6.0/lib/libfabric.so.1");
    if newest.exists() {
        return Ok(vec![None, Some(newest)]);
    }
    eprintln!("SKIPPED libfabric 2.6: `scripts/test install` fetches it");
    Ok(vec![None])
}

fn measure(args: &Args, samples: &mut Samples) -> Result<()> {
    let evfab = args.evfab.clone().map_or_else(|| sibling("evfab"), Ok)?;
    let (mut programs, mut setups) = (Programs::new(evfab, args.tries)?, Vec::new());
    for library in libraries(&args.libfabric)? {
        let version = programs.version(library.as_deref())?;
        setups.extend(args.backend.iter().map(|provider| Setup {
            fabric: Fabric { provider: provider.clone(), version: version.clone() },
            library: library.clone(),
        }));
    }
    if args.rounds > 0 {
        let counts = output(Command::new(sibling("instructions")?))?;
        samples.add(Sample::Instructions(serde_json::from_str(&counts)?))?;
        for Setup { fabric, library } in &setups {
            let mut idle = with_library(sibling("examples/idle")?, library.as_deref());
            idle.args([fabric.provider.clone(), (10.0 * args.seconds).to_string()]);
            samples.add(Sample::IdlePercent(fabric.clone(), output(idle)?.trim().parse()?))?;
        }
    }
    let sweep_rounds = if args.quick { 0 } else { args.sweep_rounds };
    let parts = [
        (Part::Targets, args.rounds, args.seconds),
        (Part::Sweep, sweep_rounds, args.seconds / 2.0),
    ];
    let start = Instant::now();
    for (part, rounds, seconds) in parts {
        programs.seconds = seconds;
        for round in 1..=rounds {
            eprintln!("{part:?}: round {round} of {rounds}, at {} s", start.elapsed().as_secs());
            for heat in setups.iter().flat_map(|setup| plan::heats(part, setup, &args.size)) {
                let (fabric, kind, size) = (heat.setup.fabric.clone(), heat.kind, heat.size);
                let runs =
                    programs.race(&heat, samples.rounds(part, &fabric, kind, size).count())?;
                samples.add(Sample::Race(Race { part, fabric, kind, size, runs }))?;
            }
        }
    }
    Ok(())
}

fn rewrite_manual(samples: &Samples, folder: &Path) -> Result<()> {
    let path = folder.join("performance.md");
    let page = std::fs::read_to_string(&path);
    let mut page = page.map_err(|error| format!("cannot read {path:?}: {error}"))?;
    for (name, table) in tables::for_manual(samples) {
        page = tables::replace(&page, name, &table).ok_or(format!("{path:?} has no {name}"))?;
    }
    std::fs::write(path, page)?;
    plots::draw(samples, &folder.join("plots"))
}

fn run(args: &Args) -> Result<()> {
    process::isolate(&args.congestion_control)?;
    let mut samples = args.samples.as_deref().map(Samples::open).transpose()?.unwrap_or_default();
    if args.rounds > 0 || (args.sweep_rounds > 0 && !args.quick) {
        measure(args, &mut samples)?;
    }
    println!("Ratios are medians, with their quartiles.\n\n{}", tables::sweep(&samples));
    tables::for_manual(&samples).iter().for_each(|(_, table)| println!("{table}"));
    args.docs.as_deref().map_or(Ok(()), |folder| rewrite_manual(&samples, folder))
}

fn main() -> ExitCode {
    let Err(error) = run(&Args::parse()) else { return ExitCode::SUCCESS };
    eprintln!("compare: {error}");
    ExitCode::FAILURE
}
