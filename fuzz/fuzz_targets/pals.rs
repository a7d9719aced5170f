//! The file in which PALS describes a launch.
#![no_main]

#[path = "../../cluster/src/launcher/pals.rs"]
mod pals;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let host = pals::read(&file.path().to_string_lossy()).and_then(|layout| layout.host_of_rank_0);
    assert!(host.is_none_or(|name| name.chars().count() <= 64));
});
