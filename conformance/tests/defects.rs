//! The suite can fail: a backend of another crate passes it, and fails a named case with each of
//! these defects.

mod common;

use std::cell::{Cell, RefCell};
use std::os::fd::BorrowedFd;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use evfab_api::*;
use evfab_conformance::{Harness, Status, Subject, case, cases};
use evfab_libfabric::Options;
use evfab_sim::{Profile, Simulation};
use evfab_test_support::providers;
use rstest::rstest;

use self::Defect::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Defect {
    Flawless,
    LostSendCompletion,
    DoubledCompletion,
    ReorderedCompletions,
    WrongToken,
    WrongContext,
    LostMessage,
    ReorderedMessages,
    FlippedByte,
    ShortenedMessage,
    HiddenTruncation,
    MissingClosed,
    EarlyClosed,
    LeakedBuffer,
    FalseConfirmation,
    MissingRoom,
    RefusalAsTimeout,
    HiddenWriteError,
    DoubledNotification,
    LostWakeUp,
    DeafWaker,
    Spin,
    EarlyTimer,
    Panic,
    Abort,
    Hang,
}

/// A backend of its own, which passes everything on except for its defect.
#[derive(Debug)]
struct Defective {
    inner: BoxTransport,
    defect: Defect,
    held: RefCell<Option<Event>>,
    done_once: Cell<bool>,
}

fn stand_in() -> Buffer {
    Region::unregistered(vec![0; 1].into()).buffer(0..1).unwrap()
}

impl Defective {
    fn around(subject: Subject, defect: Defect) -> Subject {
        subject.wrap(|inner| Self {
            inner,
            defect,
            held: RefCell::default(),
            done_once: Cell::default(),
        })
    }

    fn spoil(&self, mut event: Event, events: &mut Vec<Event>) {
        let (source, context) = (event.source, event.context);
        let once = || !self.done_once.replace(true);
        let mut add = |kind| events.push(Event::new(source, context, kind));
        match (self.defect, &mut event.kind) {
            (LostSendCompletion, EventKind::Sent(_)) | (LostMessage, EventKind::Received(_))
                if once() =>
            {
                return;
            }
            (MissingClosed, EventKind::Closed(_)) | (MissingRoom, EventKind::Room(_)) => return,
            (ReorderedCompletions, EventKind::Sent(_))
            | (ReorderedMessages, EventKind::Received(_)) => {
                if once() {
                    return drop(self.held.replace(Some(event)));
                }
                return events.extend([event].into_iter().chain(self.held.take()));
            }
            (DoubledCompletion, EventKind::Received(done)) => {
                add(EventKind::Received(Completion::new(stand_in(), done.token, Ok(()))));
            }
            (DoubledNotification, EventKind::Notified(value)) => add(EventKind::Notified(*value)),
            (EarlyClosed, EventKind::Received(done)) if done.result.is_err() && once() => {
                add(EventKind::Closed(Err(Error::new(ErrorKind::PeerClosed, Step::Connected))));
            }
            (LeakedBuffer, EventKind::Received(done)) if done.result.is_err() && once() => {
                std::mem::forget(std::mem::replace(&mut done.buffer, stand_in()));
            }
            (WrongToken, EventKind::Sent(done)) => done.token &= u64::from(u32::MAX),
            (WrongContext, EventKind::Sent(_)) => event.context = 0,
            (FlippedByte, EventKind::Received(done)) if done.buffer.len() > 70_000 => {
                done.buffer[70_000] ^= 1
            }
            (ShortenedMessage, EventKind::Received(done)) => {
                let len = done.buffer.len().min(65_536);
                done.buffer.set_len(len);
            }
            (HiddenTruncation, EventKind::Received(done)) => done.result = Ok(()),
            (HiddenWriteError, EventKind::Written(done)) => done.result = Ok(()),
            (FalseConfirmation, EventKind::Closed(cause)) => *cause = Ok(()),
            (RefusalAsTimeout, EventKind::Closed(Err(error))) => {
                *error = Error::new(ErrorKind::TimedOut, Step::Connect)
            }
            (Panic, EventKind::Notified(_)) => panic!("a planted panic"),
            (Abort, EventKind::Notified(_)) => std::process::abort(),
            (Hang, EventKind::Notified(_)) => loop {
                std::thread::park();
            },
            _ => {}
        }
        events.push(event);
    }
}

impl Transport for Defective {
    type Connector = BoxConnector;
    type Acceptor = BoxAcceptor;
    type Channel = BoxChannel;
    type Region = BoxRegion;

    fn poll(&self, events: &mut Vec<Event>) -> usize {
        let (before, mut honest) = (events.len(), Vec::new());
        self.inner.poll(&mut honest);
        honest.into_iter().for_each(|event| self.spoil(event, events));
        events.len() - before
    }

    fn poll_wait(&self, cx: &mut Context<'_>) -> Poll<()> {
        match self.defect {
            LostWakeUp => self.inner.poll_wait(&mut Context::from_waker(Waker::noop())),
            Spin => Poll::Ready(()),
            _ => self.inner.poll_wait(cx),
        }
    }

    fn waker(&self) -> Waker {
        if self.defect == DeafWaker { Waker::noop().clone() } else { self.inner.waker() }
    }

    fn set_timer(&self, due: Time, context: u64) -> TimerId {
        let early =
            if self.defect == EarlyTimer { Duration::from_millis(5) } else { Duration::ZERO };
        self.inner.set_timer(due - early, context)
    }

    fn info(&self) -> &TransportInfo {
        self.inner.info()
    }

    fn connector(&self) -> BoxConnector {
        self.inner.connector()
    }

    fn listen(&self, address: &Address, context: u64) -> Result<BoxAcceptor, SetupError> {
        self.inner.listen(address, context)
    }

    fn register(
        &self,
        memory: Memory,
        access: Access,
    ) -> Result<BoxRegion, Refused<Memory, SetupError>> {
        self.inner.register(memory, access)
    }

    fn register_shared(
        &self,
        memory: &SharedMemory,
        access: Access,
    ) -> Result<BoxRegion, SetupError> {
        self.inner.register_shared(memory, access)
    }

    fn wait(&self, timeout: Option<Duration>) {
        self.inner.wait(timeout);
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        self.inner.wait_fd()
    }

    fn prepare_wait(&self) -> bool {
        self.inner.prepare_wait()
    }

    fn now(&self) -> Time {
        self.inner.now()
    }

    fn cancel_timer(&self, timer: TimerId) -> bool {
        self.inner.cancel_timer(timer)
    }

    fn counters(&self) -> TransportCounters {
        self.inner.counters()
    }
}

fn simulated_with(defect: Defect) -> Harness {
    common::simulated(Profile::default(), move |subject| Defective::around(subject, defect))
}

#[track_caller]
fn assert_fails(harness: &mut Harness, name: &str, words: &str) {
    let result = harness.run(case(name).unwrap());
    assert_eq!(result.status, Status::Failed);
    let reason = result.reason.unwrap();
    assert!(reason.contains(words), "{reason}");
}

#[test]
fn another_crates_backend_runs_the_whole_suite_in_a_few_lines() {
    let run = simulated_with(Flawless).strict(true).run_all().unwrap();
    run.assert_passed();
    assert_eq!(run.passed, cases().len());
}

#[rstest]
#[case(
    LostSendCompletion,
    "sends_complete_once_with_their_buffer_and_token",
    "token, address and length"
)]
#[case(
    DoubledCompletion,
    "receives_complete_once_with_their_buffer_and_token",
    "the buffer of token"
)]
#[case(ReorderedCompletions, "a_batch_arrives_as_separate_messages", "a completion")]
#[case(WrongToken, "sends_complete_once_with_their_buffer_and_token", "token, address and length")]
#[case(WrongContext, "events_carry_their_channels_context", "source and context")]
#[case(LostMessage, "messages_wait_for_late_receives", "not done after")]
#[case(ReorderedMessages, "small_and_large_messages_keep_their_order", "message 0")]
#[case(FlippedByte, "messages_of_every_size_arrive_intact", "byte 70000")]
#[case(ShortenedMessage, "messages_of_every_size_arrive_intact", "the length of message")]
#[case(HiddenTruncation, "a_message_longer_than_its_buffer_closes_the_channel", "Truncated")]
#[case(
    MissingClosed,
    "a_channel_with_nothing_posted_learns_of_the_close",
    "waited for a channel's event: closed"
)]
#[case(EarlyClosed, "a_dropped_channel_closes_on_both_ends", "nothing after Closed")]
#[case(LeakedBuffer, "a_dropped_channel_closes_on_both_ends", "back in the pool")]
#[case(FalseConfirmation, "a_graceful_close_reports_a_missed_deadline", "TimedOut")]
#[case(
    MissingRoom,
    "a_full_send_queue_says_so_and_then_has_room",
    "waited for a channel's event: room"
)]
#[case(RefusalAsTimeout, "a_port_with_no_listener_refuses", "Refused")]
#[case(HiddenWriteError, "a_write_with_a_wrong_key_fails_and_changes_nothing", "RemoteAccess")]
#[case(DoubledNotification, "notifications_come_once_and_after_their_data", "value")]
#[case(LostWakeUp, "a_sleeper_is_woken_by_a_request_a_message_and_a_close", "not done after")]
#[case(DeafWaker, "the_waker_and_a_new_operation_end_a_sleep", "a wake-up by the waker")]
#[case(Spin, "an_idle_transport_sleeps", "observed it spin")]
#[case(EarlyTimer, "timers_wake_a_sleeper_in_order_and_never_early", "fired early")]
fn a_named_case_catches(#[case] defect: Defect, #[case] name: &str, #[case] words: &str) {
    assert_fails(&mut simulated_with(defect), name, words);
}

/// Only the first case reaches the defect, and the second must still pass.
fn assert_survived(harness: Harness, words: &str) {
    let mut harness = harness.patience(if words.contains("not done") { 0.1 } else { 1.0 });
    assert_fails(&mut harness, "a_notification_uses_up_no_receive", words);
    let result = harness.patience(1.0).run(case("counters_match_the_traffic").unwrap());
    assert_eq!(result.status, Status::Passed, "{:?}", result.reason);
}

#[rstest]
#[case(Panic, "a planted panic")]
#[case(Hang, "not done after")]
fn the_next_case_runs_in_the_simulator_after(#[case] defect: Defect, #[case] words: &str) {
    assert_survived(simulated_with(defect), words);
}

fn tcp_with(defect: Defect, options: &TransportOptions) -> Result<Subject, SetupError> {
    Ok(Defective::around(
        Subject::new(Options::new().provider("tcp").transport(*options).open()?),
        defect,
    ))
}

#[rstest]
#[case(Panic, "a planted panic")]
#[case(Abort, "SIGABRT")]
#[case(Hang, "not done after")]
fn the_next_case_runs_in_new_processes_after(#[case] defect: Defect, #[case] words: &str) {
    let harness = Harness::processes_of_this_test(move |_, options| tcp_with(defect, options));
    if providers().contains(&"tcp") {
        assert_survived(harness, words);
    }
}

#[rstest]
#[case(Panic, "a planted panic")]
#[case(Hang, "not done after")]
fn the_next_case_runs_on_new_threads_after(#[case] defect: Defect, #[case] words: &str) {
    if providers().contains(&"tcp") {
        assert_survived(Harness::threads(move |_, options| tcp_with(defect, options)), words);
    }
}

#[test]
fn a_strict_run_fails_on_a_skip_that_is_no_known_gap() {
    let without_faults = || {
        Harness::simulated(|| {
            let simulation = Simulation::new(1);
            let node = simulation.add_node("both");
            (simulation.clock(), move |_, options: &TransportOptions| {
                Ok(Subject::new(node.open_with(options)))
            })
        })
    };
    let name = "a_burst_of_try_again_loses_nothing";
    assert_eq!(without_faults().run(case(name).unwrap()).status, Status::Skipped);
    assert_fails(&mut without_faults().strict(true), name, "not a known gap");
}
