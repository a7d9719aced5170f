//! The values of options, from text.

use std::time::Duration;

pub(crate) use evfab_experiment::description::values::{bytes, name, seconds, time_limit};

pub(crate) const A_YEAR: Duration = Duration::from_secs(365 * 86_400);

pub(crate) fn positive(text: &str) -> Result<f64, String> {
    let number =
        text.trim().parse().ok().filter(|number: &f64| *number > 0.0 && number.is_finite());
    number.ok_or_else(|| "give a number above 0".into())
}
