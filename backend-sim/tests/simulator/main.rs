//! The simulator as its users see it. One binary, as linking takes longer than the tests.

mod campaigns;
mod connectionless;
mod diagnoses;
mod driving;
mod faults;
mod handles;
mod network;
mod plans;
mod tokio_runtime;
mod traces;

use std::time::Duration;

use evfab_api::aio::{AsyncChannel, AsyncTransport};
use evfab_api::prelude::*;
use evfab_api::{Buffer, ConnectOptions, Pool};
use evfab_sim::{Node, SimTransport, Simulation};

const PORT: u16 = 7000;
const MILLI: Duration = Duration::from_millis(1);

/// One end of a channel, whose transport a task of its own drives.
struct Side {
    channel: AsyncChannel<SimTransport>,
    pool: Pool,
}

impl Side {
    fn message(&self, len: usize) -> Buffer {
        let mut buffer = self.pool.take().unwrap();
        buffer.set_len(len);
        buffer
    }

    fn post_receive(&self) {
        self.channel.post_receive(self.pool.take().unwrap()).unwrap();
    }
}

fn driven(sim: &Simulation, node: &Node) -> AsyncTransport<SimTransport> {
    let net = AsyncTransport::new(node.open());
    let driver = net.clone();
    sim.spawn(async move { driver.drive(std::future::pending::<()>()).await });
    net
}

fn link(sim: &Simulation, from: &Node, to: &Node) -> (Side, Side) {
    let (client, server) = (driven(sim, from), driven(sim, to));
    let pools = [&client, &server].map(|net| net.transport().pool(32, 1 << 20).unwrap());
    let acceptor = server.listen(&to.address(0)).unwrap();
    let address = acceptor.local_addr().into();
    let accepted = sim.spawn(async move { acceptor.accept_next().await });
    let near = sim.block_on(client.connect(&address, &ConnectOptions::new())).unwrap();
    let far = sim.block_on(accepted).unwrap().unwrap();
    let [near_pool, far_pool] = pools;
    (Side { channel: near, pool: near_pool }, Side { channel: far, pool: far_pool })
}

/// A channel from a new node `a` to a new node `b`.
fn pair(sim: &Simulation) -> (Side, Side) {
    link(sim, &sim.add_node("a"), &sim.add_node("b"))
}
