//! The readout program's end of the ring.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use evfab_event_builder::FragmentHeader;
use rustix::time::{ClockId, clock_gettime};

use super::protocol::{
    self, FINISHED, FREE, IS_OPEN, Message, NEXT_ID, PRODUCER_WAITS, PUSHED_END, PUSHED_NEXT_ID,
    RING, SOURCE_WAITS, TAKEN, Terms, WAKE_AT_ID, WAKE_AT_POSITION, WANTED_ID, WRITTEN,
};
use crate::Error;
use crate::local_socket::{self, Received, Socket};
use crate::page::Page;

const SEARCH_EVERY: Duration = Duration::from_millis(5);
const ID_LIMIT: u64 = 1 << 62;

/// Writes one source's fragments of one run into the ring of its [`RingSource`](super::RingSource).
///
/// Call [`finish`](Self::finish) after the last. A producer that is only dropped counts as one that
/// died: what it pushed is still sent, and the source waits for another.
#[derive(Debug)]
pub struct Producer {
    socket: Socket,
    page: Page,
    terms: Terms,
    rank: usize,
    written: u64,
    next_id: u64,
    /// As last seen.
    free: u64,
    /// The second in which the node was last seen to live.
    checked_at: i64,
}

impl Producer {
    /// Waits up to `patience` for the source of `rank` to listen under `name`, and to join a run.
    ///
    /// # Errors
    ///
    /// [`Error::NoNode`] after that time, and [`Error::Peer`] if the source has a producer.
    pub fn connect(name: &str, rank: usize, patience: Duration) -> Result<Self, Error> {
        local_socket::check_name(name)?;
        let (began, mut connected) = (Instant::now(), None);
        loop {
            let socket = connected
                .take()
                .map_or_else(|| Socket::connect(name, &protocol::place(rank)), |it| Ok(Some(it)))?;
            local_socket::wait(socket.iter().map(AsFd::as_fd), Some(SEARCH_EVERY));
            match socket.map(|socket| (socket.receive(), socket)) {
                Some((Received::Message(Message::Welcome(terms), Some(file)), socket))
                    if terms.longest <= terms.ring_size && terms.ring_size > 0 =>
                {
                    let page = Page::open(&file, terms.ring_size.saturating_add(RING))?;
                    let [written, next_id, free] =
                        [WRITTEN, NEXT_ID, FREE].map(|word| page.get(word));
                    return Ok(Self {
                        socket,
                        page,
                        terms,
                        rank,
                        written,
                        next_id,
                        free,
                        checked_at: 0,
                    });
                }
                Some((Received::Message(Message::Refused(reason), _), _)) => {
                    return Err(Error::Peer(format!(
                        "the source of rank {rank} refused this producer: {reason}"
                    )));
                }
                Some((Received::Message(..), _)) => {
                    return Err(Error::Peer("the source's welcome makes no sense".into()));
                }
                Some((Received::Wrong(error), _)) => return Err(error),
                Some((Received::Nothing, socket)) => connected = Some(socket),
                Some((Received::Closed, _)) | None => {}
            }
            if began.elapsed() >= patience {
                return Err(Error::NoNode {
                    role: format!("running source of rank {rank}"),
                    name: name.into(),
                    waited: patience,
                });
            }
        }
    }

    /// The number of the run.
    pub fn run_number(&self) -> u64 {
        self.terms.run_number
    }

    /// The lowest id that the run still takes from this source. It is past the last that any producer
    /// has pushed, and jumps ahead if the run has gone on while this source was silent.
    pub fn next_id(&self) -> u64 {
        self.next_id.max(self.page.get(WANTED_ID))
    }

    /// The longest payload.
    pub fn max_payload(&self) -> usize {
        self.terms.longest.saturating_sub(FragmentHeader::SIZE)
    }

    /// Copies a fragment into the ring, and waits while that is full.
    ///
    /// # Errors
    ///
    /// [`Error::RunEnded`] or [`Error::NodeDied`] once the source takes no more. [`Error::Fragment`]
    /// if the payload is too long or the id does not ascend; the producer can go on after that.
    pub fn push(&mut self, id: u64, payload: &[u8]) -> Result<(), Error> {
        self.push_within(id, payload, Duration::MAX).map(drop)
    }

    /// Like [`push`](Self::push), but returns `false` if the ring stays full for `timeout`, which may
    /// be zero. The fragment is then not written.
    pub fn push_within(
        &mut self,
        id: u64,
        payload: &[u8],
        timeout: Duration,
    ) -> Result<bool, Error> {
        if !(self.next_id..ID_LIMIT).contains(&id) {
            return Err(Error::Fragment(format!(
                "id {id} is not from {} on and below 2^62: ids must ascend",
                self.next_id
            )));
        }
        if payload.len() > self.max_payload() {
            let (len, most) = (payload.len(), self.max_payload());
            return Err(Error::Fragment(format!(
                "a payload of {len} bytes is over the source's {most}; raise its longest fragment"
            )));
        }
        self.check_open().and_then(|()| self.check_node())?;
        let end = self.written + (FragmentHeader::SIZE + payload.len()) as u64;
        let needed = end.saturating_sub(self.terms.ring_size as u64);
        if self.free < needed {
            if !self.wait_for(FREE, needed, timeout)? {
                return Ok(false);
            }
            self.free = self.page.get(FREE);
        }
        let header = FragmentHeader::new(id, self.rank, payload, self.terms.checksums).to_bytes();
        self.write(self.written, &header)?;
        self.write(self.written + header.len() as u64, payload)?;
        self.written = end;
        self.page.set(PUSHED_END, end);
        self.page.set(PUSHED_NEXT_ID, id + 1);
        self.page.set(WRITTEN, end);
        self.advance(id + 1);
        Ok(true)
    }

    /// Says that there is no fragment below `id`. The producer of a sparse source does so as ids
    /// pass, since builders wait for its word.
    pub fn skip_to(&mut self, id: u64) -> Result<(), Error> {
        self.check_open()
            .and_then(|()| self.check_node())
            .map(|()| self.advance(id.clamp(self.next_id, ID_LIMIT)))
    }

    /// Ends this source's part in the run, and waits until the node has taken every fragment.
    ///
    /// # Errors
    ///
    /// [`Error::RunEnded`] or [`Error::NodeDied`] if it has not.
    pub fn finish(self) -> Result<(), Error> {
        if self.page.get(IS_OPEN) == 1 {
            self.page.set(FINISHED, 1);
            self.socket.send(&Message::Wake, None);
        }
        self.wait_for(TAKEN, self.written, Duration::MAX).map(drop)
    }

    fn write(&self, position: u64, bytes: &[u8]) -> Result<(), Error> {
        let (offset, before_wrap) = protocol::locate(&self.page, position, bytes.len());
        let (first, second) = bytes.split_at(before_wrap);
        Ok(self.page.0.write_at(offset, first).and_then(|()| self.page.0.write_at(RING, second))?)
    }

    fn advance(&mut self, next_id: u64) {
        self.next_id = next_id;
        self.page.set(NEXT_ID, next_id);
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        if self.page.get(SOURCE_WAITS) == 1
            && (self.written >= self.page.get(WAKE_AT_POSITION)
                || next_id >= self.page.get(WAKE_AT_ID))
            && self.page.take_flag(SOURCE_WAITS)
        {
            self.socket.send(&Message::Wake, None);
        }
    }

    /// Once a second, since a slow producer would take long to fill its ring.
    fn check_node(&mut self) -> Result<(), Error> {
        let second = clock_gettime(ClockId::MonotonicCoarse).tv_sec;
        while self.checked_at != second {
            match self.socket.receive::<Message>() {
                Received::Message(..) => {}
                Received::Nothing => self.checked_at = second,
                Received::Closed => {
                    return self.check_open().and(Err(Error::NodeDied { rank: self.rank }));
                }
                Received::Wrong(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn check_open(&self) -> Result<(), Error> {
        if self.page.get(IS_OPEN) == 1 {
            return Ok(());
        }
        let after = |position: &u64| {
            Some(position.saturating_add(protocol::header_at(&self.page, *position)?.len.max(1)))
        };
        let positions = std::iter::successors(Some(self.page.get(TAKEN)), after);
        Err(Error::RunEnded {
            untaken: positions.take_while(|position| *position < self.written).count() as u64,
        })
    }

    /// Returns whether the source's `word` has reached `position` in time.
    fn wait_for(&self, word: usize, position: u64, timeout: Duration) -> Result<bool, Error> {
        let (began, mut has_died) = (Instant::now(), false);
        while self.page.get(word) < position {
            self.page.set_flag(PRODUCER_WAITS);
            // The run's end is looked at first, as the source moves the word before it.
            let is_open = self.check_open();
            if self.page.get(word) >= position {
                break;
            }
            is_open?;
            if has_died {
                return Err(Error::NodeDied { rank: self.rank });
            }
            local_socket::wait(
                [self.socket.as_fd()],
                Some(timeout.saturating_sub(began.elapsed())),
            );
            match self.socket.receive::<Message>() {
                Received::Closed => has_died = true,
                Received::Wrong(error) => return Err(error),
                _ if began.elapsed() >= timeout => return Ok(self.page.get(word) >= position),
                _ => {}
            }
        }
        Ok(true)
    }
}
