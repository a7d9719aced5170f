//! The exit status of the libraries' errors.

use evfab_cluster::Failure;
use evfab_event_builder::Error;

pub(crate) fn of_node(error: Error) -> Failure {
    match error {
        Error::Transport(error) => error.into(),
        Error::Config(_) | Error::Refused { .. } => Failure::usage(error),
        _ => Failure::run(error),
    }
}

/// For a file, a name or a setting that is refused before anything has run.
pub(crate) fn usage(error: evfab_experiment::Error) -> Failure {
    match error {
        evfab_experiment::Error::Memory(error) => error.into(),
        evfab_experiment::Error::NoNode { .. } => Failure::run(error),
        _ => Failure::usage(error),
    }
}
