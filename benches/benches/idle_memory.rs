//! evfab's own heap memory for an idle tcp channel that has carried traffic and shares a receive
//! pool. libfabric's and the kernel's memory are not counted.

use evfab_api::ReceivePool;
use evfab_api::prelude::*;
use evfab_test_support::{CountingAllocator, pair_on, providers};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const LINKS: usize = 500;

fn main() {
    if !providers().contains(&"tcp") {
        return;
    }
    let mut pair = pair_on("tcp");
    let acceptor = pair.listen().unwrap();
    let pools = pair
        .ends
        .each_ref()
        .map(|end| ReceivePool::new(end.pool(2 * LINKS, 1024).unwrap(), LINKS).unwrap());
    let mut links = Vec::with_capacity(LINKS);
    let before = CountingAllocator::so_far().live_bytes;
    for _ in 0..LINKS {
        let link = pair.link_through(&acceptor).unwrap();
        pair.exchange(&link, 1024).unwrap();
        link.iter().zip(&pools).for_each(|(channel, pool)| channel.receive_from(pool).unwrap());
        links.push(link);
    }
    pair.poll();
    let bytes = (CountingAllocator::so_far().live_bytes - before) / (2 * LINKS) as i64;
    println!("{bytes} bytes for each of {} idle channels; the target is under 4096", 2 * LINKS);
}
