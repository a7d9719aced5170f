//! Files that were cut, changed or made up.

use std::fs;
use std::ops::Range;
use std::path::Path;

use evfab_experiment::files::{Damage, Reader, Recording};
use evfab_test_support::CountingAllocator;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{RngSeed, TestRunner};
use tempfile::tempdir;

use crate::assert_has;
use crate::detector::{self, Event, events_of};
use crate::files::{paths, record, replay};

/// One small file, with the place of each block as the manual describes it.
struct Sample {
    folder: tempfile::TempDir,
    bytes: Vec<u8>,
    blocks: Vec<(Range<usize>, Vec<Event>)>,
}

fn word(bytes: &[u8], at: usize, len: usize) -> usize {
    bytes[at..at + len].iter().rev().fold(0, |word, byte| word << 8 | usize::from(*byte))
}

impl Sample {
    fn new() -> Self {
        let folder = record(47, 1, 1 << 20);
        let bytes = fs::read(&paths(&folder)[0]).unwrap();
        let (mut at, mut blocks) = (20 + word(&bytes, 16, 4), Vec::new());
        while bytes[at..].starts_with(b"EVBK") {
            let (len, ids) = (
                word(&bytes, at + 24, 8),
                word(&bytes, at + 40, 8) as u64..word(&bytes, at + 48, 8) as u64,
            );
            blocks.push((
                at..at + len,
                detector::events(47).into_iter().filter(|event| ids.contains(&event.0)).collect(),
            ));
            at += len;
        }
        assert!(blocks.len() >= 5 && at + 80 == bytes.len());
        Self { folder, bytes, blocks }
    }

    fn read(&self, bytes: &[u8]) -> (Vec<Event>, Vec<Damage>) {
        let path = self.folder.path().join("changed.evfab");
        // Truncating a file makes some file systems write it out.
        let _ = fs::remove_file(&path);
        fs::write(&path, bytes).unwrap();
        let (mut events, mut damage) = (Vec::new(), Vec::new());
        for item in Reader::open(path).unwrap() {
            item.map_or_else(|found| damage.push(found), |block| events.extend(events_of(&block)));
        }
        (events, damage)
    }

    fn events_where(&self, is_whole: impl Fn(&Range<usize>) -> bool) -> Vec<Event> {
        self.blocks
            .iter()
            .filter(|(place, _)| is_whole(place))
            .flat_map(|(_, events)| events.clone())
            .collect()
    }
}

#[test]
fn a_file_cut_at_any_length_gives_exactly_the_whole_blocks_and_says_so() {
    let sample = Sample::new();
    assert_eq!(sample.read(&sample.bytes), (detector::events(47), Vec::new()));
    for len in 0..sample.bytes.len() {
        let (events, damage) = sample.read(&sample.bytes[..len]);
        assert_eq!(events, sample.events_where(|place| place.end <= len), "{len}");
        let is_in_block =
            sample.blocks.iter().any(|(place, _)| place.start < len && len < place.end);
        assert!(damage.len() == 1 && (!is_in_block || damage[0].blocks == 1), "{len}: {damage:?}");
    }
}

#[test]
fn a_byte_that_is_changed_dropped_or_doubled_costs_its_own_block_alone() {
    let sample = Sample::new();
    for at in 0..sample.bytes.len() {
        let (before, byte, after) =
            (&sample.bytes[..at], sample.bytes[at], &sample.bytes[at + 1..]);
        let is_in_block = sample.blocks.iter().any(|(place, _)| place.contains(&at));
        let (events, damage) = sample.read(&[before, &[byte ^ 1 << (at % 8)], after].concat());
        assert_eq!(events, sample.events_where(|place| !place.contains(&at)), "{at}");
        assert!(damage.len() == 1 && (!is_in_block || damage[0].blocks == 1), "{at}: {damage:?}");
        for shifted in [[before, after].concat(), [before, &[byte, byte], after].concat()] {
            let (events, damage) = sample.read(&shifted);
            let others = sample.events_where(|place| !place.contains(&at));
            // At its edges the block itself can stay whole.
            assert!(events == others || events == detector::events(47), "{at}");
            assert!(!damage.is_empty(), "{at}");
        }
    }
}

#[test]
fn blocks_that_are_absent_repeated_or_another_files_are_not_taken_for_events() {
    let (sample, other) = (Sample::new(), Sample::new());
    let (bytes, second) = (&sample.bytes, sample.blocks[1].0.clone());
    let with = |middle: &[u8]| {
        sample.read(&[&bytes[..second.start], middle, &bytes[second.end..]].concat())
    };
    for middle in
        [&[][..], &other.bytes[second.clone()], &bytes[sample.blocks[0].0.clone()], &[0; 100_000]]
    {
        let (events, damage) = with(middle);
        assert_eq!(events, sample.events_where(|place| *place != second));
        assert_eq!(damage.iter().map(|damage| damage.blocks).collect::<Vec<_>>(), [1]);
    }
    assert_has(&sample.read(&bytes.repeat(2)).1[0], "follow the file's end");
}

/// Makes the checksums of the block at `at` right again, as far as its lengths allow.
fn reseal(bytes: &mut [u8], at: usize) {
    let mut store = |to: usize, parts: &[Range<usize>]| {
        let parts: Option<Vec<_>> = parts.iter().map(|part| bytes.get(part.clone())).collect();
        let checksum = parts.map_or(0, |parts| crc32fast::hash(&parts.concat()));
        bytes[to..to + 4].copy_from_slice(&checksum.to_le_bytes());
        [(72, 4), (76, 4), (88, 4), (104, 4), (120, 4)]
            .map(|(offset, len)| word(bytes, at + offset, len))
    };
    let [shares, corrupt, lens @ ..] = store(at + 4, &[]);
    let table = at + 80..at + 80 + 16 * shares + 8 * corrupt;
    let mut start = table.end;
    for (share, len) in lens.into_iter().enumerate().take(shares) {
        store(at + 92 + 16 * share, std::slice::from_ref(&(start..start + len)));
        start += len;
    }
    store(at + 12, &[table]);
    store(at + 4, &[at..at + 4, at + 8..at + 80]);
}

#[test]
fn made_up_lengths_with_right_checksums_are_refused_without_being_allocated() {
    let sample = Sample::new();
    let first = sample.blocks[0].0.clone();
    let mut unchanged = sample.bytes.clone();
    reseal(&mut unchanged, first.start);
    assert_eq!(unchanged, sample.bytes);

    let values = prop_oneof![
        any::<u32>(),
        0..64_u32,
        Just(u32::MAX),
        Just(1 << 30),
        Just(1 << 26),
        Just(1 << 16)
    ];
    let config = ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    let check = |edits: Vec<(Index, u32)>| {
        let mut bytes = sample.bytes.clone();
        for (place, value) in edits {
            // The header from its length on, the table, and the first fragment's header.
            let at = first.start + 24 + 4 * place.index(32);
            bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
        }
        reseal(&mut bytes, first.start);
        let before = CountingAllocator::so_far().bytes;
        let (events, damage) = sample.read(&bytes);
        prop_assert!(CountingAllocator::so_far().bytes - before < 1 << 20);
        prop_assert!(!damage.is_empty() || events.len() == detector::events(47).len());
        Ok(())
    };
    TestRunner::new(config)
        .run(&prop::collection::vec((any::<Index>(), values), 1..4), check)
        .unwrap();
}

#[test]
fn what_is_no_run_file_or_of_a_later_version_is_refused_by_name() {
    let (sample, folder) = (Sample::new(), tempdir().unwrap());
    let refusal = |path: &Path| Recording::open(path).unwrap_err();
    assert_has(refusal(folder.path()), "has no run files");
    assert_has(refusal(Path::new("/dev/zero")), "no regular file");
    let path = folder.path().join("notes.txt");
    fs::write(&path, "shift notes").unwrap();
    assert_has(refusal(&path), "is no run file");

    let (mut later, end) = (sample.bytes.clone(), sample.blocks[0].0.start);
    later[12] = 2;
    let checksum = crc32fast::hash(&later[12..end]);
    later[8..12].copy_from_slice(&checksum.to_le_bytes());
    fs::write(&path, later).unwrap();
    assert_has(refusal(&path), "version 2 of the format, and this evfab reads 1");
}

#[test]
fn a_replay_of_a_cut_file_builds_the_whole_blocks_and_then_fails() {
    let (sample, to) = (Sample::new(), tempdir().unwrap());
    let len = sample.blocks[3].0.end - 1;
    fs::write(&paths(&sample.folder)[0], &sample.bytes[..len]).unwrap();
    let outcome = replay(sample.folder.path(), to.path(), 2);
    assert_has(&outcome.errors[0], "the file ends inside a block");
    let events: Vec<_> = Recording::open(&to)
        .unwrap()
        .blocks()
        .flat_map(|block| events_of(&block.unwrap()))
        .collect();
    assert_eq!(events, sample.events_where(|place| place.end <= len));
}
