//! Why a command failed, and the exit status for it.

use std::fmt;

use evfab_api::{Error, Refused, SetupError, Step};
use serde::{Deserialize, Serialize};

use crate::stderr;

/// Why a command failed. It passes between ranks, so that all end with the same status.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Failure {
    /// Bad usage or configuration: status 2.
    Usage(String),
    /// A failed run or check: status 1.
    Run(String),
}

impl Failure {
    /// Bad usage or configuration.
    pub fn usage(message: impl fmt::Display) -> Self {
        Self::Usage(message.to_string())
    }

    /// A failed run or check.
    pub fn run(message: impl fmt::Display) -> Self {
        Self::Run(message.to_string())
    }

    /// The same status with no message, for a failure that another process reports.
    pub(crate) fn without_message(self) -> Self {
        match self {
            Self::Usage(_) => Self::usage(""),
            Self::Run(_) => Self::run(""),
        }
    }

    /// Writes the message as the log's last line, and returns the exit status.
    pub fn report(self) -> u8 {
        if !self.to_string().is_empty() {
            stderr::print("ERROR", format_args!("evfab: {self}"));
        }
        stderr::flush();
        if matches!(self, Self::Usage(_)) { 2 } else { 1 }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Usage(message) | Self::Run(message)) = self;
        f.write_str(message)
    }
}

impl std::error::Error for Failure {}

impl From<SetupError> for Failure {
    fn from(error: SetupError) -> Self {
        let is_missing = error.kind() == evfab_api::ErrorKind::Unavailable;
        match error.step() {
            Step::ParseAddress | Step::Load => Self::usage(error),
            Step::Open if is_missing => Self::usage(error),
            _ => Self::run(error),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        SetupError::from(error).into()
    }
}

impl<T> From<Refused<T>> for Failure {
    fn from(refused: Refused<T>) -> Self {
        refused.error.into()
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::run(error)
    }
}
