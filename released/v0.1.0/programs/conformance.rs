//! A third party runs the suite on its backend. A few cases stand for all.

use std::process::Command;
use std::time::Duration;

use evfab_api::{Capabilities, SetupError, TransportOptions};
use evfab_conformance::{
    Case, CaseResult, Harness, HarnessError, Role, Run, Status, Subject, case, cases, serve,
    with_cases,
};
use evfab_sim::Simulation;

use super::libfabric::on_loopback;
use super::own_provider::AllMethods;
use super::own_transport::Counted;
use super::{Outcome, library};

fn run_a_few(harness: Harness) -> Result<Run, HarnessError> {
    let mut harness = harness.strict(true).patience(10.0);
    let mut run = harness.begin()?;
    let plain =
        cases().iter().filter(|case| case.needs() == Capabilities::empty() && !case.needs_faults());
    plain.take(2).for_each(|case| run.record(harness.run(case)));
    run.assert_passed();
    assert_eq!((run.passed, run.failed, run.skipped, run.cases.len()), (2usize, 0usize, 0usize, 2));
    Ok(run)
}

fn tcp(_: Role, options: &TransportOptions) -> Result<Subject, SetupError> {
    Ok(Subject::new(on_loopback("tcp").transport(*options).open()?))
}

#[test]
fn a_users_layers_pass_in_the_simulator() -> Outcome {
    let run = run_a_few(Harness::simulated(|| {
        let simulation = Simulation::new(7);
        let (client, server) = (simulation.add_node("client"), simulation.add_node("server"));
        let open = move |role: Role, options: &TransportOptions| {
            let node = match role {
                Role::Client => &client,
                Role::Server => &server,
            };
            Ok(Subject::from_provider(AllMethods(node.open_provider()), options).wrap(Counted::new))
        };
        (simulation.clock(), open)
    }))?;
    assert!(run.backend == "sim" && !run.description.is_empty());
    let CaseResult { name, line, status, reason, expected, observed, rerun, seconds, .. } =
        run.cases[0].clone();
    let first: &'static Case = case(&name).unwrap();
    assert_eq!((first.name(), first.line(), status), (name.as_str(), line, Status::Passed));
    assert_eq!([reason, expected, observed], [None::<String>, None, None]);
    let _: (Option<String>, f64, Duration, Status) =
        (rerun, seconds, first.deadline(), Status::Skipped);
    Ok(())
}

#[test]
fn the_sides_run_on_threads() -> Outcome {
    let Some(_) = library() else { return Ok(()) };
    run_a_few(Harness::threads(tcp))?;
    Ok(())
}

#[test]
fn the_sides_run_in_processes_of_the_test() -> Outcome {
    let harness = Harness::processes_of_this_test(tcp);
    let Some(_) = library() else { return Ok(()) };
    run_a_few(harness)?;
    Ok(())
}

#[test]
fn sides_that_do_not_start_are_an_error() {
    assert!(Harness::processes(|| Command::new("false")).run_all().is_err());
    let mut remote = Harness::remote(|_: Role| Err(std::io::Error::other("no way there")));
    assert!(remote.begin().unwrap_err().to_string().contains("no way there"));
    assert_eq!(remote.run(&cases()[0]).status, Status::Failed);
    let _main_of_a_side = || -> std::io::Result<()> { serve(tcp) };
}

#[test]
fn the_macro_names_every_case() {
    macro_rules! names {
        ($($name:ident)*) => { [$(stringify!($name)),*] };
    }
    let names = with_cases!(names);
    assert!(names.len() == cases().len() && names.iter().all(|name| case(name).is_some()));
}
