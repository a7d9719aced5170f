//! Draws faults from a seed.

use std::time::Duration;

use evfab_api::Time;
use evfab_api::provider::errno;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::arithmetic::nanos;
use crate::fault::{FaultPoint, Trigger};
use crate::{Fault, FaultKind, Profile, RegistrationCause};

const MAX_INTENSITY: u32 = 1000;

/// Which faults a seed may draw, for [`Simulation::unleash`](crate::Simulation::unleash).
///
/// Each seed switches about half of the kinds off, so that rare ones are not drowned out. Every
/// fault has begun and ended by the end of the period, and crashed nodes have restarted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chaos {
    period: Duration,
    kinds: Vec<FaultKind>,
    spared: Vec<String>,
    intensity: u32,
}

impl Chaos {
    /// Faults of every kind on every node, for `period` of virtual time.
    pub fn new(period: Duration) -> Self {
        Self { period, kinds: FaultKind::ALL.to_vec(), spared: Vec::new(), intensity: 1 }
    }

    /// Draws these kinds only.
    #[must_use]
    pub fn only(mut self, kinds: &[FaultKind]) -> Self {
        self.kinds.retain(|kind| kinds.contains(kind));
        self
    }

    /// Never draws these kinds.
    #[must_use]
    pub fn without(mut self, kinds: &[FaultKind]) -> Self {
        self.kinds.retain(|kind| !kinds.contains(kind));
        self
    }

    /// Draws no fault for this node. It can still be cut off from a node that has one.
    #[must_use]
    pub fn sparing(mut self, node: impl Into<String>) -> Self {
        self.spared.push(node.into());
        self
    }

    /// Sets the most faults of one kind on one node, from 1, which is the default, to 1,000.
    #[must_use]
    pub fn intensity(self, intensity: u32) -> Self {
        Self { intensity: intensity.clamp(1, MAX_INTENSITY), ..self }
    }
}

/// A [`Chaos`] at work. It has its own random numbers, so a replay without it runs the same.
pub(crate) struct ChaosState {
    chaos: Chaos,
    profile: Profile,
    pub(crate) end: Time,
    pub(crate) random: ChaCha8Rng,
}

impl ChaosState {
    pub(crate) fn new(mut chaos: Chaos, seed: u64, profile: Profile, now: Time) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(now.as_nanos().saturating_add(1));
        let kept = chaos.kinds.choose(&mut random).copied();
        chaos.kinds.retain(|kind| random.random() || Some(*kind) == kept);
        Self { end: now + chaos.period, chaos, profile, random }
    }

    /// The faults of one node, whose sites have been passed `counts` times.
    pub(crate) fn draw(&mut self, node: &str, counts: &[u64], now: Time) -> Vec<Fault> {
        let mut faults = Vec::new();
        let span = nanos(self.end - now);
        if span < 4 || self.chaos.spared.iter().any(|spared| spared == node) {
            return faults;
        }
        for kind in self.chaos.kinds.clone() {
            for _ in 0..self.random.random_range(0..=self.chaos.intensity) {
                let start = self.random.random_range(1..span - 1);
                let mut fault = self.settings(Fault::new(kind, node), span - start);
                // Some sites are passed only at the start, which a random time would miss.
                fault.trigger = match kind.point() {
                    Some(point) if self.random.random() => {
                        let most = if matches!(point, FaultPoint::Post | FaultPoint::Completion) {
                            200
                        } else {
                            4
                        };
                        Trigger::Nth(counts[point as usize] + self.random.random_range(1..=most))
                    }
                    _ => Trigger::At(now + Duration::from_nanos(start)),
                };
                faults.push(fault);
            }
        }
        faults
    }

    fn settings(&mut self, fault: Fault, time_left: u64) -> Fault {
        let fault = match self.errors(fault.kind).choose(&mut self.random) {
            Some(&(err, prov_errno)) => fault.error(err, prov_errno),
            None => fault,
        };
        match fault.kind {
            FaultKind::RegistrationError => {
                let cause = RegistrationCause::NAMES.choose(&mut self.random);
                fault.cause(cause.map(|(cause, _)| *cause).unwrap_or_default())
            }
            FaultKind::Busy => fault.count(self.random.random_range(1..=12)),
            FaultKind::LateCompletion => fault.delay(self.up_to(time_left / 8)),
            FaultKind::SlowNode => {
                fault.lasting(self.up_to(time_left / 2)).delay(self.up_to(time_left / 16))
            }
            kind if kind.settings().contains(&"for") => fault.lasting(self.up_to(time_left)),
            _ => fault,
        }
    }

    /// Short times are as likely as long ones.
    fn up_to(&mut self, most: u64) -> Duration {
        let most = (most >> self.random.random_range(0..5u32)).max(1);
        Duration::from_nanos(self.random.random_range(1..=most))
    }

    fn errors(&self, kind: FaultKind) -> &'static [(i32, i32)] {
        use FaultKind::*;
        use errno::*;
        match (kind, self.profile.has_queue_pairs()) {
            (ConnectError | HandshakeError | AcceptError, true) => &[
                (ECONNREFUSED, -8),
                (ECONNREFUSED, -10),
                (ECONNREFUSED, -4),
                (ECONNREFUSED, -3),
                (ETIMEDOUT, -ETIMEDOUT),
            ],
            (ConnectError | HandshakeError | AcceptError, false) => {
                &[(ECONNREFUSED, 0), (ECONNRESET, 0), (EHOSTUNREACH, 0), (ETIMEDOUT, 0)]
            }
            (CompletionError, true) => &[(EIO, 2), (EIO, 11), (EIO, 12), (EIO, 13)],
            (CompletionError | ChannelError, _) => &[(EIO, 0), (ECONNRESET, 0), (ETIMEDOUT, 0)],
            _ => &[],
        }
    }
}
