//! One [`Link`] between every two of N ranks, whatever the order in which they start or fail.
//!
//! The higher rank of each pair dials, and dials again for as long as there is no link. Pass the
//! transport's events to [`Mesh::handle`], take [`Mesh::next_event`] until it is `None`, and call
//! [`Mesh::advance`] before each sleep.

mod connecting;
mod hello;
mod options;
mod trouble;

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::task::Waker;
use std::time::Duration;

use evfab_api::{Acceptor, Channel, Event, EventKind, Time, Transport};

pub use hello::Refusal;
pub use options::MeshOptions;
pub use trouble::Trouble;

use crate::Error;
use crate::link::{Delivery, Link, LinkError, LinkMemory, LinkState, Note};

/// Something that happened in a [`Mesh`]. Each names the other rank.
#[derive(Debug)]
#[non_exhaustive]
pub enum MeshEvent {
    /// Its link is open. Its note follows.
    Up(usize),
    /// It sent messages.
    Delivery(usize, Delivery),
    /// Its note has changed.
    Note(usize, Note),
    /// Its link has finished or failed. A new one may follow.
    Down(usize, Result<(), LinkError>),
    /// It turned this node away. The mesh keeps trying, as either side may be the wrong one.
    Refused(usize, Refusal),
}

/// One end of a link, and what outlasts it.
struct Slot<C> {
    /// `None` where no link belongs.
    memory: Option<LinkMemory>,
    link: Option<Link<C>>,
    is_up: bool,
    reported_note: Option<Note>,
    /// It is in `touched`.
    is_touched: bool,
    /// Its entry in `timers`.
    due: Time,
    dial_at: Time,
    pause: Duration,
    /// Since when every answer has been that this node's rank is taken.
    taken_since: Option<Time>,
    trouble: Option<Trouble>,
}

impl<C> Slot<C> {
    fn open_link(&mut self) -> Option<&mut Link<C>> {
        self.link.as_mut().filter(|_| self.is_up)
    }
}

/// Links to all other ranks of a run.
#[derive(derive_more::Debug)]
#[debug("Mesh(rank {}, {} links)", self.options.rank, self.links)]
pub struct Mesh<T: Transport> {
    options: MeshOptions,
    acceptor: Option<T::Acceptor>,
    local_addr: SocketAddr,
    listen_at: Time,
    /// One for each rank, and a last one for the accepted end of the link to itself.
    slots: Vec<Slot<T::Channel>>,
    /// Slots that the next `advance` looks at.
    touched: Vec<usize>,
    timers: BTreeSet<(Time, usize)>,
    events: VecDeque<MeshEvent>,
    note: Note,
    /// The rank of the last frame that was handled, and its records.
    received: (usize, Vec<u8>),
    finishing: bool,
    links: usize,
}

impl<T: Transport> Mesh<T> {
    /// Registers the links' memory. `acceptor` listens at this rank's address.
    pub fn new(transport: &T, acceptor: T::Acceptor, options: MeshOptions) -> Result<Self, Error> {
        Self::with_memory(transport, acceptor, options, |len| Ok(evfab_api::Memory::allocate(len)?))
    }

    pub(crate) fn with_memory(
        transport: &T,
        acceptor: T::Acceptor,
        options: MeshOptions,
        allocate: impl FnOnce(usize) -> Result<evfab_api::Memory, Error>,
    ) -> Result<Self, Error> {
        if let Some(problem) = options.problem() {
            return Err(Error::Config(problem));
        }
        let ranks = options.addresses.len();
        LinkMemory::many(transport, &options.link, 0)?;
        let ends = || (0..ranks).chain([options.rank]).map(|rank| options.link_to(rank));
        let mut links: Vec<_> = ends().flatten().collect();
        // The accepting end of the link to itself never sends.
        if let Some(own_end) = links.last_mut().filter(|_| options.links_to(options.rank)) {
            own_end.holds_finish = false;
        }
        let mut memories = LinkMemory::for_each(transport, &links, allocate)?.into_iter();
        let slots = ends().map(|link| Slot {
            memory: link.and_then(|_| memories.next()),
            link: None,
            is_up: false,
            reported_note: None,
            is_touched: true,
            due: Time::NEVER,
            dial_at: Time::ZERO,
            pause: Duration::ZERO,
            taken_since: None,
            trouble: None,
        });
        Ok(Self {
            slots: slots.collect(),
            local_addr: acceptor.local_addr(),
            acceptor: Some(acceptor),
            listen_at: Time::NEVER,
            touched: (0..=ranks).collect(),
            timers: BTreeSet::new(),
            events: VecDeque::new(),
            note: Note::default(),
            received: (0, Vec::new()),
            finishing: false,
            links: 0,
            options,
        })
    }

    /// Takes one of the transport's events, or gives it back if it is not the mesh's.
    pub fn handle(&mut self, event: Event, now: Time) -> Option<Event> {
        if self.acceptor.as_ref().is_some_and(|acceptor| acceptor.id() == event.source) {
            match event.kind {
                EventKind::Request(request) => self.on_request(request, now),
                EventKind::AcceptorFailed(error) => {
                    tracing::warn!(%error, "listening again");
                    (self.acceptor, self.listen_at) = (None, now);
                }
                _ => {}
            }
            return None;
        }
        let index = usize::try_from(event.context.wrapping_sub(self.options.first_context)).ok();
        let index = index.filter(|index| *index < self.slots.len());
        let Some(index) = index.filter(|_| event.source != evfab_api::HandleId::TRANSPORT) else {
            return Some(event);
        };
        // The last events of a link that was given up only return its buffers.
        let link = self.slots[index].link.as_mut().filter(|l| l.channel().id() == event.source)?;
        let delivery = link.handle(event.kind, now);
        link.records.move_received_to(&mut self.received.1);
        let rank = self.rank_of(index);
        self.received.0 = rank;
        self.events.extend(delivery.map(|delivery| MeshEvent::Delivery(rank, delivery)));
        self.observe(index, now);
        self.touch(index);
        None
    }

    /// The next thing that happened.
    pub fn next_event(&mut self) -> Option<MeshEvent> {
        self.events.pop_front()
    }

    /// Dials, and advances the links that need it. Returns when to call it again, which is now if
    /// there are events to take.
    pub fn advance(&mut self, transport: &T, now: Time) -> Time {
        self.advance_with(transport, now, |_, _| {})
    }

    /// Like [`advance`](Self::advance). `write_status` gives the status of a rank's link.
    pub(crate) fn advance_with(
        &mut self,
        transport: &T,
        now: Time,
        mut write_status: impl FnMut(usize, &mut Vec<u8>),
    ) -> Time {
        if now >= self.listen_at {
            self.listen_again(transport, now);
        }
        while let Some(&(due, index)) = self.timers.first().filter(|(due, _)| *due <= now) {
            self.timers.remove(&(due, index));
            self.slots[index].due = Time::NEVER;
            self.touch(index);
        }
        for position in 0..self.touched.len() {
            let index = self.touched[position];
            if let Some(link) = self.ranks_mut().get_mut(index).and_then(Slot::open_link) {
                write_status(index, link.records.new_status());
            }
            let due = self.advance_slot(transport, index, now);
            let slot = &mut self.slots[index];
            slot.is_touched = false;
            if due < slot.due {
                self.timers.remove(&(slot.due, index));
                self.timers.insert((due, index));
                slot.due = due;
            }
        }
        self.touched.clear();
        let next = self.timers.first().map_or(Time::NEVER, |(due, _)| *due);
        if self.events.is_empty() { next.min(self.listen_at) } else { now }
    }

    /// The link to `rank` while it is up.
    pub fn link(&self, rank: usize) -> Option<&Link<T::Channel>> {
        self.ranks().get(rank).filter(|slot| slot.is_up)?.link.as_ref()
    }

    /// The link to `rank` while it is up, to send on.
    pub fn link_mut(&mut self, rank: usize) -> Option<&mut Link<T::Channel>> {
        self.link(rank)?;
        self.touch(rank);
        let link = self.slots[rank].link.as_mut()?;
        link.set_note(self.note);
        Some(link)
    }

    /// Why there is no link to `rank`, if anything was heard of it.
    pub fn trouble(&self, rank: usize) -> Option<Trouble> {
        self.ranks().get(rank)?.trouble
    }

    /// Says that deliveries from `rank` were dropped, so that their credit goes back at once and
    /// not with the next heartbeat.
    pub fn release(&mut self, rank: usize) {
        let index = if rank == self.options.rank { self.slots.len() - 1 } else { rank };
        if let Some(link) = self.slots.get_mut(index).and_then(|slot| slot.link.as_mut()) {
            link.post_receives();
            self.touch(index);
        }
    }

    /// Sets the note that every link carries from now on, and returns whether it has changed.
    pub fn set_note(&mut self, note: Note) -> bool {
        std::mem::replace(&mut self.note, note) != note
    }

    /// Sends the note to all ranks with the next [`advance`](Self::advance).
    pub fn announce(&mut self) {
        self.for_each_link(Link::announce);
    }

    /// Makes no more links, and finishes those that there are.
    pub fn finish(&mut self) {
        if !std::mem::replace(&mut self.finishing, true) {
            self.for_each_link(Link::finish);
        }
    }

    /// Whether [`finish`](Self::finish) was called and every link has ended.
    pub fn is_finished(&self) -> bool {
        self.finishing && self.links == 0
    }

    /// Like [`finish`](Self::finish), but leaves it to the caller to finish the links to the ranks.
    pub(crate) fn make_no_more_links(&mut self) {
        self.finishing = true;
    }

    /// Has the waker of a rank used when one of its deliveries is dropped.
    pub(crate) fn set_wakers(&mut self, waker_of: impl Fn(usize) -> Waker) {
        for index in 0..self.slots.len() {
            let (waker, slot) = (waker_of(self.rank_of(index)), &mut self.slots[index]);
            slot.memory = slot.memory.take().map(|memory| memory.waking(waker));
        }
    }

    fn ranks(&self) -> &[Slot<T::Channel>] {
        &self.slots[..self.slots.len() - 1]
    }

    fn ranks_mut(&mut self) -> &mut [Slot<T::Channel>] {
        let ranks = self.slots.len() - 1;
        &mut self.slots[..ranks]
    }

    /// Swaps the records that the last event brought into `out`, and returns their sender.
    pub(crate) fn take_records(&mut self, out: &mut Vec<u8>) -> usize {
        out.clear();
        std::mem::swap(out, &mut self.received.1);
        self.received.0
    }

    pub(crate) fn has_open_link(&self) -> bool {
        self.slots.iter().any(|slot| slot.is_up)
    }

    /// Whether any message has yet to leave this host.
    pub(crate) fn is_sending(&self) -> bool {
        let mut links = self.slots.iter().filter_map(|slot| slot.link.as_ref());
        links.any(|link| link.channel().counters().sends_in_flight > 0)
    }

    fn rank_of(&self, index: usize) -> usize {
        if index == self.slots.len() - 1 { self.options.rank } else { index }
    }

    fn touch(&mut self, index: usize) {
        if !std::mem::replace(&mut self.slots[index].is_touched, true) {
            self.touched.push(index);
        }
    }

    fn for_each_link(&mut self, action: fn(&mut Link<T::Channel>)) {
        for index in 0..self.slots.len() {
            if let Some(link) = &mut self.slots[index].link {
                action(link);
                self.touch(index);
            }
        }
    }

    fn advance_slot(&mut self, transport: &T, index: usize, now: Time) -> Time {
        if now >= self.next_dial(index) {
            self.dial(transport, index, now);
        }
        let due = self.slots[index].link.as_mut().map_or(Time::NEVER, |link| {
            link.set_note(self.note);
            link.advance(now)
        });
        self.observe(index, now);
        due.min(self.next_dial(index))
    }

    /// Turns what has changed in a link into events. The link to itself has two ends here: the
    /// dialling end sends and so reports `Up` and `Down`, and the other reports notes.
    fn observe(&mut self, index: usize, now: Time) {
        let (rank, own_rank) = (self.rank_of(index), self.options.rank);
        let slot = &mut self.slots[index];
        let Some(link) = &slot.link else { return };
        let outcome = match link.state() {
            LinkState::Opening => return,
            LinkState::Finished => Ok(()),
            LinkState::Failed(error) => Err(error),
            LinkState::Open | LinkState::Finishing => {
                if !std::mem::replace(&mut slot.is_up, true) {
                    (slot.pause, slot.taken_since, slot.trouble) = (Duration::ZERO, None, None);
                    self.events.extend((index == rank).then_some(MeshEvent::Up(rank)));
                }
                let note = link.peer_note();
                if slot.reported_note.replace(note) != Some(note) && index != own_rank {
                    self.events.push_back(MeshEvent::Note(rank, note));
                }
                return;
            }
        };
        if slot.is_up && index == rank {
            self.events.push_back(MeshEvent::Down(rank, outcome));
        }
        self.on_link_ended(index, outcome, now);
    }
}
