//! The suite with both sides on this host.

use evfab_api::TransportOptions;
use evfab_cluster::{Failure, Host, Software, stderr};
use evfab_conformance::across_hosts::Observer;
use evfab_conformance::report::Report;
use evfab_conformance::{Harness, Role, Status, Subject};
use evfab_sim::{Profile, Simulation};

use super::Plan;
use crate::backend::{Backend, BackendArgs};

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
    Harness::processes(move || backend.child_for(&provider, "conformance-side"))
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
        let harness = match chosen {
            Backend::Sim(profile) => simulated(*profile, plan.args.seed),
            Backend::Fabric(provider) => on_provider(plan.backend, provider),
        };
        let mut harness = harness.strict(plan.args.strict).patience(plan.args.patience.into());
        let mut run = harness.begin().map_err(Failure::run)?;
        plan.begin(&run.description, "cases", plan.cases.len());
        for case in &plan.cases {
            let mut result = harness.run(case);
            if result.status == Status::Failed {
                plan.note(&format!("{}: {} failed", run.backend, result.name));
                let command = plan.rerun(&chosen.to_string(), Some(case));
                result.rerun = Some(match (chosen, plan.args.seed) {
                    (Backend::Sim(_), seed @ 1..) => format!("{command} --seed {seed}"),
                    _ => command,
                });
            }
            run.record(result);
            plan.advance();
        }
        plan.progress.clear();
        report.runs.push(run.into());
    }
    match missing.map(|why| format!("no real provider was tested: {why}")) {
        Some(missing) if plan.args.strict => report.problems.push(missing),
        Some(missing) => {
            stderr::note(&missing);
            report.warnings.push(missing);
        }
        None => {}
    }
    let is_real = |backend: &Backend| matches!(backend, Backend::Fabric(_));
    let software =
        if backends.iter().any(is_real) { plan.backend.software() } else { Software::here() };
    report.hosts.push(Host::here(plan.backend, software));
    Ok(report.conclude())
}
