//! Links and meshes as futures, for any thread, over a
//! [`TransportHandle`](evfab_api::handle::TransportHandle).
//!
//! Credits, batches and heartbeats are handled on the transport's thread, so a link stays alive
//! while your tasks are busy. The peer may use these types, or those that it polls itself.
//!
//! - A [`LinkHandle`] carries messages, and a [`ByteStream`] carries bytes as a socket does.
//! - A [`MeshHandle`] keeps a link to every other rank.

mod bytes;
mod link;
mod link_service;
mod mesh;
mod mesh_service;
mod message;
mod outbox;
mod owner;
mod sender;

pub use self::bytes::ByteStream;
pub use link::{LinkHandle, LinkStream};
pub use mesh::{MeshHandle, MeshStream, RankEvent};
pub use message::Message;
pub use sender::{LinkSender, LinkSink};
