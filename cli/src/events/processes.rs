//! All nodes as child processes: of this host, or of the ranks of a run across hosts.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::task::Waker;
use std::time::{Duration, Instant};

use evfab_api::TransportInfo;
use evfab_cluster::process::{ChildCommand, Deliver, Exit, Process, ProcessEvent, Supervisor};
use evfab_cluster::{Failure, Interrupt, stderr};

use super::Outcome;
use super::child::{Orders, Reply};
use super::running_node::Report;
use super::settings::Settings;
use super::source::Positions;
use super::view::Dashboard;
use crate::backend::BackendArgs;
use crate::child_commands::OwnTask;

/// Once the run is stopping, a child that reports nothing for this long, and for the liveness
/// time, hangs and is killed.
const SHORTEST_GRACE: Duration = Duration::from_secs(5);

/// Where the nodes' processes run.
pub(super) trait Hosts {
    fn provider(&self) -> &str;
    /// One for each node.
    fn addresses(&self) -> Vec<IpAddr>;
    fn start(&self, node: usize, task: OwnTask, deliver: Deliver) -> Box<dyn Process>;
    fn title(&self, node: usize) -> String;
    fn is_interrupted(&self) -> bool;
}

struct ThisHost<'a> {
    backend: &'a BackendArgs,
    info: TransportInfo,
    nodes: usize,
    interrupt: Interrupt,
}

impl Hosts for ThisHost<'_> {
    fn provider(&self) -> &str {
        &self.info.backend
    }

    fn addresses(&self) -> Vec<IpAddr> {
        vec![self.info.local_ip; self.nodes]
    }

    fn start(&self, node: usize, task: OwnTask, deliver: Deliver) -> Box<dyn Process> {
        let process =
            ChildCommand::from(self.backend.own_task(self.provider(), task)).spawn(deliver);
        process.id().inspect(|id| stderr::note(format_args!("rank {node} is process {id}")));
        process
    }

    fn title(&self, node: usize) -> String {
        format!("rank {node}")
    }

    fn is_interrupted(&self) -> bool {
        self.interrupt.has_come()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Slot {
    /// It has yet to say where it listens.
    Starting,
    /// It waits for the others' addresses, or sets its node up.
    Listening,
    Reporting,
    RestartAt(Instant),
    Ended,
}

/// How a killed process is started again.
pub(super) struct Restart {
    after: Duration,
    positions: PathBuf,
}

struct Parent<'a> {
    settings: Settings,
    hosts: &'a dyn Hosts,
    start_timeout: Duration,
    /// For a silent peer, and for the quorum.
    timeouts: (Duration, Duration),
    restart: Option<Restart>,
    began_at: Option<Instant>,
    /// Port 0 until the rank has listened.
    addresses: Vec<SocketAddr>,
    slots: Vec<Slot>,
    children: Supervisor,
    dashboard: Dashboard,
    is_stopping: bool,
    failure: Option<Failure>,
}

pub(super) fn run(
    settings: Settings,
    backend: &BackendArgs,
    info: TransportInfo,
    start_timeout: Duration,
) -> Result<Outcome, Failure> {
    let restart_after = settings.run.restart_after;
    let (nodes, interrupt) = (settings.nodes, Interrupt::watch(Waker::noop().clone())?);
    let hosts = ThisHost { backend, info, nodes, interrupt };
    let positions = restart_after.map(|_| Positions::create(nodes)).transpose()?;
    let path = positions.as_ref().map(|(_file, path)| path.clone());
    let restart = restart_after.zip(path).map(|(after, positions)| Restart { after, positions });
    Ok(supervise(settings, &hosts, start_timeout, restart))
}

pub(super) fn supervise(
    mut settings: Settings,
    hosts: &dyn Hosts,
    start_timeout: Duration,
    restart: Option<Restart>,
) -> Outcome {
    let nodes = settings.nodes;
    *settings.run.run_id.get_or_insert(0) ^= u64::from(std::process::id());
    let config = settings.without_addresses();
    let mut parent = Parent {
        timeouts: (config.liveness, config.quorum_timeout),
        dashboard: Dashboard::new(hosts.provider(), &settings, nodes),
        settings,
        hosts,
        start_timeout,
        restart,
        began_at: None,
        addresses: hosts.addresses().into_iter().map(|ip| SocketAddr::new(ip, 0)).collect(),
        slots: vec![Slot::RestartAt(Instant::now()); nodes],
        children: Supervisor::new(),
        is_stopping: false,
        failure: None,
    };
    while parent.slots.iter().any(|slot| *slot != Slot::Ended) {
        parent.start_due();
        match parent.children.next_event() {
            Some((rank, ProcessEvent::Line(line))) => match serde_json::from_str(&line) {
                Ok(Reply::Listening(address)) => parent.on_listening(rank, address),
                Ok(Reply::Report(report)) => parent.on_report(rank, *report),
                Err(_) => {}
            },
            Some((rank, ProcessEvent::Ended(exit))) => parent.on_exit(rank, &exit),
            None => {}
        }
        if hosts.is_interrupted() && !parent.is_stopping {
            parent.stop();
            parent.dashboard.on_interrupt();
        }
        parent.kill_hung();
        parent.dashboard.refresh();
    }
    let all_died = (!parent.is_stopping).then(|| Failure::run("every node was killed"));
    Outcome { summary: parent.dashboard.close(), failure: parent.failure.or(all_died) }
}

impl Parent<'_> {
    fn start_due(&mut self) {
        for rank in 0..self.slots.len() {
            if matches!(self.slots[rank], Slot::RestartAt(due) if due <= Instant::now()) {
                let task = OwnTask::EventNode { address: self.addresses[rank] };
                self.children.start(rank, |deliver| self.hosts.start(rank, task, deliver));
                let mut settings = Box::new(self.settings.clone());
                settings.resumes |= self.have_all_listened();
                let positions = self.restart.as_ref().map(|restart| restart.positions.clone());
                self.children.tell(rank, &Orders::Listen { settings, rank, positions });
                self.slots[rank] = Slot::Starting;
            }
        }
    }

    fn have_all_listened(&self) -> bool {
        self.addresses.iter().all(|address| address.port() != 0)
    }

    fn on_listening(&mut self, rank: usize, address: SocketAddr) {
        let waiting = if self.have_all_listened() { rank..rank + 1 } else { 0..self.slots.len() };
        (self.addresses[rank], self.slots[rank]) = (address, Slot::Listening);
        if self.have_all_listened() {
            let elapsed = self.began_at.map(|began_at| began_at.elapsed());
            let orders = Orders::Run { addresses: self.addresses.clone(), elapsed };
            waiting.for_each(|rank| self.children.tell(rank, &orders));
        }
    }

    fn on_report(&mut self, rank: usize, report: Report) {
        let began_at =
            Instant::now().checked_sub(report.elapsed).filter(|_| !report.elapsed.is_zero());
        self.began_at = self.began_at.into_iter().chain(began_at).min();
        (self.dashboard.current[rank], self.slots[rank]) = (report, Slot::Reporting);
    }

    fn on_exit(&mut self, rank: usize, exit: &Exit) {
        let title = self.hosts.title(rank);
        if exit.code.is_none() && self.have_all_listened() {
            return self.on_death(rank, format!("{title} was {exit}"));
        }
        self.slots[rank] = Slot::Ended;
        if exit.code != Some(0) {
            let kind = if exit.code == Some(2) { Failure::Usage } else { Failure::Run };
            self.failure.get_or_insert(kind(format!("{title} failed: {exit}")));
        }
        // A builder whose sink hangs leaves a run that goes on.
        if exit.code != Some(0) || self.settings.run.role(rank).is_source() {
            self.stop();
        }
    }

    fn on_death(&mut self, rank: usize, how: String) {
        self.dashboard.note(how);
        self.dashboard.on_death(rank);
        let pause =
            self.restart.as_ref().filter(|_| !self.is_stopping).map(|restart| restart.after);
        self.slots[rank] =
            pause.map_or(Slot::Ended, |pause| Slot::RestartAt(Instant::now() + pause));
    }

    /// The silence after which a child is taken to hang.
    fn patience(&self, rank: usize) -> Duration {
        let ((liveness, quorum_timeout), duration) = (self.timeouts, self.settings.run.seconds);
        let grace = liveness.max(SHORTEST_GRACE);
        match self.slots[rank] {
            _ if self.is_stopping => grace,
            Slot::Starting => self.start_timeout,
            Slot::Listening => self.start_timeout.saturating_mul(2),
            _ => quorum_timeout.min(duration.unwrap_or(Duration::MAX)).max(grace),
        }
    }

    /// While any node answers, the run deals with those that do not, and they may yet come back.
    fn kill_hung(&mut self) {
        let is_hung = |(rank, silence): &(usize, Duration)| *silence > self.patience(*rank);
        let is_hopeless = self.children.silences().all(|child| is_hung(&child));
        let is_due = |(rank, _): &(usize, _)| {
            self.is_stopping || is_hopeless || self.slots[*rank] == Slot::Starting
        };
        let hung: Vec<_> = self.children.silences().filter(is_hung).filter(is_due).collect();
        let ends_run = !self.is_stopping && (is_hopeless || !self.have_all_listened());
        let mut complaints = Vec::new();
        for (rank, _) in hung {
            let (title, patience) = (self.hosts.title(rank), self.patience(rank));
            let complaint = format!("{title} did not answer within {patience:?}");
            self.children.kill(rank);
            self.on_death(rank, format!("{complaint}, and was killed"));
            complaints.push(complaint);
        }
        if ends_run && !complaints.is_empty() {
            self.failure.get_or_insert(Failure::Run(complaints.join("; ")));
            self.stop();
        }
    }

    fn stop(&mut self) {
        self.is_stopping = true;
        for (rank, slot) in self.slots.iter_mut().enumerate() {
            self.children.tell(rank, &Orders::Stop);
            if matches!(slot, Slot::RestartAt(_)) {
                *slot = Slot::Ended;
            }
        }
    }
}
