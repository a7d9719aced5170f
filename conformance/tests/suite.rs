//! One test for each case on each backend. On real providers the sides are separate processes.

mod common;

use evfab_api::TransportOptions;
use evfab_conformance::{Harness, Role, Status, Subject, case, with_cases};
use evfab_libfabric::Options;
use evfab_sim::{Profile, Simulation};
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

#[rstest]
fn the_suite_passes_through_a_handle_in_the_simulator(
    #[values(Profile::Strict, Profile::Verbs, Profile::Tcp, Profile::Rdm)] profile: Profile,
) {
    let harness = Harness::simulated(move || {
        let simulation = Simulation::with_profile(7, profile);
        let nodes = ["client", "server"].map(|name| simulation.add_node(name));
        let clock = simulation.clock();
        let open = move |role: Role, options: &TransportOptions| {
            let _keeps_the_tasks = &simulation;
            let node = &nodes[role as usize];
            let subject = Subject::from_provider(node.open_provider(), options);
            Ok(subject.through_handle(|driver| drop(node.spawn(driver.run()))))
        };
        (clock, open)
    });
    harness.strict(true).run_all().unwrap().assert_passed();
}

#[rstest]
fn the_suite_passes_through_a_handle_to_another_thread(
    #[values("tcp", "shm")] backend: &'static str,
) {
    let harness = Harness::processes_of_this_test(move |_, options| {
        let open = Options::new().provider(backend).transport(*options);
        Subject::through_thread(options, move || open.open_provider())
    });
    if providers().contains(&"tcp") {
        harness.strict(true).run_all().unwrap().assert_passed();
    }
}
