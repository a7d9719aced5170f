//! Finding, loading and starting a libfabric.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use evfab_api::provider::Cause;
use evfab_api::{ErrorKind, SetupError, Step};
use libfabric_sys::LoadError;

use crate::ffi::Api;
use crate::{host, lock};

/// The variable that names the library when the program does not.
const PATH_VARIABLE: &str = "EVFAB_LIBFABRIC";
const DEFAULT_NAME: &str = "libfabric.so.1";
const OLDEST: (u32, u32) = (1, 15);

/// Read by libfabric and its dependencies as they start.
const SETTINGS: &[(&str, &str)] = &[
    // With the cache, verbs grants peers every right, and keeps granting it after deregistration.
    ("FI_MR_CACHE_MAX_COUNT", "0"),
    // Otherwise libinfinipath takes over six signals.
    ("IPATH_NO_BACKTRACE", "1"),
];
/// By default rxm asks for a completion queue for 1,024 peers, several times what soft-RoCE has room
/// for, and pins 64 MiB of receives. These hold where the user has not set them.
const FOR_SOFT_ROCE: [(&str, &str); 2] =
    [("FI_UNIVERSE_SIZE", "127"), ("FI_OFI_RXM_MSG_RX_SIZE", "128")];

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
}

impl Library {
    /// Loads the file that `EVFAB_LIBFABRIC` names, or else the system's `libfabric.so.1`.
    pub fn load() -> Result<Self, SetupError> {
        match std::env::var_os(PATH_VARIABLE).filter(|path| !path.is_empty()) {
            Some(path) => Self::load_from(path),
            None => Self::start(Path::new(DEFAULT_NAME), &NOT_INSTALLED),
        }
    }

    /// Loads this file and no other. Its code runs in your process, so trust it as you would one
    /// that you link.
    pub fn load_from(path: impl AsRef<Path>) -> Result<Self, SetupError> {
        // A bare name would be searched for, and could match another library that is loaded.
        let path = path.as_ref();
        Self::start(
            &std::path::absolute(path).unwrap_or_else(|_| Path::new(".").join(path)),
            &BAD_FILE,
        )
    }

    fn start(path: &Path, if_absent: &'static Cause) -> Result<Self, SetupError> {
        let mut loaded = lock(&LOADED);
        if let Some((_, library)) = loaded.iter().find(|(name, _)| name == path) {
            return Ok(*library);
        }
        let first = loaded.first().map(|(_, library)| *library);
        let api = host::keeping_handlers(|| host::with_variables(&settings(), || Api::load(path)))
            .map_err(|error| explain(path, &error, if_absent, first))?;
        host::exit::guard_library();
        let (version, file) = (api.version(), api.file().unwrap_or_else(|| path.into()));
        if version < OLDEST {
            let found = format!("{file:?} is {}.{}", version.0, version.1);
            return Err(TOO_OLD.at(Step::Load).explain(found));
        }
        let library = Self(Box::leak(Box::new(Loaded { api, path: file, version })));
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

    pub(crate) fn api(&self) -> &'static Api {
        &self.0.api
    }
}

fn settings() -> Vec<(&'static str, &'static str)> {
    let devices = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let kinds: Vec<_> = devices
        .map(|device| std::fs::read_to_string(device.path().join("node_desc")).unwrap_or_default())
        .collect();
    let only_soft_roce = !kinds.is_empty() && kinds.iter().all(|kind| kind.trim() == "rxe");
    let more = FOR_SOFT_ROCE.iter().filter(|(name, _)| only_soft_roce && !host::is_set(name));
    SETTINGS.iter().chain(more).copied().collect()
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
