//! One test for each case on each backend. On real providers the sides are separate processes.

mod common;

use evfab_conformance::{Harness, Status, Subject, case, with_cases};
use evfab_libfabric::Options;
use evfab_test_support::{not_here, providers};
use rstest::rstest;

fn check(name: &str, backend: &'static str) {
    let harness = match backend.parse() {
        Ok(profile) => common::simulated(profile, |subject| subject),
        Err(_) => {
            let harness = Harness::processes_of_this_test(move |_, options| {
                let provider =
                    Options::new().provider(backend).transport(*options).open_provider()?;
                Ok(Subject::from_provider(provider, options))
            });
            if !providers().contains(&backend) {
                return;
            }
            harness
        }
    };
    let result = harness.strict(true).run(case(name).unwrap());
    let reason = result.reason.unwrap_or_default();
    assert_ne!(result.status, Status::Failed, "{reason}");
    if result.status == Status::Skipped {
        not_here(reason);
    }
}

macro_rules! tests {
    ($($name:ident)*) => {$(
        #[rstest]
        fn $name(#[values("sim", "sim:verbs", "sim:tcp", "sim:rdm", "tcp", "sockets")] backend: &'static str) {
            check(stringify!($name), backend);
        }
    )*};
}

with_cases!(tests);
