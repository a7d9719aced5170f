//! The sweep as pictures: one for each kind of run, with a panel for each fabric.

use std::path::Path;

use plotters::coord::Shift;
use plotters::prelude::*;

use crate::Result;
use crate::plan::{Fabric, Kind, Part, Program, SIZES, bytes};
use crate::samples::Samples;
use crate::tables::bandwidth;

const PANEL: (u32, u32) = (440, 330);
const COLUMNS: usize = 2;
const FONT: &str = "sans-serif";

/// Okabe and Ito's colours, which the colour-blind can tell apart. C lies wide beneath the others.
fn style(program: Program) -> ShapeStyle {
    match program {
        Program::C | Program::BatchingC => RGBColor(190, 190, 190).stroke_width(7),
        Program::Poll | Program::Link => RGBColor(0, 114, 178).stroke_width(2),
        Program::Erased => RGBColor(86, 180, 233).stroke_width(1),
        Program::Async => RGBColor(0, 158, 115).stroke_width(1),
        Program::FiPingpong => RGBColor(204, 121, 167).stroke_width(2),
        Program::Ucx => RGBColor(213, 94, 0).stroke_width(2),
    }
}

/// Points with the binary logarithm of the size.
fn line(samples: &Samples, fabric: &Fabric, kind: Kind, program: Program) -> Vec<(i32, f64)> {
    let point = |size: usize| {
        let micros = samples.rounds(Part::Sweep, fabric, kind, size).micros(program)?;
        let value = if kind == Kind::Pingpong { micros } else { bandwidth(size, micros) };
        Some((size.ilog2() as i32, value))
    };
    SIZES.into_iter().filter_map(point).collect()
}

fn draw_panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    samples: &Samples,
    fabric: &Fabric,
    kind: Kind,
) -> Result<()> {
    let lines: Vec<_> = (kind.programs().iter())
        .map(|program| (*program, line(samples, fabric, kind, *program)))
        .collect();
    let values = lines.iter().flat_map(|(_, line)| line).map(|(_, value)| *value);
    let (low, high) = (values.clone().fold(f64::MAX, f64::min), values.fold(0.0, f64::max));
    let ticks = SIZES.map(|size| size.ilog2() as i32);
    let sizes = (ticks[0]..ticks[ticks.len() - 1]).with_key_points(ticks.to_vec());
    let mut chart = ChartBuilder::on(area)
        .caption(fabric.to_string(), (FONT, 19))
        .margin(8)
        .margin_right(28)
        .x_label_area_size(26)
        .y_label_area_size(58)
        .build_cartesian_2d(sizes, (low / 1.3..high * 1.3).log_scale())?;
    let (title, corner) = match kind {
        Kind::Pingpong => ("half a round trip, µs", SeriesLabelPosition::UpperLeft),
        Kind::Stream => ("Gb/s", SeriesLabelPosition::LowerRight),
    };
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .label_style((FONT, 14))
        .x_label_formatter(&|power| bytes(1 << power))
        .y_label_formatter(&|value| ((value * 1e4).round() / 1e4).to_string())
        .y_desc(title)
        .draw()?;
    for (program, points) in lines {
        let key = move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style(program));
        let series = chart.draw_series(LineSeries::new(points, style(program)))?;
        series.label(program.to_string()).legend(key);
    }
    let mut legend = chart.configure_series_labels();
    Ok(legend.position(corner).label_font((FONT, 14)).background_style(WHITE.mix(0.8)).draw()?)
}

/// Writes `pingpong.svg` and `stream.svg`, if there are samples of the sweep.
pub fn draw(samples: &Samples, folder: &Path) -> Result<()> {
    let fabrics = samples.fabrics(Part::Sweep);
    let (rows, columns) = (fabrics.len().div_ceil(COLUMNS), fabrics.len().min(COLUMNS));
    for kind in Kind::ALL.into_iter().filter(|_| rows > 0) {
        std::fs::create_dir_all(folder)?;
        let path = folder.join(kind.name()).with_extension("svg");
        let size = (PANEL.0 * columns as u32, PANEL.1 * rows as u32);
        let picture = SVGBackend::new(&path, size).into_drawing_area();
        picture.fill(&WHITE)?;
        for (area, fabric) in picture.split_evenly((rows, columns)).iter().zip(&fabrics) {
            draw_panel(area, samples, fabric, kind)?;
        }
        picture.present()?;
    }
    Ok(())
}
