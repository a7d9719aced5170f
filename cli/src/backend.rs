//! The choice of backend, which all commands share.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;
use std::time::Duration;

use evfab_api::{SetupError, Transport, TransportOptions};
use evfab_cluster::{Failure, stderr};
use evfab_experiment::description::Description;
use evfab_experiment::description::values::nearest;
use evfab_libfabric::{KnownProvider, LibfabricTransport, Library, Options, TrafficClass};
use evfab_sim::Profile;

const NEVER: &str = "never";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Backend {
    Sim(Profile),
    /// A libfabric provider.
    Fabric(String),
}

impl FromStr for Backend {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            "" => Err("give sim, sim:PROFILE, or a libfabric provider such as tcp or verbs".into()),
            name if name == "sim" || name.starts_with("sim:") => {
                name.parse().map(Self::Sim).map_err(|error| error.to_string())
            }
            name => Ok(Self::Fabric(name.into())),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sim(profile) => profile.fmt(f),
            Self::Fabric(provider) => f.write_str(provider),
        }
    }
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Common options")]
pub(crate) struct BackendArgs {
    /// sim, sim:PROFILE, or a libfabric provider such as verbs, tcp or shm. Append :rdm to force
    /// connectionless endpoints
    #[arg(long = "backend", global = true, value_name = "NAME")]
    pub(crate) backends: Vec<Backend>,
    /// The libfabric to load, and no other
    #[arg(long, global = true, env = "EVFAB_LIBFABRIC", value_name = "PATH")]
    libfabric: Option<std::ffi::OsString>,
    /// The device, network interface or local IP address to use
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) device: Option<String>,
    /// Where other ranks reach this one, on a fabric whose devices have no IP address
    #[arg(long, global = true, hide = true)]
    local_ip: Option<IpAddr>,
    /// The class of service: dscp:0 to dscp:63 on verbs and tcp; best-effort or low-latency on efa
    /// and cxi; also dedicated-access or bulk-data on cxi
    #[arg(long, global = true, value_name = "CLASS")]
    traffic_class: Option<TrafficClass>,
    /// On verbs, how long a sender waits for a receiver that is not ready, such as 10us or 5ms
    #[arg(long, global = true, value_name = "TIME", value_parser = rnr_delay)]
    rnr_delay: Option<Duration>,
    /// On a connectionless fabric, send longer messages without a copy: a size such as 64KiB, or never
    #[arg(long, global = true, value_name = "BYTES", value_parser = zero_copy_above)]
    zero_copy_above: Option<usize>,
}

fn rnr_delay(text: &str) -> Result<Duration, String> {
    let delay = humantime::parse_duration(text.trim()).ok();
    delay
        .filter(|delay| *delay <= Options::LONGEST_RNR_DELAY)
        .ok_or_else(|| "give a time with its unit, from 10us to 655.36ms".into())
}

fn zero_copy_above(text: &str) -> Result<usize, String> {
    if text.trim() == NEVER { Ok(usize::MAX) } else { crate::option_values::bytes(text) }
}

impl BackendArgs {
    /// With the file's backend and traffic class where no option names one.
    pub(crate) fn or_described(&self, run: &Description, file: &Path) -> Result<Self, Failure> {
        let wrong = |key: &str, text: &str, advice: String| {
            let line = run.line_of(key).unwrap_or(0);
            Failure::Usage(format!("{file:?}, line {line}: {key} cannot be {text:?}: {advice}"))
        };
        let mut merged = self.clone();
        if let Some(text) = run.backend.as_deref().filter(|_| self.backends.is_empty()) {
            merged
                .backends
                .push(self.parse_backend(text).map_err(|advice| wrong("backend", text, advice))?);
        }
        if let Some(text) = run.traffic_class.as_deref().filter(|_| self.traffic_class.is_none()) {
            let class = text.parse::<TrafficClass>();
            merged.traffic_class =
                Some(class.map_err(|error| wrong("traffic_class", text, error.to_string()))?);
        }
        Ok(merged)
    }

    /// Refuses a provider that neither evfab nor this host's libfabric knows.
    fn parse_backend(&self, text: &str) -> Result<Backend, String> {
        let backend = text.parse()?;
        let is_offered = || {
            self.library()
                .and_then(|library| library.providers())
                .is_ok_and(|all| all.iter().any(|it| it == text))
        };
        if matches!(backend, Backend::Sim(_))
            || KnownProvider::named(text).is_some()
            || is_offered()
        {
            return Ok(backend);
        }
        Err(match nearest(text, KnownProvider::all().iter().map(|row| row.name()).chain(["sim"])) {
            Some(meant) => format!("did you mean {meant}?"),
            None => "give sim, or a provider that `evfab doctor` lists".into(),
        })
    }

    /// With this device where no option names one.
    pub(crate) fn or_device(&self, device: Option<&str>) -> Self {
        Self { device: self.device.clone().or(device.map(String::from)), ..self.clone() }
    }

    /// The backend that was named, for commands that run on one.
    pub(crate) fn single(&self) -> Result<Option<&Backend>, Failure> {
        match &self.backends[..] {
            [_, _, ..] => Err(Failure::usage("this command takes one --backend")),
            backends => Ok(backends.first()),
        }
    }

    /// The library that the user named, if any.
    pub(crate) fn library_path(&self) -> Option<PathBuf> {
        self.libfabric.clone().filter(|path| !path.is_empty()).map(PathBuf::from)
    }

    pub(crate) fn library(&self) -> Result<Library, SetupError> {
        let provider = self.backends.iter().find_map(|backend| match backend {
            Backend::Fabric(provider) => Some(&**provider),
            Backend::Sim(_) => None,
        });
        self.options(provider).load_library()
    }

    fn options(&self, provider: Option<&str>) -> Options {
        let options = self.library_path().into_iter().fold(Options::new(), Options::library_file);
        let options = provider.into_iter().fold(options, Options::provider);
        let options = self.device.iter().fold(options, Options::device);
        let options = self.local_ip.into_iter().fold(options, Options::local_ip);
        let options = self.traffic_class.into_iter().fold(options, Options::traffic_class);
        let options = self.zero_copy_above.into_iter().fold(options, Options::zero_copy_above);
        self.rnr_delay.into_iter().fold(options, Options::receiver_not_ready_delay)
    }

    /// All that the user chose, with the library loaded, on `provider` or else the best.
    pub(crate) fn fabric_options(&self, provider: Option<&str>) -> Result<Options, SetupError> {
        let options = self.options(provider);
        options.load_library().map(|library| options.library(library))
    }

    /// The provider that was named, for commands that have no meaning on the simulator.
    pub(crate) fn provider(&self) -> Result<Option<&str>, Failure> {
        match self.single()? {
            Some(Backend::Sim(profile)) => Err(Failure::usage(format_args!(
                "this command needs a real provider, such as --backend tcp: {profile} lives inside \
                 one process, and its time is no measurement"
            ))),
            Some(Backend::Fabric(provider)) => Ok(Some(provider)),
            None => Ok(None),
        }
    }

    /// Opens the provider that was named, or else the best, and then says which that is.
    pub(crate) fn open_fabric(
        &self,
        options: TransportOptions,
    ) -> Result<LibfabricTransport, Failure> {
        self.open_tuned(|fabric| fabric.transport(options))
    }

    /// Like `open_fabric`, with any options.
    pub(crate) fn open_tuned(
        &self,
        tune: impl FnOnce(Options) -> Options,
    ) -> Result<LibfabricTransport, Failure> {
        let provider = self.provider()?;
        let transport = tune(self.fabric_options(provider)?).open()?;
        if provider.is_none() {
            stderr::note(format_args!("using {}", transport.info()));
        }
        Ok(transport)
    }

    /// This program again, with the same library and device, on `provider`.
    pub(crate) fn child(&self, provider: &str) -> Command {
        let mut command = self.this_program();
        command.args(["--backend", provider]);
        command
    }

    /// This program again, with the same library, device and settings of the fabric.
    pub(crate) fn this_program(&self) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap_or_else(|_| "evfab".into()));
        if let Some(path) = self.library_path() {
            command.arg("--libfabric").arg(path);
        }
        if stderr::is_json() {
            command.env(crate::log::FORMAT_VARIABLE, "json");
        } else {
            command.env_remove(crate::log::FORMAT_VARIABLE);
        }
        if let Some(device) = &self.device {
            command.args(["--device", device]);
        }
        if let Some(class) = self.traffic_class {
            command.arg(format!("--traffic-class={class}"));
        }
        if let Some(delay) = self.rnr_delay {
            command.arg(format!("--rnr-delay={}ns", delay.as_nanos()));
        }
        if let Some(bytes) = self.zero_copy_above {
            let size = if bytes == usize::MAX { NEVER.into() } else { bytes.to_string() };
            command.args(["--zero-copy-above", &size]);
        }
        command
    }
}
