//! All nodes as child processes: of this host, or of the ranks of a run across hosts.
//!
//! A child listens and writes its address, then reads one line of [`Orders`], then writes a
//! [`Report`] a line. Its next orders stop the run. If its parent goes, it ends as if killed.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::task::Waker;
use std::time::{Duration, Instant};

use evfab_api::{Acceptor, Address, Transport, TransportInfo};
use evfab_event_builder::Node;
use serde::{Deserialize, Serialize};

use super::Outcome;
use super::life::{Journal, Life, Report};
use super::settings::Settings;
use super::view::Board;
use crate::backend::BackendArgs;
use crate::cluster::{Assignment, Exit, Heard, LocalProcess, Process, Task, write_line};
use crate::failure::Failure;
use crate::interrupt::Interrupt;
use crate::output;

const MOST_PROCESSES: usize = 256;
/// Once the run is stopping, a child that reports nothing for this long, and for the liveness
/// time, hangs and is killed.
const SHORTEST_GRACE: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
enum Orders {
    Listen(Settings),
    Run { rank: usize, addresses: Vec<SocketAddr> },
    Stop,
}

#[derive(Serialize, Deserialize)]
enum News {
    Listening(SocketAddr),
    Report(Report),
}

pub(super) fn be_child(address: &Address, backend: &BackendArgs) -> Result<(), Failure> {
    let read_orders = || serde_json::from_str(&io::stdin().lines().next()?.ok()?).ok();
    let Some(Orders::Listen(settings)) = read_orders() else { return Ok(()) };
    settings.check_memory(1)?;
    let transport = backend.open_fabric(settings.transport_options())?;
    let acceptor = transport.listen(address, 0)?;
    write_line(io::stdout(), &News::Listening(acceptor.local_addr()))?;
    let Some(Orders::Run { rank, addresses }) = read_orders() else { return Ok(()) };

    let interrupt = Interrupt::watch(transport.waker())?;
    let (stopped, waker) = (Arc::new(AtomicBool::new(false)), transport.waker());
    let stop = stopped.clone();
    std::thread::spawn(move || {
        let Some(Orders::Stop) = read_orders() else { std::process::exit(1) };
        stop.store(true, Ordering::SeqCst);
        waker.wake();
    });
    let config = settings.config(addresses.into_iter().map(Address::from).collect());
    let (source, journal) = (settings.generator(rank), Journal::open(&settings, rank)?);
    let node = Node::with_acceptor(transport, acceptor, &config, rank, source, journal.clone())?;
    Life::new(node, journal, &settings).run(
        || interrupt.has_come() || stopped.load(Ordering::SeqCst),
        |report| write_line(io::stdout(), &News::Report(report)),
    )
}

pub(super) type Deliver = Box<dyn FnMut(Heard) + Send>;

/// Where the nodes' processes run.
pub(super) trait Site {
    fn provider(&self) -> &str;
    /// One for each node.
    fn addresses(&self) -> Vec<IpAddr>;
    fn start(&self, node: usize, task: Task, deliver: Deliver)
    -> Result<Box<dyn Process>, Failure>;
    fn title(&self, node: usize) -> String;
    fn is_interrupted(&self) -> bool;
}

struct ThisHost<'a> {
    backend: &'a BackendArgs,
    info: TransportInfo,
    nodes: usize,
    interrupt: Interrupt,
}

impl Site for ThisHost<'_> {
    fn provider(&self) -> &str {
        &self.info.backend
    }

    fn addresses(&self) -> Vec<IpAddr> {
        vec![self.info.local_ip; self.nodes]
    }

    fn start(
        &self,
        node: usize,
        task: Task,
        deliver: Deliver,
    ) -> Result<Box<dyn Process>, Failure> {
        let assignment = Assignment { task, providers: vec![self.provider().into()], device: None };
        let process = LocalProcess::start(&assignment, self.backend, deliver)?;
        output::note(format_args!("rank {node} is process {}", process.id()));
        Ok(Box::new(process))
    }

    fn title(&self, node: usize) -> String {
        format!("rank {node}")
    }

    fn is_interrupted(&self) -> bool {
        self.interrupt.has_come()
    }
}

enum Slot {
    Running(Box<dyn Process>),
    RestartAt(Instant),
    Ended,
}

struct Parent<'a> {
    settings: Settings,
    site: &'a dyn Site,
    restart_after: Option<Duration>,
    /// Port 0 until the rank has listened.
    addresses: Vec<SocketAddr>,
    slots: Vec<Slot>,
    news: Sender<(usize, Heard)>,
    last_heard: Vec<Instant>,
    board: Board,
    is_stopping: bool,
    failure: Option<Failure>,
}

pub(super) fn run(
    settings: Settings,
    backend: &BackendArgs,
    restart_after: Option<Duration>,
) -> Result<Outcome, Failure> {
    let nodes = settings.nodes;
    if nodes > MOST_PROCESSES {
        return Err(Failure::Usage(format!(
            "at most {MOST_PROCESSES} processes start on one host"
        )));
    }
    let info = backend.open_fabric(settings.transport_options())?.info().clone();
    let interrupt = Interrupt::watch(Waker::noop().clone())?;
    supervise(settings, &ThisHost { backend, info, nodes, interrupt }, restart_after)
}

pub(super) fn supervise(
    mut settings: Settings,
    site: &dyn Site,
    restart_after: Option<Duration>,
) -> Result<Outcome, Failure> {
    let nodes = settings.nodes;
    settings.run_id ^= u64::from(std::process::id());
    let (news, inbox) = mpsc::channel();
    let mut parent = Parent {
        settings,
        site,
        board: Board::new(site.provider(), nodes, nodes),
        restart_after,
        addresses: site.addresses().into_iter().map(|ip| SocketAddr::new(ip, 0)).collect(),
        slots: (0..nodes).map(|_| Slot::RestartAt(Instant::now())).collect(),
        news,
        last_heard: vec![Instant::now(); nodes],
        is_stopping: false,
        failure: None,
    };
    while parent.slots.iter().any(|slot| !matches!(slot, Slot::Ended)) {
        parent.start_due()?;
        match inbox.recv_timeout(LOOK_EVERY) {
            Ok((rank, Heard::Line(line))) => match serde_json::from_str(&line) {
                Ok(News::Listening(address)) => parent.on_listening(rank, address),
                Ok(News::Report(report)) => {
                    (parent.board.current[rank], parent.last_heard[rank]) =
                        (report, Instant::now());
                }
                Err(_) => {}
            },
            Ok((rank, Heard::Ended(exit))) => parent.on_exit(rank, &exit),
            Err(_) => {}
        }
        if site.is_interrupted() && !parent.is_stopping {
            parent.stop();
        }
        parent.kill_hung();
        parent.board.refresh();
    }
    let all_died = (!parent.is_stopping).then(|| Failure::run("every node was killed"));
    Ok(Outcome { summary: parent.board.close(), failure: parent.failure.or(all_died) })
}

impl Parent<'_> {
    fn start_due(&mut self) -> Result<(), Failure> {
        for rank in 0..self.slots.len() {
            if matches!(self.slots[rank], Slot::RestartAt(due) if due <= Instant::now()) {
                self.start(rank)?;
            }
        }
        Ok(())
    }

    fn start(&mut self, rank: usize) -> Result<(), Failure> {
        let (task, news) = (Task::EventNode { address: self.addresses[rank] }, self.news.clone());
        let child =
            self.site.start(rank, task, Box::new(move |heard| drop(news.send((rank, heard)))))?;
        (self.slots[rank], self.last_heard[rank]) = (Slot::Running(child), Instant::now());
        self.tell(rank, &Orders::Listen(self.settings.clone()));
        Ok(())
    }

    fn tell(&self, rank: usize, orders: &Orders) {
        if let Slot::Running(child) = &self.slots[rank] {
            child.send_line(serde_json::to_string(orders).unwrap_or_default());
        }
    }

    fn have_all_listened(&self) -> bool {
        self.addresses.iter().all(|address| address.port() != 0)
    }

    fn on_listening(&mut self, rank: usize, address: SocketAddr) {
        let waiting = if self.have_all_listened() { rank..rank + 1 } else { 0..self.slots.len() };
        self.addresses[rank] = address;
        if self.have_all_listened() {
            waiting.for_each(|rank| {
                self.tell(rank, &Orders::Run { rank, addresses: self.addresses.clone() })
            });
        }
    }

    fn on_exit(&mut self, rank: usize, exit: &Exit) {
        self.slots[rank] = Slot::Ended;
        let title = self.site.title(rank);
        if exit.code.is_none() && self.have_all_listened() {
            self.board.note(format_args!("{title} was {exit}"));
            self.board.on_death(rank);
            if let Some(pause) = self.restart_after.filter(|_| !self.is_stopping) {
                self.slots[rank] = Slot::RestartAt(Instant::now() + pause);
            }
            return;
        }
        if exit.code != Some(0) {
            let kind = if exit.code == Some(2) { Failure::Usage } else { Failure::Run };
            self.failure.get_or_insert(kind(format!("{title} failed: {exit}")));
        }
        self.stop();
    }

    fn kill_hung(&mut self) {
        let grace = self.settings.liveness.max(SHORTEST_GRACE);
        for (slot, last_heard) in self.slots.iter().zip(&self.last_heard) {
            if let Slot::Running(child) = slot
                && self.is_stopping
                && last_heard.elapsed() > grace
            {
                child.kill();
            }
        }
    }

    fn stop(&mut self) {
        self.is_stopping = true;
        for rank in 0..self.slots.len() {
            match self.slots[rank] {
                Slot::Running(_) => self.tell(rank, &Orders::Stop),
                _ => self.slots[rank] = Slot::Ended,
            }
        }
    }
}
