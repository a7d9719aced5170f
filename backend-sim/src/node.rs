//! A simulated host, as a test sees it.

use std::net::{IpAddr, SocketAddr};
use std::panic::Location;
use std::rc::Rc;

use evfab_api::handle::TransportHandle;
use evfab_api::provider::Engine;
use evfab_api::{Address, TransportOptions};

use crate::executor::BoxFuture;
use crate::runtime::{Program, Runtime};
use crate::{SimProvider, SimTransport, Task};

/// A simulated host with one link to the switch, from [`Simulation::add_node`](crate::Simulation::add_node).
#[derive(Clone, derive_more::Debug)]
#[debug("Node({} at {})", self.name, self.ip)]
pub struct Node {
    runtime: Rc<Runtime>,
    host: usize,
    name: Rc<str>,
    ip: IpAddr,
}

pub(crate) fn is_host_name(name: &str) -> bool {
    Address::new(name, 0).is_ok_and(|address| address.host_name().is_some())
}

impl Node {
    pub(crate) fn new(runtime: &Rc<Runtime>, host: usize) -> Self {
        let state = &runtime.world.borrow().hosts[host];
        Self { runtime: runtime.clone(), host, name: state.name.clone(), ip: state.ip }
    }

    /// Its name, which other nodes can use as a host name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its address. The first node has 10.0.0.1, and the others follow.
    pub fn ip(&self) -> IpAddr {
        self.ip
    }

    /// A port on this node.
    pub fn address(&self, port: u16) -> Address {
        SocketAddr::new(self.ip, port).into()
    }

    /// Opens a transport. Each one is like a process of its own.
    ///
    /// # Examples
    ///
    /// ```
    /// use evfab::Transport;
    ///
    /// let transport = evfab::sim::Simulation::new(1).add_node("builder").open();
    /// assert_eq!(transport.info().backend, "sim");
    /// ```
    pub fn open(&self) -> SimTransport {
        self.open_with(&TransportOptions::default())
    }

    /// Opens a transport with these queue depths and sizes.
    pub fn open_with(&self, options: &TransportOptions) -> SimTransport {
        let in_flight = options.in_flight.clamp(8, evfab_api::Limits::default().in_flight);
        Engine::new(SimProvider::new(self.runtime.clone(), self.host, in_flight), options)
    }

    /// Opens a transport, and runs its driver as a task of this node. A crash stops it, and every
    /// user of the handle then gets an error.
    ///
    /// Use the handle on the simulation's thread, with any of the simulation's ways to run a future,
    /// or with its blocking calls. Other threads would make the run depend on real time.
    #[track_caller]
    pub fn open_handle(&self) -> TransportHandle {
        self.open_handle_with(&TransportOptions::default())
    }

    /// Like [`open_handle`](Self::open_handle), with these queue depths and sizes.
    #[track_caller]
    pub fn open_handle_with(&self, options: &TransportOptions) -> TransportHandle {
        let (handle, driver) = TransportHandle::new(self.open_with(options));
        self.spawn(driver.run());
        handle
    }

    /// Opens only the layer below the engine, to wrap it in
    /// [`Faulty`](evfab_api::provider::Faulty) or to study it.
    pub fn open_provider(&self) -> SimProvider {
        SimProvider::new(self.runtime.clone(), self.host, evfab_api::Limits::default().in_flight)
    }

    /// Runs a task until it ends or the node crashes. On a node that is down it never runs.
    #[track_caller]
    pub fn spawn<T: 'static>(&self, future: impl Future<Output = T> + 'static) -> Task<T> {
        let (task, future) = Task::wrap(&self.runtime, future);
        if self.is_up() {
            self.runtime.executor.add(future, Some(self.host), Location::caller());
        }
        task
    }

    /// Runs `program` as a task now, and afresh after every restart.
    #[track_caller]
    pub fn boot<F: Future<Output = ()> + 'static>(&self, program: impl Fn(Node) -> F + 'static) {
        let (node, given_at) = (self.clone(), Location::caller());
        let start = Rc::new(move || Box::pin(program(node.clone())) as BoxFuture);
        if self.is_up() {
            self.runtime.executor.add(start(), Some(self.host), given_at);
        }
        self.runtime.programs.borrow_mut().push(Program { host: self.host, start, given_at });
    }

    /// Kills the node's processes now, and drops its tasks. A transport that is kept elsewhere
    /// finds its device gone. Unlike a [`Fault`](crate::Fault), this is not recorded in the plan.
    pub fn crash(&self) {
        self.runtime.world.borrow_mut().take_down(self.host, false);
        self.runtime.follow_orders(None);
    }

    /// Starts a node that is down, with the programs from [`boot`](Self::boot).
    pub fn restart(&self) {
        self.runtime.world.borrow_mut().bring_up(self.host);
        self.runtime.follow_orders(None);
    }

    /// `false` from a crash or a power loss until the restart.
    pub fn is_up(&self) -> bool {
        self.runtime.world.borrow().hosts[self.host].downs == 0
    }

    /// How often it has restarted.
    pub fn restarts(&self) -> u64 {
        self.runtime.world.borrow().hosts[self.host].restarts
    }

    /// Limits the bytes that each of its transports can pin, as `ulimit -l` does. There is no
    /// limit by default, and `sim:tcp` pins nothing. `sim:rdm` copies the large messages of
    /// regions that it cannot pin.
    pub fn set_memlock(&self, bytes: u64) {
        self.runtime.world.borrow_mut().hosts[self.host].memlock = bytes;
    }

    /// Sets the most payload that its interface takes in one packet. The default is 4,096 bytes.
    ///
    /// As on RoCE, a channel uses the MTU of the node that connected. If its peer's is smaller,
    /// every longer message is lost. `sim:tcp` agrees on the smaller one, as TCP does. On
    /// `sim:rdm` it is the size of the frames that transports opened later send, from 256 bytes up.
    pub fn set_mtu(&self, bytes: usize) {
        self.runtime.world.borrow_mut().hosts[self.host].mtu = bytes;
    }

    /// Sets how many peers an endpoint of `sim:rdm` can have in its life, after which its transport
    /// opens another. It is at least 1, and 256 by default, as on shm. Call it before opening.
    pub fn set_peer_limit(&self, peers: usize) {
        self.runtime.world.borrow_mut().hosts[self.host].peer_limit = peers.max(1);
    }

    /// Takes the IP address off its interface. Its processes run on and are not told, but nothing
    /// passes to or from other nodes. Like [`crash`](Self::crash), this is not recorded in the plan.
    pub fn remove_address(&self) {
        self.runtime.world.borrow_mut().set_has_address(self.host, false);
    }

    /// Undoes [`remove_address`](Self::remove_address).
    pub fn restore_address(&self) {
        self.runtime.world.borrow_mut().set_has_address(self.host, true);
    }

    /// Asks the kernel at each registration whether an adapter could pin the memory, which finds
    /// real device mappings. It takes milliseconds, and so is off by default.
    pub fn inspect_mappings(&self, inspect: bool) {
        self.runtime.world.borrow_mut().hosts[self.host].inspects_mappings = inspect;
    }

    /// Runs code outside a task in a `tracing` span with the node and the virtual time, as tasks are.
    pub fn in_span<R>(&self, work: impl FnOnce() -> R) -> R {
        self.runtime.span(Some(self.host)).in_scope(work)
    }
}
