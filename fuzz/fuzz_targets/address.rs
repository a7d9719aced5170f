//! Short values that a user types. What parses must print as something that parses to the same.
#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

fn round_trip<T: FromStr + Display + Debug + PartialEq>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(value.to_string().parse().ok(), Some(value));
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    round_trip::<evfab::Address>(text);
    round_trip::<evfab::libfabric::TrafficClass>(text);
    round_trip::<evfab::sim::Profile>(text);
    let _ = evfab::sim::parse_seeds(text);
});
