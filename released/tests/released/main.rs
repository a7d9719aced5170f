//! What users have of each release must keep working. See `docs/compatibility.md`.
//!
//! The tests that run the `evfab` command are in `cli/tests/released`.

mod frozen;
mod judging;
mod later;

// Frozen code cannot follow new lints or a new style. A deprecation would fail a user's build.
#[rustfmt::skip]
#[allow(warnings, unsafe_code, clippy::all)]
#[deny(deprecated, unused_must_use)]
#[path = "../../v0.1.0/programs/mod.rs"]
mod v0_1_0_programs;

#[rustfmt::skip]
#[allow(warnings, unsafe_code, clippy::all)]
#[path = "../../v0.1.0/library/mod.rs"]
mod v0_1_0;
