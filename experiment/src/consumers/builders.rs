//! A consumer's connections to the builders that publish one name.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use evfab_api::SharedMemory;

use super::protocol::{MOST_BUILDERS, Slots, ToBuilder, ToConsumer};
use crate::Error;
use crate::local_socket::{self, Received, Socket};
use crate::page::{Page, check_sealed};

/// How often it looks for further builders, and for the first.
const SEARCH_EVERY: Duration = Duration::from_millis(100);
const FIRST_SEARCH_EVERY: Duration = Duration::from_millis(5);

/// While a block refers to this, the socket stays open, and so the builder leaves the block alone.
#[derive(Debug)]
pub(super) struct Session {
    pub(super) socket: Arc<Socket>,
    pub(super) slots: Slots,
}

#[derive(Debug)]
pub(super) struct Builder {
    pub(super) socket: Arc<Socket>,
    /// Known once it has answered.
    pub(super) rank: Option<usize>,
    session: Option<Arc<Session>>,
    pub(super) memories: Vec<SharedMemory>,
    /// By slot.
    pub(super) copies: BTreeMap<usize, OwnedFd>,
    pub(super) is_asked_for_sample: bool,
    /// `Some` once it has gone.
    outcome: Option<Result<(), Error>>,
}

impl Builder {
    /// `None` before its welcome, and once it has gone or a message of it was lost.
    pub(super) fn session(&self) -> Option<&Arc<Session>> {
        self.session.as_ref().filter(|_| self.outcome.is_none())
    }

    /// Reads all that the builder has sent.
    pub(super) fn read(&mut self, is_worker: bool) {
        while self.outcome.is_none() {
            self.outcome = match self.socket.receive() {
                Received::Nothing => return,
                Received::Message(ToConsumer::End, _) => Some(Ok(())),
                Received::Message(message, file) => {
                    self.on_message(message, file, is_worker).err().map(Err)
                }
                Received::Closed => {
                    Some(self.rank.map_or(Ok(()), |rank| Err(Error::NodeDied { rank })))
                }
                Received::Wrong(error) => Some(Err(error)),
            };
        }
    }

    fn on_message(
        &mut self,
        message: ToConsumer,
        file: Option<OwnedFd>,
        is_worker: bool,
    ) -> Result<(), Error> {
        let file = file.ok_or_else(|| {
            Error::Peer("a builder's descriptor did not arrive; raise `ulimit -n`".into())
        });
        match message {
            ToConsumer::Welcome { rank, slots: layout } => {
                self.rank = Some(rank);
                if is_worker {
                    let len = layout
                        .page_len()
                        .ok_or_else(|| Error::Peer("a builder's slots make no sense".into()))?;
                    let slots = Slots { page: Page::open(&file?, len)?, layout };
                    self.session = Some(Arc::new(Session { socket: self.socket.clone(), slots }));
                }
            }
            ToConsumer::Memory { len } => {
                let file = file?;
                check_sealed(&file)?;
                self.memories.push(SharedMemory::map_read_only(file, 0, len)?);
            }
            ToConsumer::Copy { slot } => {
                // That of a revoked offer must not stand in for one that did not arrive.
                self.copies.remove(&slot);
                self.copies.insert(slot, file?);
            }
            ToConsumer::Refused(reason) => {
                return Err(Error::Peer(format!("a builder refused this consumer: {reason}")));
            }
            ToConsumer::Wake | ToConsumer::End => {}
        }
        Ok(())
    }
}

#[derive(Debug)]
pub(super) struct Builders {
    name: String,
    is_worker: bool,
    /// By the place at which each listens.
    pub(super) all: BTreeMap<usize, Builder>,
    search_at: Instant,
    /// Places whose builder has gone with an error, and is not tried again while it listens.
    shunned: Vec<usize>,
    pub(super) errors: VecDeque<Error>,
}

impl Builders {
    pub(super) fn connect(name: &str, is_worker: bool, patience: Duration) -> Result<Self, Error> {
        local_socket::check_name(name)?;
        let (began, (all, shunned, errors)) = (Instant::now(), Default::default());
        let mut builders =
            Self { name: name.into(), is_worker, all, search_at: began, shunned, errors };
        loop {
            builders.search()?;
            if !builders.all.is_empty() {
                return Ok(builders);
            }
            if began.elapsed() >= patience {
                return Err(Error::NoNode {
                    role: "builder".into(),
                    name: name.into(),
                    waited: patience,
                });
            }
            std::thread::sleep(FIRST_SEARCH_EVERY);
        }
    }

    fn search(&mut self) -> Result<(), Error> {
        self.search_at = Instant::now() + SEARCH_EVERY;
        for place in 0..MOST_BUILDERS {
            if self.all.contains_key(&place) {
                continue;
            }
            match Socket::connect(&self.name, &place.to_string())? {
                None => self.shunned.retain(|other| *other != place),
                Some(_) if self.shunned.contains(&place) => {}
                Some(socket) => {
                    socket.send(
                        if self.is_worker {
                            &ToBuilder::JoinAsWorker
                        } else {
                            &ToBuilder::JoinAsMonitor
                        },
                        None,
                    );
                    let (rank, session, memories, copies, is_asked_for_sample, outcome) =
                        Default::default();
                    let socket = Arc::new(socket);
                    self.all.insert(
                        place,
                        Builder {
                            socket,
                            rank,
                            session,
                            memories,
                            copies,
                            is_asked_for_sample,
                            outcome,
                        },
                    );
                }
            }
        }
        Ok(())
    }

    pub(super) fn is_search_due(&self) -> bool {
        Instant::now() >= self.search_at
    }

    /// Sleeps until a builder says something, or for `most`, and then reads what all have said.
    pub(super) fn wait(&mut self, most: Duration) {
        let is_any_gone = self.all.values().any(|builder| builder.outcome.is_some());
        let most = if is_any_gone { Duration::ZERO } else { most };
        let timeout = most.min(self.search_at.saturating_duration_since(Instant::now()));
        let ready = local_socket::wait(
            self.all.values().map(|builder| builder.socket.as_fd()),
            Some(timeout),
        );
        for (builder, _) in self.all.values_mut().zip(ready).filter(|(_, is_ready)| *is_ready) {
            builder.read(self.is_worker);
        }
        for (place, builder) in self.all.extract_if(.., |_, builder| builder.outcome.is_some()) {
            builder.socket.send(&ToBuilder::Leave, None);
            if let Some(Err(error)) = builder.outcome {
                self.shunned.extend((!matches!(error, Error::NodeDied { .. })).then_some(place));
                self.errors.push_back(error);
            }
        }
        if self.all.is_empty() || self.is_search_due() {
            let searched = self.search();
            self.errors.extend(searched.err());
        }
    }
}

impl Drop for Builders {
    fn drop(&mut self) {
        for builder in self.all.values() {
            builder.socket.send(&ToBuilder::Leave, None);
        }
    }
}
