//! How to run each program and read its result. In all of them the side that serves a ping-pong
//! or receives a stream is pinned to the last CPU, and the other to the first.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

use crate::Result;
use crate::cpus::{Cpus, with_disturbance};
use crate::plan::{FRAGMENT, Fabric, Heat, Kind, PERCENTILES, Program, Setup};
use crate::process::{Process, output};
use crate::samples::Run;

/// Below the ports that the kernel hands out. Each run takes the next, as the last may linger.
const PORTS: std::ops::Range<u16> = 10000..30000;
/// For a server of evfab, so that its client seldom has to try again.
const HEAD_START: Duration = Duration::from_millis(30);
const MOST_DISTURBANCE: f64 = 0.02;
const FEWEST_ITERATIONS: f64 = 20.0;

pub struct Programs {
    evfab: PathBuf,
    /// Holds the C loop.
    folder: TempDir,
    /// Of each run.
    pub seconds: f64,
    tries: u8,
    cpus: Cpus,
    ports: std::iter::Cycle<std::ops::Range<u16>>,
    /// The last time for a message, from which those that count iterations get their number.
    paces: BTreeMap<(Fabric, Kind, usize, Program), f64>,
}

/// Another program of this build.
pub fn sibling(name: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}

fn preload(mut command: Command, setup: &Setup) -> Command {
    command.envs(setup.library.iter().map(|library| ("LD_PRELOAD", library)));
    // As evfab sets it.
    command.env("FI_MR_CACHE_MAX_COUNT", "0");
    command
}

/// A command that loads libfabric as evfab does.
pub fn with_library(program: impl AsRef<OsStr>, library: Option<&Path>) -> Command {
    let mut command = Command::new(program);
    command.env_remove("EVFAB_LIBFABRIC").envs(library.map(|path| ("EVFAB_LIBFABRIC", path)));
    command
}

/// Reads the report of `evfab bench` or of the C loop.
fn read_report(text: &str, size: usize) -> Option<Run> {
    let report: Value = serde_json::from_str(text).ok()?;
    let streamed = || Some(size as f64 * 8e-3 / report["gbit_per_s"].as_f64()?);
    Some(Run {
        micros: report["half_rtt_us"].as_f64().or_else(streamed)?,
        percentiles: ["p50_us", "p99_us", "p999_us"].map(|key| report[key].as_f64()),
        ..Run::default()
    })
}

/// The figure under `heading`, in the line after the headings.
fn read_column(text: &str, heading: &str) -> Option<f64> {
    let fields = |line| str::split(line, [' ', ',']).filter(|field| !field.is_empty());
    let mut lines = text.lines().skip_while(|line| !line.contains(heading));
    let column = fields(lines.next()?).position(|field| field.ends_with(heading))?;
    fields(lines.next()?).nth(column)?.parse().ok()
}

impl Programs {
    pub fn new(evfab: PathBuf, tries: u8) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("c/bare.c");
        let mut compiler = Command::new("cc");
        compiler.args(["-O2", "-o"]).args([folder.path().join("bare"), source]).arg("-lfabric");
        output(compiler)?;
        let cpus = Cpus::choose()?;
        cpus.occupy();
        Ok(Self {
            evfab,
            folder,
            seconds: 0.0,
            tries,
            cpus,
            ports: PORTS.cycle(),
            paces: BTreeMap::new(),
        })
    }

    /// The version of a libfabric, such as `1.17`.
    pub fn version(&self, library: Option<&Path>) -> Result<String> {
        let report = with_library(&self.evfab, library).args(["doctor", "--json"]).output();
        let report = report.map_err(|error| format!("cannot run {:?}: {error}", self.evfab))?;
        let report: Value = serde_json::from_slice(&report.stdout).unwrap_or_default();
        let name = library.map_or("the system's libfabric".into(), |path| format!("{path:?}"));
        let version = report["libfabric"].as_str().ok_or(format!("evfab cannot load {name}"))?;
        Ok(version.to_owned())
    }

    /// Runs the programs of a heat, in an order that turns with `round`.
    pub fn race(&mut self, heat: &Heat<'_>, round: usize) -> Result<BTreeMap<Program, Run>> {
        let mut order = heat.programs.clone();
        order.rotate_left(round / 2 % heat.programs.len());
        if round % 2 == 1 {
            order.reverse();
        }
        let run = |program| Ok((program, self.undisturbed_run(heat, program, round)?));
        order.into_iter().map(run).collect()
    }

    /// Tries again if other jobs got in the way. The result has no say in that.
    fn undisturbed_run(&mut self, heat: &Heat<'_>, program: Program, round: usize) -> Result<Run> {
        let mut tries = 1;
        loop {
            let (run, disturbance) = with_disturbance(|| self.run(heat, program, round))?;
            if disturbance <= MOST_DISTURBANCE || tries == self.tries {
                return Ok(Run { disturbance, distance: self.cpus.distance(), ..run });
            }
            tries += 1;
        }
    }

    fn run(&mut self, heat: &Heat<'_>, program: Program, round: usize) -> Result<Run> {
        let port = self.ports.next().unwrap_or(PORTS.start);
        let kind = heat.kind.name();
        let (text, run) = match program {
            Program::C => self.c_loop(heat, kind),
            Program::BatchingC => self.c_loop(heat, "batches"),
            Program::Poll => self.evfab(heat, [kind, "--api=poll"], heat.size, port),
            Program::Erased => self.evfab(heat, [kind, "--api=erased"], heat.size, port),
            Program::Async => self.evfab(heat, [kind, "--api=async"], heat.size, port),
            Program::Link => self.evfab(heat, ["fragments", "--api=poll"], FRAGMENT, port),
            Program::FiPingpong => {
                let iterations = self.iterations(heat, program)?;
                self.fi_pingpong(heat, iterations, port)
            }
            Program::Ucx => {
                let iterations = self.iterations(heat, program)?;
                self.ucx(heat, iterations, round % PERCENTILES.len(), port)
            }
        }?;
        let run = run.filter(|run| run.micros > 0.0 && run.micros.is_finite());
        let run = run.ok_or_else(|| format!("{program} gave no result: {text}"))?;
        self.paces.insert((heat.setup.fabric.clone(), heat.kind, heat.size, program), run.micros);
        Ok(run)
    }

    /// How many messages `program` needs to run as long as the others.
    fn iterations(&mut self, heat: &Heat<'_>, program: Program) -> Result<u64> {
        let pace =
            |program| self.paces.get(&(heat.setup.fabric.clone(), heat.kind, heat.size, program));
        let micros = match pace(program).or(pace(Program::C)) {
            Some(micros) => *micros,
            None => self.run(heat, Program::C, 0)?.micros,
        };
        let messages = if heat.kind == Kind::Pingpong { 2.0 } else { 1.0 };
        Ok((self.seconds * 1e6 / micros / messages).max(FEWEST_ITERATIONS) as u64)
    }

    fn c_loop(&self, heat: &Heat<'_>, mode: &str) -> Result<(String, Option<Run>)> {
        let mut command = preload(Command::new(self.folder.path().join("bare")), heat.setup);
        command.args([mode, &heat.setup.fabric.provider]);
        command.args([heat.size.to_string(), self.seconds.to_string()]);
        let text = output(command)?;
        let run = read_report(&text, heat.size);
        Ok((text, run))
    }

    /// Both sides start together, as loading an old libfabric takes longer than a run.
    fn evfab(
        &self,
        heat: &Heat<'_>,
        what: [&str; 2],
        size: usize,
        port: u16,
    ) -> Result<(String, Option<Run>)> {
        let side = |role: &str, cpu: usize| {
            let mut command = with_library(&self.evfab, heat.setup.library.as_deref());
            command.arg("bench").args(what).args(["--backend", &heat.setup.fabric.provider]);
            command.args(["--json", "--cpu", &cpu.to_string(), role, &format!("127.0.0.1:{port}")]);
            command.args([format!("--size={size}"), format!("--seconds={}", self.seconds)]);
            Process::start(command)
        };
        let server = side("--serve", self.cpus.serving);
        std::thread::sleep(HEAD_START);
        let text = side("--drive", self.cpus.driving).finish()?;
        server.finish()?;
        let run = read_report(&text, heat.size);
        Ok((text, run))
    }

    fn fi_pingpong(
        &self,
        heat: &Heat<'_>,
        iterations: u64,
        port: u16,
    ) -> Result<(String, Option<Run>)> {
        let fabric = &heat.setup.fabric;
        let provider = fabric.provider.trim_end_matches(":rdm");
        let side = |cpu: usize, role: &[&str]| {
            let mut command = preload(Command::new("taskset"), heat.setup);
            command.args(["-c", &cpu.to_string(), "fi_pingpong", "-p", provider, "-e"]);
            command.arg(if fabric.provider == "tcp" { "msg" } else { "rdm" });
            command.args([format!("-S{}", heat.size), format!("-I{iterations}")]);
            command.args(role);
            Process::start(command)
        };
        let server = side(self.cpus.serving, &[&format!("-B{port}")]).until_listening(port)?;
        let text = side(self.cpus.driving, &[&format!("-P{port}"), "127.0.0.1"]).finish()?;
        server.finish()?;
        // It prints two decimals, so the larger figure is the more exact.
        let micros = read_column(&text, "usec/xfer").zip(read_column(&text, "Mxfers/sec"));
        let micros = micros.map(|(micros, rate)| if rate > micros { rate.recip() } else { micros });
        Ok((text, micros.map(|micros| Run { micros, ..Run::default() })))
    }

    fn ucx(
        &self,
        heat: &Heat<'_>,
        iterations: u64,
        percentile: usize,
        port: u16,
    ) -> Result<(String, Option<Run>)> {
        let side = |cpu: usize| {
            let mut command = Command::new("ucx_perftest");
            let is_shm = heat.setup.fabric.is_shm();
            command.env("UCX_TLS", if is_shm { "sm" } else { "tcp" }).env("UCX_NET_DEVICES", "lo");
            command.args(["-c", &cpu.to_string(), "-p", &port.to_string()]);
            command
        };
        let server = Process::start(side(self.cpus.serving)).until_listening(port)?;
        let is_pingpong = heat.kind == Kind::Pingpong;
        let mut client = side(self.cpus.driving);
        client.args(["-f", "-v", "-t", if is_pingpong { "tag_lat" } else { "tag_bw" }]);
        client.args([format!("-s{}", heat.size), format!("-R{}", PERCENTILES[percentile])]);
        client.args([format!("-n{iterations}"), format!("-w{}", iterations / 10)]);
        client.arg("127.0.0.1");
        let text = output(client)?;
        server.finish()?;
        let mut percentiles = [None; 3];
        percentiles[percentile] = read_column(&text, "percentile_lat").filter(|_| is_pingpong);
        let rate = read_column(&text, "overall_mr");
        Ok((text, rate.map(|rate| Run { micros: 1e6 / rate, percentiles, ..Run::default() })))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_are_found_by_their_headings() {
        let ucx = "a warning\niterations,99.0_percentile_lat,avg_mr,overall_mr\n2000,7.5,11,12\n";
        assert_eq!(read_column(ucx, "percentile_lat"), Some(7.5));
        assert_eq!(read_column(ucx, "overall_mr"), Some(12.0));
        let libfabric = "bytes   #sent   usec/xfer\n64      1k      4.76\n";
        assert_eq!(read_column(libfabric, "usec/xfer"), Some(4.76));
        assert_eq!(read_column(libfabric, "MB/sec"), None);
    }
}
