//! The choice of backend, which all commands share.

use std::fmt;
use std::path::PathBuf;
use std::process::Command;
use std::str::FromStr;

use evfab_api::{SetupError, Transport, TransportOptions};
use evfab_libfabric::{LibfabricTransport, Library, Options};
use evfab_sim::Profile;

use crate::failure::Failure;
use crate::output;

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
    device: Option<String>,
}

impl BackendArgs {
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
        self.library_path().map_or_else(Library::load, Library::load_from)
    }

    /// The library, the device, and `provider` or else the best.
    pub(crate) fn fabric_options(&self, provider: Option<&str>) -> Result<Options, SetupError> {
        let options = Options::new().library(self.library()?);
        let options = provider.into_iter().fold(options, Options::provider);
        Ok(self.device.iter().fold(options, Options::device))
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
            output::note(format_args!("using {}", transport.info()));
        }
        Ok(transport)
    }

    /// This program again, with the same library and device, on `provider`.
    pub(crate) fn child(&self, provider: &str) -> Command {
        let mut command = self.this_program();
        command.args(["--backend", provider]);
        command
    }

    /// This program again, with the same library and device.
    pub(crate) fn this_program(&self) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap_or_else(|_| "evfab".into()));
        if let Some(path) = self.library_path() {
            command.arg("--libfabric").arg(path);
        }
        if let Some(device) = &self.device {
            command.args(["--device", device]);
        }
        command
    }
}
