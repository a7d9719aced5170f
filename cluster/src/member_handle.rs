//! How rank 0 reaches one rank, and the processes that run there.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::control::connection::{self, Ending, Order, Reply};
use crate::process::{Deliver, Exit, Process, ProcessEvent};
use crate::sync::lock;
use crate::tasks::{Assignment, Program};
use crate::{member, stderr};

#[derive(Default)]
struct State {
    listeners: HashMap<u64, Deliver>,
    last_id: u64,
    /// Who waits for the answer to each roll call.
    roll_calls: VecDeque<Sender<()>>,
    lost: Option<String>,
    is_dismissed: bool,
}

struct Inbox {
    /// As in `rank 2 (node7)`.
    title: String,
    state: Mutex<State>,
    is_interrupted: AtomicBool,
}

impl Inbox {
    fn take(&self, reply: Result<Reply, String>) {
        let mut state = lock(&self.state);
        match reply {
            Ok(Reply::Present) => drop(state.roll_calls.pop_front().map(|caller| caller.send(()))),
            Ok(Reply::Interrupted) => self.is_interrupted.store(true, Ordering::SeqCst),
            Ok(Reply::Process(id, event)) => {
                let has_ended = matches!(event, ProcessEvent::Ended(_));
                if let Some(listener) = state.listeners.get_mut(&id) {
                    listener(event);
                }
                if has_ended {
                    state.listeners.remove(&id);
                }
            }
            Err(_) if state.lost.is_some() => {}
            Err(why) => {
                if !state.is_dismissed {
                    stderr::note(format_args!("{} {why}", self.title));
                }
                state.listeners.drain().for_each(|(_, mut listener)| {
                    listener(ProcessEvent::Ended(Exit::without_status("lost")))
                });
                state.lost = Some(why);
                state.roll_calls.clear();
            }
        }
    }
}

pub(crate) struct MemberHandle {
    inbox: Arc<Inbox>,
    orders: Sender<Order>,
}

fn new_inbox(title: String) -> [Arc<Inbox>; 2] {
    let inbox = Arc::new(Inbox { title, state: Mutex::default(), is_interrupted: false.into() });
    [inbox.clone(), inbox]
}

impl MemberHandle {
    pub(crate) fn over(stream: TcpStream, title: String, timeout: Duration) -> io::Result<Self> {
        let [inbox, theirs] = new_inbox(title);
        Ok(Self {
            inbox,
            orders: connection::attach(stream, timeout, move |reply| theirs.take(reply))?,
        })
    }

    /// Rank 0 itself.
    pub(crate) fn here(title: String, program: Arc<dyn Program>) -> io::Result<Self> {
        let [inbox, theirs] = new_inbox(title);
        let ((orders, to_follow), (replies, to_take)) = (mpsc::channel(), mpsc::channel());
        std::thread::Builder::new().spawn(move || {
            drop(member::follow_orders(to_follow.into_iter().map(Ok), &replies, &*program))
        })?;
        std::thread::Builder::new().spawn(move || {
            to_take.into_iter().for_each(|reply| theirs.take(Ok(reply)));
            theirs.take(Err("has stopped".into()));
        })?;
        Ok(Self { inbox, orders })
    }

    /// Why the rank is gone, if it is.
    pub(crate) fn lost(&self) -> Option<String> {
        lock(&self.inbox.state).lost.clone()
    }

    /// Waits until the rank has answered, or is lost.
    pub(crate) fn is_answering(&self, patience: Duration) -> bool {
        let (caller, answer) = mpsc::channel();
        {
            let mut state = lock(&self.inbox.state);
            if state.lost.is_some() {
                return false;
            }
            state.roll_calls.push_back(caller);
        }
        let _ = self.orders.send(Order::RollCall);
        if answer.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
            self.inbox.take(Err(format!("hangs: it did not answer within {patience:?}")));
        }
        self.lost().is_none()
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.inbox.is_interrupted.load(Ordering::SeqCst)
    }

    pub(crate) fn start(&self, assignment: Assignment, mut deliver: Deliver) -> Box<dyn Process> {
        let mut state = lock(&self.inbox.state);
        state.last_id += 1;
        let process = RemoteProcess { id: state.last_id, orders: self.orders.clone() };
        match &state.lost {
            Some(_) => deliver(ProcessEvent::Ended(Exit::without_status("lost"))),
            None => drop(state.listeners.insert(process.id, deliver)),
        }
        process.order(Order::Start(process.id, assignment));
        Box::new(process)
    }

    pub(crate) fn dismiss(&self, ending: Ending) {
        lock(&self.inbox.state).is_dismissed = true;
        let _ = self.orders.send(Order::Finish(ending));
    }
}

/// A task's process on some rank. It is killed when this is dropped.
struct RemoteProcess {
    id: u64,
    orders: Sender<Order>,
}

impl RemoteProcess {
    fn order(&self, order: Order) {
        let _ = self.orders.send(order);
    }
}

impl Process for RemoteProcess {
    fn send_line(&self, line: String) {
        self.order(Order::Input(self.id, line));
    }
}

impl Drop for RemoteProcess {
    fn drop(&mut self) {
        self.order(Order::Kill(self.id));
    }
}
