//! A peer of a later version is refused in words that name both versions.
//!
//! Each is a recorded one with its version changed.

use crate::v0_1_0::stored::Meeting::Refused;
use crate::v0_1_0::stored::{Transcript, library};
use crate::v0_1_0::{bench, cluster, echo};

/// The transcript, with each `old` replaced wherever it first stands in a line.
fn later(name: &str, changes: &[(&[u8], &[u8])]) -> Transcript {
    let mut transcript = Transcript::read(name);
    for line in &mut transcript.0 {
        for (old, new) in changes {
            if let Some(at) = line.bytes.windows(old.len()).position(|bytes| bytes == *old) {
                line.bytes.splice(at..at + old.len(), new.iter().copied());
            }
        }
    }
    transcript
}

#[test]
fn a_later_bench_is_refused() {
    let Some(_) = library() else { return };
    let transcript = later("bench", &[(b"evfb\x01", b"evfb\x63"), (b"protocol 1", b"protocol 99")]);
    for api in ["poll", "async"] {
        assert_eq!(bench::meet(&transcript, "stream", api), [Refused, Refused]);
    }
}

#[test]
fn a_later_rank_is_refused() {
    let Some(_) = library() else { return };
    let transcript = later(
        "cluster",
        &[(b"0.1.0 (protocol 1", b"9.9.9 (protocol 99"), (b"control\":1", b"control\":99")],
    );
    assert_eq!(cluster::meet(&transcript), [Refused, Refused]);
}

#[test]
fn a_later_connectionless_caller_is_refused() {
    let Some(_) = library() else { return };
    assert_eq!(echo::call(&later("connectionless", &[(b"evfR\x01", b"evfR\x63")])), Refused);
}
