//! Times, sizes and words as people type them, in a file or on a command line.

use std::time::Duration;

const A_YEAR: Duration = Duration::from_secs(365 * 86_400);
/// No connection is made in less, not even in the simulator.
const SHORTEST_LIMIT: Duration = Duration::from_micros(100);

/// A positive number of seconds, such as `0.5`, or a time with its unit, such as `500ms`. The error
/// says what to give instead.
pub fn seconds(text: &str) -> Result<Duration, String> {
    let time =
        text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.or_else(|| humantime::parse_duration(text.trim()).ok())
        .filter(|time| !time.is_zero() && *time <= A_YEAR)
        .ok_or_else(|| "give seconds, or a time such as 500ms: above 0, and a year at most".into())
}

/// [`seconds`] that a peer has for an answer.
pub fn time_limit(text: &str) -> Result<Duration, String> {
    let time = Some(seconds(text)?).filter(|time| *time >= SHORTEST_LIMIT);
    time.ok_or_else(|| "give at least 0.0001 seconds, as no peer answers sooner".into())
}

/// A number of bytes, such as `64`, `128K` or `1MiB`.
pub fn bytes(text: &str) -> Result<usize, String> {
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

/// A name by which consumers or producers find a node.
pub fn name(text: &str) -> Result<String, String> {
    crate::local_socket::check_name(text.trim())
        .map(|()| text.trim().into())
        .map_err(|error| error.to_string())
}

/// The known word that `word` is most likely a slip for.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(64).flat_map(char::to_lowercase).collect();
    let score = |known| {
        if strsim::osa_distance(&word, known) <= 1 {
            1.0
        } else {
            strsim::jaro_winkler(&word, known)
        }
    };
    let scored = known.into_iter().map(|known| (score(known), known));
    scored
        .filter(|(score, _)| *score > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, known)| known)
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
