//! Runs `evfab bench` and the bare C loop in short alternating rounds, and prints their ratio.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::Parser;

/// Compare `evfab bench` with the bare C loop. Build evfab in release mode first.
#[derive(Parser)]
struct Args {
    /// The libfabric provider
    #[arg(long, default_value = "tcp")]
    backend: String,
    /// A libfabric.so.1 for both to use, in place of the system's
    #[arg(long, value_name = "PATH")]
    libfabric: Option<PathBuf>,
    /// Rounds of each measure
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Seconds of each run
    #[arg(long, default_value_t = 0.3)]
    seconds: f64,
    /// The evfab binary [default: the one beside this program]
    #[arg(long, value_name = "PATH")]
    evfab: Option<PathBuf>,
}

/// The benchmark, its message size, and the figure to compare.
const MEASURES: [(&str, usize, &str); 2] =
    [("pingpong", 64, "half_rtt_us"), ("stream", 128 << 10, "gbit_per_s")];

fn run(command: &mut Command) -> Result<Vec<u8>, Box<dyn Error>> {
    let output = command.output().map_err(|error| format!("cannot run {command:?}: {error}"))?;
    if !output.status.success() {
        return Err(
            format!("{command:?} failed: {}", String::from_utf8_lossy(&output.stderr)).into()
        );
    }
    Ok(output.stdout)
}

fn figure(command: &mut Command, key: &str) -> Result<f64, Box<dyn Error>> {
    let report: serde_json::Value = serde_json::from_slice(&run(command)?)?;
    Ok(report[key].as_f64().ok_or_else(|| format!("{command:?} gave no {key}"))?)
}

/// The lower quartile, the median and the upper quartile.
fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[((values.len() - 1) * quarter + 2) / 4])
}

fn main() -> Result<(), Box<dyn Error>> {
    let (args, folder) = (Args::parse(), tempfile::tempdir()?);
    let evfab = args.evfab.unwrap_or(std::env::current_exe()?.with_file_name("evfab"));
    let (source, bare) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("c/bare.c"), folder.path().join("bare"));
    run(Command::new("cc").args(["-O2", "-o"]).args([&bare, &source]).arg("-lfabric"))?;

    for (kind, size, key) in MEASURES {
        let (size, seconds) = (size.to_string(), args.seconds.to_string());
        let (mut ours, mut theirs) = (Command::new(&evfab), Command::new(&bare));
        ours.args([
            "bench",
            kind,
            "--json",
            "--backend",
            &args.backend,
            "--size",
            &size,
            "--seconds",
            &seconds,
        ]);
        theirs.args([kind, &args.backend, &size, &seconds]);
        if let Some(library) = &args.libfabric {
            ours.arg("--libfabric").arg(library);
            theirs.env("LD_PRELOAD", library);
        }
        let mut pairs = Vec::new();
        for round in 0..args.rounds {
            let c_first = (round % 2 == 1).then(|| figure(&mut theirs, key)).transpose()?;
            pairs.push((
                figure(&mut ours, key)?,
                c_first.map_or_else(|| figure(&mut theirs, key), Ok)?,
            ));
        }
        let [low, median, high] = quartiles(pairs.iter().map(|(ours, theirs)| ours / theirs));
        let [ours, theirs] = [
            quartiles(pairs.iter().map(|pair| pair.0))[1],
            quartiles(pairs.iter().map(|pair| pair.1))[1],
        ];
        println!(
            "{kind} {size}: {key} {ours:.2} against {theirs:.2} in C; ratio {median:.3} (quartiles {low:.3} to {high:.3})"
        );
    }
    Ok(())
}
