//! Registration against the real kernel and real providers, and receive memory for many peers.
#![allow(unsafe_code)]

use std::fs::File;
use std::ptr::{self, NonNull};

use evfab_api::prelude::*;
use evfab_api::{Access, ErrorKind, EventKind, Memory, ReceivePool, SharedMemory, StagedRegion};
use evfab_libfabric::{Library, Options};
use evfab_test_support::*;
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mmap_anonymous, mprotect, munmap};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const PAGE: usize = 4096;
const MIB: usize = 1 << 20;

/// Adopts pages that stay as they are until the process ends.
fn adopt(start: *mut std::ffi::c_void, len: usize) -> SharedMemory {
    // SAFETY: the tests never unmap or refer to these pages, and copy only where they may.
    unsafe { SharedMemory::from_raw(NonNull::new(start.cast()).unwrap(), len, ()) }
}

#[test]
fn memory_that_a_provider_would_crash_on_is_refused() {
    alone(|| {
        for provider in providers() {
            let transport = Options::new().provider(provider).open().unwrap();
            let short_file = tempfile::tempfile().unwrap();
            short_file.set_len(PAGE as u64).unwrap();
            let both = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: these are new mappings, of which the test changes only its own pages.
            let (pages, past_the_end) = unsafe {
                let past_the_end =
                    mmap(ptr::null_mut(), 3 * PAGE, both, MapFlags::SHARED, &short_file, 0)
                        .unwrap();
                let pages =
                    mmap_anonymous(ptr::null_mut(), 7 * PAGE, both, MapFlags::PRIVATE).unwrap();
                mprotect(pages.byte_add(PAGE), PAGE, MprotectFlags::READ).unwrap();
                mprotect(pages.byte_add(3 * PAGE), PAGE, MprotectFlags::empty()).unwrap();
                munmap(pages.byte_add(5 * PAGE), PAGE).unwrap();
                (pages, past_the_end)
            };
            let from_page = |page: usize| adopt(pages.wrapping_byte_add(page * PAGE), 2 * PAGE);
            for (memory, access, words) in [
                (from_page(4), Access::SEND, "not mapped: from byte 4096"),
                (from_page(0), Access::LOCAL, "protected against this access: from byte 4096"),
                (from_page(2), Access::SEND, "protected against this access: from byte 4096"),
                (adopt(past_the_end, 3 * PAGE), Access::SEND, "not mapped"),
            ] {
                let error = transport.register_shared(&memory, access).unwrap_err();
                assert!(
                    error.kind() == ErrorKind::BadMemory && error.to_string().contains(words),
                    "{error}"
                );
            }
            transport.register_shared(&from_page(0), Access::SEND).unwrap();
        }
    });
}

#[test]
fn a_message_over_the_limit_is_refused() {
    for provider in providers().into_iter().filter(|provider| *provider == "tcp") {
        let mut pair = pair_on(provider);
        let (link, len) = (pair.link().unwrap(), pair.ends[0].info().limits.message_size + 1);
        let region = pair.ends[0].register(Memory::allocate(len).unwrap(), Access::SEND).unwrap();
        let error = link[0].send(region.buffer(0..len).unwrap(), 0).unwrap_err().error;
        assert!(
            error.kind() == ErrorKind::TooLong && error.to_string().contains(&len.to_string()),
            "{error}"
        );
        pair.exchange(&link, 8).unwrap();
    }
}

#[test]
fn transports_on_two_threads_send_from_the_same_memory() {
    for provider in providers() {
        let memory = SharedMemory::from((0..=255).collect::<Vec<u8>>());
        let send = |start: usize| {
            let mut pair = pair_on(provider);
            let (link, region) = (
                pair.link().unwrap(),
                pair.ends[0].register_shared(&memory, Access::SEND).unwrap(),
            );
            link[1].receive(pair.ends[1].pool(1, 256).unwrap().take().unwrap(), 0).unwrap();
            link[0].send_parts(region.slice(start..start + 3).unwrap().into(), 0).unwrap();
            let Ok(EventKind::Received(done)) = pair.next(1, link[1].id()) else {
                panic!("no message")
            };
            done.buffer.to_vec()
        };
        let received = std::thread::scope(|scope| {
            [1, 77].map(|start| scope.spawn(move || send(start))).map(|thread| thread.join())
        });
        assert_eq!(received.map(Result::unwrap), [[1, 2, 3], [77, 78, 79]]);
    }
}

#[test]
fn five_hundred_channels_receive_from_one_pool_of_64_mib() {
    const CHANNELS: usize = 500;
    const SIZE: usize = 32 << 10;
    const EACH: usize = 8;
    let fill = |channel: usize, number: usize| (channel * 31 + number * 7) as u8;
    if !providers().contains(&"tcp") {
        return;
    }
    setrlimit(
        Resource::Nofile,
        Rlimit { current: getrlimit(Resource::Nofile).maximum, ..getrlimit(Resource::Nofile) },
    )
    .unwrap();
    let mut pair = pair_on("tcp");
    let acceptor = pair.listen().unwrap();
    let shared =
        ReceivePool::new(pair.ends[1].pool(64 * MIB / SIZE, SIZE).unwrap(), CHANNELS).unwrap();
    let links: Vec<_> = (0..CHANNELS).map(|_| pair.link_through(&acceptor).unwrap()).collect();
    let outgoing = pair.ends[0].pool(CHANNELS * EACH, SIZE).unwrap();
    for (index, [sender, receiver]) in links.iter().enumerate() {
        receiver.set_context(index as u64);
        receiver.receive_from(&shared).unwrap();
        for number in 0..EACH {
            sender.send_copy(&outgoing, &[fill(index, number); SIZE][..], 0).unwrap();
        }
    }
    let (mut received, began) = ([0; CHANNELS], std::time::Instant::now());
    while received != [EACH; CHANNELS] {
        assert!(began.elapsed().as_secs() < 120, "stuck at {received:?}");
        pair.poll();
        for event in pair.backlogs[1].drain(..) {
            let (EventKind::Received(done), index) = (event.kind, event.context as usize) else {
                panic!("no message")
            };
            assert!(
                *done.into_result().unwrap() == [fill(index, received[index]); SIZE],
                "channel {index}"
            );
            received[index] += 1;
        }
    }
}

#[test]
fn dev_mem_is_explained_and_then_staged() {
    if !only_in_guest() {
        return;
    }
    let device = File::options().read(true).write(true).open("/dev/mem").unwrap();
    // The BIOS area, which has something other than zeroes in it.
    let card = SharedMemory::map(&device, 0xf_0000, 16 * PAGE).unwrap();
    let mut pair = pair_on("verbs");
    let error = pair.ends[0].register_shared(&card, Access::LOCAL).unwrap_err();
    let message = error.to_string();
    assert!(
        ["/dev/mem", "Bad address", "cannot pin", "StagedRegion"]
            .iter()
            .all(|words| message.contains(words)),
        "{message}"
    );

    let link = pair.link().unwrap();
    let staged = StagedRegion::new(card.clone(), pair.ends[0].pool(1, card.size()).unwrap());
    link[1].receive(pair.ends[1].pool(1, card.size()).unwrap().take().unwrap(), 0).unwrap();
    staged.send_copy(&link[0], 0..card.size(), 0).unwrap();
    let Ok(EventKind::Received(done)) = pair.next(1, link[1].id()) else { panic!("no message") };
    let mut expected = vec![0; card.size()];
    std::os::unix::fs::FileExt::read_exact_at(&device, &mut expected, 0xf_0000).unwrap();
    assert!(*done.buffer == expected && expected.iter().any(|byte| *byte != 0));
    assert_eq!(staged.bytes_copied(), card.size() as u64);
}

#[test]
fn a_file_opened_read_only_is_sent_or_explained() {
    for provider in providers() {
        let memory = SharedMemory::map_read_only(
            File::open(std::env::current_exe().unwrap()).unwrap(),
            0,
            PAGE,
        )
        .unwrap();
        match Options::new()
            .provider(provider)
            .open()
            .unwrap()
            .register_shared(&memory, Access::SEND)
        {
            Ok(region) => assert_eq!(region.size(), PAGE),
            Err(error) => {
                assert!(provider == "verbs" && error.to_string().contains("read-only"), "{error}")
            }
        }
    }
}

#[test]
fn the_memlock_limit_is_explained() {
    alone(|| {
        if !only_in_guest() {
            return;
        }
        let transport = Options::new().provider("verbs").open().unwrap();
        setrlimit(
            Resource::Memlock,
            Rlimit { current: Some(MIB as u64), maximum: Some(MIB as u64) },
        )
        .unwrap();
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
        let _small =
            transport.register(Memory::allocate(2 * PAGE).unwrap(), Access::LOCAL).unwrap();
        let refused = transport.register(vec![7; 16 * MIB].into(), Access::LOCAL).unwrap_err();
        let message = refused.error.to_string();
        let expected = "16777216 bytes asked, 8192 in use, and the memlock limit is 1048576";
        assert!(message.contains(expected) && message.contains("ulimit -l"), "{message}");
        assert_eq!(refused.value.into_vec(), vec![7; 16 * MIB]);
        transport.register(Memory::allocate(PAGE).unwrap(), Access::LOCAL).unwrap();
    });
}

#[test]
fn huge_pages_are_used_where_reserved_and_asked_for_where_not() {
    if !only_in_guest() {
        return;
    }
    let reserve = |pages: &str| std::fs::write("/proc/sys/vm/nr_hugepages", pages).unwrap();
    reserve("0");
    assert!(Memory::allocate_huge(3 * MIB).unwrap_err().to_string().contains("vm.nr_hugepages"));
    reserve("2");
    let memory = Memory::allocate_huge(3 * MIB).unwrap();
    assert_eq!(memory.as_ptr().addr() % (2 * MIB), 0);
    Options::new().provider("verbs").open().unwrap().register(memory, Access::LOCAL).unwrap();
}

#[test]
fn remote_rights_are_refused_if_libfabric_started_with_its_cache() {
    alone(|| {
        if !only_in_guest() {
            return;
        }
        let path = std::env::var("EVFAB_LIBFABRIC").unwrap_or("libfabric.so.1".into());
        // SAFETY: the file is libfabric, and a query may have neither addresses nor hints.
        unsafe {
            let table = libfabric_sys::VTable::load(path.as_ref()).unwrap();
            let (version, mut found) = (libfabric_sys::fi_version(1, 15), ptr::null_mut());
            assert_eq!(
                (table.fi_getinfo)(version, ptr::null(), ptr::null(), 0, ptr::null(), &mut found),
                0
            );
        }
        let transport =
            Options::new().library(Library::load().unwrap()).provider("verbs").open().unwrap();
        let memory = SharedMemory::allocate(PAGE).unwrap();
        let error = transport.register_shared(&memory, Access::REMOTE_READ).unwrap_err();
        assert!(error.to_string().contains("FI_MR_CACHE_MAX_COUNT=0"), "{error}");
        transport.register_shared(&memory, Access::LOCAL).unwrap();
    });
}
