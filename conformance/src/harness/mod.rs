//! Runs the two sides of a case, and survives whatever they do.

mod protocol;
mod run_side;
mod simulated;
mod worker;
mod worker_pair;

use std::fmt;
use std::io;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use evfab_api::provider::Sleeper;
use evfab_api::{Capabilities, SetupError, TransportOptions};
use evfab_cluster::process::{ChildCommand, Deliver, Process, attach};

use self::protocol::Facts;
use self::simulated::Simulated;
pub use self::worker::serve;
use self::worker_pair::Workers;
use crate::side::Opener;
use crate::skips::known_gap;
use crate::{Case, CaseResult, Role, Run, Status, Subject, cases};

/// Marks a test process that was started to be one side.
const SIDE_VARIABLE: &str = "EVFAB_CONFORMANCE_SIDE";
const TIME_TO_START: Duration = Duration::from_secs(60);

/// The backend could not be opened at all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HarnessError(String);

impl fmt::Display for HarnessError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for HarnessError {}

/// Where the two sides run.
trait Runner {
    fn facts(&mut self, deadline: Duration) -> Result<Facts, String>;
    /// An error is the reason for the failure.
    fn run(&mut self, case: &'static Case, deadline: Duration) -> Result<(), String>;
}

/// Runs cases on one backend. A case that hangs or crashes fails, and the next one still runs.
#[derive(derive_more::Debug)]
#[debug("Harness(strict {:?})", self.strict)]
pub struct Harness {
    runner: Box<dyn Runner>,
    facts: Option<Facts>,
    strict: bool,
    patience: f64,
}

impl Harness {
    fn new(runner: impl Runner + 'static) -> Self {
        Self { runner: Box::new(runner), facts: None, strict: false, patience: 1.0 }
    }

    pub(crate) fn with_workers(
        start: impl Fn(Role, Deliver) -> Box<dyn Process> + 'static,
    ) -> Self {
        Self::new(Workers::new(Box::new(start)))
    }

    /// Both sides on one thread, in virtual time. For each case `world` makes a new simulation, and
    /// returns its clock and the way to open a transport in it.
    pub fn simulated<O>(world: impl Fn() -> (Rc<dyn Sleeper>, O) + Send + Sync + 'static) -> Self
    where
        O: Fn(Role, &TransportOptions) -> Result<Subject, SetupError> + 'static,
    {
        Self::new(Simulated::new(Arc::new(move || {
            let (clock, open) = world();
            (clock, Rc::new(open) as Rc<Opener>)
        })))
    }

    /// Each side on a thread of its own. A side that hangs is left behind.
    pub fn threads(
        open: impl Fn(Role, &TransportOptions) -> Result<Subject, SetupError> + Send + Sync + 'static,
    ) -> Self {
        let open = Arc::new(open);
        Self::remote(move |role| worker_pair::on_thread(role, open.clone()))
    }

    /// Each side in a process of its own, which `command` starts and which calls [`serve`]. Only
    /// here are descriptors counted, and crashes made with SIGKILL.
    pub fn processes(command: impl Fn() -> Command + 'static) -> Self {
        Self::with_workers(move |_, deliver| {
            ChildCommand::from(command()).discarding_stdout().spawn(deliver)
        })
    }

    /// Each side wherever `start` puts it, such as on another host. The stream must reach the
    /// standard input of a new process that calls [`serve`], and its end must end that process.
    /// Once the process has ended, a line of plain text on the stream may say why.
    pub fn remote(start: impl Fn(Role) -> io::Result<UnixStream> + 'static) -> Self {
        Self::with_workers(move |role, deliver| attach(|| start(role), deliver))
    }

    /// [`processes`](Self::processes) for a `#[test]`, which is run again for each side. There
    /// this call does not return, so make it first.
    pub fn processes_of_this_test(
        open: impl Fn(Role, &TransportOptions) -> Result<Subject, SetupError> + 'static,
    ) -> Self {
        if std::env::var_os(SIDE_VARIABLE).is_some() {
            std::process::exit(i32::from(serve(open).is_err()));
        }
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        Self::processes(move || {
            let mut command = Command::new(std::env::current_exe().unwrap_or_default());
            command.args(["--exact", &test, "--nocapture"]).env(SIDE_VARIABLE, "1");
            command
        })
    }

    /// Makes a skip a failure, unless it is on the list of providers' known gaps.
    #[must_use]
    pub fn strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }

    /// Multiplies every deadline, for slow or emulated hosts. It is kept from 0.01 to 1000.
    #[must_use]
    pub fn patience(self, factor: f64) -> Self {
        Self { patience: if factor.is_nan() { 1.0 } else { factor.clamp(0.01, 1000.0) }, ..self }
    }

    fn facts(&mut self) -> Result<&Facts, HarnessError> {
        let deadline = TIME_TO_START.mul_f64(self.patience.max(1.0));
        match &mut self.facts {
            Some(facts) => Ok(facts),
            unknown => Ok(unknown.insert(self.runner.facts(deadline).map_err(HarnessError)?)),
        }
    }

    /// Opens the backend once, and returns a run with no results yet.
    pub fn begin(&mut self) -> Result<Run, HarnessError> {
        self.facts().map(|facts| Run::new(facts.backend.clone(), facts.description.clone()))
    }

    /// Runs every case.
    pub fn run_all(&mut self) -> Result<Run, HarnessError> {
        let mut run = self.begin()?;
        cases().iter().for_each(|case| run.record(self.run(case)));
        Ok(run)
    }

    /// Runs one case.
    pub fn run(&mut self, case: &'static Case) -> CaseResult {
        let (began, strict) = (Instant::now(), self.strict);
        let (status, reason) = match self.facts().map(|facts| gap(case, facts)) {
            Err(error) => (Status::Failed, Some(error.0)),
            Ok(Some((reason, false))) if strict => {
                (Status::Failed, Some(format!("{reason}, which is not a known gap")))
            }
            Ok(Some((reason, _))) => (Status::Skipped, Some(reason)),
            Ok(None) => match self.runner.run(case, case.deadline().mul_f64(self.patience)) {
                Ok(()) => (Status::Passed, None),
                Err(reason) => (Status::Failed, Some(reason)),
            },
        };
        CaseResult::new(case, status, reason, began.elapsed())
    }
}

/// Why a case cannot run, and whether that is known of this backend.
fn gap(case: &Case, facts: &Facts) -> Option<(String, bool)> {
    if case.needs_faults() && !facts.injects_faults {
        return Some(("the backend was given without fault injection".into(), false));
    }
    let missing = case.needs() - Capabilities::from_bits_retain(facts.capabilities);
    let names: Vec<_> = missing.iter_names().map(|(name, _)| name).collect();
    let reason = format!("the backend lacks {}", names.join(" and "));
    (!missing.is_empty()).then(|| match known_gap(&facts.backend, facts.version, missing) {
        Some(gap) => (format!("{reason}: {}", gap.evidence), true),
        None => (reason, false),
    })
}
