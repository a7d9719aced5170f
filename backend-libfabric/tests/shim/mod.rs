//! Builds and loads a libfabric that stands in front of the real one.

use std::fs::File;
use std::path::Path;

use evfab_api::SharedMemory;
use evfab_libfabric::Library;
use evfab_test_support::{compile_c, library};

pub const STATE_SIZE: usize = 64;

/// Returns the memory that the shim shares with the test too.
pub fn load(source: &str) -> Option<(Library, SharedMemory)> {
    let (real, folder) = (library()?, tempfile::tempdir().unwrap());
    let path = folder.path().join("state");
    let file = File::options().read(true).write(true).create_new(true).open(&path).unwrap();
    file.set_len(STATE_SIZE as u64).unwrap();
    let defines = [format!("-DTARGET={:?}", real.path()), format!("-DSTATE={path:?}")];
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/shim").join(source);
    let shim =
        compile_c(&source, &folder, &["-shared", "-fPIC", "-std=gnu11", &defines[0], &defines[1]])?;
    Some((Library::load_from(shim).unwrap(), SharedMemory::map(file, 0, STATE_SIZE).unwrap()))
}
