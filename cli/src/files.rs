//! Checks of the paths that a run will write, so that none ends in a result that cannot be kept.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use evfab_cluster::Failure;

pub(crate) fn cannot_write(path: &Path, error: io::Error) -> Failure {
    Failure::Usage(format!("cannot write {path:?}: {error}"))
}

/// Changes nothing, and returns the one name that all spellings of the path share. A device or a
/// pipe is taken on trust, as closing a pipe would end its reader.
fn try_writing(path: &Path) -> io::Result<PathBuf> {
    match path.metadata() {
        Ok(found) if !found.is_file() && !found.is_dir() => Ok(path.into()),
        Ok(_) => File::options().append(true).open(path).and_then(|_| path.canonicalize()),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        Err(_) => {
            File::options().append(true).create(true).open(path)?;
            let made = path.canonicalize()?;
            fs::remove_file(&made).map(|()| made)
        }
    }
}

/// Each can be written, and no two are the same file.
pub(crate) fn check(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<(), Failure> {
    let mut files = std::collections::HashSet::new();
    for path in paths {
        let path = path.as_ref();
        if !files.insert(try_writing(path).map_err(|error| cannot_write(path, error))?) {
            return Err(Failure::Usage(format!("two reports would both be written to {path:?}")));
        }
    }
    Ok(())
}

/// A folder that is missing can be made.
pub(crate) fn check_new_folder(folder: &Path) -> Result<(), Failure> {
    let is_missing = |path: &&Path| matches!(path.try_exists(), Ok(false)) && !path.is_symlink();
    let nearest = folder.ancestors().find(|path| !is_missing(path)).unwrap_or(Path::new("."));
    let trial = nearest.join(format!(".evfab-{}", std::process::id()));
    try_writing(&trial).map(drop).map_err(|error| cannot_write(folder, error))
}
