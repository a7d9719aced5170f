//! Child processes on this host or another, as lines of text and an end.
//!
//! ```
//! use std::process::Command;
//! use std::time::Duration;
//!
//! use evfab_cluster::process::{ProcessEvent, Supervisor};
//!
//! let mut children = Supervisor::new();
//! children.spawn(0, Command::new("cat"));
//! children.tell(0, &"hello");
//! let answer = children.next_within(Duration::from_secs(60));
//! assert!(matches!(answer, Some((0, ProcessEvent::Line(line))) if line == "\"hello\""));
//! ```

mod child;
mod event;
mod supervisor;

pub use self::child::{ChildCommand, attach};
pub(crate) use self::event::never_started;
pub use self::event::{Deliver, Exit, Process, ProcessEvent};
pub use self::supervisor::Supervisor;
