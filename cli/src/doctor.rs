//! `evfab doctor`

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use evfab_api::Transport;
use evfab_cluster::Failure;
use evfab_conformance::{Status, case};
use evfab_experiment::placement::Topology;
use evfab_libfabric::diagnosis::{Finding, Host, on_adapter, on_provider};
use evfab_libfabric::{Adapter, Device, Library};
use indicatif::BinaryBytes;
use serde::Serialize;

use crate::backend::BackendArgs;
use crate::output::Output;
use crate::placement::{self, NumaNode, PlacementArgs};

const SELF_TEST: &str = "messages_of_every_size_arrive_intact";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Check the backend, device, cores and memory that this run description gives a node
    #[arg(long, value_name = "FILE")]
    run: Option<PathBuf>,
    /// That node's rank [default: the node with this host's name, or else 0]
    #[arg(long, value_name = "N", requires = "run")]
    rank: Option<usize>,
    #[command(flatten)]
    placement: PlacementArgs,
}

#[derive(Serialize)]
struct Diagnosis {
    libfabric: Option<String>,
    libfabric_path: Option<String>,
    providers: Vec<Provider>,
    host: Host,
    numa_nodes: Vec<NumaNode>,
    /// These make the exit status 1.
    problems: Vec<Finding>,
    warnings: Vec<Finding>,
}

#[derive(Serialize)]
struct Provider {
    name: String,
    connectionless: bool,
    devices: Vec<DeviceLine>,
    /// Of a transport with default options, if one opened.
    connect_data: Option<usize>,
    channels: Option<usize>,
    self_test_passed: bool,
}

#[derive(Serialize)]
struct DeviceLine {
    name: String,
    address: Option<IpAddr>,
    message_size: usize,
    inject_size: usize,
    send_depth: usize,
    receive_depth: usize,
    parts: usize,
}

impl From<&Device> for DeviceLine {
    fn from(device: &Device) -> Self {
        let Device { address, message_size, inject_size, send_depth, receive_depth, parts, .. } =
            *device;
        Self {
            name: device.name.clone(),
            address,
            message_size,
            inject_size,
            send_depth,
            receive_depth,
            parts,
        }
    }
}

impl Diagnosis {
    fn examine_library(
        &mut self,
        library: Library,
        adapters: &[Adapter],
        backend: &BackendArgs,
    ) -> Result<(), Failure> {
        let (major, minor) = library.version();
        self.libfabric = Some(format!("{major}.{minor}"));
        self.libfabric_path = Some(library.path().to_string_lossy().into());
        let offered = library.providers()?;
        let names = match backend.provider()? {
            Some(name) => vec![name.to_owned()],
            None => offered.clone(),
        };
        if names.is_empty() {
            let remedy =
                "Unset FI_PROVIDER if it is set, or install a libfabric with the tcp provider";
            self.problems
                .push(Finding::new("libfabric offers no provider that evfab can use", remedy));
        }
        for adapter in adapters {
            self.warnings.extend(on_adapter(&adapter.name, adapter.kind, &offered));
        }
        for name in names {
            self.examine_provider(&name, &library.devices_of(&name)?, backend)?;
            self.warnings.extend(on_provider(&name, library));
        }
        Ok(())
    }

    fn examine_provider(
        &mut self,
        name: &str,
        devices: &[Device],
        backend: &BackendArgs,
    ) -> Result<(), Failure> {
        let opened =
            backend.fabric_options(Some(name))?.open().map(|transport| transport.info().limits);
        let failure = match (&opened, case(SELF_TEST)) {
            (Err(error), _) => Some(error.to_string()),
            (Ok(_), None) => Some(format!("there is no case {SELF_TEST}")),
            (Ok(_), Some(case)) => {
                let result = crate::conformance::on_provider(backend, name).run(case);
                (result.status != Status::Passed).then(|| result.reason.unwrap_or_default())
            }
        };
        self.providers.push(Provider {
            name: name.into(),
            connectionless: devices.iter().any(|device| device.connectionless),
            devices: devices.iter().map(DeviceLine::from).collect(),
            connect_data: opened.as_ref().ok().map(|limits| limits.connect_data),
            channels: opened.as_ref().ok().map(|limits| limits.channels),
            self_test_passed: failure.is_none(),
        });
        self.problems.extend(failure.map(|reason| {
            let remedy =
                format!("Run `FI_LOG_LEVEL=warn evfab conformance --backend {name}` for more");
            Finding::new(format!("the self-test of {name} failed: {reason}"), remedy)
        }));
        Ok(())
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.libfabric.as_ref().zip(self.libfabric_path.as_ref()) {
            Some((version, path)) => writeln!(f, "libfabric {version} at {path}")?,
            None => writeln!(f, "no libfabric: only the simulator works")?,
        }
        for provider in &self.providers {
            let verdict = if provider.self_test_passed { "passed" } else { "FAILED" };
            let kind = if provider.connectionless { " (connectionless)" } else { "" };
            write!(f, "\nprovider {}{kind}: self-test on this host {verdict}", provider.name)?;
            if let Some((channels, data)) = provider.channels.zip(provider.connect_data) {
                write!(f, "; {channels} channels, {data} bytes of connect data")?;
            }
            writeln!(f)?;
            for DeviceLine {
                name,
                address,
                message_size,
                inject_size,
                send_depth,
                receive_depth,
                parts,
            } in &provider.devices
            {
                let address = address.map_or("no address".into(), |address| address.to_string());
                let most = if *message_size < 1 << 60 {
                    BinaryBytes(*message_size as u64).to_string()
                } else {
                    "unlimited".into()
                };
                writeln!(
                    f,
                    "  {name} ({address}): message {most}, inject {inject_size}, queues {send_depth}/{receive_depth}, {parts} parts"
                )?;
            }
        }
        write!(f, "\n{}", self.host)?;
        self.numa_nodes.iter().try_for_each(|node| writeln!(f, "{node}"))?;
        for (label, findings) in [("warning", &self.warnings), ("PROBLEM", &self.problems)] {
            for Finding { finding, remedy, .. } in findings {
                write!(f, "\n{label}: {finding}\n  remedy: {remedy}\n")?;
            }
        }
        write!(f, "\nproblems: {}, warnings: {}", self.problems.len(), self.warnings.len())
    }
}

pub(crate) fn run(args: &Args, backend: &BackendArgs, output: Output) -> Result<(), Failure> {
    let mut run = crate::events::read_description(args.run.as_deref())?;
    args.placement.apply_to(&mut run);
    let rank = args.rank.or_else(|| crate::events::rank_of_this_host(&run)).unwrap_or(0);
    if let Some(nodes) = run.node_count().filter(|nodes| rank >= *nodes) {
        return Err(Failure::Usage(format!("--rank {rank}: the ranks are 0 to {}", nodes - 1)));
    }
    let described = args.run.as_ref().map(|file| backend.or_described(&run, file)).transpose()?;
    let described = described.filter(|backend| backend.provider().is_ok());
    let backend = &described.as_ref().unwrap_or(backend).or_device(run.device(rank));

    let (adapters, topology) = (Adapter::all(), Topology::of_this_host());
    let host = Host::examine(&adapters);
    let (mut warnings, providers) = (host.warnings(), Vec::new());
    let own_address =
        run.addresses().get(rank).and_then(placement::resolve).map(|ip| ip.to_string());
    let device =
        backend.device.clone().or(own_address.filter(|ip| topology.numa_node_of(ip).is_some()));
    warnings.extend(placement::finding(&run.placement(rank), device, &adapters, &topology));
    let remedy =
        "Choose cores and a NUMA node that this host has, and that its control group allows";
    let problems = placement::check(&run, [rank])
        .err()
        .map(|problem| Finding::new(problem.to_string(), remedy));
    let (numa_nodes, problems) =
        (NumaNode::all(&topology, &adapters), problems.into_iter().collect());
    let mut diagnosis = Diagnosis {
        libfabric: None,
        libfabric_path: None,
        providers,
        host,
        numa_nodes,
        problems,
        warnings,
    };
    match backend.library() {
        Ok(library) => diagnosis.examine_library(library, &adapters, backend)?,
        Err(error) => diagnosis.problems.push(Finding::new(
            error.to_string(),
            "Until then, `evfab conformance` and `evfab events` still run on the simulator",
        )),
    }
    output.result(&diagnosis, &diagnosis)?;
    match diagnosis.problems.first() {
        Some(problem) => Err(Failure::run(&problem.finding)),
        None => Ok(()),
    }
}
