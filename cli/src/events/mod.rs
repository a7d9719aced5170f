//! `evfab events`: the event builder.

mod across;
mod args;
mod child;
mod merge;
#[cfg(feature = "metrics")]
mod metrics;
mod one_node;
mod place;
mod preflight;
mod processes;
mod running_node;
mod settings;
mod simulated;
mod sink;
mod source;
mod view;

use evfab_cluster::{Failure, stderr};
use evfab_event_builder::lseb::LsebConfig;
use evfab_experiment::description::Description;

pub(crate) use self::args::Args;
pub(crate) use self::merge::read_description;
use self::place::Place;
pub(crate) use self::place::rank_of_this_host;
use self::settings::Settings;
use self::simulated::World;
use self::view::Summary;
use crate::backend::BackendArgs;
use crate::output::Output;
use crate::{failure, placement};

const START_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);

/// A run that has started ends with a summary, even if it failed.
struct Outcome {
    summary: Summary,
    failure: Option<Failure>,
}

impl Outcome {
    /// Bad usage has no summary.
    fn judge(self, run: &Description) -> Result<(Summary, Result<(), Failure>), Failure> {
        let summary = &self.summary;
        let verdict = match (self.failure, summary.events_corrupt) {
            (Some(usage @ Failure::Usage(_)), _) => return Err(usage),
            (Some(failure), _) => Err(failure),
            (None, 0) if summary.has_lost_all() => {
                Err(Failure::run("the run built nothing, and lost all that it read"))
            }
            (None, 0)
                if (run.writes_files() || run.publish.is_some())
                    && summary.has_refused_blocks() =>
            {
                Err(Failure::run(
                    "a builder left the run, as its disk or its workers took nothing for --sink-timeout",
                ))
            }
            (None, 0) if run.fail_on_loss == Some(true) && !summary.is_lossless() => {
                Err(Failure::run("not every event was built whole"))
            }
            (None, 0) => Ok(()),
            (None, corrupt) => Err(Failure::Run(format!("{corrupt} events were corrupt"))),
        };
        Ok((self.summary, verdict))
    }
}

/// What this build has no code for.
#[cfg(not(feature = "metrics"))]
mod metrics {
    pub(super) struct Served;

    impl Served {
        pub(super) fn start(
            settings: &mut super::Settings,
            _: &super::Place,
        ) -> Result<Self, super::Failure> {
            let refusal =
                || super::Failure::usage("this evfab was built without the feature metrics");
            settings.run.metrics.as_ref().map_or(Ok(Self), |_| Err(refusal()))
        }

        pub(super) fn linger(self, _: Option<std::time::Duration>) {}
    }
}

pub(crate) fn run(args: &Args, backend: &BackendArgs, output: Output) -> Result<(), Failure> {
    if let Some(address) = &args.child_at {
        return child::run(address, backend);
    }
    let lseb =
        args.config.as_deref().map(LsebConfig::read).transpose().map_err(failure::of_node)?;
    let run = merge::description(args, lseb.as_ref())?;
    let backend = &args
        .run
        .iter()
        .try_fold(backend.clone(), |backend, file| backend.or_described(&run, file))?;
    let listed = place::listed_addresses(args, lseb.as_ref(), &run);
    let (place, nodes) = Place::find(args, lseb.as_ref(), &run, backend.single()?)?;
    let mut settings = Settings::new(run, args, nodes)?;
    preflight::all(&settings, &place, args, backend)?;
    if args.check {
        if let Place::Simulator(profile) = place {
            World::new(&mut settings, profile, args)?;
        }
        let endpoints = lseb.iter().flat_map(|file| file.names.iter().zip(&file.config.addresses));
        let endpoints: String =
            endpoints.map(|(name, address)| format!("\n  {name:?} at {address}")).collect();
        return output.result(&settings.to_json(&listed), format_args!("{settings}{endpoints}"));
    }
    let metrics = metrics::Served::start(&mut settings, &place)?;
    let result = start(settings, place, args, backend, output);
    if !matches!(result, Err(Failure::Usage(_))) {
        metrics.linger(args.data.linger);
    }
    result
}

fn start(
    mut settings: Settings,
    place: Place,
    args: &Args,
    backend: &BackendArgs,
    output: Output,
) -> Result<(), Failure> {
    let (start_timeout, run) =
        (args.ranks.start_timeout.unwrap_or(START_TIMEOUT), settings.run.clone());
    let outcome = match place {
        Place::Ranks(membership) => {
            let backend = backend.or_device(settings.run.device(membership.rank));
            return across::run(&membership, settings, start_timeout, &backend, output);
        }
        Place::Simulator(profile) => {
            let world = World::new(&mut settings, profile, args)?;
            stderr::note(&settings);
            simulated::run(settings, world)
        }
        Place::Processes => {
            let info = preflight::node(|rank| settings.open(backend, rank), &settings, false)?;
            stderr::note(&settings);
            processes::run(settings, backend, info, start_timeout)
        }
        Place::OneNode { rank, addresses } => {
            let transport =
                settings.open_placed(backend, rank, placement::resolve(&addresses[rank]))?;
            one_node::run(transport, &settings, addresses, rank, args.cluster.lseb)
        }
    };
    let (summary, verdict) = outcome?.judge(&run)?;
    output.result(&summary, &summary).and(verdict)
}
