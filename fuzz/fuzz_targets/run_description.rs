//! A run description is refused with its line, or gives settings that can be checked.
#![no_main]

use evfab::experiment::description::Description;

libfuzzer_sys::fuzz_target!(|text: &str| {
    match text.parse::<Description>() {
        Ok(run) => drop(run.config(run.addresses()).check()),
        Err(error) => assert!(error.to_string().starts_with("line ")),
    }
});
