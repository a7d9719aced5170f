//! One run after another on the same links, and the orders that come through a [`Control`].

use std::task::Poll;

use evfab_api::{Time, Transport};

use super::Node;
use super::control::Order;
use super::lifecycle::{Run, State};
use super::record::Record;
use crate::{Error, Progress, Sink, Source, Stats};

impl<T: Transport, S: Source, K: Sink> Node<T, S, K> {
    /// Keeps the links open when a run ends, for [`start_run`](Self::start_run) or
    /// [`next_run`](Self::next_run). Give all nodes this setting, and end with [`close`](Self::close).
    ///
    /// A node sends heartbeats only while it is driven, so wait for the next run in `next_run`.
    ///
    /// ```
    /// use evfab::event_builder::{Config, Drive, Generator, Node};
    ///
    /// let host = evfab::sim::Simulation::new(1).add_node("host");
    /// let config = Config::new(vec![host.address(7000)]).events(1000);
    /// let mut node = Node::new(host.open(), &config, 0, Generator::default(), drop)?.keep_links();
    /// // Any thread of any one node can give these orders.
    /// let control = node.control();
    /// control.start_run(41);
    /// while let Some(number) = node.next_run()? {
    ///     node.run()?;
    ///     assert_eq!((node.stats().run_number, node.stats().events_built), (number, 1000));
    ///     if number == 41 { control.start_run(42) } else { control.close() }
    /// }
    /// # Ok::<(), evfab::event_builder::Error>(())
    /// ```
    #[must_use]
    pub fn keep_links(self) -> Self {
        Self { keeps_links: true, ..self }
    }

    /// Starts the run with this number, with new counts. Drive the node to take part in it.
    ///
    /// A node that is driven without this starts run 0. One that has not joined its run yet, as after
    /// a restart, takes a higher number that it finds at the others.
    ///
    /// # Errors
    ///
    /// If a run is going on, if the links are closed, or if the number is not above the last one.
    pub fn start_run(&mut self, run_number: u64) -> Result<(), Error> {
        let last = self.stats.run_number;
        let problem = match self.state {
            State::New | State::Waiting => None,
            State::BetweenRuns if run_number > last => None,
            State::BetweenRuns => Some(format!("its number must be above the last, {last}")),
            State::InRun => Some(format!("run {last} has not ended")),
            _ => Some("the links are closed; see Node::keep_links".to_owned()),
        };
        match problem {
            Some(problem) => {
                Err(Error::Config(format!("run {run_number} cannot start: {problem}")))
            }
            None => {
                self.begin_run(run_number);
                Ok(())
            }
        }
    }

    /// Keeps the links alive until a [`Control`](crate::Control) of any node starts a run, and
    /// returns its number. Returns `None` once the links are closed.
    ///
    /// # Errors
    ///
    /// If that number is not above the last one, or if another node refuses this one's settings.
    pub fn next_run(&mut self) -> Result<Option<u64>, Error> {
        loop {
            match self.step_between_runs()? {
                Progress::Busy => {}
                Progress::Idle => self.transport.wait(None),
                Progress::Finished => return Ok(self.current_run()),
            }
        }
    }

    /// [`next_run`](Self::next_run) for any executor, the simulator's included. Cancel safe.
    pub fn next_run_async(&mut self) -> impl Future<Output = Result<Option<u64>, Error>> {
        std::future::poll_fn(move |cx| {
            match self.step_between_runs()? {
                Progress::Finished => return Poll::Ready(Ok(self.current_run())),
                Progress::Idle if self.transport.poll_wait(cx).is_pending() => {}
                Progress::Busy | Progress::Idle => cx.waker().wake_by_ref(),
            }
            Poll::Pending
        })
    }

    /// Does as [`Control::close`](crate::Control::close). Drive the node, or call
    /// [`next_run`](Self::next_run), until the links are closed.
    pub fn close(&mut self) {
        self.controlled.control().close();
    }

    fn current_run(&self) -> Option<u64> {
        (self.state == State::InRun).then_some(self.stats.run_number)
    }

    fn step_between_runs(&mut self) -> Result<Progress, Error> {
        if self.state == State::New {
            self.state = State::Waiting;
        }
        if self.state == State::InRun {
            return Ok(Progress::Finished);
        }
        let (due, now) = self.work();
        match (self.state, self.controlled.orders.front()) {
            (State::Closed, _) => {
                return self.run.failure.take().map_or(Ok(Progress::Finished), Err);
            }
            (State::Closing(_), _) => {}
            (_, Some(&Order::Start(run_number))) => {
                self.controlled.orders.pop_front();
                self.start_run(run_number)?;
            }
            _ => self.follow_later_run(),
        }
        Ok(if self.state == State::InRun {
            Progress::Busy
        } else {
            self.alarm.set(&self.transport, due, now)
        })
    }

    /// Enters a run that the other nodes have started.
    pub(super) fn follow_later_run(&mut self) {
        let is_later =
            |latest: &u64| *latest > self.stats.run_number || self.state == State::Waiting;
        if let Some(latest) = self.peers.latest_run().filter(is_later) {
            self.begin_run(latest);
        }
    }

    pub(super) fn begin_run(&mut self, run_number: u64) {
        let has_run_before = self.run.has_run_before || self.run.joined_at.is_some();
        let now = self.transport.now();
        if self.state == State::InRun {
            self.state = State::BetweenRuns;
            self.greet_all(now);
        }
        // An order that came before the first step stands.
        if self.state != State::New {
            self.run = Run::new(&self.config, self.rank, has_run_before);
        }
        self.readout.reset();
        self.builder.reset();
        self.stats = Stats { run_number, ..Stats::new(&self.config, self.rank) };
        self.state = State::InRun;
        self.greet_all(now);
        if self.peers.was_stopped(run_number) {
            self.begin_stop(Time::NEVER, now);
        }
        self.controlled.publish(self.phase(), &self.stats);
    }

    pub(super) fn greet_all(&mut self, now: Time) {
        for rank in 0..self.config.nodes() {
            if self.peers.is_linked(rank) || self.is_local(rank) {
                self.greet(rank, now);
            }
        }
    }

    pub(super) fn follow_orders(&mut self, now: Time) {
        self.controlled.collect_orders();
        while let Some(&order) = self.controlled.orders.front() {
            match order {
                Order::Start(_) if self.state == State::InRun => {
                    return self.stop_for_next_run(now);
                }
                Order::Start(_) if self.state != State::Closed => return,
                Order::Close => self.begin_close(now),
                Order::Stop { within } if self.state == State::InRun => {
                    self.begin_stop(within.map_or(Time::NEVER, |limit| now + limit), now);
                }
                Order::Retire if self.state == State::InRun => self.leave(None),
                Order::Retire if self.is_idle() => self.close_links(Time::NEVER),
                _ => {}
            }
            self.controlled.orders.pop_front();
        }
    }

    /// A limit that is queued behind the start applies to this run, which may not end without one.
    fn stop_for_next_run(&mut self, now: Time) {
        let mut by = Time::NEVER;
        self.controlled.orders.retain(|order| {
            let Order::Stop { within: Some(limit) } = order else { return true };
            by = by.min(now + *limit);
            false
        });
        self.begin_stop(by, now);
    }

    pub(super) fn is_idle(&self) -> bool {
        matches!(self.state, State::Waiting | State::BetweenRuns)
    }

    pub(super) fn begin_close(&mut self, now: Time) {
        if std::mem::take(&mut self.keeps_links) {
            let own_rank = self.rank;
            for rank in (0..self.config.nodes()).filter(|rank| *rank != own_rank) {
                self.send_record(rank, &Record::Close, now);
            }
        }
        if self.state == State::InRun {
            self.begin_stop(Time::NEVER, now);
        } else if self.is_idle() {
            self.close_links(Time::NEVER);
        }
    }
}
