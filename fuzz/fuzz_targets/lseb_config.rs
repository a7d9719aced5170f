//! LSEB's JSON. An error must be safe to print.
#![no_main]

use evfab::event_builder::lseb::LsebConfig;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match LsebConfig::parse(bytes) {
        Ok(file) => assert_eq!(file.names.len(), file.config.addresses.len()),
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    }
});
