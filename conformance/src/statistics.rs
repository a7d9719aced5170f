//! Measured values, summed up and rounded.

#[derive(Clone, Copy)]
pub(crate) struct Spread {
    pub(crate) least: f64,
    /// The lower and the upper median.
    pub(crate) middle: [f64; 2],
    pub(crate) most: f64,
}

impl Spread {
    pub(crate) fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let (least, most) = (*values.first()?, *values.last()?);
        Some(Self {
            least,
            middle: [values[(values.len() - 1) / 2], values[values.len() / 2]],
            most,
        })
    }
}

/// Three digits, which is more than any of these measurements has.
pub(crate) fn figure(value: f64) -> String {
    let decimals = (2.0 - value.max(1e-4).log10().floor()).max(0.0) as usize;
    format!("{value:.decimals$}")
}
