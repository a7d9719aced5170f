//! The results as Markdown.

use crate::plan::{
    BLOCK, FRAGMENT, Fabric, Kind, LARGE, MEDIUM, PERCENTILES, Part, Program, SIZES, SMALL, bytes,
};
use crate::samples::{Placement, Samples, Spread};

const MOST_INSTRUCTIONS: u32 = 220;
const MOST_IDLE_PERCENT: f64 = 1.0;

fn table(headings: Vec<String>, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let rule = format!("|{}\n", "---|".repeat(headings.len()));
    line(headings) + &rule + &rows.into_iter().map(line).collect::<String>()
}

fn row(first: &[&str], rest: impl IntoIterator<Item = Option<String>>) -> Vec<String> {
    let rest = rest.into_iter().map(Option::unwrap_or_default);
    first.iter().map(ToString::to_string).chain(rest).collect()
}

fn headings(first: &[&str], rest: &[impl ToString]) -> Vec<String> {
    row(first, rest.iter().map(|heading| Some(heading.to_string())))
}

fn verdict(figure: impl std::fmt::Display, is_met: bool) -> String {
    if is_met { figure.to_string() } else { format!("**{figure}, missed**") }
}

/// Three significant digits.
fn rounded(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize)
}

/// In Gb/s.
pub fn bandwidth(size: usize, micros: f64) -> f64 {
    size as f64 * 8e-3 / micros
}

/// A bound on the ratio of one program to another: from above for a ping-pong, else from below.
struct Target {
    kind: Kind,
    size: usize,
    programs: [Program; 2],
    bound: f64,
    /// The providers that have another.
    exceptions: &'static [(&'static str, f64)],
}

impl Target {
    const ALL: [Self; 11] = {
        use {Kind::*, Program::*};
        [
            Self::new(Pingpong, SMALL, [Poll, C], 1.05).except(&[("shm", 1.10)]),
            Self::new(Pingpong, MEDIUM, [Poll, C], 1.10),
            Self::new(Pingpong, BLOCK, [Poll, C], 1.10),
            Self::new(Stream, BLOCK, [Poll, C], 0.97).except(&[("tcp:rdm", 0.95)]),
            Self::new(Stream, LARGE, [Poll, C], 0.97).except(&[("tcp:rdm", 0.95), ("shm", 0.98)]),
            Self::new(Stream, BLOCK, [Async, Poll], 0.95),
            Self::new(Stream, BLOCK, [Link, Poll], 0.7),
            Self::new(Pingpong, SMALL, [Poll, Ucx], 1.0),
            Self::new(Stream, SMALL, [Poll, Ucx], 1.0),
            Self::new(Stream, BLOCK, [Poll, Ucx], 1.0),
            Self::new(Stream, LARGE, [Poll, Ucx], 1.0),
        ]
    };

    const fn new(kind: Kind, size: usize, programs: [Program; 2], bound: f64) -> Self {
        Self { kind, size, programs, bound, exceptions: &[] }
    }

    const fn except(self, exceptions: &'static [(&'static str, f64)]) -> Self {
        Self { exceptions, ..self }
    }

    fn row(&self, samples: &Samples, fabrics: &[&Fabric]) -> Vec<String> {
        let ([program, base], size) = (self.programs, bytes(self.size));
        let name = match (self.kind, program) {
            (Kind::Pingpong, _) => format!("Round trip of {size}, {program} ÷ {base}"),
            (_, Program::Link) => format!("Bytes a second, {FRAGMENT} B by link ÷ {size} stream"),
            (_, Program::Async) => format!("Stream of {size}, async ÷ poll"),
            _ => format!("Stream of {size}, {program} ÷ {base}"),
        };
        let sign = if self.kind == Kind::Pingpong { '≤' } else { '≥' };
        let others =
            self.exceptions.iter().map(|(name, bound)| format!("; {name} {sign} {bound:.2}"));
        let bound = format!("{sign} {:.2}{}", self.bound, others.collect::<String>());
        let figure = |fabric: &&Fabric| {
            let rounds = samples.rounds(Part::Targets, fabric, self.kind, self.size);
            let ratio = rounds.ratio(program, base)?;
            let exception = self.exceptions.iter().find(|(name, _)| *name == fabric.provider);
            let bound = exception.map_or(self.bound, |(_, bound)| *bound);
            let is_met = match self.kind {
                Kind::Pingpong => ratio.median <= bound,
                Kind::Stream => ratio.median >= bound,
            };
            Some(verdict(ratio, is_met))
        };
        row(&[&name, &bound], fabrics.iter().map(figure))
    }
}

fn targets(samples: &Samples) -> Option<String> {
    let fabrics = samples.fabrics(Part::Targets);
    let count = samples.rounds(Part::Targets, fabrics.first()?, Kind::Pingpong, SMALL).count();
    let idle = fabrics.iter().map(|fabric| {
        let percent = samples.idle_percent(fabric)?;
        Some(verdict(format!("{percent:.2}%"), percent < MOST_IDLE_PERCENT))
    });
    let idle = row(&["CPU asleep, with 500 channels", &format!("< {MOST_IDLE_PERCENT}%")], idle);
    let rows = Target::ALL.iter().map(|target| target.row(samples, &fabrics)).chain([idle]);
    let table = table(headings(&[&format!("Over {count} rounds"), "Target"], &fabrics), rows);
    let runs = || samples.runs(Part::Targets);
    let others = Spread::of(runs().map(|run| 100.0 * run.disturbance.max(0.0)))?;
    Some(format!("{table}\nOther jobs took {others:.1} percent of the CPUs during a run.\n"))
}

/// The ratios that depend on whether the CPUs share a cache.
fn placements(samples: &Samples) -> Option<String> {
    use Program::*;
    let fabrics = samples.fabrics(Part::Targets);
    fabrics.first()?;
    let measures = [
        ("Round trip of 64 B, evfab ÷ C", Kind::Pingpong, SMALL, [Poll, C]),
        ("Link ÷ stream", Kind::Stream, BLOCK, [Link, Poll]),
        ("Link ÷ C that batches", Kind::Stream, BLOCK, [Link, BatchingC]),
    ];
    let mut rows = Vec::new();
    for (name, kind, size, programs) in measures {
        for placement in [Placement::Near, Placement::Far] {
            let cells = fabrics.iter().map(|fabric| {
                let rounds = samples.rounds(Part::Targets, fabric, kind, size);
                let rounds = rounds.placed(placement, programs);
                Some(format!("{}, {}", rounds.ratio(programs[0], programs[1])?, rounds.count()))
            });
            rows.push(row(&[name, &format!("{placement:?}")], cells));
        }
    }
    Some(table(headings(&["Ratio, and its number of rounds", "CPUs"], &fabrics), rows))
}

/// For the heading of a table of medians.
fn placed(samples: &Samples, title: &str) -> String {
    format!("{title}; CPUs {}", format!("{:?}", samples.usual_placement()).to_lowercase())
}

/// The figures behind the targets' ratios.
fn figures(samples: &Samples) -> Option<String> {
    use Program::*;
    let fabrics = samples.fabrics(Part::Targets);
    fabrics.first()?;
    let measures = [
        ("Half a round trip of 64 B, µs", Kind::Pingpong, SMALL, &[Poll, C, Ucx][..]),
        ("Stream of 64 B, million a second", Kind::Stream, SMALL, &[Poll, C, Ucx]),
        ("Stream of 128 KiB, Gb/s", Kind::Stream, BLOCK, &[Poll, C, Ucx]),
        ("Stream of 1 MiB, Gb/s", Kind::Stream, LARGE, &[Poll, C, Ucx]),
        ("200 B by link, million a second", Kind::Stream, BLOCK, &[Link]),
    ];
    let rows = measures.map(|(name, kind, size, programs)| {
        let figure = |fabric, program| {
            let micros = samples.rounds(Part::Targets, fabric, kind, size).micros(program)?;
            Some(rounded(match (kind, size, program) {
                (Kind::Pingpong, ..) => micros,
                (_, _, Link) => size as f64 / FRAGMENT as f64 / micros,
                (_, SMALL, _) => micros.recip(),
                _ => bandwidth(size, micros),
            }))
        };
        let cells = fabrics.iter().map(|fabric| {
            let figures = programs.iter().filter_map(|program| figure(fabric, *program));
            Some(figures.collect::<Vec<_>>().join(" / "))
        });
        row(&[name], cells)
    });
    Some(table(headings(&[&placed(samples, "evfab / C / UCX")], &fabrics), rows))
}

fn percentiles(samples: &Samples) -> Option<String> {
    let fabrics = samples.fabrics(Part::Sweep);
    fabrics.first()?;
    let programs = Kind::Pingpong.programs().iter().filter(|it| **it != Program::FiPingpong);
    let rows = programs.map(|program| {
        let cells = fabrics.iter().map(|fabric| {
            let rounds = samples.rounds(Part::Sweep, fabric, Kind::Pingpong, SMALL);
            let each = (0..PERCENTILES.len()).map(|place| {
                rounds.median(*program, |run| run.percentiles[place]).map_or("?".into(), rounded)
            });
            Some(each.collect::<Vec<_>>().join(" / "))
        });
        row(&[&program.to_string()], cells)
    });
    Some(table(headings(&[&placed(samples, "p50 / p99 / p99.9, µs")], &fabrics), rows))
}

/// Every program's ratio to C at every size.
pub fn sweep(samples: &Samples) -> String {
    let mut tables = Vec::new();
    for fabric in samples.fabrics(Part::Sweep) {
        for (kind, what) in [(Kind::Pingpong, "time"), (Kind::Stream, "rate")] {
            let programs = &kind.programs()[1..];
            let rows = SIZES.map(|size| {
                let rounds = samples.rounds(Part::Sweep, fabric, kind, size);
                let ratio =
                    |program: &Program| Some(rounds.ratio(*program, Program::C)?.to_string());
                row(&[&bytes(size)], programs.iter().map(ratio))
            });
            let title = format!("{fabric}, {}: {what} ÷ C's", kind.name());
            tables.push(table(headings(&[&title], programs), rows));
        }
    }
    tables.join("\n")
}

fn instructions(samples: &Samples) -> Option<String> {
    let counts = samples.instructions()?;
    let cases = [
        ("Send of 64 B, which is injected", "inject", true),
        ("Send of 4 KiB", "send", true),
        ("Receive", "receive", true),
        ("Poll that finds nothing", "empty", false),
    ];
    let rows = cases.map(|(name, case, has_target)| {
        let alone = counts.get(case).copied().unwrap_or_default();
        let bounds = [("", MOST_INSTRUCTIONS), ("-500", alone + alone / 10)];
        let erased = counts.get(&format!("{case}-erased")).copied().unwrap_or_default();
        let (most_async, most_c) =
            if case == "send" { (450, erased + 30) } else { (400, u32::MAX) };
        let others = [("-erased", u32::MAX), ("-async", most_async), ("-c", most_c)];
        let cells = bounds.into_iter().chain(others).map(|(suffix, most)| {
            let count = counts.get(&format!("{case}{suffix}"))?;
            Some(verdict(count, !has_target || *count <= most))
        });
        let target = format!("≤ {MOST_INSTRUCTIONS}; 500 channels within 10%");
        row(&[name, if has_target { &target } else { "" }], cells)
    });
    let columns = ["1 channel", "500 channels", "Erased", "Async", "C"];
    Some(table(headings(&["Instructions", "Target"], &columns), rows))
}

/// The tables of the manual that there are samples for, each with its name.
pub fn for_manual(samples: &Samples) -> Vec<(&'static str, String)> {
    let tables = [
        ("targets", targets(samples)),
        ("placements", placements(samples)),
        ("figures", figures(samples)),
        ("percentiles", percentiles(samples)),
        ("instructions", instructions(samples)),
    ];
    tables.into_iter().filter_map(|(name, table)| Some((name, table?))).collect()
}

/// Puts `table` between the marks that have its name.
pub fn replace(page: &str, name: &str, table: &str) -> Option<String> {
    let (open, close) = (format!("<!-- {name} -->\n"), format!("\n<!-- /{name} -->"));
    let (before, rest) = page.split_once(&open)?;
    Some([before, &open, table, &close, rest.split_once(&close)?.1].concat())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{Race, Run, Sample};

    #[test]
    fn a_round_trip_may_cost_more_on_shm() {
        let mut samples = Samples::default();
        for provider in ["shm", "tcp"] {
            let runs = [(Program::Poll, 1.08), (Program::C, 1.0)]
                .map(|(program, micros)| (program, Run { micros, ..Run::default() }));
            let fabric = Fabric { provider: provider.into(), version: "2.6".into() };
            let (part, kind) = (Part::Targets, Kind::Pingpong);
            let race = Race { part, fabric, kind, size: SMALL, runs: runs.into() };
            samples.add(Sample::Race(race)).unwrap();
        }
        let table = targets(&samples).unwrap();
        assert!(table.contains("| **1.08 (1.08–1.08), missed** | 1.08 (1.08–1.08) |"), "{table}");
    }
}
