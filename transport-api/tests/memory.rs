//! Buffers, pools, shared memory and rings, against simple models.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use bytes::{Buf, BufMut};
use evfab_api::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn region(size: usize) -> Region {
    Region::unregistered(vec![0; size].into())
}

fn ring(size: usize, max_in_flight: usize) -> Ring {
    let region = Region::unregistered_shared(SharedMemory::allocate(size).unwrap());
    Ring::new(region.slice(0..size).unwrap(), max_in_flight).unwrap()
}

#[test]
fn overlapping_pieces_share_bytes_that_stay_until_both_are_dropped() {
    let mut ring = ring(100, 4);
    let spans = |parts: &evfab_api::Parts| -> Vec<_> {
        let span = |part: &evfab_api::Part| match part {
            evfab_api::Part::Slice(slice) => (slice.offset(), slice.len()),
            other => panic!("{other:?}"),
        };
        parts.iter().map(span).collect()
    };
    let (first, second) =
        (ring.take_overlapping(40, 15).unwrap(), ring.take_overlapping(40, 15).unwrap());
    assert_eq!((spans(&first), spans(&second)), (vec![(0, 55)], vec![(40, 55)]));
    // Its overlap would reach into the first piece.
    assert!(ring.take_overlapping(10, 15).unwrap_err().is_retryable());
    drop(first);
    assert_eq!(ring.free_position(), 40);
    assert_eq!(spans(&ring.take_overlapping(10, 15).unwrap()), [(80, 20), (0, 5)]);
    assert_eq!(ring.free_position(), 40);
    drop(second);
    assert_eq!(ring.free_position(), 90);
    assert!(!ring.take_overlapping(1, usize::MAX).unwrap_err().is_retryable());
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

#[test]
fn a_buffer_is_written_and_read_through_the_bytes_traits() {
    let pool = region(16).pool(0..16, 16).unwrap();
    let mut buffer = pool.take().unwrap();
    buffer.put_u32(7);
    buffer.put_slice(b"abc");
    assert_eq!((buffer.get_u32(), &buffer[..], buffer.remaining_mut()), (7, &b"abc"[..], 9));
    let bytes = buffer.into_bytes();
    let tail = bytes.slice(1..);
    drop(bytes);
    assert!(pool.take().is_none(), "a slice of the bytes still holds the buffer");
    drop(tail);
    assert!(pool.take().unwrap().is_empty());
}

#[test]
fn live_buffers_never_overlap() {
    let region = region(100);
    let middle = region.buffer(40..60).unwrap();
    for range in [0..41, 59..100, 45..50, 0..100] {
        assert!(region.buffer(range).unwrap_err().is_retryable());
    }
    let (before, after) = (region.pool(0..40, 8).unwrap(), region.buffer(60..100).unwrap());
    assert_eq!((before.count(), after.len()), (5, 40));
    drop(middle);
    region.buffer(45..50).unwrap();
}

#[test]
fn bad_ranges_and_the_wrong_kind_of_memory_are_errors() {
    let (private, shared) = (region(10), Region::unregistered_shared(vec![0; 10].into()));
    let backwards = std::ops::Range { start: 5, end: 2 };
    let errors = [
        private.buffer(0..11).unwrap_err(),
        private.buffer(backwards).unwrap_err(),
        private.buffer(3..3).unwrap_err(),
        private.pool(0..10, 0).unwrap_err(),
        private.pool(0..10, 11).unwrap_err(),
        private.slice(0..1).unwrap_err(),
        private.remote_handle().unwrap_err(),
        shared.buffer(0..1).unwrap_err(),
        shared.slice(0..5).unwrap().write_at(usize::MAX, &[1]).unwrap_err(),
    ];
    assert!(errors.iter().all(|error| error.kind() == ErrorKind::InvalidInput), "{errors:?}");
    assert_eq!(Memory::allocate(usize::MAX).unwrap_err().kind(), ErrorKind::Exhausted);
    let short = SharedMemory::map(tempfile::tempfile().unwrap(), 0, 10).unwrap_err();
    assert!(short.to_string().contains("it has 0 bytes"), "{short}");
}

#[test]
fn threads_never_get_the_same_buffer() {
    let pool = region(3 * 8).pool(0..3 * 8, 8).unwrap();
    std::thread::scope(|scope| {
        for mark in 1..=4u8 {
            let pool = &pool;
            scope.spawn(move || {
                for mut buffer in std::iter::repeat_with(|| pool.take()).take(50_000).flatten() {
                    buffer.put_bytes(mark, 8);
                    assert_eq!(std::hint::black_box(&buffer)[..], [mark; 8]);
                }
            });
        }
    });
    assert_eq!(pool.available(), 3);
}

#[test]
fn a_returning_buffer_or_piece_wakes_its_waiter() {
    let wakes = Arc::new(Wakes::default());
    let waker = Waker::from(wakes.clone());
    let mut cx = Context::from_waker(&waker);

    let pool = region(8).pool(0..8, 8).unwrap();
    let buffer = pool.take();
    assert!(pool.poll_take(&mut cx).is_pending());
    std::thread::spawn(move || drop(buffer)).join().unwrap();
    assert!(wakes.0.load(Ordering::SeqCst) == 1 && pool.poll_take(&mut cx).is_ready());

    let mut ring = ring(10, 2).starting_at(25);
    let piece = ring.take(8).unwrap();
    let Part::Slice(second_half) = &piece[1] else { panic!("the piece does not wrap") };
    let copy = second_half.clone();
    assert!(ring.poll_free_position(25, &mut cx).is_pending());
    drop(piece);
    assert_eq!((wakes.0.load(Ordering::SeqCst), ring.free_position()), (1, 25));
    drop(copy);
    assert_eq!(
        (wakes.0.load(Ordering::SeqCst), ring.poll_free_position(25, &mut cx)),
        (2, Poll::Ready(33))
    );
}

#[test]
fn the_encoding_of_a_remote_handle_is_fixed() {
    let handle = RemoteHandle::new(1, 2, 3, Access::REMOTE_WRITE);
    let bytes = handle.to_bytes();
    assert_eq!(bytes[..28], *b"eR\x01\x08\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0");
    assert_eq!(bytes[28..], 0x9a48_8447_u32.to_le_bytes());
    assert_eq!(RemoteHandle::from_bytes(&bytes), Ok(handle));
    let newer = RemoteHandle::from_bytes(b"eR\x02").unwrap_err().to_string();
    assert!(newer.contains("version 2"), "{newer}");
    assert!(RemoteHandle::from_bytes(&bytes[..31]).is_err());
    assert!(RemoteHandle::from_bytes(&[&bytes[..], &[0]].concat()).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn shared_memory_copies_like_a_vector_at_any_alignment(
        lead in 0u64..9,
        writes in prop::collection::vec((0usize..60, prop::collection::vec(any::<u8>(), 0..40)), 1..8),
    ) {
        let file = tempfile::tempfile().unwrap();
        file.set_len(100).unwrap();
        let (memory, mut model) = (SharedMemory::map(&file, lead, 61).unwrap(), vec![0; 61]);
        for (offset, bytes) in writes {
            let place = model.get_mut(offset..offset + bytes.len());
            prop_assert_eq!(memory.write_at(offset, &bytes).is_ok(), place.is_some());
            place.into_iter().for_each(|place| place.copy_from_slice(&bytes));
            let mut tail = vec![0; 61 - offset];
            memory.read_at(offset, &mut tail).unwrap();
            prop_assert_eq!(&tail[..], &model[offset..]);
        }
    }

    #[test]
    fn a_rings_free_position_stops_at_the_oldest_piece_in_flight(
        steps in prop::collection::vec((any::<bool>(), 0usize..50), 1..200),
    ) {
        const SIZE: usize = 101;
        let (mut ring, mut taken) = (ring(SIZE, 6), 0);
        // Each piece's start, and the piece until it is dropped.
        let mut pieces = VecDeque::<(usize, Option<Parts>)>::new();
        for (take, number) in steps {
            let free = pieces.front().map_or(taken, |piece| piece.0);
            if take {
                let fits = taken + number - free <= SIZE && pieces.len() < 6;
                let piece = ring.take(number).ok();
                prop_assert_eq!(piece.is_some(), fits);
                if let Some(piece) = piece {
                    let Part::Slice(first) = &piece[0] else { unreachable!() };
                    prop_assert_eq!((first.offset(), piece.total_len()), (taken % SIZE, number));
                    pieces.push_back((taken, Some(piece)));
                    taken += number;
                }
            } else if let Some(piece) = pieces.get_mut(number % 6) {
                piece.1 = None;
            }
            while pieces.pop_front_if(|piece| piece.1.is_none()).is_some() {}
            prop_assert_eq!(ring.free_position(), pieces.front().map_or(taken, |piece| piece.0) as u64);
        }
    }
}

#[test]
fn a_view_reads_every_range_as_a_copy_does() {
    let bytes: Vec<u8> = (0..203u32).map(|place| (place * 37) as u8).collect();
    let memory = SharedMemory::from(bytes.clone());
    for (start, end) in
        (0..19).flat_map(|start| [start, 64 + start, 131, 203].map(|end| (start, end)))
    {
        let (mut view, wanted) = (memory.view(start..end).unwrap(), &bytes[start..end]);
        assert!(
            view == *wanted && view != bytes[start..end.max(start + 1) - 1] || wanted.is_empty()
        );
        assert_eq!(view.to_vec(), wanted);
        assert!(view.words().eq(wanted.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word))));
        assert_eq!(view.array::<3>(5).ok().as_ref().map(|it| &it[..]), wanted.get(5..8));
        assert_eq!(bytes::Buf::copy_to_bytes(&mut view, wanted.len()), wanted);
    }
    assert!(memory.view(0..204).is_err() && memory.view(1..9).unwrap().slice(0..9).is_err());
}

#[test]
fn lists_of_handles_fit_verbs_and_refuse_any_damage() {
    let of_verbs = |base, size| RemoteHandle::new(u32::MAX.into(), base, size, Access::REMOTE);
    let (usual, largest) = (of_verbs((1 << 47) - 1, u32::MAX.into()), of_verbs(u64::MAX, u64::MAX));
    let empty = RemoteHandle::new(0, 0, 0, Access::REMOTE_READ);
    for handles in [&[usual; 3][..], &[largest; 2], &[empty, usual], &[]] {
        let bytes = RemoteHandle::encode_list(handles).unwrap();
        assert!(bytes.len() <= 55);
        assert_eq!(RemoteHandle::decode_list(&bytes).unwrap(), handles);
        for place in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[place] ^= 1 << (place % 8);
            assert!(RemoteHandle::decode_list(&changed).is_err());
            assert!(RemoteHandle::decode_list(&bytes[..place]).is_err());
        }
    }
    let version_1 =
        RemoteHandle::encode_list(&[RemoteHandle::new(0x0102, 0, 9, Access::REMOTE_WRITE)]);
    assert_eq!(version_1.unwrap()[..8], *b"eL\x01\x82\x01\x02\x01\x09");
    assert!(RemoteHandle::encode_list(&[empty; RemoteHandle::MAX_IN_LIST + 1]).is_err());
}
