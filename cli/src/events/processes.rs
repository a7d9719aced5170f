//! All nodes as processes of this host.
//!
//! A child listens and writes its address, then reads one line of [`Orders`], then writes a
//! [`Report`] a line. The end of its input stops the run, so no child outlives its parent.

use std::io::{self, BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::task::Waker;
use std::time::{Duration, Instant};

use evfab_api::{Acceptor, Address, Transport};
use evfab_event_builder::Node;
use serde::{Deserialize, Serialize};

use super::Outcome;
use super::life::{Journal, Life, Report};
use super::settings::Settings;
use super::view::Board;
use crate::backend::BackendArgs;
use crate::failure::Failure;
use crate::interrupt::Interrupt;

const MOST_PROCESSES: usize = 256;
/// Once the run is stopping, a child that reports nothing for this long, and for the liveness
/// time, hangs and is killed.
const SHORTEST_GRACE: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
enum Orders {
    Listen(Settings),
    Run { rank: usize, addresses: Vec<SocketAddr> },
}

#[derive(Serialize, Deserialize)]
enum News {
    Listening(SocketAddr),
    Report(Report),
}

fn write_line(mut out: impl Write, value: &impl Serialize) -> io::Result<()> {
    out.write_all(&[serde_json::to_vec(value)?, vec![b'\n']].concat())
}

pub(super) fn be_child(address: &Address, backend: &BackendArgs) -> Result<(), Failure> {
    let read_orders = || serde_json::from_str(&io::stdin().lines().next()?.ok()?).ok();
    let Some(Orders::Listen(settings)) = read_orders() else { return Ok(()) };
    let transport = backend.open_fabric(settings.transport_options())?;
    let acceptor = transport.listen(address, 0)?;
    write_line(io::stdout(), &News::Listening(acceptor.local_addr()))?;
    let Some(Orders::Run { rank, addresses }) = read_orders() else { return Ok(()) };

    let interrupt = Interrupt::watch(transport.waker())?;
    let (orphaned, waker) = (Arc::new(AtomicBool::new(false)), transport.waker());
    let input_ended = orphaned.clone();
    std::thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        input_ended.store(true, Ordering::SeqCst);
        waker.wake();
    });
    let config = settings.config(addresses.into_iter().map(Address::from).collect());
    let (source, journal) = (settings.generator(rank), Journal::open(&settings, rank)?);
    let node = Node::with_acceptor(transport, acceptor, &config, rank, source, journal.clone())?;
    Life::new(node, journal, &settings).run(
        || interrupt.has_come() || orphaned.load(Ordering::SeqCst),
        |report| write_line(io::stdout(), &News::Report(report)),
    )
}

enum Slot {
    Running(Child),
    RestartAt(Instant),
    Ended,
}

struct Parent<'a> {
    settings: Settings,
    backend: &'a BackendArgs,
    provider: String,
    restart_after: Option<Duration>,
    /// Port 0 until the rank has listened.
    addresses: Vec<SocketAddr>,
    slots: Vec<Slot>,
    /// `None` is the end of a child's output.
    news: Sender<(usize, Option<News>)>,
    last_heard: Vec<Instant>,
    board: Board,
    is_stopping: bool,
    failure: Option<Failure>,
}

pub(super) fn run(
    mut settings: Settings,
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
    settings.run_id ^= u64::from(std::process::id());
    let (news, inbox) = mpsc::channel();
    let mut parent = Parent {
        settings,
        backend,
        board: Board::new(&info.backend, nodes, nodes),
        provider: info.backend,
        restart_after,
        addresses: vec![SocketAddr::new(info.local_ip, 0); nodes],
        slots: (0..nodes).map(|_| Slot::RestartAt(Instant::now())).collect(),
        news,
        last_heard: vec![Instant::now(); nodes],
        is_stopping: false,
        failure: None,
    };
    while parent.slots.iter().any(|slot| !matches!(slot, Slot::Ended)) {
        parent.start_due()?;
        match inbox.recv_timeout(LOOK_EVERY) {
            Ok((rank, Some(News::Listening(address)))) => parent.on_listening(rank, address),
            Ok((rank, Some(News::Report(report)))) => {
                (parent.board.current[rank], parent.last_heard[rank]) = (report, Instant::now());
            }
            Ok((rank, None)) => parent.on_exit(rank)?,
            Err(_) => {}
        }
        if interrupt.has_come() {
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
        let mut command = self.backend.child(&self.provider);
        command.args(["events", "--child-at", &self.addresses[rank].to_string()]);
        // A group of its own, so that Ctrl-C reaches the parent alone.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut child = command.spawn()?;
        self.board.note(format_args!("rank {rank} is process {}", child.id()));
        let (output, news) = (child.stdout.take(), self.news.clone());
        std::thread::spawn(move || {
            let lines = output.into_iter().flat_map(|output| BufReader::new(output).lines());
            let parsed =
                lines.map_while(Result::ok).filter_map(|line| serde_json::from_str(&line).ok());
            parsed.map(Some).chain([None]).try_for_each(|line| news.send((rank, line))).is_ok()
        });
        (self.slots[rank], self.last_heard[rank]) = (Slot::Running(child), Instant::now());
        self.tell(rank, &Orders::Listen(self.settings.clone()));
        Ok(())
    }

    /// A child that does not listen has ended, which its output shows.
    fn tell(&mut self, rank: usize, orders: &Orders) {
        if let Slot::Running(Child { stdin: Some(input), .. }) = &mut self.slots[rank] {
            let _ = write_line(input, orders);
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

    fn on_exit(&mut self, rank: usize) -> Result<(), Failure> {
        let Slot::Running(mut child) = std::mem::replace(&mut self.slots[rank], Slot::Ended) else {
            return Ok(());
        };
        let status = child.wait()?;
        if let Some(signal) = status.signal().filter(|_| self.have_all_listened()) {
            self.board.note(format_args!("rank {rank} was killed by signal {signal}"));
            self.board.on_death(rank);
            if let Some(pause) = self.restart_after.filter(|_| !self.is_stopping) {
                self.slots[rank] = Slot::RestartAt(Instant::now() + pause);
            }
            return Ok(());
        }
        if !status.success() {
            let kind = if status.code() == Some(2) { Failure::Usage } else { Failure::Run };
            self.failure.get_or_insert(kind(format!("rank {rank} failed ({status})")));
        }
        self.stop();
        Ok(())
    }

    fn kill_hung(&mut self) {
        let grace = self.settings.liveness.max(SHORTEST_GRACE);
        for (slot, last_heard) in self.slots.iter_mut().zip(&self.last_heard) {
            if let Slot::Running(child) = slot
                && self.is_stopping
                && last_heard.elapsed() > grace
            {
                let _ = child.kill();
            }
        }
    }

    fn stop(&mut self) {
        self.is_stopping = true;
        for slot in &mut self.slots {
            match slot {
                Slot::Running(child) => child.stdin = None,
                _ => *slot = Slot::Ended,
            }
        }
    }
}
