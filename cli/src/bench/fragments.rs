//! Small messages that a link batches. The receiver reads each one's number, and once it has the
//! last, it answers with its count.

use std::time::{Duration, Instant};

use bytes::Buf;
use evfab_api::{Event, Transport};
use evfab_cluster::Failure;
use evfab_conformance::measure::Measurement;
use evfab_event_builder::link::{Delivery, Link, LinkMemory, LinkOptions, LinkState, SendError};

use super::plan::Plan;

const BATCH_SIZE: usize = 128 << 10;
/// Pushes between two looks at the clock.
const BURST: usize = 1024;

struct Side<'a, T: Transport> {
    transport: &'a T,
    link: Link<T::Channel>,
    events: Vec<Event>,
}

impl<'a, T: Transport> Side<'a, T> {
    fn new(transport: &'a T, channel: T::Channel, plan: &Plan) -> Result<Self, Failure> {
        let options =
            LinkOptions::new().message_size(BATCH_SIZE.max(2 * plan.size)).liveness(plan.patience);
        let memory = LinkMemory::new(transport, &options).map_err(Failure::run)?;
        Ok(Self {
            transport,
            link: Link::new(channel, &memory, transport.now()),
            events: Vec::new(),
        })
    }

    /// Polls once, and returns whether the link is still going.
    fn turn(&mut self, mut receive: impl FnMut(Delivery)) -> Result<bool, Failure> {
        self.transport.poll(&mut self.events);
        let now = self.transport.now();
        self.events
            .drain(..)
            .filter_map(|event| self.link.handle(event.kind, now))
            .for_each(&mut receive);
        self.link.advance(now);
        match self.link.state() {
            LinkState::Failed(error) => Err(Failure::run(error)),
            state => Ok(state != LinkState::Finished),
        }
    }

    /// Returns whether the link took the message.
    #[inline]
    fn push(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<bool, Failure> {
        match self.link.push_with(len, fill) {
            Ok(()) => Ok(true),
            // A channel that refuses is closing, and the link then gives the cause.
            Err(SendError::Stalled | SendError::Channel(_)) => Ok(false),
            Err(error) => Err(Failure::run(error)),
        }
    }

    fn push_now(&mut self, message: &[u8]) -> Result<(), Failure> {
        while !self.push(message.len(), |space| space.copy_from_slice(message))? {
            self.turn(drop)?;
        }
        Ok(())
    }
}

pub(super) fn serve<T: Transport>(
    transport: &T,
    channel: T::Channel,
    plan: &Plan,
) -> Result<(), Failure> {
    let mut side = Side::new(transport, channel, plan)?;
    let (mut received, mut in_order, mut has_last) = (0u64, true, false);
    // The first batch only starts the clock.
    let mut start = None;
    while !has_last {
        let is_going = side.turn(|delivery| {
            for message in delivery.messages() {
                match message.first() {
                    Some(number) => {
                        in_order &= *number == received as u8 && message.len() == plan.size;
                        received += 1;
                    }
                    None => has_last = true,
                }
            }
            start.get_or_insert_with(|| (Instant::now(), received));
        })?;
        if !is_going || !in_order {
            return Err(Failure::run("messages were lost or came out of order"));
        }
    }
    let (time, untimed) =
        start.map_or((Duration::ZERO, 0), |(start, count)| (start.elapsed(), count));
    side.push_now(&[received - untimed, time.as_nanos() as u64].map(u64::to_le_bytes).concat())?;
    side.link.finish();
    while side.turn(drop)? {}
    Ok(())
}

pub(super) fn drive<T: Transport>(
    transport: &T,
    channel: T::Channel,
    plan: &Plan,
) -> Result<Measurement, Failure> {
    let mut side = Side::new(transport, channel, plan)?;
    let (message, mut pushed, start) = (vec![1u8; plan.size], 0, Instant::now());
    // However short the run, some batch must follow the one that starts the receiver's clock.
    while start.elapsed() < plan.duration || pushed * plan.size < 4 * BATCH_SIZE.max(plan.size) {
        for _ in 0..BURST {
            // Numbering the source would make each copy wait for that store.
            let fill = |space: &mut [u8]| {
                space.copy_from_slice(&message);
                space[0] = pushed as u8;
            };
            if !side.push(plan.size, fill)? {
                break;
            }
            pushed += 1;
        }
        side.turn(drop)?;
    }
    side.push_now(&[])?;
    let mut report = None;
    while side.turn(|delivery| {
        let numbers = delivery.messages().find(|message| message.len() == 16);
        report = numbers.map(|mut numbers| (numbers.get_u64_le(), numbers.get_u64_le()));
    })? {}
    let (messages, nanos) = report.ok_or(Failure::run("the receiver did not report its count"))?;
    Ok(Measurement::throughput(messages, plan.size, Duration::from_nanos(nanos)))
}
