//! The files of shm's endpoints, which a process that is killed leaves behind.
//!
//! Each owner locks its file, and the kernel drops the lock with the process. A file of ours that
//! nobody has locked is therefore stale, and anyone may remove it.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::Duration;

use evfab_api::provider::errno;
use evfab_api::{Call, RawError};

use crate::ffi::RdmEndpoint;
use crate::os::{os_error, random};
use crate::sync::lock;

const FOLDER: &str = "/dev/shm";
const PREFIX: &str = "evfab-";
/// libfabric makes the file, and its owner locks it a moment later. This mode says that it has.
const LOCKED: u32 = 0o700;
/// No owner takes this long to get that far.
const MOMENT: Duration = Duration::from_secs(60);

/// How the names of this process begin. Its id alone could also be one in another container.
static OWN_PREFIX: LazyLock<String> =
    LazyLock::new(|| format!("{PREFIX}{}-{:08x}-", std::process::id(), random() as u32));
static OWN_FILES: Mutex<Vec<Weak<OwnedFile>>> = Mutex::new(Vec::new());

/// An endpoint of this process. libfabric lets its peers in the process use its very mapping, so
/// they keep it open.
pub(super) struct OwnedFile {
    _station: Arc<RdmEndpoint>,
    name: CString,
    _lock: File,
}

pub(super) fn new_name() -> CString {
    CString::new(format!("{}{:016x}", *OWN_PREFIX, random())).unwrap_or_default()
}

/// `None` for a name that evfab did not make.
fn path_of(name: &[u8]) -> Option<PathBuf> {
    let name = str::from_utf8(name).ok()?;
    let rest = name.strip_prefix(PREFIX)?;
    let is_ours = rest.split('-').count() == 3
        && rest.split('-').all(|number| u64::from_str_radix(number, 16).is_ok());
    is_ours.then(|| Path::new(FOLDER).join(name))
}

fn open(path: &Path) -> std::io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

/// The file of an endpoint, by a name that ends with a zero.
pub(crate) fn open_to_write(name: &[u8]) -> std::io::Result<File> {
    let path = name.strip_suffix(&[0]).and_then(path_of).unwrap_or_default();
    File::options().read(true).write(true).custom_flags(libc::O_NOFOLLOW).open(path)
}

/// Locks the file of an endpoint that was just enabled.
pub(super) fn own(endpoint: &Arc<RdmEndpoint>, name: CString) -> Result<Arc<OwnedFile>, RawError> {
    let locked = open(&path_of(name.to_bytes()).unwrap_or_default()).and_then(|file| {
        file.lock_shared()?;
        file.set_permissions(Permissions::from_mode(LOCKED)).map(|()| file)
    });
    let _lock = locked.map_err(|error| os_error(&error))?;
    let file = Arc::new(OwnedFile { _station: endpoint.clone(), name, _lock });
    let mut files = lock(&OWN_FILES);
    files.retain(|file| file.strong_count() > 0);
    files.push(Arc::downgrade(&file));
    Ok(file)
}

/// Checks that a peer's endpoint exists, which libfabric takes for granted, and returns it if it is
/// of this process.
pub(super) fn find(name: &[u8]) -> Result<Option<Arc<OwnedFile>>, RawError> {
    let absent = RawError::of_call(Call::AvInsert, errno::ENOENT);
    if name.starts_with(OWN_PREFIX.as_bytes()) {
        let files: Vec<_> = lock(&OWN_FILES).iter().filter_map(Weak::upgrade).collect();
        let file = files.into_iter().find(|file| file.name.as_bytes_with_nul() == name);
        return file.map(Some).ok_or(absent);
    }
    let path = name.strip_suffix(&[0]).and_then(path_of).ok_or(absent)?;
    let file = fs::symlink_metadata(path).map_err(|_| absent)?;
    let is_usable = file.is_file()
        && file.mode() & 0o777 == LOCKED
        && file.uid() == rustix::process::geteuid().as_raw();
    is_usable.then_some(None).ok_or(absent)
}

/// Whether an endpoint's file may not fit. No version's is near this size.
pub(super) fn is_nearly_full() -> bool {
    const PLENTY: u64 = 128 << 20;
    rustix::fs::statvfs(FOLDER)
        .is_ok_and(|room| room.f_bavail.saturating_mul(room.f_bsize) < PLENTY)
}

/// Removes the files of dead processes.
pub(crate) fn sweep() {
    let entries = fs::read_dir(FOLDER).into_iter().flatten().flatten();
    for path in entries.filter_map(|entry| path_of(entry.file_name().as_encoded_bytes())) {
        let Ok((file, about)) =
            open(&path).and_then(|file| file.metadata().map(|about| (file, about)))
        else {
            continue;
        };
        let age = about.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default();
        let had_its_chance = about.mode() & 0o777 == LOCKED || age > MOMENT;
        if had_its_chance && file.try_lock().is_ok() && fs::remove_file(&path).is_ok() {
            tracing::debug!(?path, "removed the shared memory of a dead process");
        }
    }
}
