//! The values of options, from and to text.

use std::time::Duration;

pub(crate) const A_YEAR: Duration = Duration::from_secs(365 * 86_400);
/// No connection is made in less, not even in the simulator.
const SHORTEST_LIMIT: Duration = Duration::from_micros(100);

/// A positive number of seconds, such as `0.5`, or a time with its unit, such as `500ms`.
pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    let time =
        text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.or_else(|| humantime::parse_duration(text.trim()).ok())
        .filter(|time| !time.is_zero() && *time <= A_YEAR)
        .ok_or_else(|| "give seconds, or a time such as 500ms: above 0, and a year at most".into())
}

/// Seconds that a peer has for an answer.
pub(crate) fn time_limit(text: &str) -> Result<Duration, String> {
    let time = Some(seconds(text)?).filter(|time| *time >= SHORTEST_LIMIT);
    time.ok_or_else(|| "give at least 0.0001 seconds, as no peer answers sooner".into())
}

pub(crate) fn positive(text: &str) -> Result<f64, String> {
    let number =
        text.trim().parse().ok().filter(|number: &f64| *number > 0.0 && number.is_finite());
    number.ok_or_else(|| "give a number above 0".into())
}

/// A number of bytes, such as `64`, `128K` or `1MiB`.
pub(crate) fn bytes(text: &str) -> Result<usize, String> {
    let text = text.trim();
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let factor = match unit.trim().to_ascii_lowercase().as_str() {
        "" | "b" => Some(1),
        "k" | "kib" => Some(1 << 10),
        "m" | "mib" => Some(1 << 20),
        "g" | "gib" => Some(1 << 30),
        _ => None,
    };
    let size = digits
        .parse()
        .ok()
        .zip(factor)
        .and_then(|(number, factor): (usize, _)| number.checked_mul(factor));
    size.ok_or_else(|| "give bytes, as in 64, 128KiB or 1MiB".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_units_only() {
        assert_eq!(["64", "128K", "1 MiB"].map(bytes), [Ok(64), Ok(131_072), Ok(1 << 20)]);
        assert!(
            ["", "-1", "1.5M", "1kB", "99999999999999999999G"]
                .map(bytes)
                .iter()
                .all(Result::is_err)
        );
    }

    #[test]
    fn seconds_are_positive_and_finite() {
        assert_eq!(
            ["0.25", "250ms", "250 ms"].map(seconds).to_vec(),
            vec![Ok(Duration::from_millis(250)); 3]
        );
        assert!(
            ["0", "-1", "nan", "inf", "1e30", "1e-12", "x"].map(seconds).iter().all(Result::is_err)
        );
    }
}
