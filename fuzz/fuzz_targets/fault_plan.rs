//! A plan that parses is saved as one that parses to the same.
#![no_main]

use evfab::sim::Plan;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(plan) = text.parse::<Plan>() {
        assert_eq!(plan.to_string().parse::<Plan>().unwrap(), plan);
    }
});
