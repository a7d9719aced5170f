//! Files, consumers, producers, descriptions and metrics, through the library.

mod consumers;
mod damage;
mod description;
mod detector;
mod files;
#[cfg(feature = "metrics")]
mod metrics;
mod producers;

use std::time::Duration;

/// For what must happen, on a machine that may be busy.
const PATIENCE: Duration = Duration::from_secs(60);

#[global_allocator]
static ALLOCATOR: evfab_test_support::CountingAllocator = evfab_test_support::CountingAllocator;

/// A name that no other test has.
fn name(test: &str) -> String {
    format!("{test}-{}", std::process::id())
}

#[track_caller]
fn assert_has(text: impl ToString, words: &str) {
    assert!(text.to_string().contains(words), "{words:?} is not in: {}", text.to_string());
}
