//! The suite with both sides on this host.

use evfab_api::TransportOptions;
use evfab_conformance::{Harness, Role, Status, Subject};
use evfab_sim::{Profile, Simulation};

use super::Plan;
use super::progress::Progress;
use super::report::{Report, SuiteRun};
use crate::backend::{Backend, BackendArgs};
use crate::cluster::Host;
use crate::failure::Failure;
use crate::output;

fn simulated(profile: Profile, seed: u64) -> Harness {
    Harness::simulated(move || {
        let simulation = Simulation::with_profile(seed, profile);
        let nodes = ["client", "server"].map(|name| simulation.add_node(name));
        let open = move |role: Role, options: &TransportOptions| {
            Ok(Subject::from_provider(nodes[role as usize].open_provider(), options))
        };
        (simulation.clock(), open)
    })
}

/// The two sides in processes of their own.
pub(crate) fn on_provider(backend: &BackendArgs, provider: &str) -> Harness {
    let (backend, provider) = (backend.clone(), provider.to_owned());
    Harness::processes(move || {
        let mut command = backend.child(&provider);
        command.args(["--end-with-parent", "conformance-side"]);
        command
    })
}

pub(crate) fn serve(backend: &BackendArgs) -> Result<(), Failure> {
    let fabric = backend.fabric_options(backend.provider()?)?;
    Ok(evfab_conformance::serve(move |_, options| {
        Ok(Subject::from_provider(fabric.clone().transport(*options).open_provider()?, options))
    })?)
}

/// The backends to run on, and why there is no real one if that is so.
fn choose(backend: &BackendArgs) -> Result<(Vec<Backend>, Option<String>), Failure> {
    if !backend.backends.is_empty() {
        return Ok((backend.backends.clone(), None));
    }
    let (providers, missing) = match backend.library().and_then(|library| library.providers()) {
        Err(error) if backend.library_path().is_some() => return Err(error.into()),
        Err(error) => (Vec::new(), Some(error.to_string())),
        Ok(providers) if providers.is_empty() => {
            (providers, Some("libfabric offers none; see `evfab doctor`".into()))
        }
        Ok(providers) => (providers, None),
    };
    let real = providers.into_iter().map(Backend::Fabric);
    Ok((std::iter::once(Backend::Sim(Profile::default())).chain(real).collect(), missing))
}

pub(super) fn run(plan: &Plan<'_>) -> Result<Report, Failure> {
    let mut report = Report::begin();
    let (backends, missing) = choose(plan.backend)?;
    for chosen in &backends {
        if let Backend::Fabric(provider) = chosen {
            plan.backend.fabric_options(Some(provider))?.open()?;
        }
    }
    for chosen in &backends {
        let mut harness = plan.tune(match chosen {
            Backend::Sim(profile) => simulated(*profile, plan.args.seed),
            Backend::Fabric(provider) => on_provider(plan.backend, provider),
        });
        let mut run = harness.begin().map_err(Failure::run)?;
        let progress = Progress::new(&run.description, "cases", plan.cases.len());
        for case in &plan.cases {
            progress.begin(case.name());
            let mut result = harness.run(case);
            if result.status == Status::Failed {
                progress.note(format_args!("{}: {} failed", run.backend, result.name));
                result.rerun = Some(super::rerun::here(plan, chosen, case));
            }
            run.record(result);
            progress.advance();
        }
        report.runs.push(SuiteRun { run, ranks: None, unfinished: None });
    }
    match missing.map(|why| format!("no real provider was tested: {why}")) {
        Some(missing) if plan.args.strict => report.problems.push(missing),
        Some(missing) => {
            output::note(&missing);
            report.warnings.push(missing);
        }
        None => {}
    }
    let is_real = |backend: &Backend| matches!(backend, Backend::Fabric(_));
    report.hosts.push(Host::alone(backends.iter().any(is_real).then_some(plan.backend)));
    Ok(report.conclude())
}
