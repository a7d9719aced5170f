//! Slow triggers, gaps, time stamps, sparse sources, and fragments that are sent in place.

use std::cell::RefCell;
use std::rc::Rc;

use evfab_api::prelude::*;
use evfab_api::{Access, Ring, SharedMemory, Time};
use evfab_event_builder::{
    Account, Block, FragmentHeader, Integrity, PackError, Packer, Supply, Unused,
};
use evfab_sim::{Fault, FaultKind, SimTransport};

use crate::cluster::{Cluster, Habits};
use crate::detector::Ids;
use crate::record::payload_within;
use crate::{micros, millis};

#[test]
fn three_sources_follow_a_slow_trigger_and_one_has_all_events_at_once() {
    let cluster = Cluster::with_defaults(1, "sim", 4).with(|config| config.events(6000));
    cluster.start_each(|rank| Habits {
        trigger_period: (rank != 2).then_some(millis(5)),
        ..Habits::default()
    });
    cluster.time_to_end(millis(33_000));
    let record = cluster.record();
    assert!(record.account().is_lossless() && record.account().built == 6000);
    // A block takes 3 s to fill, and no event waits for that.
    assert!(
        record.delivered.iter().all(|(id, event)| event.at <= Time::ZERO + millis(5 * id + 101))
    );
}

#[test]
fn sources_that_wait_for_beam_longer_than_the_deadline_lose_nothing() {
    let cluster = Cluster::with_defaults(1, "sim", 4).with(|config| config.events(6000));
    cluster.start_each(|rank| Habits {
        dry: Time::ZERO..Time::ZERO + millis(100_000 * rank.min(1) as u64),
        ..Habits::default()
    });
    cluster.time_to_end(millis(110_000));
    assert!(cluster.record().account().is_lossless() && cluster.record().account().built == 6000);
}

#[test]
fn a_full_block_leaves_at_once() {
    let cluster = Cluster::with_defaults(1, "sim", 4);
    cluster.start(&Habits { triggers: Some(600), ..Habits::default() });
    cluster.simulation.run_for(millis(1));
    assert_eq!(cluster.record().delivered.len(), 600);
}

#[test]
fn an_id_that_no_source_has_costs_no_event() {
    let cluster = Cluster::with_defaults(1, "sim", 4).with(|config| config.events(2000));
    let source = |packer: &mut Packer| {
        while !packer.is_full() {
            if packer.next_event() == 601 {
                return Supply::JumpTo(602);
            }
            packer.push(b"hit").unwrap();
        }
        Supply::More
    };
    let tasks = [0, 1, 2, 3].map(|rank| cluster.spawn(rank, |_| source, drop));
    let account = Account::of(&tasks.map(|task| cluster.simulation.block_on(task).unwrap().1));
    assert!(account.is_lossless() && account.built == 1999, "{account}");
}

#[test]
fn a_gap_of_any_length_takes_the_same_time() {
    for sources in [3, 0] {
        let times = [1 << 12, 1 << 30, 1 << 55].map(|length| {
            let ids = Ids { first: 1 << 60, spread: 0, gaps: Some((10, length)) };
            let cluster = Cluster::new(1, "sim", 5)
                .with(|config| config.first_id(ids.first).events(ids.of(500)));
            let cluster = if sources > 0 { cluster.with_sources(sources) } else { cluster };
            cluster.start(&Habits { ids, ..Habits::default() });
            let time = cluster.time_to_end(millis(10));
            assert!(
                cluster.record().account().is_lossless() && cluster.record().account().built == 500
            );
            time
        });
        assert!(times[2] < times[0] * 3 / 2 && times[1] < times[0] * 3 / 2, "{times:?}");
    }
}

#[test]
fn time_stamps_of_sparse_sources_are_merged_by_slice() {
    let ids = Ids { first: 1_800_000_000_000_000_000, spread: 999, gaps: None };
    // A slice has 20 hits, which is more than a message holds.
    let cluster = Cluster::new(1, "sim", 6).with_sources(4).with(|config| {
        (0..4)
            .fold(config, |config, rank| config.sparse(rank))
            .first_id(ids.first)
            .block_span(20_000)
            .events(ids.of(5000))
    });
    cluster.start_each(|rank| Habits {
        ids,
        lacks_percent: 40 + 15 * rank as u64,
        ..Habits::default()
    });
    let record = cluster.wait();
    let account = record.account();
    assert!(account.is_lossless() && (4000..4900).contains(&account.built), "{account}");
    assert!(record.lives.iter().any(|life| life.ids_read.is_none()));
    let slices =
        record.delivered.iter().map(|(id, event)| ((id - ids.first) / 20_000, event.builder));
    assert!(
        Vec::from_iter(slices)
            .windows(2)
            .all(|pair| pair[0].0 != pair[1].0 || pair[0].1 == pair[1].1)
    );
}

#[test]
fn a_long_run_with_gaps_counts_its_lost_events_exactly() {
    let ids = Ids { spread: 999, ..Ids::default() };
    let cluster =
        Cluster::new(1, "sim", 6).with_sources(4).with(|config| config.block_span(3000).sparse(3));
    cluster.simulation.inject(Fault::new(FaultKind::PowerLoss, "n5").at(millis(20)));
    cluster.start_each(|rank| Habits {
        ids,
        lacks_percent: [0, 10, 10, 80, 0, 0][rank],
        sink_time: micros(50),
        ..Habits::default()
    });
    cluster.simulation.run_for(millis(40));
    let record = cluster.stop();
    let supplied = record.supplied.iter().filter(|(_, source)| *source == 0).count() as u64;
    let account = record.account();
    assert!(record.lives.iter().any(|life| life.ids_read.is_none()));
    assert!(account.total == supplied && account.lost > 0, "{account} of {supplied}");
}

#[test]
fn the_death_of_sparse_sources_costs_only_their_fragments() {
    let cluster = Cluster::new(1, "sim", 4)
        .with_sources(3)
        .with(|config| config.sparse(1).sparse(2).events(3000));
    for node in ["n1", "n2"] {
        cluster.simulation.inject(Fault::new(FaultKind::Crash, node).at(millis(5)));
    }
    (0..3).for_each(|rank| {
        cluster.start_node(rank, &Habits { trigger_period: Some(micros(5)), ..Habits::default() })
    });
    let last = Rc::new(RefCell::new(Vec::new()));
    let seen = last.clone();
    let builder = cluster.spawn(
        3,
        |_| Unused,
        move |block: Block| *seen.borrow_mut() = block.unheard().to_vec(),
    );
    let (result, stats) = cluster.simulation.block_on(builder).unwrap();
    assert!(result.is_ok() && stats.events_built == 3000, "{result:?} {stats:?}");
    assert_eq!(*last.borrow(), [1, 2]);
}

#[test]
fn a_fragment_out_of_order_is_refused_and_counted() {
    let cluster = Cluster::new(1, "sim", 1);
    let source = |packer: &mut Packer| {
        packer.push_at(1, b"a").unwrap();
        assert_eq!(packer.push_at(0, b"b"), Err(PackError::Late { id: 0, next: 2 }));
        assert_eq!(packer.push_at(1 << 62, b"c"), Err(PackError::IdTooHigh(1 << 62)));
        Supply::End
    };
    let (_, stats) = cluster.simulation.block_on(cluster.spawn(0, |_| source, drop)).unwrap();
    assert_eq!(
        Account::of([&stats]).to_string(),
        "1 built, 0 incomplete, 0 corrupt, 1 lost, of 2; fragments lost: 1 too late for their events"
    );
}

/// Every third id, from a ring that wraps. Rank 0 has bare payloads, and rank 1 pairs with headers.
fn card(transport: &SimTransport) -> impl FnMut(&mut Packer) -> Supply + use<> {
    let memory = SharedMemory::allocate(10_007).unwrap();
    let region = transport.register_shared(&memory, Access::SEND).unwrap();
    let mut ring = Ring::new(region.slice(0..10_007).unwrap(), 16).unwrap();
    move |packer: &mut Packer| {
        let (rank, id) = (packer.rank(), packer.next_event().next_multiple_of(3));
        packer.skip_to(id);
        let ids: Vec<_> = packer.ids().step_by(3).take(1 + rank).collect();
        let Some(last) = ids.last() else { return Supply::More };
        let bytes = ids.iter().flat_map(|id| {
            let payload = payload_within(*id, rank, 1000);
            let header = FragmentHeader::new(*id, rank, &payload, true).to_bytes();
            [&header[..rank * FragmentHeader::SIZE], &payload].concat()
        });
        let (bytes, start): (Vec<_>, _) = (bytes.collect(), ring.taken_position() as usize);
        let Ok(parts) = ring.take(bytes.len()) else { return Supply::At(packer.now() + micros(5)) };
        (start..).zip(bytes).for_each(|(at, byte)| memory.write_at(at % 10_007, &[byte]).unwrap());
        match rank {
            0 => packer.attach_payload(id, parts).unwrap(),
            _ => packer.attach_at(id..last + 1, ids.len() as u64, parts).unwrap(),
        }
        Supply::More
    }
}

#[test]
fn payloads_and_packed_fragments_with_gaps_are_sent_from_a_ring() {
    let cluster = Cluster::new(1, "sim:verbs", 4)
        .with_sources(2)
        .with(|config| config.block_events(10).max_fragment_size(1024).events(1000));
    let sink = |block: Block| {
        for event in block.events() {
            assert_eq!((event.id() % 3, event.integrity()), (0, Integrity::Whole));
            assert!(
                event
                    .fragments()
                    .all(|part| part.payload == payload_within(event.id(), part.source, 1000))
            );
        }
    };
    let tasks = [0, 1, 2, 3].map(|rank| cluster.spawn(rank, card, sink));
    let account = Account::of(&tasks.map(|task| cluster.simulation.block_on(task).unwrap().1));
    assert!(account.is_lossless() && account.built == 334, "{account}");
}
