//! Runs one program on many hosts, under a launcher such as `srun` or by hand.
//!
//! Each process finds its [`Membership`]: its rank, and the way to rank 0. All then run the same
//! [`Job`]. Every rank keeps one TCP connection to rank 0, whose [`Coordinator`] has the ranks start
//! child processes, and collects what those print. The work itself is always in a child, so a
//! provider that crashes or hangs does not take its rank with it.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use evfab_cluster::{Failure, Job, Membership, Program, RankOptions};
//!
//! fn list_hosts(program: Arc<dyn Program>) -> Result<(), Failure> {
//!     let Some(membership) = Membership::find(&RankOptions::default())? else {
//!         return Err(Failure::usage("start this with srun or mpiexec"));
//!     };
//!     Job::new(program, "list-hosts").run(
//!         &membership,
//!         |coordinator| Ok((coordinator.hosts(), coordinator.check_ranks())),
//!         |hosts| Ok(hosts.iter().for_each(|host| println!("{host}"))),
//!     )
//! }
//! ```
//!
//! This crate is for command-line programs. It says on [standard error](stderr) what it waits for,
//! and its messages name options as the `evfab` command spells them.

mod control;
mod coordinator;
mod failure;
mod host;
mod interrupt;
mod job;
mod launcher;
pub mod lines;
mod member;
mod member_handle;
mod membership;
pub mod network;
pub mod pairing;
pub mod process;
mod process_pair;
pub mod stderr;
mod sync;
mod tasks;
mod watchdog;

pub use coordinator::Coordinator;
pub use failure::Failure;
pub use host::{Findings, Host, HostStatus, Offer, Software, host_name};
pub use interrupt::Interrupt;
pub use job::Job;
pub use launcher::{Launch, Launcher, shell_word};
pub use membership::{Membership, RankOptions};
pub use process_pair::ProcessPair;
pub use tasks::{Program, Task};
pub use watchdog::Watchdog;
