//! Runs a connection's whole life through a libfabric that fails one call, for every call in turn.

mod shim;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use evfab_api::prelude::*;
use evfab_api::{Access, ConnectOptions, ErrorKind, EventKind, SetupError, SharedMemory};
use evfab_libfabric::{Library, Options};
use evfab_test_support::{Pair, alone, connectionless, open_files, providers};

use self::shim::STATE_SIZE;

/// The fields of `state` in `failing.c`.
const CALLS: usize = 0;
const FAIL_AT: usize = 8;
const OBJECTS: usize = 16;
const INFOS: usize = 24;
const DEMAND_CONTEXT: usize = 32;
const FAILED: usize = 40;

/// evfab makes up for these itself: it closes without discarding, tries a close again, polls in
/// place of sleeping, and has nobody to tell of a queue's failure while it has no channel.
const ABSORBED: [&str; 6] =
    ["discard", "fi_close", "fi_shutdown", "fi_trywait", "fi_cq_read", "fi_eq_read"];

struct Shim {
    library: Library,
    state: SharedMemory,
}

impl Shim {
    fn load() -> Option<Self> {
        shim::load("failing.c").map(|(library, state)| Self { library, state })
    }

    fn options(&self, provider: &str) -> Options {
        Options::new().library(self.library).provider(provider)
    }

    /// Negative numbers count polls, and 0 fails nothing.
    fn fail_call(&self, number: i64) {
        self.state.store_u64(CALLS, 0).unwrap();
        self.state.store_u64(FAIL_AT, number.cast_unsigned()).unwrap();
        self.state.write_at(FAILED, &[0; STATE_SIZE - FAILED]).unwrap();
    }

    fn failed_call(&self) -> String {
        let mut name = [0; STATE_SIZE - FAILED];
        self.state.read_at(FAILED, &mut name).unwrap();
        String::from_utf8_lossy(&name).trim_end_matches('\0').into()
    }

    /// Objects, infos and descriptors. A helper thread may need a moment to let go of its own.
    fn settle_at(&self, files: Option<usize>) -> (u64, u64, Option<usize>) {
        let began = Instant::now();
        loop {
            let open = (
                self.state.load_u64(OBJECTS).unwrap(),
                self.state.load_u64(INFOS).unwrap(),
                files.map(|_| open_files()),
            );
            if open == (0, 0, files) || began.elapsed() > Duration::from_secs(5) {
                return open;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn whole_life(options: &Options) -> Result<(), SetupError> {
    let mut pair = Pair::new(options.open()?, options.open()?);
    let acceptor = pair.listen()?;

    let unwanted = pair.ends[0].connect(&acceptor.local_addr().into(), &ConnectOptions::new())?;
    let EventKind::Request(request) = pair.next(1, acceptor.id())? else {
        panic!("expected a request")
    };
    acceptor.reject(request, b"no")?;
    let error = pair.next(0, unwanted.id()).unwrap_err();
    if !matches!(error.kind(), ErrorKind::Rejected | ErrorKind::Refused) {
        return Err(error.into());
    }

    let link = pair.link_through(&acceptor)?;
    pair.exchange(&link, 8)?;
    pair.exchange(&link, 5000)?;
    let _may_sleep = pair.ends[1].prepare_wait();

    let target = pair.ends[1].register_shared(&SharedMemory::allocate(100)?, Access::REMOTE)?;
    let source = pair.ends[0].register_shared(&SharedMemory::allocate(100)?, Access::LOCAL)?;
    link[0].write(source.slice(0..100)?.into(), &target.remote_handle()?, 0, None, 0)?;
    link[0].read(source.slice(0..100)?.into(), &target.remote_handle()?, 0, 0)?;
    link[0].close(Duration::from_secs(60));
    loop {
        match pair.next(0, link[0].id()) {
            Ok(EventKind::Written(done) | EventKind::Read(done)) => done.result?,
            Ok(EventKind::Closed(cause)) => return Ok(cause?),
            Ok(other) => panic!("unexpected {other:?}"),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Runs a life for each number, until one has no such call. Returns the calls that were failed.
fn fail_in_turn(
    shim: &Shim,
    provider: &str,
    files: Option<usize>,
    numbers: impl Iterator<Item = i64>,
) -> BTreeSet<String> {
    let mut seen = BTreeSet::new();
    for number in numbers {
        shim.fail_call(number);
        let outcome = whole_life(&shim.options(provider));
        let (open, call) = (shim.settle_at(files), shim.failed_call());
        assert_eq!(open, (0, 0, files), "{provider}: leak after call {number}, {call}");
        if call.is_empty() {
            outcome.unwrap();
            break;
        }
        // A frame that shm does not take is offered again at the next poll.
        let retried = provider == "shm" && call == "fi_recv";
        assert!(
            outcome.is_err() || retried || ABSORBED.contains(&&*call),
            "{provider}: call {number}, {call}, failed unnoticed"
        );
        seen.insert(call);
    }

    seen
}

#[test]
fn any_one_call_can_fail_without_a_crash_or_a_leak() {
    alone(|| {
        let Some(shim) = Shim::load() else { return };
        // What opens an endpoint for each connection is too slow for this in an emulator.
        let shm = connectionless().into_iter().filter(|provider| *provider == "shm");
        for provider in providers().into_iter().chain(shm) {
            shim.fail_call(0);
            whole_life(&shim.options(provider)).unwrap();
            std::thread::sleep(Duration::from_millis(200));
            // sockets itself keeps the socket of a handshake that its listener's close cuts short.
            let files = (provider != "sockets").then(open_files);
            let mut seen = fail_in_turn(&shim, provider, files, 1..);
            seen.extend(fail_in_turn(&shim, provider, files, (1..).map(|poll| -poll)));
            let calls = if provider == "shm" { 15 } else { 22 };
            assert!(seen.len() >= calls, "{provider}: only {seen:?} were failed");
        }
    });
}

#[test]
fn a_provider_that_demands_contexts_gets_them() {
    alone(|| {
        let Some(shim) = Shim::load() else { return };
        shim.state.store_u64(DEMAND_CONTEXT, 1).unwrap();
        for provider in providers() {
            whole_life(&shim.options(provider)).unwrap();
        }
    });
}
