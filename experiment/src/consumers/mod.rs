//! Hands a builder's blocks to other processes of the same user on its host.
//!
//! A [`Publisher`] is the builder's sink. Each block goes to one [`Worker`], which reads it in the
//! buffers that received it. A [`Monitor`] gets copies of some blocks. Both serve all builders that
//! publish one name, and may come and go.
//!
//! ```
//! use std::time::Duration;
//!
//! use evfab::event_builder::{Config, Drive, Generator, Node};
//! use evfab::experiment::consumers::{Publisher, Worker};
//!
//! let name = format!("example-{}", std::process::id());
//! let host = evfab::sim::Simulation::new(1).add_node("host");
//! let config = Config::new(vec![host.address(7000)]).events(1001);
//! // Only the simulator needs `lockstep`.
//! let sink = Publisher::new(&name, &config, 0)?.lockstep(Duration::from_secs(60));
//!
//! // As a rule, this is another program.
//! let worker = std::thread::spawn(move || {
//!     let mut events = 0;
//!     for block in Worker::connect(&name, Duration::from_secs(60))? {
//!         events += block?.events().count();
//!     }
//!     Ok::<_, evfab::experiment::Error>(events)
//! });
//! Node::new(host.open(), &config, 0, Generator::default(), sink)?.run()?;
//! assert_eq!(worker.join().unwrap()?, 1001);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod builders;
mod client;
mod dispatch;
mod monitor;
mod protocol;
mod publisher;
mod server;
#[allow(unsafe_code)]
mod worker;

pub use monitor::Monitor;
pub use publisher::Publisher;
pub use worker::{TakenBlock, Worker};

use crate::Error;

/// What a consumer gets when it asks for a block with a time limit.
#[derive(Debug)]
pub enum Next<B> {
    /// A block.
    Block(B),
    /// None came in time.
    TimedOut,
    /// Every builder has gone.
    End,
}

impl<B> Next<B> {
    fn into_item(result: Result<Self, Error>) -> Option<Result<B, Error>> {
        match result {
            Ok(Self::Block(block)) => Some(Ok(block)),
            Ok(Self::TimedOut | Self::End) => None,
            Err(error) => Some(Err(error)),
        }
    }
}
