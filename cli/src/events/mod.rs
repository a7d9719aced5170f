//! `evfab events`: the event builder with generated fragments.

mod across;
mod args;
mod child;
mod one_node;
mod preflight;
mod processes;
mod running_node;
mod settings;
mod simulated;
mod sink;
mod source;
mod view;

use evfab_api::Address;
use evfab_cluster::{Failure, Launch, Membership, stderr};
use evfab_event_builder::lseb::LsebConfig;
use evfab_sim::Profile;

pub(crate) use self::args::Args;
use self::settings::{Settings, failure};
use self::simulated::World;
use self::view::Summary;
use crate::backend::{Backend, BackendArgs};
use crate::output::Output;

const MOST_PROCESSES: usize = 256;
const START_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);

/// Where the nodes run.
enum Place {
    Simulator(Option<Profile>),
    Processes,
    OneNode { rank: usize, addresses: Vec<Address> },
    Ranks(Box<Membership>),
}

/// A run that has started ends with a summary, even if it failed.
struct Outcome {
    summary: Summary,
    failure: Option<Failure>,
}

impl Outcome {
    /// Bad usage has no summary.
    fn judge(self, fails_on_loss: bool) -> Result<(Summary, Result<(), Failure>), Failure> {
        let summary = &self.summary;
        let verdict = match (self.failure, summary.events_corrupt) {
            (Some(usage @ Failure::Usage(_)), _) => return Err(usage),
            (Some(failure), _) => Err(failure),
            (None, 0) if summary.has_lost_all() => {
                Err(Failure::run("the run built nothing, and lost all that it read"))
            }
            (None, 0) if fails_on_loss && !summary.is_lossless() => {
                Err(Failure::run("not every event was built whole"))
            }
            (None, 0) => Ok(()),
            (None, corrupt) => Err(Failure::Run(format!("{corrupt} events were corrupt"))),
        };
        Ok((self.summary, verdict))
    }
}

fn listed_addresses<'a>(args: &'a Args, file: Option<&'a LsebConfig>) -> &'a [Address] {
    match file {
        Some(file) if args.cluster.addresses.is_empty() => &file.config.addresses,
        _ => &args.cluster.addresses,
    }
}

/// The place, and the number of nodes in the run.
fn place(
    args: &Args,
    file: Option<&LsebConfig>,
    backend: Option<&Backend>,
) -> Result<(Place, usize), Failure> {
    let listed = listed_addresses(args, file);
    let nodes = args.nodes.map(|nodes| nodes as usize);
    let with_roles = args.nodes_with_roles();
    let simulated =
        nodes.or(with_roles).or(Some(listed.len()).filter(|nodes| *nodes > 0)).unwrap_or(4);
    // Under a launcher, a file's ENDPOINTS stay in force.
    let is_by_hand = args.pair.is_given() || args.ranks.ranks.is_some();
    let has_launcher = !matches!(Launch::of_this_process(), Ok(None));
    let is_launched = !is_by_hand && nodes.is_none() && !args.ranks.alone && has_launcher;
    let names_one = args.names_one_node() || is_launched && !listed.is_empty();
    if !names_one
        && nodes.is_none()
        && let Some(membership) = args.ranks.membership(&args.pair)?
    {
        let ranks = membership.ranks;
        return Ok((Place::Ranks(Box::new(membership)), ranks));
    }
    Ok(match backend {
        Some(Backend::Sim(_)) if names_one => {
            return Err(Failure::usage(
                "the simulator runs all nodes; one node alone needs a real --backend",
            ));
        }
        Some(Backend::Sim(profile)) => (Place::Simulator(Some(*profile)), simulated),
        None if !names_one => (Place::Simulator(None), simulated),
        _ if !names_one && (nodes.is_some() || listed.is_empty()) => {
            let nodes = nodes.or(with_roles);
            if nodes > Some(MOST_PROCESSES) {
                return Err(Failure::Usage(format!(
                    "at most {MOST_PROCESSES} processes start on one host"
                )));
            }
            (Place::Processes, nodes.unwrap_or(2))
        }
        _ => {
            let rank = one_node::find_rank(args, file, listed.len())?;
            (Place::OneNode { rank, addresses: listed.to_vec() }, listed.len())
        }
    })
}

pub(crate) fn run(args: &Args, backend: &BackendArgs, output: Output) -> Result<(), Failure> {
    if let Some(address) = &args.child_at {
        return child::run(address, backend);
    }
    let file = args.config.as_deref().map(LsebConfig::read).transpose().map_err(failure)?;
    let (place, nodes) = place(args, file.as_ref(), backend.single()?)?;
    if args.failures.plan.is_some() && !matches!(place, Place::Simulator(_)) {
        return Err(Failure::usage("--plan is for the simulator"));
    }
    if args.failures.restart_after.is_some() && !matches!(place, Place::Processes) {
        return Err(Failure::usage(
            "--restart-after is for nodes that start here, on a real backend",
        ));
    }
    let mut settings = Settings::new(args, file.as_ref(), nodes)?;
    settings.check_memory(match &place {
        Place::OneNode { rank, .. } => *rank..rank + 1,
        Place::Ranks(membership) => membership.rank..membership.rank + 1,
        Place::Simulator(_) | Place::Processes => 0..nodes,
    })?;
    let open = |settings: &Settings| backend.open_tuned(|it| settings.fabric_options(it));
    let (speaks_lseb, start_timeout) =
        (args.cluster.lseb, args.ranks.start_timeout.unwrap_or(START_TIMEOUT));
    let show = |settings: &Settings| {
        let endpoints = file.iter().flat_map(|file| file.names.iter().zip(&file.config.addresses));
        let endpoints: String =
            endpoints.map(|(name, address)| format!("\n  {name:?} at {address}")).collect();
        let addresses = listed_addresses(args, file.as_ref());
        output.result(&settings.to_json(addresses), format_args!("{settings}{endpoints}"))
    };
    let outcome = match place {
        Place::Ranks(membership) if args.check => {
            backend.job("events")?;
            preflight::journals(&settings, membership.rank..=membership.rank)?;
            return preflight::node(|| open(&settings), &settings, false)
                .and_then(|_| show(&settings));
        }
        Place::Ranks(membership) => {
            return across::run(&membership, settings, start_timeout, backend, output);
        }
        Place::Simulator(profile) => {
            preflight::journals(&settings, 0..nodes)?;
            let world = World::new(&mut settings, profile, args)?;
            if args.check {
                return show(&settings);
            }
            stderr::note(&settings);
            simulated::run(settings, world)
        }
        Place::Processes => {
            preflight::journals(&settings, 0..nodes)?;
            let info = preflight::node(|| open(&settings), &settings, false)?;
            if args.check {
                return show(&settings);
            }
            stderr::note(&settings);
            processes::run(settings, backend, info, start_timeout, args.failures.restart_after)
        }
        Place::OneNode { rank, addresses } => {
            preflight::addresses(&addresses, rank, speaks_lseb)?;
            preflight::journals(&settings, rank..=rank)?;
            if args.check {
                return preflight::node(|| open(&settings), &settings, speaks_lseb)
                    .and_then(|_| show(&settings));
            }
            one_node::run(open(&settings)?, &settings, addresses, rank, speaks_lseb)
        }
    };
    let (summary, verdict) = outcome?.judge(args.fail_on_loss)?;
    output.result(&summary, &summary).and(verdict)
}
