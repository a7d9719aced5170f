//! The nodes' counts for Prometheus.
//!
//! The text is made from [`Stats`](evfab_event_builder::Stats) when it is asked for, so a node does no
//! work for it on the data path.
//!
//! ```
//! use evfab::event_builder::{Config, Drive, Generator, Node};
//! use evfab::experiment::metrics::{self, Server};
//!
//! let host = evfab::sim::Simulation::new(1).add_node("host");
//! let config = Config::new(vec![host.address(7000)]).events(1001);
//! let mut node = Node::new(host.open(), &config, 0, Generator::default(), drop)?;
//! let control = node.control();
//! let server = Server::start(std::net::TcpListener::bind("127.0.0.1:0")?, move || vec![control.stats()])?;
//! println!("http://{}/metrics", server.local_addr());
//! node.run()?;
//! assert!(metrics::text([node.stats()]).contains("evfab_events_built_total{rank=\"0\"} 1001\n"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod families;
mod server;

pub use families::text;
pub use server::Server;
