//! Writing, reading and replaying runs whose files are whole.

use std::fs;
use std::path::{Path, PathBuf};

use evfab_api::prelude::*;
use evfab_event_builder::{Config, FragmentHeader, Integrity, Packer, Sink, Source, Supply, Tee};
use evfab_experiment::files::{Reader, Recording, Writer};
use evfab_sim::SimTransport;
use tempfile::{TempDir, tempdir};

use crate::assert_has;
use crate::detector::{self, Event, Outcome, RUN, events_of, simulate};

pub fn writer(folder: &Path, config: &Config, rank: usize) -> Writer {
    Writer::new(folder, config, rank).unwrap().lockstep()
}

pub fn record(ids: u64, builders: usize, file_size: u64) -> TempDir {
    let folder = tempdir().unwrap();
    let sink = |config: &Config, rank| {
        Box::new(writer(folder.path(), config, rank).file_size(file_size).notes("HV on")) as _
    };
    let outcome = simulate(detector::config(builders), |rank, _| detector::source(rank, ids), sink);
    assert!(outcome.errors.is_empty() && outcome.account.lost == 0, "{}", outcome.account);
    folder
}

pub fn paths(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

fn stored(folder: impl AsRef<Path>) -> Vec<Event> {
    Recording::open(folder).unwrap().blocks().flat_map(|block| events_of(&block.unwrap())).collect()
}

pub fn replay(from: &Path, to: &Path, builders: usize) -> Outcome {
    let recording = Recording::open(from).unwrap();
    let config =
        recording.settings().unwrap().apply_to(detector::plain_config(detector::SOURCES, builders));
    simulate(
        config,
        |rank, _| Box::new(recording.replay(rank).unwrap().lockstep()),
        |config, rank| Box::new(writer(to, config, rank)),
    )
}

#[test]
fn every_event_is_read_back_in_order_from_files_within_their_size() {
    let folder = record(503, 2, 4000);
    assert_eq!(stored(&folder), detector::events(503));
    let paths = paths(&folder);
    assert!(paths.len() > 8 && paths.iter().all(|path| fs::metadata(path).unwrap().len() <= 4000));
    let header = Reader::open(&paths[1]).unwrap().header().unwrap().clone();
    assert_eq!(
        (header.run_number, header.builder, header.file_number, &*header.notes),
        (RUN, 3, 1, "HV on")
    );
    assert!(
        paths[1].ends_with("run000041-builder003-0001.evfab") && header.settings.sources[2].sparse
    );

    let inspection = Recording::open(&folder).unwrap().inspect();
    let incomplete =
        detector::events(503).iter().filter(|event| event.1 == Integrity::Incomplete).count();
    assert_eq!((inspection.totals.events, inspection.totals.incomplete), (431, incomplete as u64));
    assert!(inspection.is_sound() && inspection.absent_builders.is_empty());
}

#[test]
fn a_replay_through_other_builders_has_the_same_events_and_digest_and_repeats_exactly() {
    let (from, to) = (record(503, 2, 4000), [(); 3].map(|()| tempdir().unwrap()));
    let outcomes = [(&to[0], 1), (&to[1], 3), (&to[2], 3)]
        .map(|(to, builders)| replay(from.path(), to.path(), builders));
    let digest = |folder: &TempDir| Recording::open(folder).unwrap().inspect().totals.digest;
    assert!(
        outcomes
            .iter()
            .all(|outcome| outcome.errors.is_empty() && outcome.account.losses.total() == 0)
    );
    assert!(to.iter().all(|to| stored(to) == detector::events(503) && digest(to) == digest(&from)));
    assert_eq!(outcomes[1].trace, outcomes[2].trace);
    assert_ne!(digest(&record(502, 2, 4000)), digest(&from));
}

#[test]
fn the_digest_depends_on_each_id_source_and_byte() {
    let digest = |fragments: [(u64, usize, &[u8]); 2]| {
        let mut digest = evfab_experiment::Digest::default();
        fragments.into_iter().for_each(|(id, source, payload)| {
            digest.add(id, evfab_event_builder::Fragment::new(source, payload))
        });
        digest.to_string()
    };
    let usual = digest([(1, 0, b"a"), (2, 1, b"b")]);
    assert_eq!(usual, digest([(2, 1, b"b"), (1, 0, b"a")]));
    for other in [
        [(1, 0, &b"b"[..]), (2, 1, b"a")],
        [(2, 0, b"a"), (1, 1, b"b")],
        [(1, 1, b"a"), (2, 0, b"b")],
    ] {
        assert_ne!(usual, digest(other));
    }
}

#[test]
fn a_run_that_exists_is_left_as_it_is_and_a_resumed_one_gets_further_files() {
    let folder = record(30, 1, 1 << 20);
    let before = fs::read(&paths(&folder)[0]).unwrap();
    let again = |resumes| {
        let sink = |config: &Config, rank| {
            Box::new(writer(folder.path(), config, rank).resume(resumes)) as _
        };
        simulate(detector::config(1), |rank, _| detector::source(rank, 30), sink)
    };
    let refused = again(false);
    assert_has(&refused.errors[0], "run 41 exists already");
    assert_eq!((refused.account.built, paths(&folder).len()), (0, 1));

    assert!(again(true).errors.is_empty());
    assert_eq!(fs::read(&paths(&folder)[0]).unwrap(), before);
    let inspection = Recording::open(&folder).unwrap().inspect();
    assert_eq!(
        (inspection.totals.events, inspection.duplicates, inspection.is_sound()),
        (52, 26, false)
    );
}

#[test]
fn a_missing_file_is_damage_and_a_missing_builder_is_named() {
    let folder = record(503, 2, 4000);
    let (ours, theirs): (Vec<_>, _) =
        paths(&folder).into_iter().partition(|path| path.to_string_lossy().contains("builder003"));
    [&ours[1], ours.last().unwrap()]
        .into_iter()
        .chain(&theirs)
        .for_each(|path| fs::remove_file(path).unwrap());
    let inspection = Recording::open(&folder).unwrap().inspect();
    assert_eq!((inspection.damaged_places, &inspection.absent_builders[..]), (2, &[4][..]));
    assert_has(&inspection.damage[0], "before this one is missing");
    assert_has(&inspection.damage[1], "after this one is missing");
    assert!(Recording::open(&ours[2]).unwrap().inspect().is_sound());
}

/// Five fragments, of which the one of id 2 has a wrong checksum.
pub fn damaging_source(_: usize, transport: &SimTransport) -> Box<dyn Source> {
    let mut buffer = transport.pool(1, 1024).unwrap().take();
    Box::new(move |packer: &mut Packer| {
        let Some(mut buffer) = buffer.take() else { return Supply::End };
        let bytes = (0..5).flat_map(|id| {
            [&FragmentHeader::new(id, 0, &[id as u8], id != 2).to_bytes()[..], &[id as u8]].concat()
        });
        buffer.set_len(5 * 25);
        buffer.copy_from_slice(&bytes.collect::<Vec<_>>());
        packer.attach_at(0..5, 5, buffer).unwrap();
        Supply::More
    })
}

pub fn events_with_damage() -> Vec<Event> {
    let event = |id| match id {
        2 => (id, Integrity::Corrupt, vec![], vec![0]),
        _ => (id, Integrity::Whole, vec![(0, vec![id as u8])], vec![]),
    };
    (0..5).map(event).collect()
}

#[test]
fn a_corrupt_event_is_stored_as_such_and_both_sinks_of_a_tee_get_it() {
    let folders = [tempdir().unwrap(), tempdir().unwrap()];
    let sink = |config: &Config, rank| {
        Box::new(Tee(
            writer(folders[0].path(), config, rank),
            writer(folders[1].path(), config, rank),
        )) as Box<dyn Sink>
    };
    let outcome = simulate(detector::plain_config(1, 1).checksums(true), damaging_source, sink);
    assert_eq!((outcome.account.built, outcome.account.corrupt), (4, 1));
    assert!(folders.iter().all(|folder| stored(folder) == events_with_damage()));
}

/// The file is frozen, so that every later release reads version 1.
#[test]
fn a_stored_file_of_version_1_still_reads() {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/files/run000041-builder003-0000.evfab");
    assert_eq!(stored(&path), detector::events(30));
    assert_eq!(
        Recording::open(&path).unwrap().inspect().totals.digest.to_string(),
        "737a062db63274a8"
    );
}
