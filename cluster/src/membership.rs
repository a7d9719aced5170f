//! This process's place in a run across hosts, and how it finds the others.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use evfab_api::Address;

use crate::control::handshake::{Identity, Token, Welcome};
use crate::control::listener::ControlListener;
use crate::failure::Failure;
use crate::launcher::pmi::Pmi;
use crate::launcher::{Launch, Launcher, shell_word};
use crate::member::{self, RETRY_EVERY};
use crate::{host, stderr};

/// The check of every pair grows with the square of this.
const MOST_RANKS: usize = 1024;
const START_TIMEOUT: Duration = Duration::from_secs(60);
const START_TIMEOUT_BY_HAND: Duration = Duration::from_secs(600);
const RANK_TIMEOUT: Duration = Duration::from_secs(15);

/// What the user said of a run across hosts. A launcher supplies what is missing.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RankOptions {
    /// Where rank 0 waits for the others.
    pub rendezvous: Option<Address>,
    /// This process's rank.
    pub rank: Option<usize>,
    /// The number of ranks, from 2 to 1024.
    pub ranks: Option<usize>,
    /// The secret that admits a rank to the run.
    pub token: Option<String>,
    /// How long to wait for all ranks to start: 60 s, or 600 s for a rank 0 with no launcher.
    pub start_timeout: Option<Duration>,
    /// The silence after which a rank counts as lost: 15 s, and at least 1 s.
    pub rank_timeout: Option<Duration>,
    /// Run on this host only, even under a launcher.
    pub alone: bool,
    /// For two hosts by hand: be rank 0, and wait here.
    pub listen: Option<Address>,
    /// For two hosts by hand: be rank 1, and join the host that listens there.
    pub connect: Option<Address>,
}

/// This process's place in a run across hosts.
#[derive(derive_more::Debug)]
#[debug("Membership")]
pub struct Membership {
    /// Its rank, from 0.
    pub rank: usize,
    /// The number of ranks.
    pub ranks: usize,
    launch: Option<Launch>,
    /// What is missing of these two, MPICH's name service passes on, or rank 0 prints.
    rendezvous: Option<Address>,
    token: Option<Token>,
    /// Two hosts by hand: both show the result.
    pub(crate) is_pair: bool,
    pub(crate) start_timeout: Duration,
    pub(crate) rank_timeout: Duration,
}

fn no_name_service(error: io::Error) -> Failure {
    Failure::Usage(format!(
        "cannot use mpiexec's name service ({error}); give every rank --rendezvous and EVFAB_TOKEN"
    ))
}

fn number_of_ranks(launch: &Launch, given: Option<usize>) -> Result<usize, Failure> {
    let Launch { variable, rank, .. } = launch;
    match (launch.ranks, given) {
        (Some(ranks), Some(given)) if ranks != given => {
            Err(Failure::Usage(format!("--ranks {given}: the launcher has started {ranks}")))
        }
        (Some(ranks), _) | (_, Some(ranks)) => Ok(ranks),
        (None, None) => Err(Failure::Usage(format!(
            "a launcher has set {variable}={rank}, but does not say how many ranks there are. Give \
             --ranks N --rendezvous HOST:PORT and the same EVFAB_TOKEN to all, or add --alone to \
             run on each host by itself"
        ))),
    }
}

impl Membership {
    /// `None` for a run on this host alone. Nothing is sent yet.
    ///
    /// # Errors
    ///
    /// If the options contradict the launcher, or the two together do not say where rank 0 is.
    pub fn find(options: &RankOptions) -> Result<Option<Self>, Failure> {
        let is_pair = options.listen.is_some() || options.connect.is_some();
        let by_hand = is_pair || options.rank.is_some();
        let launch = if by_hand || options.alone { None } else { Launch::of_this_process()? };
        let (rank, ranks) = match (&launch, options.rank, options.ranks) {
            _ if is_pair => (usize::from(options.connect.is_some()), 2),
            (_, Some(rank), Some(ranks)) => (rank, ranks),
            (_, Some(_), None) => return Err(Failure::usage("--rank needs --ranks")),
            (Some(launch), _, given) => (launch.rank, number_of_ranks(launch, given)?),
            (None, _, Some(_)) => {
                return Err(Failure::usage(
                    "--ranks is given, but no launcher started this as one of several ranks; give \
                     each process its --rank",
                ));
            }
            _ if options.rendezvous.is_some() && !options.alone => {
                return Err(Failure::usage(
                    "a rendezvous is given, but no launcher started this as one of several ranks; \
                     use srun or mpiexec, or give --rank and --ranks, or --alone",
                ));
            }
            _ => return Ok(None),
        };
        if !(2..=MOST_RANKS).contains(&ranks) {
            return Err(Failure::Usage(format!(
                "{ranks} ranks: a run across hosts has 2 to {MOST_RANKS}"
            )));
        }
        if rank >= ranks {
            return Err(Failure::Usage(format!("rank {rank}: the ranks are 0 to {}", ranks - 1)));
        }
        let given =
            [&options.listen, &options.connect, &options.rendezvous].into_iter().flatten().next();
        let token = options.token.clone().filter(|token| !token.is_empty());
        let usual_timeout =
            if launch.is_none() && rank == 0 { START_TIMEOUT_BY_HAND } else { START_TIMEOUT };
        let mut membership = Self {
            rank,
            ranks,
            rendezvous: given.cloned().or_else(|| launch.as_ref()?.rendezvous.clone()),
            token: token.or_else(|| launch.as_ref()?.secret.clone()).map(Token),
            launch,
            is_pair,
            start_timeout: options.start_timeout.unwrap_or(usual_timeout),
            rank_timeout: options.rank_timeout.unwrap_or(RANK_TIMEOUT).max(Duration::from_secs(1)),
        };
        membership.fall_back_on_job_id();
        membership.check().map(|()| Some(membership))
    }

    fn fall_back_on_job_id(&mut self) {
        let job = self.launch.as_ref().and_then(|launch| launch.job.clone());
        if let Some(job) = job.filter(|_| self.token.is_none()) {
            self.token = Some(Token(job));
            if self.rank == 0 {
                stderr::note(
                    "no EVFAB_TOKEN is set, so the job's id admits the ranks: that keeps out other \
                     runs, but not other users",
                );
            }
        }
    }

    fn check(&self) -> Result<(), Failure> {
        let can_tell_the_others = self.launch.is_none() && self.rank == 0;
        Err(Failure::usage(match &self.rendezvous {
            _ if self.pmi_fd().is_some() => return Ok(()),
            None if let Some(Launch { variable, .. }) = &self.launch => {
                return Err(Failure::Usage(format!(
                    "a launcher has set {variable}, but does not say where rank 0 is: give \
                     --rendezvous HOST:PORT, with the host of rank 0 and a port that is free there, \
                     or add --alone to run on each host by itself"
                )));
            }
            None => {
                "give --rendezvous HOST:PORT, with the host of rank 0 and a port that is free there"
            }
            Some(_) if can_tell_the_others => return Ok(()),
            Some(address) if address.port() == 0 => {
                "port 0 cannot be connected to; name rank 0's port"
            }
            Some(_) if self.token.is_none() => {
                "set EVFAB_TOKEN to the run's token: the one that the listening host printed, or a \
                 secret that all ranks share"
            }
            Some(_) => return Ok(()),
        }))
    }

    pub(crate) fn launcher(&self) -> Option<Launcher> {
        self.launch.as_ref().map(|launch| launch.launcher)
    }

    /// Whether this process prints the result and writes the reports.
    pub fn reports(&self) -> bool {
        self.rank == 0 || self.is_pair
    }

    /// The way to the name service, if it is needed.
    fn pmi_fd(&self) -> Option<i32> {
        self.launch.as_ref()?.pmi_fd.filter(|_| self.rendezvous.is_none() || self.token.is_none())
    }

    /// Rank 0 listens, and lets the others know where. It keeps the name service, if it used one.
    pub(crate) fn listen(&self, command: &str) -> Result<(ControlListener, Option<Pmi>), Failure> {
        let token = self.token.clone().map_or_else(Token::random, Ok)?;
        let listener = ControlListener::open(self.rendezvous.as_ref(), token.clone()).map_err(|error| {
            let at = self.rendezvous.as_ref().map_or("any port".into(), Address::to_string);
            Failure::Run(format!(
                "rank 0, on {}, cannot listen at {at}: {error}. Name an address of that host and a free port",
                host::host_name()
            ))
        })?;
        // A token that the user chose is theirs to hand out.
        let new_token = self.token.is_none().then_some(token.0);
        let port = listener.address()?.port();
        let address = self.rendezvous.as_ref().and_then(|address| match address.socket_addr() {
            Some(at) if at.ip().is_unspecified() => Address::new(&host::host_name(), port).ok(),
            Some(at) => Some(SocketAddr::new(at.ip(), port).into()),
            None => Address::new(address.host_name()?, port).ok(),
        });
        let mut names = self.pmi_fd().map(Pmi::open).transpose().map_err(no_name_service)?;
        if let Some(names) = &mut names {
            let addresses: Vec<_> = match address {
                Some(address) => vec![address.to_string()],
                None => {
                    listener.addresses_of_this_host()?.iter().map(SocketAddr::to_string).collect()
                }
            };
            let value = format!("{},{}", new_token.unwrap_or_default(), addresses.join(","));
            names.publish(0, &value).map_err(no_name_service)?;
        } else if let Some(address) = address.filter(|_| self.launch.is_none()) {
            let (token, patience) = (new_token.unwrap_or("...".into()), self.start_timeout);
            let address = shell_word(&address.to_string());
            stderr::note(if self.is_pair {
                format!(
                    "waiting up to {patience:?} for the other host to run:\n  \
                     EVFAB_TOKEN={token} {command} --connect {address}"
                )
            } else {
                format!(
                    "waiting up to {patience:?} for the other ranks to run:\n  \
                     EVFAB_TOKEN={token} {command} --rendezvous {address} --ranks {} --rank N",
                    self.ranks
                )
            });
        }
        Ok((listener, names))
    }

    /// Any other rank finds rank 0.
    pub(crate) fn reach_rank_0(
        &self,
        identity: &Identity,
    ) -> Result<(TcpStream, Welcome), Failure> {
        let published = self.pmi_fd().map(|fd| self.look_up(fd)).transpose()?.unwrap_or_default();
        let mut fields = published.split(',');
        let token = Token(fields.next().unwrap_or_default().into());
        let mut addresses: Vec<_> = fields.filter_map(|address| address.parse().ok()).collect();
        if addresses.is_empty() {
            addresses.extend(self.rendezvous.clone());
        }
        member::reach(
            &addresses,
            self.token.as_ref().unwrap_or(&token),
            identity,
            self.start_timeout,
        )
    }

    fn look_up(&self, fd: i32) -> Result<String, Failure> {
        let (mut pmi, began) = (Pmi::open(fd).map_err(no_name_service)?, Instant::now());
        // Should this rank not get through, rank 0 can still tell that it started, and where.
        let host = host::host_name().replace(|c: char| !c.is_ascii_graphic() || c == '=', "_");
        pmi.publish(self.rank, &host).map_err(no_name_service)?;
        while began.elapsed() < self.start_timeout {
            if let Some(published) = pmi.look_up(0).map_err(no_name_service)? {
                return Ok(published);
            }
            std::thread::sleep(RETRY_EVERY);
        }
        let Self { rank, start_timeout, .. } = self;
        Err(Failure::Run(format!(
            "rank {rank} gives up, as rank 0 did not start within {start_timeout:?}"
        )))
    }
}
