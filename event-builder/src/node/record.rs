//! What nodes tell each other beside the fragments. Records are in postcard's format, so the order
//! of the variants and fields here is the wire format.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// The version of the fragment format, of the records, and of the rules that rest on them.
pub(super) const PROTOCOL_VERSION: u32 = 2;
/// The most blocks in one [`Record::Assign`].
pub(super) const BLOCKS_PER_RECORD: usize = 48;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Record {
    /// A zero byte.
    Padding,
    /// The first record on a link, and of each later run.
    Greeting(Greeting),
    Source(SourceStatus),
    Builder(BuilderStatus),
    /// The frame's message covers the ids from its tag to `end`.
    Cover {
        end: u64,
        count: u32,
    },
    /// The source covers these ids with no message.
    Gap {
        start: u64,
        end: u64,
    },
    /// A builder's answer to a source that is joining.
    Start(Start),
    /// A builder asks for a source's position, to answer another.
    Ask(u32),
    Answer {
        question: u32,
        position: u64,
    },
    /// The builders of the blocks from `first` on, by index.
    Assign {
        first: u64,
        builders: Vec<u16>,
    },
    /// A source's answer to a builder that retires: it has chosen no builder from this id on.
    Routed(u64),
    /// One builder tells another where a source has ended.
    Ended {
        source: u16,
        at: u64,
    },
    /// The run stops, and at the latest after this many nanoseconds.
    Stop {
        within: Option<u64>,
    },
    /// No run follows on these links.
    Close,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Greeting {
    pub(super) run_number: u64,
    pub(super) stage: NodeStage,
    /// The node has taken part in an earlier run on these links.
    pub(super) has_run_before: bool,
    /// Those that the mesh has no room for.
    pub(super) settings: [u64; 7],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum NodeStage {
    Joining,
    Running,
    Ending,
    /// It is in no run. The number is that of its last.
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Start {
    /// No source has started yet.
    Found,
    /// No majority of the sources has ever been beyond this id.
    Sure(u64),
    /// The same, as far as this builder knows. Too few sources are left to make sure.
    Likely(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct SourceStatus {
    pub(super) stage: SourceStage,
    /// It sends this builder no id below this any more.
    pub(super) position: u64,
    /// Changes when its source has supplied something.
    pub(super) activity: u8,
    /// Changes when it has had to wait for an assignment.
    pub(super) waits: u8,
    /// It waits for builders, and not for its source.
    pub(super) is_held: bool,
    /// It is a whole window ahead of the front that it knows.
    pub(super) is_ahead: bool,
    /// Once the run is stopping: the id after the last that it had read by then.
    pub(super) horizon: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum SourceStage {
    /// It does not know yet where the run stands.
    Joining,
    Running,
    /// It has sent this builder its last message.
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct BuilderStatus {
    pub(super) stage: BuilderStage,
    /// Some source has started.
    pub(super) is_under_way: bool,
    /// It has closed all ids below this.
    pub(super) floor: u64,
    /// A majority of the sources has reached this id.
    pub(super) front: u64,
    /// How many blocks from its floor on may be assigned to it.
    pub(super) room: u32,
    pub(super) is_assigning: bool,
    /// Once all sources have given their horizon: the furthest.
    pub(super) horizon: Option<u64>,
    /// While it is joining or stranded: a rank that it has no link to.
    pub(super) lacks: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum BuilderStage {
    /// It waits for all nodes, to found the run.
    Joining,
    /// The run is under way, and too few sources are in its reach.
    Stranded,
    Running,
    /// It takes only ids below `until`, once that is known.
    Retiring {
        until: Option<u64>,
    },
    /// Its sources have ended, and it only delivers what it holds.
    Draining,
}

impl Record {
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        // Writing to a `Vec` cannot fail.
        *out = postcard::to_extend(self, std::mem::take(out)).unwrap_or_default();
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write(&mut bytes);
        bytes
    }

    /// Takes the next record from `bytes`. Padding ends them.
    pub(super) fn read(bytes: &mut &[u8]) -> Option<Result<Self, postcard::Error>> {
        bytes.first().filter(|first| **first != 0)?;
        let read = postcard::take_from_bytes(std::mem::take(bytes));
        Some(read.map(|(record, rest)| {
            *bytes = rest;
            record
        }))
    }
}

/// What the roles of a node want to tell other ranks, or their own.
#[derive(Debug, Default)]
pub(super) struct Mail {
    pub(super) records: VecDeque<(usize, Record)>,
    /// The ranks that get the node's status now, and not only with the next frame.
    pub(super) announcements: Vec<usize>,
}

impl Mail {
    pub(super) fn send(&mut self, rank: usize, record: Record) {
        self.records.push_back((rank, record));
    }

    pub(super) fn announce(&mut self, rank: usize) {
        self.announcements.push(rank);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::RECORD_ROOM;

    fn bytes(records: &[Record]) -> Vec<u8> {
        let mut bytes = Vec::new();
        records.iter().for_each(|record| record.write(&mut bytes));
        bytes
    }

    fn statuses(number: u64) -> [Record; 3] {
        let horizon = Some(number);
        [
            Record::Source(SourceStatus {
                stage: SourceStage::Ended,
                position: number,
                activity: 4,
                waits: 5,
                is_held: true,
                is_ahead: false,
                horizon,
            }),
            Record::Builder(BuilderStatus {
                stage: BuilderStage::Retiring { until: horizon },
                is_under_way: true,
                floor: number,
                front: number,
                room: number as u32,
                is_assigning: false,
                horizon,
                lacks: Some(number as u16),
            }),
            Record::Cover { end: number, count: number as u32 },
        ]
    }

    #[test]
    fn the_records_of_version_2_have_fixed_bytes() {
        let (stage, settings) = (NodeStage::Ending, [1, 2, 3, 4, 5, 6, 7]);
        let mut records = statuses(9).to_vec();
        records.extend([
            Record::Greeting(Greeting { run_number: 8, stage, has_run_before: true, settings }),
            Record::Gap { start: 1, end: 300 },
            Record::Start(Start::Likely(3)),
            Record::Ask(4),
            Record::Answer { question: 4, position: 5 },
            Record::Assign { first: 6, builders: vec![1, 0] },
            Record::Routed(7),
            Record::Ended { source: 1, at: 2 },
            Record::Stop { within: None },
            Record::Close,
        ]);
        let expected: &[&[u8]] = &[
            &[2, 2, 9, 4, 5, 1, 0, 1, 9],
            &[3, 3, 1, 9, 1, 9, 9, 9, 0, 1, 9, 1, 9],
            &[4, 9, 9],
            &[1, 8, 2, 1, 1, 2, 3, 4, 5, 6, 7],
            &[5, 1, 0xac, 2, 6, 2, 3, 7, 4, 8, 4, 5, 9, 6, 2, 1, 0, 10, 7, 11, 1, 2, 12, 0, 13],
        ];
        assert_eq!(bytes(&records), expected.concat());
        let mut padded = &[&expected.concat()[..], &[0; 3]].concat()[..];
        let read = std::iter::from_fn(|| Record::read(&mut padded)).map(Result::unwrap);
        assert_eq!(read.collect::<Vec<_>>(), records);
    }

    #[test]
    fn the_longest_records_fit_a_frame() {
        let builders = vec![u16::MAX; BLOCKS_PER_RECORD];
        assert!(bytes(&[Record::Assign { first: u64::MAX, builders }]).len() <= RECORD_ROOM);
        assert!(bytes(&statuses(u64::MAX)).len() <= RECORD_ROOM);
    }
}
