//! What is known to be weak in each provider and version, and that evfab cannot hide.

use super::Finding;

struct Weakness {
    provider: &'static str,
    /// The oldest version that was checked and found free of it.
    absent_from: Option<(u32, u32)>,
    finding: &'static str,
    remedy: &'static str,
}

const WEAKNESSES: &[Weakness] = &[
    Weakness {
        provider: "tcp",
        absent_from: Some((1, 17)),
        finding: "loses the data of a rejection",
        remedy: "Use libfabric 1.17 or later",
    },
    Weakness {
        provider: "tcp",
        absent_from: Some((1, 22)),
        finding: "visits every channel in each poll, and cannot sleep while a message waits for a receive",
        remedy: "With hundreds of peers, use libfabric 1.22 or later",
    },
    Weakness {
        provider: "verbs",
        absent_from: Some((1, 22)),
        finding: "leaks a connection id with each request that is rejected",
        remedy: "If a listener rejects many, use libfabric 1.22 or later",
    },
    Weakness {
        provider: "sockets",
        absent_from: None,
        finding: "is deprecated and slow, cannot wake a sleeper, buffers unreceived messages without bound, and lets one frozen peer stall all channels",
        remedy: "Use tcp",
    },
    Weakness {
        provider: "verbs",
        absent_from: Some((1, 22)),
        finding: "sets aside completion queue space for every channel's whole receive queue, which limits the channels",
        remedy: "Lower the receive depth, or use libfabric 1.22 or later",
    },
    Weakness {
        provider: "shm",
        absent_from: None,
        finding: "cannot wake a sleeper, so an event can be 10 ms late",
        remedy: "Poll without sleeping where latency matters",
    },
];

pub(super) fn of(provider: &str, version: (u32, u32)) -> impl Iterator<Item = Finding> {
    let applies = move |weakness: &&Weakness| {
        weakness.provider == provider && weakness.absent_from.is_none_or(|fixed| version < fixed)
    };
    WEAKNESSES.iter().filter(applies).map(move |weakness| {
        let finding =
            format!("{provider} in libfabric {}.{} {}", version.0, version.1, weakness.finding);
        Finding::new(finding, weakness.remedy)
    })
}
