//! Keeps two workers, passes their notes on, and replaces them after a failure.

use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use evfab_api::{SetupError, TransportOptions};

use super::protocol::{self, End, Facts, Order, Reply};
use super::stage::describe_hang;
use super::{Venue, worker};
use crate::{Case, Role, Subject};

/// For a worker that is not busy: to take an order, to answer it, or to end once it is killed.
const TIME_TO_REACT: Duration = Duration::from_secs(2);

type SharedOpener = dyn Fn(Role, &TransportOptions) -> Result<Subject, SetupError> + Send + Sync;

pub(super) enum Launch {
    Thread(Arc<SharedOpener>),
    Process(Box<dyn Fn() -> Command>),
    Remote(Box<dyn Fn(Role) -> io::Result<UnixStream>>),
}

struct Link {
    stream: UnixStream,
    process: Option<Child>,
}

impl Link {
    fn start(
        launch: &Launch,
        role: Role,
        replies: Sender<(Role, Result<Reply, End>)>,
    ) -> io::Result<Self> {
        let (stream, process) = match launch {
            Launch::Remote(start) => (start(role)?, None),
            Launch::Process(command) => {
                let (stream, theirs) = UnixStream::pair()?;
                let process =
                    command().stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn()?;
                (stream, Some(process))
            }
            Launch::Thread(open) => {
                let (stream, theirs) = UnixStream::pair()?;
                let open = open.clone();
                let work = move || {
                    worker::work(
                        theirs,
                        Rc::new(move |role, options: &_| open(role, options)),
                        false,
                    )
                };
                std::thread::Builder::new().name(role.to_string()).spawn(work)?;
                (stream, None)
            }
        };
        let link = Self { stream, process };
        link.stream.set_write_timeout(Some(TIME_TO_REACT))?;
        protocol::read_on_thread(&link.stream, move |reply| drop(replies.send((role, reply))))?;
        Ok(link)
    }

    /// A worker that is gone shows in its replies, so a failed write says nothing new.
    fn order(&self, order: &Order) {
        let _ = protocol::write(&self.stream, order);
    }

    fn title(&self, role: Role) -> String {
        let id = self.process.as_ref().map(|process| format!(" (process {})", process.id()));
        format!("the {role}{}", id.unwrap_or_default())
    }

    /// A process that hangs inside a driver does not end even now, and is not waited for.
    fn kill(&mut self) -> Option<ExitStatus> {
        let (mut process, began) = (self.process.take()?, Instant::now());
        let _ = process.kill();
        while process.try_wait().ok()?.is_none() && began.elapsed() < TIME_TO_REACT {
            std::thread::sleep(Duration::from_millis(1));
        }
        process.try_wait().ok()?
    }

    fn describe_end(&mut self, role: Role, last: Result<Reply, End>) -> String {
        // Its descriptors close a moment before its status is there. A kill changes neither.
        let status = self.kill();
        let said = last.err().map(|End(words)| words).filter(|words| !words.is_empty());
        let why = status.map(|status| status.to_string()).or(said);
        format!(
            "{role}: ended unexpectedly{}",
            why.map_or(String::new(), |why| format!(" ({why})"))
        )
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
        self.kill();
    }
}

struct Pair {
    links: [Link; 2],
    replies: Receiver<(Role, Result<Reply, End>)>,
}

impl Pair {
    /// Tells a side that is stopped or stuck from one that waits for it. Any order but a note makes
    /// a waiting side give up and say so.
    fn name_the_silent(&self, mut has_answered: [bool; 2]) -> String {
        let end = Instant::now() + TIME_TO_REACT;
        for (link, _) in self.links.iter().zip(has_answered).filter(|(_, answered)| !answered) {
            link.order(&Order::Describe { protocol: protocol::VERSION });
        }
        while has_answered != [true; 2]
            && let Some((role, _)) = self.reply_by(end)
        {
            has_answered[role as usize] = true;
        }
        let silent = Role::BOTH.into_iter().filter(|role| !has_answered[*role as usize]);
        silent
            .map(|role| format!("; {} does not answer", self.links[role as usize].title(role)))
            .collect()
    }

    fn reply_by(&self, end: Instant) -> Option<(Role, Result<Reply, End>)> {
        self.replies.recv_timeout(end.checked_duration_since(Instant::now())?).ok()
    }
}

pub(super) struct Workers {
    launch: Launch,
    /// Only workers whose last case passed are used again.
    idle: Option<Pair>,
}

impl Workers {
    pub(super) fn new(launch: Launch) -> Self {
        Self { launch, idle: None }
    }

    fn pair(&mut self) -> Result<Pair, String> {
        if let Some(pair) = self.idle.take() {
            return Ok(pair);
        }
        let (sender, replies) = mpsc::channel();
        let [client, server] = Role::BOTH.map(|role| {
            Link::start(&self.launch, role, sender.clone())
                .map_err(|error| format!("cannot start the {role}: {error}"))
        });
        Ok(Pair { links: [client?, server?], replies })
    }
}

impl Venue for Workers {
    fn facts(&mut self, deadline: Duration) -> Result<Facts, String> {
        let mut pair = self.pair()?;
        let mut ask = |role: Role| {
            pair.links[role as usize].order(&Order::Describe { protocol: protocol::VERSION });
            match pair.replies.recv_timeout(deadline) {
                Ok((_, Ok(Reply::Facts(facts)))) => facts,
                Ok((role, last)) => Err(pair.links[role as usize].describe_end(role, last)),
                Err(_) => Err(format!(
                    "{} did not open the backend within {deadline:?}",
                    pair.links[role as usize].title(role)
                )),
            }
        };
        let facts = ask(Role::Client)?.shared_with(ask(Role::Server)?);
        self.idle = Some(pair);
        Ok(facts)
    }

    fn run(&mut self, case: &'static Case, deadline: Duration) -> Result<(), String> {
        let mut pair = self.pair()?;
        let end = Instant::now() + deadline;
        for (link, role) in pair.links.iter().zip(Role::BOTH) {
            link.order(&Order::Play { case: case.name().into(), role });
        }
        let (mut waits, mut passed, mut crashed) = (<[String; 2]>::default(), [false; 2], false);
        while passed != [true; 2] {
            let hang = || describe_hang(deadline, &waits) + &pair.name_the_silent(passed);
            let (role, reply) = pair.reply_by(end).ok_or_else(hang)?;
            let side = role as usize;
            match reply {
                Ok(Reply::Note(note)) => pair.links[1 - side].order(&Order::Note(note)),
                Ok(Reply::Waiting(what)) => waits[side] = what,
                Ok(Reply::Ended(verdict)) => passed[side] = verdict.map(|()| true)?,
                Ok(Reply::Crashing) => (passed[side], crashed) = (true, true),
                Err(_) if crashed && passed[side] => {}
                last => return Err(pair.links[side].describe_end(role, last)),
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
        Workers::new(Launch::Process(Box::new(|| {
            let mut command = Command::new("sh");
            command.args(["-c", "kill -STOP $$"]);
            command
        })))
    }

    #[test]
    fn a_process_that_is_stopped_at_its_start_is_named_and_ended() {
        let error = stopped_workers().facts(Duration::from_millis(200)).unwrap_err();
        let (id, rest) =
            error.strip_prefix("the client (process ").unwrap().split_once(')').unwrap();
        assert_eq!(rest, " did not open the backend within 200ms");
        assert!(!std::path::Path::new("/proc").join(id).exists());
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
