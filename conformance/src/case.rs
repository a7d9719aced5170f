//! One case: its two sides, and what it needs.

use std::time::Duration;

use evfab_api::{Capabilities, TransportOptions};

use crate::Role;
use crate::side::Side;
use crate::side_runtime::LocalFuture;
use crate::verdict::Verdict;

const DEADLINE: Duration = Duration::from_secs(30);

type Body = Box<dyn for<'a> Fn(&'a mut Side) -> LocalFuture<'a, Verdict> + Send + Sync>;

/// One check of one line of the contract.
#[derive(derive_more::Debug)]
#[debug("Case({}, line {})", self.name, self.line)]
pub struct Case {
    name: &'static str,
    line: u8,
    needs: Capabilities,
    needs_faults: bool,
    pub(crate) options: TransportOptions,
    deadline: Duration,
    client: Body,
    server: Body,
}

fn boxed(body: impl AsyncFn(&mut Side) -> Verdict + Copy + Send + Sync + 'static) -> Body {
    Box::new(move |side| Box::pin(async move { body(side).await }))
}

impl Case {
    pub(crate) fn new(
        line: u8,
        client: impl AsyncFn(&mut Side) -> Verdict + Copy + Send + Sync + 'static,
        server: impl AsyncFn(&mut Side) -> Verdict + Copy + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: "",
            line,
            needs: Capabilities::empty(),
            needs_faults: false,
            options: TransportOptions::new(),
            deadline: DEADLINE,
            client: boxed(client),
            server: boxed(server),
        }
    }

    /// A case in which both sides do the same.
    pub(crate) fn mirrored(
        line: u8,
        body: impl AsyncFn(&mut Side) -> Verdict + Copy + Send + Sync + 'static,
    ) -> Self {
        Self::new(line, body, body)
    }

    pub(crate) fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    pub(crate) fn needing(self, needs: Capabilities) -> Self {
        Self { needs: self.needs | needs, ..self }
    }

    pub(crate) fn with_faults(self) -> Self {
        Self { needs_faults: true, ..self }
    }

    pub(crate) fn with_options(self, options: TransportOptions) -> Self {
        Self { options, ..self }
    }

    /// For cases that connect or move a great deal.
    pub(crate) fn slow(self) -> Self {
        Self { deadline: DEADLINE * 4, ..self }
    }

    /// Its name, which says what must hold.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The line of the contract that it checks.
    pub fn line(&self) -> u8 {
        self.line
    }

    /// The capabilities without which it is skipped.
    pub fn needs(&self) -> Capabilities {
        self.needs
    }

    /// Whether it is skipped unless the [`Subject`](crate::Subject) can inject faults.
    pub fn needs_faults(&self) -> bool {
        self.needs_faults
    }

    /// The time after which it has failed.
    pub fn deadline(&self) -> Duration {
        self.deadline
    }

    pub(crate) fn body<'a>(&self, side: &'a mut Side) -> LocalFuture<'a, Verdict> {
        match side.role() {
            Role::Client => (self.client)(side),
            Role::Server => (self.server)(side),
        }
    }
}
