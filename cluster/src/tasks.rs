//! What rank 0 can ask of a rank.

use std::net::IpAddr;
use std::process::Command;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::process::ChildCommand;

/// The program that every rank runs. It decides which processes rank 0 may start on its host.
pub trait Program: Send + Sync {
    /// Ranks whose versions differ refuse each other.
    fn version(&self) -> String;

    /// A process that prints this host's [`Findings`](crate::Findings) as one line of JSON. With no
    /// `providers`, it tries all that can reach another host.
    fn describe_host(&self, providers: &[String]) -> Command;

    /// The process that does `task` on `provider`, or `None` if this program has no such task.
    /// `address` is given for an offer that [takes any address](crate::Offer::takes_any_address).
    fn command(&self, task: &Task, provider: &str, address: Option<IpAddr>)
    -> Option<ChildCommand>;
}

/// Work for one child process, as a value of a type that the [`Program`] chooses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task(serde_json::Value);

impl Task {
    /// A task that [`parse`](Self::parse) gives back on any rank.
    pub fn new(task: impl Serialize) -> Self {
        Self(serde_json::to_value(task).unwrap_or_default())
    }

    /// `None` if it was made from another type.
    pub fn parse<T: DeserializeOwned>(&self) -> Option<T> {
        T::deserialize(&self.0).ok()
    }

    pub(crate) fn describe_host() -> Self {
        Self::new("DescribeHost")
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Assignment {
    pub(crate) task: Task,
    pub(crate) providers: Vec<String>,
    pub(crate) device: Option<IpAddr>,
}

impl Assignment {
    pub(crate) fn command(&self, program: &dyn Program) -> Option<ChildCommand> {
        if self.task == Task::describe_host() {
            return Some(program.describe_host(&self.providers).into());
        }
        program.command(&self.task, self.providers.first()?, self.device)
    }
}
