//! A message of fragments. Whatever the check lets through lies inside the message.
#![no_main]

#[allow(dead_code)]
#[path = "../../event-builder/src/fragment.rs"]
mod fragment;

use evfab::event_builder::Config;

libfuzzer_sys::fuzz_target!(|input: (u8, bool, &[u8])| {
    let (events, checksums, message) = input;
    let config = Config::new(Vec::new()).block_events(usize::from(events) + 1).checksums(checksums);
    let index = fragment::Layout::new(&config).index(message, 0, 0);
    for payload in (0..index.fragments()).filter_map(|position| index.payload(position)) {
        assert!(message.get(payload).is_some());
    }
});
