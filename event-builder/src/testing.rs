//! What the property tests share.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

/// The same cases on every run. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` give a longer fuzz.
pub(crate) fn seeded() -> ProptestConfig {
    let mut config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = 4000;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

/// Valid input with a few bytes overwritten, and sometimes cut short or made longer.
pub(crate) fn damage(valid: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), 0..8u8, Just(255)];
    let edits = prop::collection::vec((any::<Index>(), byte), 0..4);
    let cut = prop::option::weighted(0.2, any::<Index>());
    let tail = prop::option::weighted(0.2, prop::collection::vec(any::<u8>(), 1..40));
    (valid, edits, cut, tail).prop_map(|(mut bytes, edits, cut, tail)| {
        let len = bytes.len();
        for (at, byte) in edits.into_iter().filter(|_| len > 0) {
            bytes[at.index(len)] = byte;
        }
        bytes.truncate(cut.map_or(len, |at| at.index(len + 1)));
        bytes.extend(tail.into_iter().flatten());
        bytes
    })
}
