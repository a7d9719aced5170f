//! Memory of every kind, from allocation to buffers, slices and rings.

use std::ptr::NonNull;
use std::task::{Context, Poll, Waker};

use bytes::{Buf, BufMut, Bytes};
use evfab_api::mock::MockChannel;
use evfab_api::prelude::*;
use evfab_api::{
    Access, Memory, Part, Parts, ReceivePool, Region, Ring, SharedMemory, StagedRegion,
};
use evfab_sim::Simulation;

use super::Outcome;

#[test]
fn buffers_are_carved_from_a_region_and_return_to_their_pool() -> Outcome {
    let mut memory = Memory::allocate(4096)?;
    memory[..2].copy_from_slice(b"hi");
    assert!(memory.size() == 4096 && !memory.as_mut_ptr().is_null());
    assert_eq!(Memory::from(vec![1, 2]).into_vec(), [1, 2]);
    let _: fn(usize) -> Result<Memory, evfab_api::SetupError> = Memory::allocate_huge;

    let transport = Simulation::new(1).add_node("host").open();
    let region: Region = transport.register(memory, Access::SEND | Access::RECEIVE)?;
    assert_eq!(
        (region.size(), region.access(), Access::RECEIVE.writes()),
        (4096, Access::LOCAL, true)
    );
    assert_eq!(Bytes::from(region.buffer(0..2)?), "hi");
    let pool = region.pool(1024..4096, 1024)?;
    assert!(region.buffer(1024..1025).is_err());
    let Poll::Ready(mut buffer) = pool.poll_take(&mut Context::from_waker(Waker::noop())) else {
        panic!()
    };
    assert_eq!(
        (pool.count(), pool.available(), pool.buffer_size(), buffer.capacity()),
        (3, 2, 1024, 1024)
    );
    buffer.put_u32_le(7);
    assert_eq!(buffer.get_u32_le(), 7);
    buffer.clear();
    buffer.set_len(3);
    buffer.as_mut().fill(9);
    assert_eq!(std::thread::spawn(move || buffer.to_vec()).join().unwrap(), [9; 3]);
    let shared = ReceivePool::new(pool, 1)?;
    assert_eq!((shared.pool().available(), shared.channels()), (3, 1));
    assert_eq!(Region::unregistered(vec![0; 8].into()).size(), 8);
    Ok(())
}

#[test]
fn shared_memory_comes_from_files_and_raw_pointers() -> Outcome {
    let file = tempfile::tempfile()?;
    file.set_len(4096)?;
    let (writer, reader) =
        (SharedMemory::map(&file, 0, 4096)?, SharedMemory::map_read_only(&file, 0, 4096)?);
    writer.store_u64(8, 42)?;
    assert_eq!(reader.load_u64(8)?, 42);
    assert!(reader.write_at(0, b"x").is_err());
    // SAFETY: the clone keeps the mapping alive, and nothing holds a reference into it.
    let raw = unsafe {
        SharedMemory::from_raw(
            NonNull::new(writer.as_ptr()).unwrap(),
            writer.size(),
            writer.clone(),
        )
    };
    assert_eq!(raw.load_u64(8)?, 42);
    assert_eq!(SharedMemory::from(Memory::allocate(64)?).size(), 64);
    Ok(())
}

#[test]
fn a_ring_gives_parts_that_wrap() -> Outcome {
    let region = Region::unregistered_shared(SharedMemory::from(b"01234567".to_vec()));
    let mut ring = Ring::new(region.slice(0..8)?, 4)?.starting_at(6);
    let mut parts: Parts = ring.take(4)?;
    assert_eq!((parts.to_bytes(), parts.len(), parts.total_len()), (b"6701".into(), 2, 4));
    assert_eq!((ring.size(), ring.taken_position(), ring.free_position()), (8, 10, 6));
    let Some(Part::Slice(slice)) = parts.pop() else { panic!() };
    slice.write_at(0, b"a")?;
    let mut read = [0; 2];
    slice.slice(0..2)?.read_at(0, &mut read)?;
    assert_eq!((&read, slice.offset(), slice.len(), slice.is_empty()), (b"a1", 0, 2, false));
    parts.push_front(slice);
    parts.push(evfab_api::mock::buffer(b"!"));
    assert!(matches!(&parts[2], part @ Part::Buffer(_) if part.len() == 1 && !part.is_empty()));
    assert!(parts.len() <= Parts::MAX && Parts::new().is_empty());
    drop(parts);
    assert_eq!(
        ring.poll_free_position(6, &mut Context::from_waker(Waker::noop())),
        Poll::Ready(10)
    );
    Ok(())
}

#[test]
fn a_staged_region_copies() -> Outcome {
    let memory = SharedMemory::allocate(64)?;
    let staged = StagedRegion::new(memory.clone(), evfab_api::mock::pool(2, 16));
    staged.copy_in(4, b"data")?;
    assert_eq!((&staged.copy_out(4..8)?[..], staged.bytes_copied()), (&b"data"[..], 8));
    let mut channel = MockChannel::new();
    channel
        .expect_send()
        .withf(|buffer, token| **buffer == *b"da" && *token == 1)
        .once()
        .returning(|_, _| Ok(()));
    channel.expect_receive().once().returning(|_, _| Ok(()));
    staged.send_copy(&channel, 4..6, 1)?;
    staged.receive(&channel, 2)?;
    let mut read = [0; 4];
    memory.read_at(4, &mut read)?;
    assert_eq!(&read, b"data");
    Ok(())
}
