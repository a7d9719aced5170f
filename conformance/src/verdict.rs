//! How a case's body fails.

use std::fmt;

use evfab_api::{Error, Refused, SetupError};

/// What was expected, and what was observed.
#[derive(Debug)]
pub(crate) struct Failure(pub(crate) String);

pub(crate) type Verdict<T = ()> = Result<T, Failure>;

fn unexpected(error: impl fmt::Display) -> Failure {
    Failure(format!("expected success, observed: {error}"))
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        unexpected(error)
    }
}

impl From<SetupError> for Failure {
    fn from(error: SetupError) -> Self {
        unexpected(error)
    }
}

impl<T, E: fmt::Display> From<Refused<T, E>> for Failure {
    fn from(refused: Refused<T, E>) -> Self {
        unexpected(refused)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        unexpected(error)
    }
}

macro_rules! fail {
    ($($message:tt)+) => {
        return Err($crate::verdict::Failure(format!($($message)+)))
    };
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            fail!($($message)+);
        }
    };
}

/// `ensure_eq!(observed, expected, "what it is")`
macro_rules! ensure_eq {
    ($observed:expr, $expected:expr, $($what:tt)+) => {
        match (&$observed, &$expected) {
            (observed, expected) => ensure!(
                observed == expected,
                "{}: expected {expected:?}, observed {observed:?}",
                format_args!($($what)+)
            ),
        }
    };
}
