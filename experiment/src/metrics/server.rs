//! Answers `GET /metrics`.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use evfab_event_builder::Stats;

use crate::Error;

const MOST_CLIENTS: usize = 32;
const LONGEST_REQUEST: usize = 16 << 10;
/// For a client's whole request, and again for the whole answer.
const PATIENCE: Duration = Duration::from_secs(5);

type Nodes = dyn Fn() -> Vec<Stats> + Send + Sync;

/// Serves [`text`](super::text) at `/metrics`, on threads of its own, until it is dropped.
///
/// It has no TLS and no password. It serves 32 clients at a time, and gives each 5 seconds.
#[derive(Debug)]
pub struct Server {
    listener: Arc<TcpListener>,
    address: SocketAddr,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Each request calls `nodes`, which as a rule returns [`Control::stats`](evfab_event_builder::Control::stats).
    pub fn start(
        listener: TcpListener,
        nodes: impl Fn() -> Vec<Stats> + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let address = listener.set_nonblocking(false).and_then(|()| listener.local_addr());
        let address = address.map_err(|error| Error::system("serve metrics", error))?;
        let (listener, nodes) = (Arc::new(listener), Arc::new(nodes) as Arc<Nodes>);
        let for_thread = listener.clone();
        let thread = crate::spawn("metrics", move || accept_all(&for_thread, &nodes))?;
        Ok(Self { listener, address, thread: Some(thread) })
    }

    /// Where it listens.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // This ends the thread's `accept`.
        if rustix::net::shutdown(&*self.listener, rustix::net::Shutdown::Both).is_ok() {
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

fn accept_all(listener: &TcpListener, nodes: &Arc<Nodes>) {
    for client in listener.incoming() {
        match client {
            Ok(client) if Arc::strong_count(nodes) <= MOST_CLIENTS => {
                let nodes = nodes.clone();
                let _ = crate::spawn("metrics", move || drop(answer(client, &*nodes)));
            }
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

fn time_left(began: Instant) -> io::Result<Option<Duration>> {
    PATIENCE.checked_sub(began.elapsed()).map(Some).ok_or(io::ErrorKind::TimedOut.into())
}

/// The method and the path, or `None` if it is no HTTP.
fn read_request(client: &mut TcpStream) -> io::Result<Option<(String, String)>> {
    let (began, mut bytes, mut len) = (Instant::now(), vec![0; LONGEST_REQUEST], 0);
    loop {
        client.set_read_timeout(time_left(began)?)?;
        let more @ 1.. = client.read(&mut bytes[len..])? else { return Ok(None) };
        len += more;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..len]) {
            Ok(httparse::Status::Partial) => {}
            Ok(_) => {
                return Ok(request
                    .method
                    .zip(request.path)
                    .map(|(method, path)| (method.into(), path.into())));
            }
            Err(_) => return Ok(None),
        }
    }
}

fn answer(mut client: TcpStream, nodes: &Nodes) -> io::Result<()> {
    let request = read_request(&mut client)?;
    let request = request.as_ref().map(|(method, path)| (&**method, path.split('?').next()));
    let (status, body) = match request {
        Some(("GET" | "HEAD", Some("/metrics"))) => ("200 OK", super::text(&nodes())),
        Some(("GET" | "HEAD", _)) => ("404 Not Found", "The metrics are at /metrics.\n".into()),
        Some(_) => ("501 Not Implemented", "Use GET.\n".into()),
        None => ("400 Bad Request", "This is no HTTP request.\n".into()),
    };
    let (kind, len) = (prometheus::TEXT_FORMAT, body.len());
    let body = if matches!(request, Some(("HEAD", _))) { "" } else { &body };
    let answer = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {len}\r\nConnection: close\r\n\r\n{body}"
    );
    let (began, mut rest) = (Instant::now(), answer.as_bytes());
    while !rest.is_empty() {
        client.set_write_timeout(time_left(began)?)?;
        rest = &rest[client.write(rest)?..];
    }
    Ok(())
}
