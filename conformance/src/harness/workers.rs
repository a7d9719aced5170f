//! Keeps two workers, passes their notes on, and replaces them after a failure.

use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use evfab_api::{SetupError, TransportOptions};

use super::protocol::{self, End, Facts, Order, Reply};
use super::stage::describe_hang;
use super::{Venue, worker};
use crate::{Case, Role, Subject};

const TIME_TO_START: Duration = Duration::from_secs(120);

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
        protocol::read_on_thread(&link.stream, move |reply| drop(replies.send((role, reply))))?;
        Ok(link)
    }

    /// A worker that is gone shows in its replies, so a failed write says nothing new.
    fn order(&self, order: &Order) {
        let _ = protocol::write(&self.stream, order);
    }

    fn describe_end(&mut self, role: Role, last: Result<Reply, End>) -> String {
        let status = self.process.as_mut().and_then(|process| {
            // Its descriptors close a moment before its status is there. A kill changes neither.
            let _ = process.kill();
            process.wait().ok()
        });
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
        if let Some(process) = &mut self.process {
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}

struct Pair {
    links: [Link; 2],
    replies: Receiver<(Role, Result<Reply, End>)>,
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
    fn facts(&mut self) -> Result<Facts, String> {
        let mut pair = self.pair()?;
        let mut ask = |role: Role| {
            pair.links[role as usize].order(&Order::Describe { protocol: protocol::VERSION });
            match pair.replies.recv_timeout(TIME_TO_START) {
                Ok((_, Ok(Reply::Facts(facts)))) => facts,
                Ok((role, last)) => Err(pair.links[role as usize].describe_end(role, last)),
                Err(_) => Err(format!("the backend did not open within {TIME_TO_START:?}")),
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
            let left = end.checked_duration_since(Instant::now());
            let reply = left.and_then(|left| pair.replies.recv_timeout(left).ok());
            let (role, reply) = reply.ok_or_else(|| describe_hang(deadline, &waits))?;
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
