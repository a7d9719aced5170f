//! The conformance suite: two-sided cases that check a backend against evfab's contract.
//!
//! A case has one body for each side, and the sides share nothing but small notes. So the same
//! case runs in a simulator, in two threads, in two processes or on two hosts. To check a backend
//! of your own, tell a [`Harness`] how to open it:
//!
//! ```no_run
//! use evfab_conformance::{Harness, Subject};
//! # use evfab_libfabric::Options as MyBackend;
//!
//! let mut harness = Harness::threads(|_role, options| {
//!     Ok(Subject::new(MyBackend::new().transport(*options).open()?))
//! });
//! harness.run_all()?.assert_passed();
//! # Ok::<(), evfab_conformance::HarnessError>(())
//! ```
//!
//! [`with_cases!`] makes one test of each case instead.
//!
//! [`across_hosts`] checks every pair of hosts of a cluster, with the loops in [`measure`].
//! [`report`] writes the results as JSON, JUnit XML, HTML or text.
#![forbid(unsafe_code)]

#[macro_use]
mod verdict;

pub mod across_hosts;
mod case;
mod cases;
mod harness;
pub mod measure;
pub mod report;
mod results;
mod side;
mod side_runtime;
mod skips;
mod statistics;
mod steps;

pub use case::Case;
pub use cases::{case, cases};
pub use harness::{Harness, HarnessError, serve};
pub use results::{CaseResult, Run, Status};
pub use side::{Role, Subject};
