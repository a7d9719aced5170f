//! In steady state, a message allocates nothing in Rust: polled, type-erased, awaited or through a
//! handle.

use std::net::SocketAddr;

use evfab_api::aio::AsyncTransport;
use evfab_api::handle::TransportHandle;
use evfab_api::*;
use evfab_libfabric::Options;
use evfab_test_support::examples::channel_between;
use evfab_test_support::{CountingAllocator, Pair, all_providers};
use futures_lite::future::zip;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const WARM_UP: usize = 200;
const ROUNDS: usize = 1000;
const SIZES: [usize; 2] = [8, 5000];

fn sized(pool: &Pool, len: usize) -> Buffer {
    let mut buffer = pool.take().unwrap();
    buffer.set_len(len);
    buffer
}

/// Each round sends a small message, a large one, and a header with a piece of a ring.
fn allocations_of_polling<T: Transport>(mut pair: Pair<T>) -> u64 {
    let [sender, receiver] = pair.link().unwrap();
    let pool = pair.ends[0].pool(3, 5000).unwrap();
    let region =
        pair.ends[0].register_shared(&SharedMemory::allocate(4099).unwrap(), Access::SEND).unwrap();
    let mut ring = Ring::new(region.slice(0..4099).unwrap(), 4).unwrap();
    receiver
        .receive_from(&ReceivePool::new(pair.ends[1].pool(8, 5000).unwrap(), 1).unwrap())
        .unwrap();
    // The transports and the caller swap their lists, so all three must have grown.
    let mut events = Vec::new();
    let mut before = 0;
    for round in 0..WARM_UP + ROUNDS {
        if round == WARM_UP {
            before = CountingAllocator::so_far().count;
        }
        SIZES.into_iter().for_each(|len| sender.send(sized(&pool, len), 0).unwrap());
        let mut parts = ring.take(1000).unwrap();
        parts.push_front(sized(&pool, 16));
        sender.send_parts(parts, 0).unwrap();
        let mut left = 6;
        while left > 0 {
            left -= pair.ends.iter().map(|end| end.poll(&mut events)).sum::<usize>();
            events.reserve(if round < WARM_UP { 6 } else { 0 });
            events.clear();
        }
    }
    assert_eq!(receiver.counters().messages_received, 3 * (WARM_UP + ROUNDS) as u64);
    CountingAllocator::so_far().count - before
}

#[test]
fn the_poll_api_allocates_nothing_for_a_message() {
    for provider in all_providers() {
        let open = || Options::new().provider(provider).open().unwrap();
        assert_eq!(allocations_of_polling(Pair::new(open(), open())), 0, "{provider}");
        assert_eq!(
            allocations_of_polling(Pair::new(erase(open()), erase(open()))),
            0,
            "{provider}, erased"
        );
    }
}

/// A macro, as `AsyncChannel` and `ChannelHandle` have the same methods and no common trait.
macro_rules! allocations_of_futures {
    ($sender:ident, $receiver:ident, $pool:ident) => {{
        let mut before = 0;
        for round in 0..WARM_UP + ROUNDS {
            if round == WARM_UP {
                before = CountingAllocator::so_far().count;
            }
            for len in SIZES {
                $receiver.post_receive($pool.acquire().await).unwrap();
                $receiver.post_receive($pool.acquire().await).unwrap();
                $sender.feed(sized(&$pool, len)).await.unwrap();
                $sender.send(sized(&$pool, len)).await.unwrap();
                $sender.flush().await.unwrap();
                assert_eq!($receiver.receive().await.unwrap().len(), len);
                assert_eq!($receiver.receive().await.unwrap().len(), len);
            }
        }
        CountingAllocator::so_far().count - before
    }};
}

#[test]
fn the_async_api_allocates_nothing_for_a_message() {
    for provider in all_providers() {
        let net = AsyncTransport::new(Options::new().provider(provider).open().unwrap());
        let acceptor =
            net.listen(&SocketAddr::new(net.transport().info().local_ip, 0).into()).unwrap();
        let pool = net.transport().pool(6, 5000).unwrap();
        let allocations = net.block_on(async {
            let (address, options) = (acceptor.local_addr().into(), ConnectOptions::new());
            let (sender, receiver) =
                zip(net.connect(&address, &options), acceptor.accept_next()).await;
            let (sender, receiver) = (sender.unwrap(), receiver.unwrap());
            allocations_of_futures!(sender, receiver, pool)
        });
        assert_eq!(allocations, 0, "{provider}");
    }
}

/// The driver is on this thread, so that its allocations count too.
#[test]
fn a_handle_allocates_nothing_for_a_message() {
    for provider in all_providers() {
        let (net, _driver) =
            TransportHandle::new(Options::new().provider(provider).open().unwrap());
        let allocations = net.block_on(async {
            let (sender, receiver) = channel_between(&net, &net).await.unwrap();
            let pool = net.pool(6, 5000).await.unwrap();
            allocations_of_futures!(sender, receiver, pool)
        });
        assert_eq!(allocations, 0, "{provider}");
    }
}

#[test]
fn the_counter_sees_an_allocation() {
    let before = CountingAllocator::so_far().count;
    std::hint::black_box(vec![1u8]);
    assert_eq!(CountingAllocator::so_far().count, before + 1);
}
