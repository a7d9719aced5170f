//! Keeps two workers, passes their notes on, and replaces them after a failure.

use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use evfab_api::{SetupError, TransportOptions};
use evfab_cluster::process::{Deliver, Process, ProcessEvent, Supervisor};

use super::protocol::{self, Facts, Order, Reply};
use super::run_side::describe_hang;
use super::{Runner, worker};
use crate::{Case, Role, Subject};

/// For a worker that is not busy to answer an order.
const TIME_TO_REACT: Duration = Duration::from_secs(2);
const DESCRIBE: Order = Order::Describe { protocol: protocol::VERSION };

type SharedOpener = dyn Fn(Role, &TransportOptions) -> Result<Subject, SetupError> + Send + Sync;
pub(super) type Start = Box<dyn Fn(Role, Deliver) -> Box<dyn Process>>;

/// Starts a worker on a thread, and returns the stream to it.
pub(super) fn on_thread(role: Role, open: Arc<SharedOpener>) -> std::io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    let work =
        move || worker::work(theirs, Rc::new(move |role, options: &_| open(role, options)), false);
    std::thread::Builder::new().name(role.to_string()).spawn(work).map(|_| ours)
}

/// The client's worker and the server's, numbered by their roles.
struct Pair(Supervisor);

impl Pair {
    fn title(&self, role: Role) -> String {
        self.0.title(role as usize, format_args!("the {role}"))
    }

    /// The error says how a worker ended.
    fn reply_by(&mut self, end: Duration) -> Option<(Role, Result<Reply, String>)> {
        let (side, event) = self.0.next_until(end)?;
        let reply = match event {
            ProcessEvent::Line(line) => serde_json::from_str(&line).map_err(|_| line),
            ProcessEvent::Ended(exit) => Err(exit.to_string()),
        };
        let role = Role::BOTH[side];
        Some((role, reply.map_err(|why| format!("{role}: ended unexpectedly ({why})"))))
    }

    /// Tells a side that is stopped or stuck from one that waits for it. Any order but a note makes
    /// a waiting side give up and say so.
    fn name_the_silent(&mut self, mut has_answered: [bool; 2]) -> String {
        let end = self.0.deadline_in(TIME_TO_REACT);
        (0..2).filter(|side| !has_answered[*side]).for_each(|side| self.0.tell(side, &DESCRIBE));
        while has_answered != [true; 2]
            && let Some((role, _)) = self.reply_by(end)
        {
            has_answered[role as usize] = true;
        }
        let silent = Role::BOTH.into_iter().filter(|role| !has_answered[*role as usize]);
        silent.map(|role| format!("; {} does not answer", self.title(role))).collect()
    }
}

pub(super) struct Workers {
    start: Start,
    /// Only workers whose last case passed are used again.
    idle: Option<Pair>,
}

impl Workers {
    pub(super) fn new(start: Start) -> Self {
        Self { start, idle: None }
    }

    fn pair(&mut self) -> Pair {
        self.idle.take().unwrap_or_else(|| {
            let mut workers = Supervisor::new();
            for role in Role::BOTH {
                workers.start(role as usize, |deliver| (self.start)(role, deliver));
            }
            Pair(workers)
        })
    }
}

impl Runner for Workers {
    fn facts(&mut self, deadline: Duration) -> Result<Facts, String> {
        let mut pair = self.pair();
        let mut ask = |role: Role| {
            pair.0.tell(role as usize, &DESCRIBE);
            let end = pair.0.deadline_in(deadline);
            match pair.reply_by(end) {
                Some((_, Ok(Reply::Facts(facts)))) => facts,
                Some((role, other)) => {
                    Err(format!("{role}: did not describe its backend: {:?}", other?))
                }
                None => Err(format!(
                    "{} did not open the backend within {deadline:?}",
                    pair.title(role)
                )),
            }
        };
        let facts = ask(Role::Client)?.shared_with(ask(Role::Server)?);
        self.idle = Some(pair);
        Ok(facts)
    }

    fn run(&mut self, case: &'static Case, deadline: Duration) -> Result<(), String> {
        let mut pair = self.pair();
        let end = pair.0.deadline_in(deadline);
        for role in Role::BOTH {
            pair.0.tell(role as usize, &Order::Play { case: case.name().into(), role });
        }
        let (mut waits, mut passed, mut crashed) = (<[String; 2]>::default(), [false; 2], false);
        while passed != [true; 2] {
            let Some((role, reply)) = pair.reply_by(end) else {
                return Err(describe_hang(deadline, &waits) + &pair.name_the_silent(passed));
            };
            let side = role as usize;
            match reply {
                Ok(Reply::Note(note)) => pair.0.tell(1 - side, &Order::Note(note)),
                Ok(Reply::Waiting(what)) => waits[side] = what,
                Ok(Reply::Ended(verdict)) => passed[side] = verdict.map(|()| true)?,
                Ok(Reply::Crashing) => (passed[side], crashed) = (true, true),
                Err(_) if crashed && passed[side] => {}
                other => return Err(format!("{role}: answered out of turn: {:?}", other?)),
            }
        }
        self.idle = (!crashed).then_some(pair);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stopped_workers() -> Workers {
        Workers::new(Box::new(|_, deliver| {
            let mut command = std::process::Command::new("sh");
            command.args(["-c", "kill -STOP $$"]);
            evfab_cluster::process::ChildCommand::from(command).spawn(deliver)
        }))
    }

    #[test]
    fn a_process_that_is_stopped_at_its_start_is_named_and_ended() {
        let error = stopped_workers().facts(Duration::from_millis(200)).unwrap_err();
        let (id, rest) =
            error.strip_prefix("the client (process ").unwrap().split_once(')').unwrap();
        assert_eq!(rest, " did not open the backend within 200ms");
        let mut looks = (0..6000).map(|_| std::thread::sleep(Duration::from_millis(10)));
        assert!(looks.any(|()| !std::path::Path::new("/proc").join(id).exists()));
    }

    #[test]
    fn sides_that_are_stopped_in_a_case_are_named() {
        let error = stopped_workers().run(&crate::cases()[0], Duration::ZERO).unwrap_err();
        assert!(
            error.contains("; the client (process ") && error.contains("; the server (process ")
        );
        assert!(error.ends_with(") does not answer"), "{error}");
    }
}
