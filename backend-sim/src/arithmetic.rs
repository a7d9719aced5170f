//! Arithmetic that gives the same result on every machine.

/// Adds a word to a hash that is the same in every build.
#[inline]
pub(crate) fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Saturates, as [`Time`](evfab_api::Time) does.
pub(crate) fn nanos(duration: std::time::Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
