//! Bytes that say where they belong.

/// Fills `bytes` with the pattern of `tag`. A shorter pattern is the start of a longer one.
pub(super) fn fill(bytes: &mut [u8], tag: u64) {
    let mut word = crate::arithmetic::mix(1, tag);
    for chunk in bytes.chunks_mut(8) {
        word = crate::arithmetic::mix(word, tag);
        chunk.copy_from_slice(&word.to_le_bytes()[..chunk.len()]);
    }
}

pub(super) fn of(tag: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(&mut bytes, tag);
    bytes
}
