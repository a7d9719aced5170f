//! Two flows over a wire that reorders and stalls, and one flow against frames of any content.

use std::cell::Cell;
use std::rc::Rc;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::Access;
use crate::provider::connectionless::regions::Regions;
use crate::provider::{RemoteAddress, Segment};

const FRAME: usize = 64;
const LONGEST: usize = 200;

#[derive(Default)]
struct Cable {
    frames: Vec<Vec<u8>>,
    busy: bool,
    /// Whether frames may be as long as a pull's.
    wide: bool,
}

impl Wire for Cable {
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<(), Halt> {
        assert!(len <= FRAME || self.wide);
        if self.busy {
            return Err(Halt::Busy);
        }
        let mut frame = vec![0; len];
        fill(&mut frame);
        self.frames.push(frame);
        Ok(())
    }
}

/// Memory that lives as long as its end, and is looked at only through spans.
#[derive(Default)]
struct Arena(Vec<Vec<u8>>);

impl Arena {
    /// Two views of the same bytes, in two pieces that can be pulled.
    fn spans(&mut self, mut bytes: Vec<u8>) -> [Spans; 2] {
        let (start, cut) = (bytes.as_mut_ptr(), bytes.len() / 3);
        let pieces = [
            Segment::new(start, cut, 1),
            Segment::new(start.wrapping_add(cut), bytes.len() - cut, 1),
        ];
        self.0.push(bytes);
        // SAFETY: the arena keeps the bytes in place, and lends no reference to them.
        [(); 2].map(|()| unsafe { Spans::new(&pieces) })
    }
}

fn bytes_of(spans: &Spans, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    spans.read_at(0, &mut bytes);
    bytes
}

fn pattern(number: u64) -> Vec<u8> {
    (0..number * 37 % (LONGEST as u64 + 1)).map(|place| (place ^ number) as u8).collect()
}

struct End {
    flow: Flow,
    regions: Regions,
    out: Cable,
    done: Batch,
    arena: Arena,
}

impl End {
    fn new() -> Self {
        let (out, done, arena) = Default::default();
        let mut flow = Flow::new(FRAME, usize::MAX);
        flow.set_version(2, false);
        Self { flow, regions: Regions::new(7), out, done, arena }
    }

    fn expose(&mut self, bytes: Vec<u8>, access: Access) -> (RemoteAddress, Spans) {
        let [region, view] = self.arena.spans(bytes);
        (RemoteAddress::new(self.regions.add(region, access).1, 0), view)
    }

    fn take(&mut self, frame: &[u8]) -> Result<(), Halt> {
        if self.flow.take_whole_message(frame, &mut self.done).is_some() {
            return Ok(());
        }
        let (header, body) = Header::read(frame).ok_or(Halt::BrokenProtocol)?;
        self.flow.on_frame(header, body, &self.regions, &mut self.done)
    }

    fn pump(&mut self) -> Result<(), Halt> {
        self.flow.pump(&mut self.out, &self.regions, &mut self.done)
    }
}

/// More than 16 bits of frames and of credits, so that every count wraps.
#[test]
fn all_arrives_in_order_and_within_the_window_however_the_wire_behaves() {
    const OPERATIONS: u64 = 90_000;
    let mut random = ChaCha8Rng::seed_from_u64(7);
    let (mut near, mut far) = (End::new(), End::new());
    let (mut posted, mut ended) = (0, 0);
    let (mut messages, mut spaces, mut copies) =
        (VecDeque::new(), VecDeque::new(), BTreeMap::new());
    for step in 0.. {
        assert!(step < 100 * OPERATIONS, "stuck after {ended} operations");
        if posted < OPERATIONS && posted - ended < 100 {
            let (bytes, op) = (pattern(posted), OpId(posted));
            let reach = |place| Reach { place, len: bytes.len() as u64, notification: None };
            let work = match posted % 10 {
                0 => {
                    let (place, target) = far.expose(vec![0; bytes.len()], Access::REMOTE_WRITE);
                    copies.insert(posted, target);
                    let [data, _] = near.arena.spans(bytes.clone());
                    Work::Write(data, reach(place))
                }
                1 => {
                    let [space, view] = near.arena.spans(vec![0; bytes.len()]);
                    copies.insert(posted, view);
                    Work::Read(space, reach(far.expose(bytes.clone(), Access::REMOTE_READ).0))
                }
                _ => {
                    messages.push_back(posted);
                    let [data, _] = near.arena.spans(bytes);
                    Work::Message(data)
                }
            };
            near.flow.enqueue(op, work);
            posted += 1;
        }
        if spaces.len() < 50 && random.random_bool(0.4) {
            let [space, view] = far.arena.spans(vec![0; LONGEST]);
            far.flow.post_receive(OpId(0), space);
            spaces.push_back(view);
        }
        for _ in 0..2 {
            near.out.busy = random.random_bool(0.3);
            assert!(matches!(near.pump(), Ok(()) | Err(Halt::Busy)));
            assert!(near.flow.sent - far.flow.consumed <= WINDOW);
            for _ in 0..near.out.frames.len().min(random.random_range(0..4)) {
                let place = random.random_range(0..near.out.frames.len().min(5));
                far.take(&near.out.frames.remove(place)).unwrap();
            }
            std::mem::swap(&mut near, &mut far);
        }
        for entry in far.done.drain(..) {
            let Entry::Done { len, .. } = entry else { panic!("{entry:?}") };
            let (space, number) = spaces.pop_front().zip(messages.pop_front()).unwrap();
            assert_eq!(bytes_of(&space, len), pattern(number));
        }
        for entry in near.done.drain(..) {
            let Entry::Done { op, .. } = entry else { panic!("{entry:?}") };
            if let Some(copy) = copies.remove(&op.0) {
                assert_eq!(bytes_of(&copy, copy.len()), pattern(op.0));
            }
            ended += 1;
        }
        if ended == OPERATIONS && messages.is_empty() {
            break;
        }
    }
    assert!(copies.is_empty());
}

/// This process, under a lease that stands while the flag is set.
struct Here(Rc<Cell<bool>>);

impl PeerMemory for Here {
    unsafe fn pull(
        &self,
        ranges: &mut dyn Iterator<Item = (usize, usize)>,
        space: &mut dyn Iterator<Item = Segment>,
    ) -> bool {
        let from = ranges.flat_map(|(start, len)| start..start + len);
        let to = space.flat_map(|it| (0..it.len).map(move |at| it.start.wrapping_add(at)));
        // SAFETY: the ranges are of the test's own spans, and the caller vouches for the space.
        from.zip(to)
            .for_each(|(from, to)| unsafe { *to = *std::ptr::with_exposed_provenance(from) });
        self.0.get()
    }
}

/// A flow that may pull from this process, and the frames of messages with these lengths.
fn lend(lengths: &[usize], capacity: usize, stands: &Rc<Cell<bool>>) -> (End, End, Vec<Spans>) {
    let (mut near, mut far) = (End::new(), End::new());
    near.flow = Flow { lends: true, ..Flow::new(2 * FRAME, 4 * FRAME) };
    near.out.wide = true;
    far.flow.source = Some(Box::new(Here(stands.clone())));
    let mut spaces = Vec::new();
    for (number, len) in (0..).zip(lengths) {
        let [data, _] = near.arena.spans(vec![number + 1; *len]);
        near.flow.enqueue(OpId(number.into()), Work::Message(data));
        let [space, view] = far.arena.spans(vec![0; capacity]);
        far.flow.post_receive(OpId(number.into()), space);
        spaces.push(view);
    }
    far.pump().unwrap();
    near.take(&far.out.frames.remove(0)).unwrap();
    near.pump().unwrap();
    (near, far, spaces)
}

fn lengths_done(end: &End) -> Vec<usize> {
    let length = |entry: &Entry| if let Entry::Done { len, .. } = entry { *len } else { panic!() };
    end.done.iter().map(length).collect()
}

#[test]
fn gathered_pulls_keep_their_order_among_copied_messages() {
    let lengths: Vec<_> =
        (0..50).map(|number| if number == 20 { 9 } else { 500 + number }).collect();
    for swapped in [false, true] {
        let (mut near, mut far, spaces) = lend(&lengths, 600, &Rc::new(true.into()));
        near.out.frames.swap(5, 5 + usize::from(swapped));
        near.out.frames.iter().for_each(|frame| far.take(frame).unwrap());
        assert_eq!(far.flow.consumed, 21);
        assert_eq!([far.pump(), far.pump()], [Err(Halt::Busy), Ok(())]);
        assert_eq!(lengths_done(&far), lengths);
        for ((space, len), byte) in spaces.iter().zip(&lengths).zip(1..) {
            assert_eq!(bytes_of(space, len + 1), [vec![byte; *len], vec![0]].concat());
        }
    }
}

#[test]
fn pulls_before_one_that_is_too_long_still_arrive() {
    let (near, mut far, _) = lend(&[500, 501, 601], 600, &Rc::new(true.into()));
    let outcomes: Vec<_> = near.out.frames.iter().map(|frame| far.take(frame)).collect();
    assert_eq!(outcomes, [Ok(()), Ok(()), Err(Halt::Truncated(OpId(2)))]);
    assert_eq!(lengths_done(&far), [500, 501]);
}

#[test]
fn gathered_pulls_that_the_sender_withdraws_never_complete() {
    let stands = Rc::new(Cell::new(true));
    let (near, mut far, _) = lend(&[500, 501], 600, &stands);
    near.out.frames.iter().for_each(|frame| far.take(frame).unwrap());
    stands.set(false);
    assert_eq!((far.pump(), far.flow.consumed), (Err(Halt::Withdrawn), 0));
    assert!(far.done.is_empty());
}

#[test]
fn no_frame_makes_a_flow_panic_or_write_without_the_right() {
    let mut halts = Vec::new();
    for seed in 0..3000 {
        let (mut random, mut end) = (ChaCha8Rng::seed_from_u64(seed), End::new());
        let (readable, guarded) = end.expose(vec![9; 40], Access::REMOTE_READ);
        let (writable, _) = end.expose(vec![0; 40], Access::REMOTE_WRITE);
        let [receive, read] = end.arena.spans(vec![0; 30]);
        end.flow.post_receive(OpId(1), receive);
        end.flow.enqueue(
            OpId(2),
            Work::Read(read, Reach { place: readable, len: 30, notification: None }),
        );
        let halt = (0..20).find_map(|_| {
            let mut frame = vec![0; random.random_range(Header::LEN..=FRAME)];
            random.fill(&mut frame[..]);
            frame[8] %= 16;
            let sequence = end.flow.consumed as u16 + random.random_range(0..2);
            frame[10..12].copy_from_slice(&sequence.to_le_bytes());
            if frame.len() >= Header::LEN + Reach::LEN {
                let mut number = || [0, 8, 40, 41, u64::MAX][random.random_range(0..5)];
                let place = RemoteAddress::new([readable, writable][frame.len() % 2].key, number());
                Reach { place, len: number(), notification: None }.write(&mut frame[Header::LEN..]);
            }
            end.pump().and_then(|()| end.take(&frame)).err()
        });
        assert_eq!(bytes_of(&guarded, 40), [9; 40]);
        halts.extend(halt);
    }
    assert!(halts.contains(&Halt::BrokenProtocol) && halts.contains(&Halt::Truncated(OpId(1))));
    assert!(halts.iter().any(|halt| matches!(halt, Halt::Refused(_))));
}
