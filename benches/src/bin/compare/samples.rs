//! What was measured, kept as lines of JSON, and its medians.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::plan::{Fabric, Kind, Part, Program};

/// The outcome of one run.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    /// For half a round trip, or for a stream's bytes of one message.
    pub micros: f64,
    /// Of half a round trip, at `PERCENTILES`.
    pub percentiles: [Option<f64>; 3],
    /// The share of the CPUs that other jobs took.
    pub disturbance: f64,
    /// Between the CPUs, in nanoseconds.
    pub distance: f64,
}

/// Whether the two CPUs shared a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Near,
    Far,
}

impl Placement {
    const BORDER_NANOS: f64 = 100.0;

    fn of(run: &Run) -> Self {
        if run.distance < Self::BORDER_NANOS { Self::Near } else { Self::Far }
    }
}

/// The outcome of one heat.
#[derive(Serialize, Deserialize)]
pub struct Race {
    pub part: Part,
    pub fabric: Fabric,
    pub kind: Kind,
    pub size: usize,
    pub runs: BTreeMap<Program, Run>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sample {
    Race(Race),
    /// Of one core, by a sleeping transport.
    IdlePercent(Fabric, f64),
    Instructions(BTreeMap<String, u32>),
}

/// The lower quartile, the median and the upper quartile.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Spread {
    pub fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let last = values.len().checked_sub(1)?;
        let [low, median, high] = [0.25, 0.5, 0.75].map(|share| {
            let place = last as f64 * share;
            let [below, above] = [place.floor(), place.ceil()].map(|at| values[at as usize]);
            below + (above - below) * place.fract()
        });
        Some(Self { low, median, high })
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self { low, median, high }, digits) = (self, f.precision().unwrap_or(2));
        write!(f, "{median:.digits$} ({low:.digits$}–{high:.digits$})")
    }
}

/// The rounds of one heat.
pub struct Rounds<'a> {
    races: Vec<&'a Race>,
    /// The commoner placement among all samples.
    usual: Placement,
}

impl Rounds<'_> {
    pub fn count(&self) -> usize {
        self.races.len()
    }

    /// Those in which all of `programs` ran with this placement.
    pub fn placed(mut self, placement: Placement, programs: [Program; 2]) -> Self {
        let is_placed = |run: &Run| Placement::of(run) == placement;
        self.races
            .retain(|race| programs.iter().all(|it| race.runs.get(it).is_some_and(is_placed)));
        Self { usual: placement, ..self }
    }

    /// Over the runs with the usual placement, if there are any, so that programs can be compared.
    pub fn median(&self, program: Program, figure: impl Fn(&Run) -> Option<f64>) -> Option<f64> {
        let runs = self.races.iter().filter_map(|race| race.runs.get(&program));
        let usual = runs.clone().filter(|run| Placement::of(run) == self.usual);
        let spread = Spread::of(usual.filter_map(&figure));
        spread.or_else(|| Spread::of(runs.filter_map(&figure))).map(|spread| spread.median)
    }

    pub fn micros(&self, program: Program) -> Option<f64> {
        self.median(program, |run| Some(run.micros))
    }

    /// Within each round: of times for a ping-pong, and of rates for a stream.
    pub fn ratio(&self, program: Program, base: Program) -> Option<Spread> {
        Spread::of(self.races.iter().filter_map(|race| {
            let times = race.runs.get(&program)?.micros / race.runs.get(&base)?.micros;
            Some(if race.kind == Kind::Pingpong { times } else { times.recip() })
        }))
    }
}

#[derive(Default)]
pub struct Samples {
    all: Vec<Sample>,
    file: Option<File>,
}

impl Samples {
    /// Reads the file if it exists, and adds to it from now on.
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |error: &dyn std::error::Error| format!("cannot use {path:?}: {error}");
        let file = File::options().read(true).append(true).create(true).open(path);
        let (mut file, mut text) = (file.map_err(|error| failed(&error))?, String::new());
        file.read_to_string(&mut text).map_err(|error| failed(&error))?;
        let all: serde_json::Result<_> =
            serde_json::Deserializer::from_str(&text).into_iter().collect();
        Ok(Self { all: all.map_err(|error| failed(&error))?, file: Some(file) })
    }

    pub fn add(&mut self, sample: Sample) -> Result<()> {
        if let Some(file) = &mut self.file {
            file.write_all((serde_json::to_string(&sample)? + "\n").as_bytes())?;
        }
        self.all.push(sample);
        Ok(())
    }

    fn races(&self, part: Part) -> impl Iterator<Item = &Race> {
        self.all.iter().filter_map(move |sample| match sample {
            Sample::Race(race) if race.part == part => Some(race),
            _ => None,
        })
    }

    pub fn runs(&self, part: Part) -> impl Iterator<Item = &Run> {
        self.races(part).flat_map(|race| race.runs.values())
    }

    /// With tcp first.
    pub fn fabrics(&self, part: Part) -> Vec<&Fabric> {
        let fabrics: BTreeSet<_> = self.races(part).map(|race| &race.fabric).collect();
        let mut fabrics = Vec::from_iter(fabrics);
        fabrics.sort_by_key(|fabric| fabric.provider != "tcp");
        fabrics
    }

    pub fn rounds(&self, part: Part, fabric: &Fabric, kind: Kind, size: usize) -> Rounds<'_> {
        let is_wanted = |race: &&Race| (&race.fabric, race.kind, race.size) == (fabric, kind, size);
        Rounds {
            races: self.races(part).filter(is_wanted).collect(),
            usual: self.usual_placement(),
        }
    }

    pub fn usual_placement(&self) -> Placement {
        let runs = self.runs(Part::Targets).chain(self.runs(Part::Sweep));
        let (near, far): (Vec<&Run>, Vec<&Run>) =
            runs.partition(|run| Placement::of(run) == Placement::Near);
        if near.len() > far.len() { Placement::Near } else { Placement::Far }
    }

    /// The highest that was seen.
    pub fn idle_percent(&self, wanted: &Fabric) -> Option<f64> {
        let percents = self.all.iter().filter_map(|sample| match sample {
            Sample::IdlePercent(fabric, percent) if fabric == wanted => Some(*percent),
            _ => None,
        });
        percents.reduce(f64::max)
    }

    pub fn instructions(&self) -> Option<&BTreeMap<String, u32>> {
        self.all.iter().rev().find_map(|sample| match sample {
            Sample::Instructions(counts) => Some(counts),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_lie_between_the_values() {
        let spread = Spread::of([4.0, 1.0, 3.0, 2.0].into_iter());
        assert_eq!(spread, Some(Spread { low: 1.75, median: 2.5, high: 3.25 }));
        assert_eq!(Spread::of(std::iter::empty()), None);
    }

    #[test]
    fn a_slower_program_has_a_higher_latency_and_a_lower_rate() {
        for (kind, expected) in [(Kind::Pingpong, 2.0), (Kind::Stream, 0.5)] {
            let runs = [(Program::Poll, 6.0), (Program::C, 3.0)]
                .map(|(program, micros)| (program, Run { micros, ..Run::default() }));
            let fabric = Fabric { provider: "tcp".into(), version: "2.6".into() };
            let race = Race { part: Part::Targets, fabric, kind, size: 1, runs: runs.into() };
            let ratio = Rounds { races: vec![&race], usual: Placement::Near }
                .ratio(Program::Poll, Program::C);
            assert_eq!(ratio.map(|spread| spread.median), Some(expected));
        }
    }
}
