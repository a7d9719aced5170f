//! A message of fragments. Whatever the check lets through lies inside the message.
#![no_main]

#[allow(dead_code)]
#[path = "../../event-builder/src/fragment.rs"]
mod fragment;

/// What that file needs of the settings.
struct Config {
    block_events: usize,
    max_fragment_size: usize,
    checksums: bool,
    events: Option<u64>,
}

impl Config {
    fn nodes(&self) -> usize {
        2
    }
}

libfuzzer_sys::fuzz_target!(|input: (u8, bool, &[u8])| {
    let (events, checksums, message) = input;
    let block_events = usize::from(events) + 1;
    let config = Config { block_events, max_fragment_size: 240, checksums, events: None };
    let index = fragment::Layout::new(&config).index(message, 0, 0);
    for payload in (0..index.fragments()).filter_map(|position| index.payload(position)) {
        assert!(message.get(payload).is_some());
    }
});
