//! libfabric as a guest in the user's process: signals, the environment, exit, and other versions.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{ErrorKind, EventKind, Step};
use evfab_libfabric::{Library, Options};
use evfab_test_support::*;
use signal_hook::consts::{SIGINT, SIGTERM};

fn use_every_provider() {
    for provider in all_providers() {
        let mut pair = pair_on(provider);
        let link = pair.link().unwrap();
        pair.exchange(&link, 100).unwrap();
    }
}

fn caught_signals() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find(|line| line.starts_with("SigCgt")).unwrap().into()
}

#[test]
fn the_programs_signal_handlers_and_environment_stay() {
    alone(|| {
        let flags = [SIGINT, SIGTERM].map(|signal| {
            let flag = Arc::new(AtomicBool::new(false));
            signal_hook::flag::register(signal, flag.clone()).unwrap();
            (signal, flag)
        });
        let before = (caught_signals(), std::env::var_os("FI_MR_CACHE_MAX_COUNT"));
        use_every_provider();
        assert_eq!((caught_signals(), std::env::var_os("FI_MR_CACHE_MAX_COUNT")), before);
        for (signal, flag) in flags {
            signal_hook::low_level::raise(signal).unwrap();
            assert!(flag.load(Ordering::SeqCst), "the handler of signal {signal} did not run");
        }
    });
}

#[test]
fn no_socket_survives_exec() {
    alone(|| {
        let inherited = || {
            let listing = Command::new("ls").args(["-l", "/proc/self/fd"]).output().unwrap().stdout;
            String::from_utf8(listing).unwrap()
        };
        let before = inherited().lines().count();
        for provider in all_providers() {
            let mut pair = pair_on(provider);
            let acceptor = pair.listen().unwrap();
            let link = pair.link_through(&acceptor).unwrap();
            pair.exchange(&link, 100).unwrap();
            let listing = inherited();
            assert_eq!(listing.lines().count(), before, "{provider}: {listing}");
        }
    });
}

#[test]
#[allow(unsafe_code)]
fn no_call_fails_because_a_signal_interrupted_it() {
    extern "C" fn ignore(_: libc::c_int) {}
    alone(|| {
        // SAFETY: the handler does nothing. All zeroes is an action without `SA_RESTART`.
        let this_thread = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = ignore as *const () as usize;
            libc::sigaction(libc::SIGALRM, &action, std::ptr::null_mut());
            libc::pthread_self()
        };
        std::thread::scope(|scope| {
            let (_going, stop) = std::sync::mpsc::channel::<()>();
            scope.spawn(move || {
                while stop.recv_timeout(Duration::from_millis(1)) == Err(RecvTimeoutError::Timeout)
                {
                    // SAFETY: the thread outlives this scope.
                    unsafe { libc::pthread_kill(this_thread, libc::SIGALRM) };
                }
            });
            for provider in all_providers() {
                let mut pair = pair_on(provider);
                for _ in 0..10 {
                    let link = pair.link().unwrap();
                    pair.exchange(&link, 100_000).unwrap();
                    pair.ends[0].wait(Some(Duration::from_millis(5)));
                    link[0].close(Duration::from_secs(60));
                    for (end, channel) in link.iter().enumerate() {
                        while !matches!(
                            pair.next(end, channel.id()),
                            Ok(EventKind::Closed(_)) | Err(_)
                        ) {}
                    }
                }
            }
        });
    });
}

#[test]
fn a_stack_overflow_is_still_reported() {
    fn descend(depth: usize) -> usize {
        if depth == usize::MAX { 0 } else { std::hint::black_box([descend(depth + 1); 64])[7] }
    }
    if is_alone() {
        use_every_provider();
        descend(0);
    } else if library().is_some() {
        let stderr = this_test_alone().output().unwrap().stderr;
        assert!(String::from_utf8_lossy(&stderr).contains("has overflowed its stack"));
    }
}

#[test]
fn a_process_can_exit_while_other_threads_poll_and_connect() {
    if !is_alone() {
        let rounds = if library().is_none() {
            0
        } else if in_guest() {
            2
        } else {
            8
        };
        return (0..rounds).for_each(|_| assert_success(&this_test_alone().output().unwrap()));
    }
    let (started, running) = std::sync::mpsc::channel();
    for provider in all_providers().repeat(2) {
        let started = started.clone();
        std::thread::spawn(move || {
            let mut pair = pair_on(provider);
            while let Ok(link) = pair.link() {
                let _ = (pair.exchange(&link, 100_000), started.send(()));
                pair = pair_on(provider);
            }
        });
    }
    running.iter().take(6).for_each(drop);
    std::process::exit(0);
}

#[test]
fn two_versions_in_one_process_exchange_messages() {
    alone(|| {
        let Some(paths) = build("2.6.0").zip(build("1.22.0")) else { return };
        let open = |path| {
            Options::new()
                .library(Library::load_from(path).unwrap())
                .provider("tcp")
                .open()
                .unwrap()
        };
        let mut pair = Pair::new(open(paths.0), open(paths.1));
        assert_eq!(
            pair.ends.each_ref().map(|end| end.info().version),
            [Some((2, 6)), Some((1, 22))]
        );
        let link = pair.link().unwrap();
        pair.exchange(&link, 8).unwrap();
        pair.exchange(&link, 1 << 20).unwrap();
    });
}

#[test]
fn a_clash_of_dependencies_is_named() {
    alone(|| {
        let Some(newer) = build("2.6.0") else { return };
        let Ok(debians) = Library::load_from("/usr/lib/x86_64-linux-gnu/libfabric.so.1") else {
            return not_here("this needs Debian's libfabric");
        };
        let message = Library::load_from(newer).unwrap_err().to_string();
        assert!(message.contains("clash") && message.contains(&debians.to_string()), "{message}");
    });
}

#[test]
fn a_file_that_is_no_libfabric_is_named_and_not_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let text = folder.path().join("text.so");
    std::fs::write(&text, "not a library").unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let libc = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
    for (path, reason) in [
        (folder.path().join("absent.so"), "No such file"),
        ("libfabric.so.1".into(), "No such file"),
        (text, "too short"),
        (libc.into(), "no function fi_version"),
    ] {
        let error = Library::load_from(&path).unwrap_err();
        assert_eq!((error.kind(), error.step()), (ErrorKind::Unavailable, Step::Load));
        let message = error.to_string();
        assert!(message.contains(path.to_str().unwrap()) && message.contains(reason), "{message}");
    }
}
