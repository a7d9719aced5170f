//! Finding, loading and starting a libfabric.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use evfab_api::provider::Cause;
use evfab_api::{ErrorKind, SetupError, Step};
use libfabric_sys::LoadError;

use crate::ffi::{Api, Query};
use crate::interpose::sockets;
use crate::startup_variables::StartSettings;
use crate::sync::lock;
use crate::{Adapter, Workaround, process, workarounds};

/// The variable that names the library when the program does not.
const PATH_VARIABLE: &str = "EVFAB_LIBFABRIC";
const DEFAULT_NAME: &str = "libfabric.so.1";
const OLDEST: (u32, u32) = (1, 15);

static NOT_INSTALLED: Cause = Cause::lasting(
    ErrorKind::Unavailable,
    "it is not installed",
    "Install it (`apt install libfabric1`, `dnf install libfabric`, or conda-forge's `libfabric`), \
     or name its file with --libfabric or EVFAB_LIBFABRIC",
);
static BAD_FILE: Cause = Cause::lasting(
    ErrorKind::Unavailable,
    "the file does not load",
    "Name a libfabric.so.1 that was built for this system; no other is tried in its place",
);
static CLASH: Cause = Cause::lasting(
    ErrorKind::Unavailable,
    "its dependencies clash with those of a library that this process has loaded already",
    "Load the newer libfabric first, or use builds from one source, or separate processes",
);
static TOO_OLD: Cause =
    Cause::lasting(ErrorKind::Unavailable, "it is too old", "Use libfabric 1.15 or later");

/// Each library with the name that it was asked for by. The lock also makes one load wait for
/// another, as both change the environment.
static LOADED: Mutex<Vec<(PathBuf, Library)>> = Mutex::new(Vec::new());

/// A loaded libfabric. It stays loaded until the process ends, and several can be at a time.
///
/// Loading leaves the process's signal handlers and environment as they were.
#[derive(Clone, Copy)]
pub struct Library(&'static Loaded);

struct Loaded {
    api: Api,
    path: PathBuf,
    version: (u32, u32),
    /// The receiver-not-ready code that it was started with, if evfab gave one.
    rnr_code: Option<u8>,
}

impl Library {
    /// Loads the file that `EVFAB_LIBFABRIC` names, or else the system's `libfabric.so.1`.
    pub fn load() -> Result<Self, SetupError> {
        Self::load_for(None, StartSettings::default())
    }

    /// Loads this file and no other. Its code runs in your process, so trust it as you would one
    /// that you link.
    pub fn load_from(path: impl AsRef<Path>) -> Result<Self, SetupError> {
        Self::load_for(Some(path.as_ref()), StartSettings::default())
    }

    pub(crate) fn load_for(
        file: Option<&Path>,
        settings: StartSettings<'_>,
    ) -> Result<Self, SetupError> {
        let variable = std::env::var_os(PATH_VARIABLE).filter(|path| !path.is_empty());
        let Some(file) = file.or(variable.as_deref().map(Path::new)) else {
            return Self::start(Path::new(DEFAULT_NAME), &NOT_INSTALLED, settings);
        };
        // A bare name would be searched for, and could match another library that is loaded.
        let file = std::path::absolute(file).unwrap_or_else(|_| Path::new(".").join(file));
        Self::start(&file, &BAD_FILE, settings)
    }

    fn start(
        path: &Path,
        if_absent: &'static Cause,
        settings: StartSettings<'_>,
    ) -> Result<Self, SetupError> {
        let mut loaded = lock(&LOADED);
        if let Some((_, library)) = loaded.iter().find(|(name, _)| name == path) {
            return Ok(*library);
        }
        let first = loaded.first().map(|(_, library)| *library);
        let variables = settings.variables(&Adapter::all());
        let api = starting(&variables, || Api::load(path))
            .map_err(|error| explain(path, &error, if_absent, first))?;
        process::exit::guard_library();
        let (version, file) = (api.version(), api.file().unwrap_or_else(|| path.into()));
        if version < OLDEST {
            let found = format!("{file:?} is {}.{}", version.0, version.1);
            return Err(TOO_OLD.at(Step::Load).explain(found));
        }
        sockets::install(&file);
        // Under another name, the same file has started already, and has read its settings then.
        let earlier = loaded.iter().map(|(_, library)| *library).find(|known| known.path() == file);
        let rnr_code = settings.rnr_code;
        let library = earlier.unwrap_or_else(|| {
            Self(Box::leak(Box::new(Loaded { api, path: file, version, rnr_code })))
        });
        if rnr_code.is_some() {
            // Newer versions of verbs read their settings at their first query.
            let query = Query { provider: "verbs", ..Query::default() };
            drop(starting(&variables, || library.api().query(&query)));
        }
        tracing::debug!(%library, "loaded");
        loaded.push((path.into(), library));
        Ok(library)
    }

    /// The file that was loaded.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Its major and minor version.
    pub fn version(&self) -> (u32, u32) {
        self.0.version
    }

    /// The workarounds for `provider` that are switched off, because evfab was not checked against
    /// this version's private layouts.
    pub fn workarounds_off(&self, provider: &str) -> impl Iterator<Item = &'static Workaround> {
        workarounds::off(provider, self.version())
    }

    pub(crate) fn file_and_version(self) -> (&'static Path, (u32, u32)) {
        (&self.0.path, self.0.version)
    }

    pub(crate) fn rnr_code(&self) -> Option<u8> {
        self.0.rnr_code
    }

    pub(crate) fn api(&self) -> &'static Api {
        &self.0.api
    }
}

/// Runs code of a library that may read its settings and install signal handlers.
fn starting<R>(variables: &[(&str, String)], action: impl FnOnce() -> R) -> R {
    let variables: Vec<_> = variables.iter().map(|(name, value)| (*name, &**value)).collect();
    process::keeping_handlers(|| {
        process::with_variables(&variables, || process::uninterrupted(action))
    })
}

fn explain(
    path: &Path,
    error: &LoadError,
    if_absent: &'static Cause,
    first: Option<Library>,
) -> SetupError {
    let words = error.to_string();
    let mismatch = words.contains("version `") || words.contains("undefined symbol");
    let absent = words.starts_with(&*path.to_string_lossy()) && words.contains("No such file");
    let mut detail = format!("tried {path:?}: {}", words.replace(char::is_control, "?"));
    let cause = match first {
        Some(first) if mismatch => {
            detail += &format!("; loaded before it: {first}");
            &CLASH
        }
        _ if absent => if_absent,
        _ => &BAD_FILE,
    };
    cause.at(Step::Load).explain(detail)
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor) = self.version();
        write!(f, "libfabric {major}.{minor} ({})", self.path().to_string_lossy().escape_debug())
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
