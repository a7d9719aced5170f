//! Takes a source's fragments from another process of the same user on its host.
//!
//! A [`RingSource`] is the node's source, and owns a ring of registered memory. A [`Producer`] writes
//! fragments into that ring, and the node sends them from there without a copy.
//!
//! ```
//! use std::time::Duration;
//!
//! use evfab::event_builder::{Config, Drive, Node};
//! use evfab::experiment::producers::{Producer, RingSource};
//!
//! # if evfab_test_support::library().is_none() { return Ok(()); }
//! let name = format!("example-{}", std::process::id());
//! let transport = evfab::libfabric::Options::new().provider("tcp").open()?;
//! let config = Config::new(vec!["127.0.0.1:0".parse()?]);
//! let source = RingSource::new(&name, &transport, &config, 0)?;
//!
//! // As a rule, this is another program.
//! let readout = std::thread::spawn(move || {
//!     let mut producer = Producer::connect(&name, 0, Duration::from_secs(60))?;
//!     (0..1001).try_for_each(|id| producer.push(3 * id, b"hits"))?;
//!     producer.finish()
//! });
//! let mut node = Node::new(transport, &config, 0, source, drop)?;
//! node.run()?;
//! readout.join().unwrap()?;
//! assert_eq!(node.stats().events_built, 1001);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod admission;
mod producer;
mod protocol;
mod ring_source;

pub use producer::Producer;
pub use ring_source::RingSource;
