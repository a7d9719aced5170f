//! `evfab conformance`

use std::fmt::Write;

use evfab_api::TransportOptions;
use evfab_conformance::{Case, CaseResult, Harness, Report, Role, Run, Status, Subject, cases};
use evfab_sim::{Profile, Simulation};
use indicatif::{ProgressBar, ProgressStyle};

use crate::backend::{Backend, BackendArgs};
use crate::failure::Failure;
use crate::output::{self, Output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only the cases whose names contain this
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// Fail on a missing backend, and on a skip that is not a provider's known gap
    #[arg(long)]
    strict: bool,
    /// List the cases and run none
    #[arg(long)]
    list: bool,
    /// Multiply every deadline, for slow or emulated hosts
    #[arg(long, value_name = "FACTOR", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1000))]
    patience: u16,
    /// The simulator's seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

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
        command.arg("conformance-side");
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
    for named in &backend.backends {
        if let Backend::Fabric(provider) = named {
            backend.fabric_options(Some(provider))?.open()?;
        }
    }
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

fn run_on(mut harness: Harness, selected: &[&'static Case]) -> Result<Run, Failure> {
    let mut run = harness.begin().map_err(Failure::run)?;
    let style =
        ProgressStyle::with_template("{prefix} {pos}/{len} {wide_msg}").map_err(Failure::run)?;
    let progress = ProgressBar::new(selected.len() as u64)
        .with_style(style)
        .with_prefix(run.description.clone());
    for case in selected {
        progress.set_message(case.name());
        let result = harness.run(case);
        if result.status == Status::Failed {
            progress
                .suspend(|| output::note(format_args!("{}: {} failed", run.backend, result.name)));
        }
        run.record(result);
        progress.inc(1);
    }
    progress.finish_and_clear();
    Ok(run)
}

fn summary(runs: &[Run]) -> String {
    let mut text = String::new();
    for Run { backend, description, passed, failed, skipped, cases, .. } in runs {
        let _ =
            writeln!(text, "{description}: {passed} passed, {failed} failed, {skipped} skipped");
        for CaseResult { name, line, status, reason, .. } in cases {
            let reason = reason.as_deref().unwrap_or("");
            let _ = match status {
                Status::Skipped => writeln!(text, "  skipped {name}\n    {reason}"),
                Status::Failed => writeln!(
                    text,
                    "  FAILED {name} (contract line {line})\n    {reason}\n    \
                     rerun: evfab conformance --backend {backend} --filter {name}"
                ),
                _ => Ok(()),
            };
        }
    }
    text.trim_end().into()
}

pub(crate) fn run(args: &Args, backend: &BackendArgs, output: Output) -> Result<(), Failure> {
    let filter = args.filter.as_deref().unwrap_or("");
    let selected: Vec<_> = cases().iter().filter(|case| case.name().contains(filter)).collect();
    if selected.is_empty() {
        return Err(Failure::usage(format_args!(
            "no case has {filter:?} in its name; --list shows them"
        )));
    }
    if args.list {
        let lines: Vec<_> =
            selected.iter().map(|case| format!("{:>2} {}", case.line(), case.name())).collect();
        let names: Vec<_> = selected.iter().map(|case| case.name()).collect();
        return output.result(&serde_json::json!({ "cases": names }), lines.join("\n"));
    }

    let (backends, missing) = choose(backend)?;
    let runs = backends.iter().map(|chosen| {
        let harness = match chosen {
            Backend::Sim(profile) => simulated(*profile, args.seed),
            Backend::Fabric(provider) => on_provider(backend, provider),
        };
        run_on(harness.strict(args.strict).patience(args.patience.into()), &selected)
    });
    let report = Report::new(runs.collect::<Result<_, _>>()?);
    output.result(&report, summary(&report.runs))?;

    let failed: usize = report.runs.iter().map(|run| run.failed).sum();
    match missing.map(|why| format!("no real provider was tested: {why}")) {
        Some(missing) if args.strict => return Err(Failure::Run(missing)),
        missing => missing.into_iter().for_each(output::note),
    }
    if failed > 0 {
        Err(Failure::run(format_args!("{failed} of the cases failed")))
    } else {
        Ok(())
    }
}
