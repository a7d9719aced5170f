//! Two flows over a wire that reorders and stalls, and one flow against frames of any content.

use evfab_api::Access;
use evfab_api::provider::{RemoteAddress, Segment};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::connectionless::regions::Regions;

const FRAME: usize = 64;
const LONGEST: usize = 200;

#[derive(Default)]
struct Cable {
    frames: Vec<Vec<u8>>,
    busy: bool,
}

impl Wire for Cable {
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<(), Halt> {
        assert!(len <= FRAME);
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
    /// Two views of the same bytes, in two pieces.
    fn spans(&mut self, mut bytes: Vec<u8>) -> [Spans; 2] {
        let (start, cut) = (bytes.as_mut_ptr(), bytes.len() / 3);
        let pieces = [
            Segment::new(start, cut, 0),
            Segment::new(start.wrapping_add(cut), bytes.len() - cut, 0),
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
        Self { flow: Flow::new(FRAME), regions: Regions::new(), out, done, arena }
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
                    Work::Message { data, reachable: false }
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
            frame[8] %= 7;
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
