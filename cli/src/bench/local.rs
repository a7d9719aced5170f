//! The serving side as a pinned process on this host.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use clap::ValueEnum;
use evfab_api::{Address, TransportInfo};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::{Api, Kind};
use crate::backend::BackendArgs;
use crate::failure::Failure;

pub(super) fn allowed_cpus() -> impl DoubleEndedIterator<Item = usize> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(move |cpu| allowed.is_set(*cpu))
}

pub(super) fn pin(cpu: usize) -> Result<(), Failure> {
    let refused = || Failure::Usage(format!("CPU {cpu} is not one that this process may run on"));
    if cpu >= CpuSet::MAX_CPU {
        return Err(refused());
    }
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only).map_err(|_| refused())
}

/// Ends the process when dropped.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        // It leaves by itself once its channel has closed. Killed, it would leave its shm file.
        let deadline = Instant::now() + Duration::from_secs(2);
        while matches!(self.0.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub(super) struct Peer {
    _process: Process,
    address: Address,
}

impl Peer {
    pub(super) fn start(
        backend: &BackendArgs,
        info: &TransportInfo,
        kind: Kind,
        api: Api,
    ) -> Result<Self, Failure> {
        let mut command = backend.child(&info.backend);
        command.arg("bench").args(kind.to_possible_value().map(|name| name.get_name().to_owned()));
        command.args(api.to_possible_value().map(|name| format!("--api={}", name.get_name())));
        command.args(["--listen", &SocketAddr::new(info.local_ip, 0).to_string()]);
        command.args(allowed_cpus().next_back().map(|cpu| format!("--cpu={cpu}")));
        let mut process = Process(command.stdout(Stdio::piped()).spawn()?);
        let line = process
            .0
            .stdout
            .take()
            .and_then(|stdout| BufReader::new(stdout).lines().next())
            .transpose()?;
        let address = line.and_then(|line| line.rsplit(' ').next()?.parse().ok());
        Ok(Self {
            _process: process,
            address: address.ok_or(Failure::run("the serving side did not start"))?,
        })
    }

    pub(super) fn address(&self) -> &Address {
        &self.address
    }
}
