//! One description from a run's file, LSEB's file, the options, and the files that it replays.

use std::collections::BTreeSet;
use std::path::Path;

use evfab_cluster::Failure;
use evfab_event_builder::lseb::LsebConfig;
use evfab_event_builder::{Assignment, Role};
use evfab_experiment::description::{Description, NodeDescription};
use evfab_experiment::files::{Recording, RunSettings};

use super::Args;
use super::args::Assign;
use crate::failure;

const MOST_NODES: usize = 1 << 16;

/// Each option that was given replaces the key of the same name.
macro_rules! overlay {
    ($run:expr, $options:expr, $($key:ident),+) => {
        $($run.$key = $options.$key.clone().or($run.$key.take());)+
    };
}

/// Without a file, it has no keys.
pub(crate) fn read_description(file: Option<&Path>) -> Result<Description, Failure> {
    Ok(file.map(Description::read).transpose().map_err(failure::usage)?.unwrap_or_default())
}

pub(super) fn description(args: &Args, lseb: Option<&LsebConfig>) -> Result<Description, Failure> {
    let mut run = read_description(args.run.as_deref())?;
    if let Some(LsebConfig { mean, std_dev, frequency, config, .. }) = lseb {
        (run.size, run.std_dev, run.rate) = (Some(*mean), Some(*std_dev), Some(*frequency));
        (run.max_fragment, run.block_events) =
            (Some(config.max_fragment_size), Some(config.block_events));
        run.credits = Some(config.credits);
    }
    apply_options(&mut run, args);
    apply_counts(&mut run, args);
    if let Some(recording) = recording(&run)? {
        run.input_run = recording.runs().first().copied();
        apply_recorded(
            &mut run,
            recording
                .settings()
                .map_err(|error| Failure::Usage(format!("{error}; see --input-run")))?,
        )?;
        if let absent @ [_, ..] = &recording.absent_builders()[..] {
            tracing::warn!(
                "the input has no file of the builders {absent:?}, so the replay lacks their events"
            );
        }
    }
    let needs = [
        (run.sources.is_some() && run.builders.is_none(), "--sources needs --builders"),
        (run.builders.is_some() && run.sources.is_none(), "--builders needs --sources"),
        (run.samples_only == Some(true) && run.publish.is_none(), "--samples-only needs --publish"),
        (args.data.linger.is_some() && run.metrics.is_none(), "--linger needs --metrics"),
        (args.data.input_run.is_some() && run.input.is_none(), "--input-run needs --input"),
        (args.data.ring_size.is_some() && run.producers.is_none(), "--ring-size needs --producers"),
        (args.data.file_size.is_some() && !run.writes_files(), "--file-size needs --output"),
    ];
    needs
        .into_iter()
        .find(|(is_lacking, _)| *is_lacking)
        .map_or(Ok(run), |(_, problem)| Err(Failure::usage(problem)))
}

fn apply_options(run: &mut Description, args: &Args) {
    let Args { workload, data, failures, .. } = args;
    if args.seconds.is_some() || args.events.is_some() {
        (run.seconds, run.events) = (args.seconds, args.events);
    }
    if data.input.is_some() || data.producers.is_some() || workload.in_place {
        (run.input, run.producers, run.in_place) =
            (data.input.clone(), data.producers.clone(), Some(workload.in_place));
    }
    if data.output.is_some() {
        run.node.iter_mut().for_each(|node| node.output = None);
    }
    if !workload.sink_rate.is_empty() {
        run.sink_rate = workload.sink_rate.clone();
    }
    overlay!(run, args, run_number, first_id, fail_on_loss, seed);
    overlay!(run, args.cluster, run_id);
    overlay!(
        run,
        workload,
        size,
        std_dev,
        max_fragment,
        block_events,
        block_span,
        credits,
        rate,
        flush_after,
        checksums,
        busy_poll
    );
    overlay!(run, data, output, file_size, notes, input_run, publish, samples_only, ring_size);
    overlay!(run, failures, quorum_timeout, sink_timeout, quorum, restart_after);
    run.peer_timeout = failures.liveness.or(run.peer_timeout);
    run.source_timeout = failures.deadline.or(run.source_timeout);
    run.metrics = data.metrics.as_ref().map(ToString::to_string).or(run.metrics.take());
    run.local_shortcut = workload.no_local_shortcut.then_some(false).or(run.local_shortcut);
    run.assign = match args.assign {
        Some(Assign::Load) => Some(Assignment::ByLoad),
        Some(Assign::Fixed) => Some(Assignment::Fixed),
        None => args.cluster.lseb.then_some(Assignment::Fixed).or(run.assign),
    };
    args.placement.apply_to(run);
}

/// With other counts than the file's, the nodes that remain keep what still has a meaning.
fn apply_counts(run: &mut Description, args: &Args) {
    let [nodes, sources, builders] =
        [args.nodes, args.sources, args.builders].map(|count| Some(count? as usize));
    if nodes.is_some() {
        (run.nodes, run.sources, run.builders) = (nodes, None, None);
    } else if sources.is_some() || builders.is_some() {
        let listed = |role| {
            Some((0..run.node.len()).filter(|rank| run.role(*rank) == role).count())
                .filter(|count| *count > 0)
        };
        let counts = (
            sources.or(run.sources).or(listed(Role::Source)),
            builders.or(run.builders).or(listed(Role::Builder)),
        );
        (run.nodes, (run.sources, run.builders)) = (None, counts);
    } else {
        return;
    }
    let (count, sources) = (run.node_count().unwrap_or(0), run.sources.unwrap_or(usize::MAX));
    let keeps_addresses = nodes.is_none() && count == run.node.len();
    run.node.truncate(count);
    for (rank, node) in run.node.iter_mut().enumerate() {
        (node.role, node.address) = (None, node.address.take().filter(|_| keeps_addresses));
        if rank >= sources {
            (node.size, node.max_fragment, node.sparse) = (None, None, None);
        }
    }
}

fn node_at(run: &mut Description, rank: usize) -> &mut NodeDescription {
    run.node.resize(run.node.len().max(rank + 1), NodeDescription::default());
    &mut run.node[rank]
}

pub(super) fn source_sizes(
    run: &mut Description,
    args: &Args,
    nodes: usize,
) -> Result<(), Failure> {
    let mut seen = BTreeSet::new();
    for &(rank, size) in &args.workload.source_size {
        if rank >= nodes {
            return Err(Failure::Usage(format!(
                "rank {rank} has a size of its own, and no source has that rank"
            )));
        } else if !seen.insert(rank) {
            return Err(Failure::usage("--source-size names a rank twice"));
        }
        let node = node_at(run, rank);
        (node.size, node.max_fragment) = (Some(size), None);
    }
    Ok(())
}

/// The files that the run replays, if any.
pub(super) fn recording(run: &Description) -> Result<Option<Recording>, Failure> {
    let open = |path| run.input_run.into_iter().try_fold(Recording::open(path)?, Recording::of_run);
    run.input.as_ref().map(open).transpose().map_err(failure::usage)
}

/// The sources and their sizes are the recorded ones. The rest is recorded only as a default.
fn apply_recorded(run: &mut Description, recorded: &RunSettings) -> Result<(), Failure> {
    let ranks: Vec<_> = recorded.sources.iter().map(|source| source.rank).collect();
    let count =
        ranks.iter().chain(&recorded.builders).max().map_or(0, |rank| rank.saturating_add(1));
    if count > MOST_NODES {
        return Err(Failure::Usage(format!(
            "the input names {count} ranks, and a run has at most {MOST_NODES}"
        )));
    }
    if run.sources.is_some() || run.builders.is_some() {
        run.sources.get_or_insert(ranks.len());
        run.builders.get_or_insert(recorded.builders.len());
    } else if run.node_count().is_none() {
        (0..count).for_each(|rank| node_at(run, rank).role = Some(Role::Builder));
        ranks.iter().for_each(|rank| run.node[*rank].role = Some(Role::Source));
        let both = recorded.builders.iter().filter(|rank| ranks.binary_search(rank).is_ok());
        both.for_each(|rank| run.node[*rank].role = Some(Role::Both));
    }
    let nodes = run.node_count().unwrap_or(0);
    let sources: Vec<_> = (0..nodes).filter(|rank| run.role(*rank).is_source()).collect();
    if sources != ranks {
        return Err(Failure::Usage(format!(
            "the input has {} sources and this run {}, and they must have the same ranks; give only --builders, or no counts",
            ranks.len(),
            sources.len()
        )));
    }
    run.first_id.get_or_insert(recorded.first_id);
    run.block_events.get_or_insert(recorded.block_events);
    run.checksums.get_or_insert(recorded.checksums);
    run.block_span = run.block_span.or(recorded.block_span);
    run.max_fragment = recorded.sources.iter().map(|source| source.max_fragment_size).min();
    for source in &recorded.sources {
        let node = node_at(run, source.rank);
        (node.size, node.max_fragment) = (None, Some(source.max_fragment_size));
        node.sparse.get_or_insert(source.sparse);
    }
    Ok(())
}
