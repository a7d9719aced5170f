//! A source of generated fragments.

use std::time::Duration;

use evfab_api::Time;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Packer, Source, Supply};
use crate::{BoxError, FragmentHeader};

/// Lengths drawn at the start and then reused. A prime, so that blocks of any size differ.
const LENGTHS: usize = 4093;
/// LSEB rounds each fragment's length down to a multiple of this.
const GRAIN: usize = 32;
const NANOS_PER_SECOND: u128 = 1_000_000_000;

/// A [`Source`] of made-up fragments with LSEB's lengths: normally distributed, cut at the run's
/// fragment size, and rounded down to 32 bytes with the header.
///
/// With checksums on it writes every payload. Otherwise it writes only headers, as LSEB does.
#[derive(Clone, Debug)]
pub struct Generator {
    payload_lengths: Vec<usize>,
    events_per_second: Option<u64>,
    writes_payloads: bool,
    /// When it was first asked, and for which event.
    start: Option<(Time, u64)>,
}

impl Generator {
    /// Payloads of `mean` bytes with this standard deviation, as fast as they are taken.
    pub fn new(mean: usize, std_dev: usize, seed: u64) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let lengths = (0..LENGTHS).map(|_| {
            // Twelve uniform draws are close to normal, and the same on every platform.
            let normal = (0..12).map(|_| random.random::<f64>()).sum::<f64>() - 6.0;
            (mean as f64 + std_dev as f64 * normal) as usize
        });
        Self {
            payload_lengths: lengths.collect(),
            events_per_second: None,
            writes_payloads: false,
            start: None,
        }
    }

    /// Supplies at most this many events a second: at least 1. When the run stops, it catches up
    /// with the other sources at once.
    #[must_use]
    pub fn events_per_second(self, rate: u64) -> Self {
        Self { events_per_second: Some(rate.max(1)), ..self }
    }

    /// Writes every payload even without checksums, so that the same seed gives the same bytes.
    #[must_use]
    pub fn writing_payloads(self) -> Self {
        Self { writes_payloads: true, ..self }
    }

    /// How many of the wanted events are due, and when all are.
    fn due(&mut self, packer: &Packer) -> (u64, Time) {
        let Some(rate) = self.events_per_second.map(u128::from).filter(|_| !packer.is_stopping())
        else {
            return (packer.wanted(), Time::ZERO);
        };
        let (start, first) = *self.start.get_or_insert((packer.now(), packer.next_event()));
        let supplied = u128::from(packer.next_event().saturating_sub(first));
        let happened = (packer.now() - start).as_nanos() * rate / NANOS_PER_SECOND;
        if supplied > happened {
            // The node has skipped events, to a point where the other sources' clocks are.
            self.start = None;
            return self.due(packer);
        }
        let wanted = u128::from(packer.wanted());
        let nanos = ((supplied + wanted) * NANOS_PER_SECOND).div_ceil(rate);
        let all_due = start + Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX));
        ((happened - supplied).min(wanted) as u64, all_due)
    }
}

impl Default for Generator {
    /// LSEB's 200 ± 20 bytes.
    fn default() -> Self {
        Self::new(200, 20, 0)
    }
}

impl Source for Generator {
    fn start_run(&mut self, _: u64) -> Result<(), BoxError> {
        self.start = None;
        Ok(())
    }

    fn fill(&mut self, packer: &mut Packer) -> Supply {
        let (count, all_due) = self.due(packer);
        let (longest, writes_payload) =
            (packer.max_payload(), self.writes_payloads || packer.has_checksums());
        let first = packer.next_event();
        let (before, after) = self.payload_lengths.split_at((first % LENGTHS as u64) as usize);
        for (event, drawn) in (first..first + count).zip(after.iter().chain(before).cycle()) {
            let rounded = (longest.min(*drawn) + FragmentHeader::SIZE) / GRAIN * GRAIN;
            let pattern = (event as u8).wrapping_mul(31) ^ packer.rank() as u8;
            let pushed =
                packer.push_with(rounded.saturating_sub(FragmentHeader::SIZE), |payload| {
                    if writes_payload {
                        payload
                            .iter_mut()
                            .enumerate()
                            .for_each(|(at, byte)| *byte = pattern ^ at as u8);
                    }
                });
            debug_assert_eq!(pushed, Ok(()));
        }
        if packer.is_full() { Supply::More } else { Supply::At(all_due) }
    }
}
