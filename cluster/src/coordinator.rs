//! The run as rank 0 leads it: who has come, what each offers, and processes on any of them.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::control::connection::Ending;
use crate::control::handshake::{Applicant, Identity, Welcome};
use crate::control::listener::ControlListener;
use crate::failure::Failure;
use crate::host::{Findings, Host, HostStatus, Software};
use crate::interrupt::Interrupt;
use crate::launcher::pmi::Pmi;
use crate::launcher::{Launcher, port_of, shell_word};
use crate::member_handle::MemberHandle;
use crate::membership::Membership;
use crate::process::{Deliver, Process, ProcessEvent, Supervisor, never_started};
use crate::stderr;
use crate::tasks::{Assignment, Program, Task};

const TIME_TO_DESCRIBE: Duration = Duration::from_secs(120);
const TIME_TO_LEAVE: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_millis(20);
const REMIND_EVERY: Duration = Duration::from_secs(10);

struct Member {
    host: Host,
    peer: Option<MemberHandle>,
    /// Its end of the control connection, unless that is loopback.
    address: Option<IpAddr>,
}

/// Rank 0's view of a run. It starts processes on any rank.
///
/// Methods that take a rank panic if the run has no such rank.
#[derive(derive_more::Debug)]
#[debug("Coordinator")]
pub struct Coordinator {
    members: Vec<Member>,
    /// The providers to run on.
    pub providers: Vec<String>,
    /// What started the ranks, unless it was done by hand.
    pub launcher: Option<Launcher>,
    rank_timeout: Duration,
    interrupt: Interrupt,
}

impl Coordinator {
    /// Admits ranks until all have come or the time is up.
    pub(crate) fn gather(
        (mut listener, names): (ControlListener, Option<Pmi>),
        membership: &Membership,
        us: &Identity,
        program: &Arc<dyn Program>,
    ) -> Result<Self, Failure> {
        let absence = format!(
            "did not join within {:?}: it never started, or its link to rank 0 ({}) is down",
            membership.start_timeout, us.host
        );
        let absent =
            |rank| Member { host: Host::absent(rank, absence.clone()), peer: None, address: None };
        let mut coordinator = Self {
            members: (0..us.ranks).map(absent).collect(),
            providers: us.backends.clone(),
            launcher: membership.launcher(),
            rank_timeout: membership.rank_timeout,
            interrupt: Interrupt::watch(Waker::noop().clone())?,
        };
        let host = Host::here(&**program, Software::here());
        coordinator.members[0] = Member {
            peer: Some(MemberHandle::here(host.to_string(), program.clone())?),
            host,
            address: None,
        };

        let (began, mut reminded) = (Instant::now(), Instant::now());
        while began.elapsed() < membership.start_timeout && !coordinator.is_interrupted() {
            let mut awaited = coordinator
                .members
                .iter()
                .filter(|member| member.host.status == HostStatus::Absent);
            let Some(first) = awaited.next() else { break };
            if reminded.elapsed() > REMIND_EVERY && coordinator.launcher.is_some() {
                reminded = Instant::now();
                stderr::note(format_args!(
                    "waiting for {} and {} more",
                    first.host,
                    awaited.count()
                ));
            }
            if let Some(Err(error)) = listener.next().map(|one| coordinator.admit(one, us)) {
                tracing::warn!(%error, "cannot admit a rank");
            }
        }
        if coordinator.is_interrupted() {
            let why = "had not joined when the run was interrupted";
            coordinator.absent_hosts().for_each(|host| host.problem = Some(why.into()));
        } else if let Some(names) = names {
            coordinator.name_the_cut_off(names, us, membership.start_timeout);
        }
        Ok(coordinator)
    }

    fn absent_hosts(&mut self) -> impl Iterator<Item = &mut Host> {
        let hosts = self.members.iter_mut().map(|member| &mut member.host);
        hosts.filter(|host| host.status == HostStatus::Absent)
    }

    /// An absent rank that reached the launcher's name service did start.
    fn name_the_cut_off(&mut self, mut names: Pmi, us: &Identity, waited: Duration) {
        for host in self.absent_hosts() {
            let Ok(name) = names.look_up(host.rank) else { return };
            if name.is_some() {
                host.name = name;
                host.problem = Some(format!(
                    "started, but did not reach rank 0 ({}) within {waited:?}: check the link \
                     between the two",
                    us.host
                ));
            }
        }
    }

    fn admit(&mut self, applicant: Applicant, us: &Identity) -> std::io::Result<()> {
        let (them, rank_timeout) = (applicant.identity.clone(), self.rank_timeout);
        let objection = us.objection_to(&them);
        let Some(member) = self.members.get_mut(them.rank).filter(|member| member.peer.is_none())
        else {
            let why = objection.unwrap_or(format!("another process is rank {} already", them.rank));
            stderr::note(format_args!("refused a process on {}: {why}", them.host));
            return applicant.answer(Err(why)).map(drop);
        };
        (member.host.name, member.host.version) = (Some(them.host), Some(them.version));
        if let Some(why) = objection {
            member.host.fail(HostStatus::Refused, format!("was refused: {why}"));
            return applicant.answer(Err(why)).map(drop);
        }
        let stream = applicant.answer(Ok(Welcome { host: us.host.clone(), rank_timeout }))?;
        let [theirs, ours] = [stream.peer_addr()?, stream.local_addr()?]
            .map(|address| Some(address.ip().to_canonical()).filter(|ip| !ip.is_loopback()));
        member.peer = Some(MemberHandle::over(stream, member.host.to_string(), rank_timeout)?);
        (member.address, member.host.status, member.host.problem) = (theirs, HostStatus::Ok, None);
        // The address at which another host reached this one is better than one that it gave itself.
        if ours != theirs || self.members[0].address.is_none() {
            self.members[0].address = ours.or(self.members[0].address);
        }
        Ok(())
    }

    /// Learns what each rank offers, and chooses a provider if none was named.
    pub(crate) fn survey(&mut self) -> Result<(), Failure> {
        let mut findings = self.describe_all();
        let own_address = self.members[0].address;
        for (member, found) in self.members.iter_mut().zip(&mut findings) {
            let Some(Ok(found)) = found else { continue };
            member.host.software = std::mem::take(&mut found.software);
            let untied =
                member.host.software.backends.iter_mut().filter(|offer| offer.takes_any_address);
            untied.for_each(|offer| {
                offer.address = member.address.or(own_address).unwrap_or(offer.address)
            });
        }
        if self.providers.is_empty() {
            self.providers.extend(commonest_best(self.members.iter().map(|member| &member.host)));
            self.providers.iter().for_each(|provider| {
                stderr::note(format_args!(
                    "using {provider}, the best provider on most ranks; --backend names others"
                ));
            });
        }
        for (Member { host, .. }, found) in self.members.iter_mut().zip(findings) {
            let lacking = self.providers.iter().find(|provider| host.offer(provider).is_none());
            let why = match found {
                Some(Err(error)) => error,
                Some(Ok(found)) if lacking.is_some() || self.providers.is_empty() => {
                    found.errors.into_iter().next().unwrap_or("see `evfab doctor` there".into())
                }
                _ => continue,
            };
            let what = lacking.map_or("any provider", String::as_str);
            host.fail(HostStatus::Unfit, format!("cannot open {what}: {why}"));
        }
        let hosts = self.hosts();
        hosts
            .iter()
            .filter(|host| host.status != HostStatus::Lost)
            .filter_map(Host::complaint)
            .for_each(stderr::note);
        let is_hopeless = hosts.iter().all(|host| host.software.backends.is_empty());
        match hosts[0].complaint().filter(|_| is_hopeless && !self.is_interrupted()) {
            Some(complaint) => {
                Err(Failure::Usage(format!("no rank has a provider to run on; {complaint}")))
            }
            None => Ok(()),
        }
    }

    /// `None` for a rank that is not here, or whose answer an interruption cut short.
    fn describe_all(&self) -> Vec<Option<Result<Findings, String>>> {
        let assignment = Assignment {
            task: Task::describe_host(),
            providers: self.providers.clone(),
            device: None,
        };
        let (mut findings, mut asked) = (Vec::new(), Supervisor::new());
        let silence = format!("libfabric did not answer within {TIME_TO_DESCRIBE:?}");
        for (rank, Member { peer, .. }) in self.members.iter().enumerate() {
            if let Some(peer) = peer {
                asked.start(rank, |deliver| peer.start(assignment.clone(), deliver));
            }
            findings.push(peer.as_ref().map(|_| Err(silence.clone())));
        }
        while !asked.is_empty() && asked.elapsed() < TIME_TO_DESCRIBE && !self.is_interrupted() {
            let (rank, found) = match asked.next_event() {
                Some((rank, ProcessEvent::Ended(exit))) => (rank, Err(exit.to_string())),
                Some((rank, ProcessEvent::Line(line)))
                    if let Ok(found) = serde_json::from_str(&line) =>
                {
                    (rank, Ok(found))
                }
                _ => continue,
            };
            findings[rank] = Some(found);
            asked.kill(rank);
        }
        if self.is_interrupted() {
            asked.silences().for_each(|(rank, _)| findings[rank] = None);
        }
        findings
    }

    /// Every rank as it stands now.
    pub fn hosts(&self) -> Vec<Host> {
        (0..self.members.len()).map(|rank| self.host(rank)).collect()
    }

    /// One rank as it stands now.
    pub fn host(&self, rank: usize) -> Host {
        let mut host = self.members[rank].host.clone();
        if let Some(why) = self.members[rank].peer.as_ref().and_then(MemberHandle::lost) {
            host.fail(HostStatus::Lost, why);
        }
        host
    }

    /// Asks the rank, and waits. A rank that has just stopped is found out here, and so is not
    /// mistaken for a bad link.
    pub fn is_answering(&self, rank: usize) -> bool {
        let peer = self.members[rank].peer.as_ref();
        peer.is_some_and(|peer| peer.is_answering(2 * self.rank_timeout))
    }

    fn is_here(&self, rank: usize) -> bool {
        self.members[rank].peer.as_ref().is_some_and(|peer| peer.lost().is_none())
    }

    /// The ranks that are here and have the provider.
    pub fn ranks_with(&self, provider: &str) -> Vec<usize> {
        let is_able = |rank: &usize| self.is_here(*rank) && self.address(*rank, provider).is_some();
        (0..self.members.len()).filter(is_able).collect()
    }

    /// Where the other ranks reach this one on the fabric.
    pub fn address(&self, rank: usize, provider: &str) -> Option<IpAddr> {
        self.members[rank].host.offer(provider).map(|offer| offer.address)
    }

    /// The shell line that runs `command` on the hosts of these two ranks alone.
    pub fn launch_line(&self, ranks: [usize; 2], command: &str) -> String {
        let [first, second] =
            ranks.map(|rank| shell_word(&self.host(rank).name.unwrap_or_default()));
        let port = port_of(&first);
        let rendezvous = self.members[ranks[0]].address.map_or(format!("{first}:{port}"), |ip| {
            shell_word(&SocketAddr::new(ip, port).to_string())
        });
        match self.launcher {
            Some(Launcher::Slurm) if first == second => {
                format!("srun --nodes 1 --ntasks 2 --nodelist {first} {command}")
            }
            Some(Launcher::Slurm) => {
                format!("srun --nodes 2 --ntasks 2 --nodelist {first},{second} {command}")
            }
            Some(Launcher::Mpich) => format!("mpiexec -n 2 -hosts {first},{second} {command}"),
            Some(Launcher::OpenMpi) => {
                format!("mpiexec -n 2 --host {first},{second} {command} --rendezvous {rendezvous}")
            }
            Some(Launcher::Pals) if first == second => {
                format!("mpiexec -n 2 --ppn 2 --hosts {first} {command}")
            }
            Some(Launcher::Pals) => {
                format!("mpiexec -n 2 --ppn 1 --hosts {first},{second} {command}")
            }
            Some(Launcher::Other) | None => format!(
                "{command} --listen {rendezvous} # on {first}; it prints the command for {second}"
            ),
        }
    }

    /// Whether both ranks are on one host.
    pub fn share_a_host(&self, [one, other]: [usize; 2]) -> bool {
        self.members[one].host.name == self.members[other].host.name
    }

    /// Whether the user has asked the run to stop.
    pub fn is_interrupted(&self) -> bool {
        self.interrupt.has_come() || self.peers().any(MemberHandle::is_interrupted)
    }

    fn peers(&self) -> impl Iterator<Item = &MemberHandle> {
        self.members.iter().filter_map(|member| member.peer.as_ref())
    }

    /// Starts a process on a rank. The last that `deliver` gets is its end.
    pub fn start(
        &self,
        rank: usize,
        provider: &str,
        task: Task,
        mut deliver: Deliver,
    ) -> Box<dyn Process> {
        let Member { host, peer, .. } = &self.members[rank];
        let Some((peer, offer)) = peer.as_ref().zip(host.offer(provider)) else {
            return never_started(format!("{host} has no {provider}"), &mut deliver);
        };
        let device = Some(offer.address).filter(|ip| offer.takes_any_address && !ip.is_loopback());
        peer.start(Assignment { task, providers: vec![provider.into()], device }, deliver)
    }

    /// A failure that names each rank with a problem.
    pub fn check_ranks(&self) -> Result<(), Failure> {
        let hosts = self.hosts();
        let mut complaints: Vec<_> = hosts.iter().filter_map(Host::complaint).collect();
        if hosts.iter().any(|host| host.problem.is_none() && host.software.backends.is_empty()) {
            complaints.push("the run was interrupted before it began".into());
        }
        if complaints.is_empty() { Ok(()) } else { Err(Failure::Run(complaints.join("; "))) }
    }

    /// Tells every rank how the run ended, and gives them a moment to hear it.
    pub(crate) fn dismiss(&self, ending: &Ending) {
        self.peers().for_each(|peer| peer.dismiss(ending.clone()));
        let began = Instant::now();
        while self.peers().any(|peer| peer.lost().is_none()) && began.elapsed() < TIME_TO_LEAVE {
            std::thread::sleep(LOOK_EVERY);
        }
    }
}

/// The provider that is the best of most hosts. A host whose adapter is down then fails the run,
/// where it would otherwise drag all down to tcp unnoticed.
fn commonest_best<'a>(hosts: impl Iterator<Item = &'a Host> + Clone) -> Option<String> {
    let best = |host: &'a Host| host.software.backends.first().map(|offer| &offer.backend);
    let votes = |host| hosts.clone().filter(|other| best(other) == best(host)).count();
    let offering = hosts.clone().filter(|host| best(host).is_some());
    offering.max_by_key(|host| (votes(host), host.software.backends.len())).and_then(best).cloned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Offer;

    #[test]
    fn a_host_without_the_adapter_does_not_choose_for_the_others() {
        let choice = |hosts: &[&str]| {
            let offer = |name: &str| Offer {
                backend: name.into(),
                device: None,
                address: [0; 4].into(),
                takes_any_address: true,
            };
            let host = |offers: &&str| {
                let mut host = Host::absent(0, String::new());
                host.software.backends = offers.split_whitespace().map(offer).collect();
                host
            };
            commonest_best(hosts.iter().map(host).collect::<Vec<_>>().iter())
        };
        assert_eq!(choice(&["verbs tcp", "tcp", "", ""]).as_deref(), Some("verbs"));
        assert_eq!(choice(&["verbs tcp", "tcp", "tcp"]).as_deref(), Some("tcp"));
        assert_eq!(choice(&["", ""]), None);
    }
}
