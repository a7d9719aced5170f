//! The part of the tests in `released/` that runs the `evfab` command. See `docs/compatibility.md`.

mod later;
mod mixed;

// Frozen code cannot follow new lints or a new style.
#[rustfmt::skip]
#[allow(warnings, clippy::all)]
#[path = "../../../released/v0.1.0/command/mod.rs"]
mod v0_1_0;
