//! Run files: built events on disk.
//!
//! A [`Writer`] is a builder's sink. A [`Recording`] is the files of all builders: it gives their
//! blocks in order, [inspects](Recording::inspect) them, and [replays](Recording::replay) them as
//! sources. The manual's page on run files has the format.
//!
//! ```
//! use evfab::event_builder::{Config, Drive, Generator, Node};
//! use evfab::experiment::files::{Recording, Writer};
//!
//! let folder = tempfile::tempdir()?;
//! let host = evfab::sim::Simulation::new(1).add_node("host");
//! let config = Config::new(vec![host.address(7000)]).events(1001);
//! // Only the simulator needs `lockstep`.
//! let sink = Writer::new(&folder, &config, 0)?.lockstep();
//! Node::new(host.open(), &config, 0, Generator::default(), sink)?.run()?;
//!
//! let inspection = Recording::open(&folder)?.inspect();
//! assert!(inspection.is_sound() && inspection.totals.events == 1001);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod format;
mod inspection;
mod output;
mod reader;
mod recording;
mod replay;
mod settings;
mod writer;

pub use inspection::Inspection;
pub use output::check_unused;
pub use reader::{Damage, Reader};
pub use recording::{Blocks, Recording};
pub use replay::Replay;
pub use settings::{FileHeader, RunSettings, SourceSettings};
pub use writer::Writer;
