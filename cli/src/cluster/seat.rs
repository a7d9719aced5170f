//! This process's place in a run across hosts, and how it finds the others.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use evfab_api::Address;

use super::door::Door;
use super::handshake::{Identity, Token, Welcome};
use super::launcher::{Launch, Launcher};
use super::member::{self, RETRY_EVERY};
use super::pmi::Pmi;
use super::{PairArgs, RankArgs, host};
use crate::failure::Failure;
use crate::output;

/// The check of every pair grows with the square of this.
const MOST_RANKS: usize = 1024;
pub(crate) const TIME_TO_START: Duration = Duration::from_secs(60);
pub(crate) const TIME_FOR_A_PERSON: Duration = Duration::from_secs(600);

pub(crate) struct Seat {
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    launch: Option<Launch>,
    /// What is missing of these two, MPICH's name service passes on, or rank 0 prints.
    rendezvous: Option<Address>,
    token: Option<Token>,
    /// Two hosts by hand: both show the result.
    pub(super) is_pair: bool,
    pub(super) start_timeout: Duration,
    pub(super) rank_timeout: Duration,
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

impl Seat {
    /// `None` for a run on this host alone.
    pub(crate) fn find(args: &RankArgs, pair: &PairArgs) -> Result<Option<Self>, Failure> {
        let by_hand = pair.is_given() || args.rank.is_some();
        let launch = if by_hand || args.alone { None } else { Launch::of_this_process()? };
        let (rank, ranks) = match (&launch, args.rank, args.ranks) {
            _ if pair.is_given() => (usize::from(pair.connect.is_some()), 2),
            (_, Some(rank), Some(ranks)) => (rank, ranks),
            (_, Some(_), None) => return Err(Failure::usage("--rank needs --ranks")),
            (Some(launch), _, given) => (launch.rank, number_of_ranks(launch, given)?),
            (None, _, Some(_)) => {
                return Err(Failure::usage(
                    "--ranks is given, but no launcher started this as one of several ranks; give \
                     each process its --rank",
                ));
            }
            _ if args.rendezvous.is_some() && !args.alone => {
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
        let given = [&pair.listen, &pair.connect, &args.rendezvous].into_iter().flatten().next();
        let token = args.token.clone().filter(|token| !token.is_empty());
        let usual_timeout =
            if launch.is_none() && rank == 0 { TIME_FOR_A_PERSON } else { TIME_TO_START };
        let mut seat = Self {
            rank,
            ranks,
            rendezvous: given.cloned().or_else(|| launch.as_ref()?.rendezvous.clone()),
            token: token.or_else(|| launch.as_ref()?.secret.clone()).map(Token),
            launch,
            is_pair: pair.is_given(),
            start_timeout: args.start_timeout.unwrap_or(usual_timeout),
            rank_timeout: args.rank_timeout,
        };
        seat.fall_back_on_job_id();
        seat.check().map(|()| Some(seat))
    }

    fn fall_back_on_job_id(&mut self) {
        let job = self.launch.as_ref().and_then(|launch| launch.job.clone());
        if let Some(job) = job.filter(|_| self.token.is_none()) {
            self.token = Some(Token(job));
            if self.rank == 0 {
                output::note(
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

    pub(super) fn launcher(&self) -> Option<Launcher> {
        self.launch.as_ref().map(|launch| launch.launcher)
    }

    /// Whether this process prints the result and writes the reports.
    pub(crate) fn reports(&self) -> bool {
        self.rank == 0 || self.is_pair
    }

    /// The way to the name service, if it is needed.
    fn pmi_fd(&self) -> Option<i32> {
        self.launch.as_ref()?.pmi_fd.filter(|_| self.rendezvous.is_none() || self.token.is_none())
    }

    /// Rank 0 listens, and lets the others know where. It keeps the name service, if it used one.
    pub(super) fn open_door(&self, command: &str) -> Result<(Door, Option<Pmi>), Failure> {
        let token = self.token.clone().map_or_else(Token::random, Ok)?;
        let door = Door::open(self.rendezvous.as_ref(), token.clone()).map_err(|error| {
            let at = self.rendezvous.as_ref().map_or("any port".into(), Address::to_string);
            Failure::Run(format!(
                "rank 0, on {}, cannot listen at {at}: {error}. Name an address of that host and a free port",
                host::this_name()
            ))
        })?;
        // A token that the user chose is theirs to hand out.
        let new_token = self.token.is_none().then_some(token.0);
        let port = door.address()?.port();
        let address = self.rendezvous.as_ref().and_then(|address| match address.socket_addr() {
            Some(at) if at.ip().is_unspecified() => Address::new(&host::this_name(), port).ok(),
            Some(at) => Some(SocketAddr::new(at.ip(), port).into()),
            None => Address::new(address.host_name()?, port).ok(),
        });
        let mut names = self.pmi_fd().map(Pmi::open).transpose().map_err(no_name_service)?;
        if let Some(names) = &mut names {
            let addresses: Vec<_> = match address {
                Some(address) => vec![address.to_string()],
                None => door.addresses_of_this_host()?.iter().map(SocketAddr::to_string).collect(),
            };
            let value = format!("{},{}", new_token.unwrap_or_default(), addresses.join(","));
            names.publish(0, &value).map_err(no_name_service)?;
        } else if let Some(address) = address.filter(|_| self.launch.is_none()) {
            let (token, patience) = (new_token.unwrap_or("...".into()), self.start_timeout);
            let address = crate::values::shell_word(&address.to_string());
            output::note(if self.is_pair {
                format!(
                    "waiting up to {patience:?} for the other host to run:\n  \
                     EVFAB_TOKEN={token} evfab {command} --connect {address}"
                )
            } else {
                format!(
                    "waiting up to {patience:?} for the other ranks to run:\n  \
                     EVFAB_TOKEN={token} evfab {command} --rendezvous {address} --ranks {} --rank N",
                    self.ranks
                )
            });
        }
        Ok((door, names))
    }

    /// Any other rank finds rank 0.
    pub(super) fn reach_rank_0(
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
        let host = host::this_name().replace(|c: char| !c.is_ascii_graphic() || c == '=', "_");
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
