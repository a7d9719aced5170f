//! Every pair of ranks as a cell, coloured by how much worse it is than the median.

use maud::{Markup, html};

use super::{PairCheck, Report};
use crate::Status;
use crate::statistics::{Spread, figure};

/// With more ranks, a cell stands for a block of them and shows its worst link.
const MOST_ROWS: usize = 64;
/// With more, the figures are only in the cells' titles.
const MOST_ROWS_WITH_FIGURES: usize = 16;
/// How many times worse than the median each further shade is.
const SHADES: [f64; 4] = [1.25, 1.5, 2.0, 4.0];

struct Metric {
    title: &'static str,
    unit: &'static str,
    /// Of a link, in the direction that starts at its first or its second rank.
    value: fn(&PairCheck, usize) -> Option<f64>,
    times_worse: fn(f64, Spread) -> f64,
}

const METRICS: [Metric; 2] = [
    Metric {
        title: "Half a round trip",
        unit: "µs",
        value: |link, _| link.half_rtt_us,
        times_worse: |value, all| value / all.middle[0],
    },
    Metric {
        title: "Bandwidth from row to column",
        unit: "Gb/s",
        value: |link, direction| link.gbit_per_s.map(|rates| rates[direction]),
        times_worse: |value, all| all.middle[1] / value,
    },
];

#[derive(Clone, Copy)]
struct Cell<'a> {
    link: &'a PairCheck,
    value: Option<f64>,
    /// Infinite for a failed link, and 0 for a skipped one.
    times_worse: f64,
}

impl Metric {
    fn worst_cells<'a>(
        &self,
        links: &'a [PairCheck],
        block: usize,
        rows: usize,
    ) -> Vec<Vec<Option<Cell<'a>>>> {
        let directed = || links.iter().flat_map(|link| [(link, 0), (link, 1)]);
        let spread =
            Spread::of(directed().filter_map(|(link, direction)| (self.value)(link, direction)));
        let mut grid = vec![vec![None::<Cell<'a>>; rows]; rows];
        for (link, direction) in directed() {
            let value = (self.value)(link, direction);
            let times_worse = match value.zip(spread) {
                _ if link.status == Status::Failed => f64::INFINITY,
                Some((value, spread)) => (self.times_worse)(value, spread).min(f64::MAX),
                None => 0.0,
            };
            let [from, to] = [direction, 1 - direction].map(|end| link.ranks[end] / block);
            if let Some(worst) = grid.get_mut(from).and_then(|row| row.get_mut(to))
                && worst.is_none_or(|worst| times_worse > worst.times_worse)
            {
                *worst = Some(Cell { link, value, times_worse });
            }
        }
        grid
    }

    fn cell(&self, report: &Report, cell: Cell<'_>, shows_figure: bool) -> Markup {
        let Cell { link, value, times_worse } = cell;
        let (class, sign) = match link.status {
            Status::Failed => ("dead".into(), "×"),
            Status::Skipped => ("unchecked".into(), "–"),
            _ => (
                format!("shade{}", SHADES.iter().filter(|shade| times_worse > **shade).count()),
                "",
            ),
        };
        let value = value.map(figure);
        let said =
            link.reason.clone().or(value.as_ref().map(|value| format!("{value} {}", self.unit)));
        html! {
            td.(class) title={ (report.pair_title(link.ranks)) ": " (said.unwrap_or_default()) } {
                (value.as_deref().filter(|_| shows_figure).unwrap_or(sign))
            }
        }
    }
}

pub(super) fn render(report: &Report, links: &[PairCheck]) -> Markup {
    let ranks = report.hosts.len().max(1);
    let block = ranks.div_ceil(MOST_ROWS);
    let rows = ranks.div_ceil(block);
    let is_roomy = rows <= MOST_ROWS_WITH_FIGURES;
    let label = |row: usize| match report.hosts.get(row).filter(|_| block == 1) {
        Some(host) => format!("{} ({row})", host.name.as_deref().unwrap_or("unknown")),
        None => format!("{}–{}", row * block, ranks.min((row + 1) * block) - 1),
    };
    html! {
        .maps {
            @for metric in &METRICS {
                table.map.dense[!is_roomy] {
                    caption { (metric.title) ", " (metric.unit) }
                    tr { td {} @for column in 0..rows { th { span { (column * block) } } } }
                    @for (row, cells) in metric.worst_cells(links, block, rows).into_iter().enumerate() {
                        tr {
                            th { (label(row)) }
                            @for cell in cells {
                                @match cell { Some(cell) => (metric.cell(report, cell, is_roomy)), None => td {} }
                            }
                        }
                    }
                }
            }
        }
        p.legend {
            span.shade0 { "near the median" }
            @for (shade, factor) in (1..).zip(SHADES) { span.{ "shade" (shade) } { (factor) " times worse" } }
            span.dead { "× failed" }
            span.unchecked { "– skipped" }
            @if block > 1 { " Each cell shows the worst link between two blocks of " (block) " ranks." }
        }
    }
}
