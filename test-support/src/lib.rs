//! What the tests and benchmarks of several crates share.
//!
//! A test that needs something which is not installed prints a `SKIPPED` line and passes, unless
//! `EVFAB_REQUIRE_LIBFABRIC` is set.

#[allow(unsafe_code)]
mod allocations;
pub mod examples;
mod pair;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

pub use allocations::{Allocations, CountingAllocator};
use evfab_libfabric::{Library, Options};
pub use pair::{ChannelPair, Pair};
use tempfile::TempDir;

const ALONE: &str = "EVFAB_TEST_ALONE";

fn test_name() -> String {
    std::thread::current().name().unwrap_or_default().into()
}

/// Says that the test does not apply here, past the capture of its output.
pub fn not_here(reason: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "SKIPPED {}: {reason}", test_name());
}

/// Like [`not_here`] for something that a full run must have.
pub fn missing(reason: impl std::fmt::Display) {
    assert!(std::env::var_os("EVFAB_REQUIRE_LIBFABRIC").is_none(), "{reason}");
    not_here(reason);
}

/// Whether this runs under `scripts/verbs-guest`.
pub fn in_guest() -> bool {
    std::env::var_os("EVFAB_IN_GUEST").is_some()
}

/// Whether this runs in the guest. Elsewhere it says that the test does not apply.
pub fn only_in_guest() -> bool {
    if !in_guest() {
        not_here("this needs the verbs guest");
    }
    in_guest()
}

/// The library under test.
pub fn library() -> Option<Library> {
    Library::load().map_err(|error| missing(format_args!("no libfabric ({:?})", error.kind()))).ok()
}

/// The connected providers to test: verbs alone in the guest, and elsewhere the software ones.
pub fn providers() -> Vec<&'static str> {
    let wanted: &[_] = if in_guest() { &["verbs"] } else { &["tcp", "sockets"] };
    let Some(offered) = library().map(|library| library.providers().unwrap()) else {
        return Vec::new();
    };
    let usable: Vec<_> =
        wanted.iter().copied().filter(|name| offered.iter().any(|offer| offer == name)).collect();
    if usable.first() != wanted.first() {
        missing(format_args!("libfabric offers no {}", wanted[0]));
    }
    usable
}

/// The backends to test that use connectionless endpoints.
pub fn connectionless() -> Vec<&'static str> {
    let wanted: &[_] = if in_guest() { &["verbs:rdm"] } else { &["shm", "tcp:rdm"] };
    let Some(library) = library() else { return Vec::new() };
    let opens = |name: &&str| {
        let opened = Options::new().library(library).provider(*name).open();
        opened.map_err(missing).is_ok()
    };
    wanted.iter().copied().filter(opens).collect()
}

/// [`providers`], and then [`connectionless`].
pub fn all_providers() -> Vec<&'static str> {
    [providers(), connectionless()].concat()
}

/// [`all_providers`], but for verbs.
pub fn software_providers() -> impl Iterator<Item = &'static str> {
    all_providers().into_iter().filter(|provider| !provider.starts_with("verbs"))
}

/// Two transports of one provider.
pub fn pair_on(provider: &str) -> Pair<evfab_libfabric::LibfabricTransport> {
    let open = || Options::new().provider(provider).open().unwrap();
    Pair::new(open(), open())
}

/// One of the builds in the folder `EVFAB_TEST_BUILDS`, which `scripts/test` fills.
pub fn build(version: &str) -> Option<PathBuf> {
    let Some(folder) = std::env::var_os("EVFAB_TEST_BUILDS") else {
        not_here("EVFAB_TEST_BUILDS names no other builds of libfabric");
        return None;
    };
    Some(Path::new(&folder).join(version).join("lib/libfabric.so.1"))
}

/// Whether this process was started by [`this_test_alone`].
pub fn is_alone() -> bool {
    std::env::var_os(ALONE).is_some()
}

/// Runs the current test again, in a process of its own.
pub fn this_test_alone() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &test_name(), "--nocapture"]).env(ALONE, "1");
    command
}

/// Runs `test` in a process of its own, for what changes or counts the state of a whole process.
pub fn alone(test: impl FnOnce()) {
    if is_alone() {
        return test();
    }
    let output = this_test_alone().output().unwrap();
    assert_success(&output);
    let stderr = String::from_utf8_lossy(&output.stderr);
    for line in stderr.lines().filter(|line| line.starts_with("SKIPPED")) {
        let _ = writeln!(std::io::stderr(), "{line}");
    }
}

/// Ends this process if it is still there after `time`, for a test that may hang inside libfabric.
pub fn abort_after(time: std::time::Duration) {
    std::thread::spawn(move || {
        std::thread::sleep(time);
        std::process::abort();
    });
}

/// Panics with a process's output if it failed.
#[track_caller]
pub fn assert_success(output: &Output) {
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{}\n{stdout}\n{stderr}", output.status);
}

/// The descriptors that this process has open.
pub fn open_files() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Compiles C against libfabric's headers into `folder`, and returns the file that it made.
pub fn compile_c(source: &Path, folder: &TempDir, arguments: &[&str]) -> Option<PathBuf> {
    if !Path::new("/usr/include/rdma/fabric.h").exists() {
        missing("the headers of libfabric are not installed");
        return None;
    }
    let made = folder.path().join(source.file_stem().unwrap());
    let mut compiler = Command::new("cc");
    compiler.args(["-Wall", "-Werror", "-o"]).args([&made, source]).args(arguments);
    assert_success(&compiler.output().unwrap());
    Some(made)
}
