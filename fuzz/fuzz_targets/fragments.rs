//! A message of fragments. Whatever the check lets through lies inside the message.
#![no_main]

#[allow(dead_code)]
#[path = "../../event-builder/src/layout.rs"]
mod layout;
#[allow(dead_code)]
#[path = "../../event-builder/src/builder/message.rs"]
mod message;

use evfab::event_builder::{Config, FragmentHeader};

libfuzzer_sys::fuzz_target!(|input: (u8, u8, bool, &[u8])| {
    let (count, gaps, checksums, bytes) = input;
    let layout = layout::Layout::new(&Config::new(Vec::new()).checksums(checksums));
    let cover = message::Cover { ids: 0..u64::from(count) + u64::from(gaps), count: count.into() };
    let index = message::Index::new(bytes, &cover, &layout, 0, 240);
    for payload in cover.ids.filter_map(|id| index.payload(id)) {
        assert!(bytes.get(payload).is_some());
    }
});
