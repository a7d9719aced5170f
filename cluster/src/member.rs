//! A rank's part in a run: it reaches rank 0, and runs the processes that rank 0 asks for.

use std::collections::HashMap;
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use evfab_api::Address;

use crate::control::connection::{self, Ending, Order, Reply};
use crate::control::handshake::{self, Identity, Token, Welcome};
use crate::failure::Failure;
use crate::interrupt::Interrupt;
use crate::network::resolve;
use crate::process::{Deliver, never_started};
use crate::stderr;
use crate::tasks::Program;

const TIME_TO_CONNECT: Duration = Duration::from_secs(3);
pub(crate) const RETRY_EVERY: Duration = Duration::from_millis(200);

/// Tries each of rank 0's addresses in turn, until `patience` has passed.
pub(crate) fn reach(
    addresses: &[Address],
    token: &Token,
    identity: &Identity,
    patience: Duration,
) -> Result<(TcpStream, Welcome), Failure> {
    let (began, mut has_said_so) = (Instant::now(), false);
    loop {
        let mut errors = Vec::new();
        for address in addresses {
            let found =
                resolve(address).map_err(|error| errors.push(format!("{address}: {error}")));
            for at in found.unwrap_or_default() {
                let applied = TcpStream::connect_timeout(&at, TIME_TO_CONNECT)
                    .and_then(|stream| Ok((handshake::apply(&stream, token, identity)?, stream)));
                match applied {
                    Ok((Ok(welcome), stream)) => return Ok((stream, welcome)),
                    Ok((Err(why), _)) => {
                        let rank = identity.rank;
                        return Err(Failure::Usage(format!(
                            "rank {rank} was refused at {address}: {why}"
                        )));
                    }
                    Err(error) => errors.push(format!("{at}: {error}")),
                }
            }
        }
        if began.elapsed() >= patience {
            return Err(Failure::Run(format!(
                "rank {} did not reach rank 0 within {patience:?} ({}). Rank 0 never started, is \
                 cut off, or has begun without this rank",
                identity.rank,
                errors.join("; ")
            )));
        }
        // One rank speaks for all, and only once the usual race at the start is over.
        if identity.rank == 1
            && began.elapsed() > TIME_TO_CONNECT
            && !std::mem::replace(&mut has_said_so, true)
        {
            stderr::note(format_args!(
                "waiting up to {patience:?} for rank 0 ({})",
                errors.join("; ")
            ));
        }
        std::thread::sleep(RETRY_EVERY);
    }
}

struct PassOn(Sender<Reply>);

impl Wake for PassOn {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(Reply::Interrupted);
    }
}

/// Serves rank 0 until the run ends. With `passes_interrupt`, Ctrl-C here stops the whole run.
pub(crate) fn follow(
    (stream, welcome): (TcpStream, Welcome),
    rank: usize,
    passes_interrupt: bool,
    program: &dyn Program,
) -> Result<Ending, Failure> {
    let (deliver, orders) = mpsc::channel();
    let replies =
        connection::attach(stream, welcome.rank_timeout, move |order| drop(deliver.send(order)))?;
    if passes_interrupt {
        Interrupt::watch(Waker::from(Arc::new(PassOn(replies.clone()))))?;
    }
    follow_orders(orders, &replies, program).map_err(|why| {
        Failure::Run(format!("rank {rank} gives up, as rank 0 ({}) {why}", welcome.host))
    })
}

/// The error says why the orders ended early. No process outlives this call.
pub(crate) fn follow_orders(
    orders: impl IntoIterator<Item = Result<Order, String>>,
    replies: &Sender<Reply>,
    program: &dyn Program,
) -> Result<Ending, String> {
    let mut processes = HashMap::new();
    for order in orders {
        match order? {
            Order::Start(id, assignment) => {
                let replies = replies.clone();
                let mut deliver: Deliver =
                    Box::new(move |event| drop(replies.send(Reply::Process(id, event))));
                let process = match assignment.command(program) {
                    Some(command) => command.spawn(deliver),
                    None => never_started("this rank has no such task", &mut deliver),
                };
                processes.insert(id, process);
            }
            Order::Input(id, line) => {
                if let Some(process) = processes.get(&id) {
                    process.send_line(line);
                }
            }
            Order::Kill(id) => drop(processes.remove(&id)),
            Order::RollCall => drop(replies.send(Reply::Present)),
            Order::Finish(ending) => return Ok(ending),
        }
    }
    Err("ended without a word".into())
}
