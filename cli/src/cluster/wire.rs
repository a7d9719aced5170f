//! The control connection between rank 0 and another rank: one JSON value a line, and an empty
//! line as a heartbeat.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::task::{Assignment, Heard};
use crate::failure::Failure;

pub(super) const MAX_LINE: u64 = 16 << 20;
const BEATS_PER_TIMEOUT: u32 = 5;

/// From rank 0. It numbers the processes that it asks for.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Start(u64, Assignment),
    Input(u64, String),
    Kill(u64),
    RollCall,
    Finish(Ending),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Ending {
    pub(super) result: Option<serde_json::Value>,
    pub(super) failure: Option<Failure>,
}

/// To rank 0.
#[derive(Serialize, Deserialize)]
pub(super) enum News {
    Process(u64, Heard),
    Present,
    Interrupted,
}

pub(crate) fn write_line(mut out: impl Write, value: &impl Serialize) -> io::Result<()> {
    out.write_all(&[serde_json::to_vec(value)?, vec![b'\n']].concat())
}

/// Starts the threads of a connection. `deliver` gets each message, and at last why there are no
/// more.
pub(super) fn attach<In: DeserializeOwned, Out: Serialize + Send + 'static>(
    stream: TcpStream,
    timeout: Duration,
    mut deliver: impl FnMut(Result<In, String>) + Send + 'static,
) -> io::Result<Sender<Out>> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(timeout))?;
    let stream = std::sync::Arc::new(stream);
    let ((sender, outbox), writer) = (mpsc::channel::<Out>(), stream.clone());
    let write = move || {
        while match outbox.recv_timeout(timeout / BEATS_PER_TIMEOUT) {
            Ok(message) => write_line(&*writer, &message).is_ok(),
            Err(RecvTimeoutError::Timeout) => (&*writer).write_all(b"\n").is_ok(),
            Err(RecvTimeoutError::Disconnected) => false,
        } {}
    };
    let read = move || {
        let mut reader = BufReader::new(&*stream);
        let end = loop {
            match read_message(&mut reader, timeout) {
                Ok(message) => deliver(Ok(message)),
                Err(end) => break end,
            }
        };
        let _ = stream.shutdown(Shutdown::Both);
        deliver(Err(end));
    };
    std::thread::Builder::new().name("control-out".into()).spawn(write)?;
    std::thread::Builder::new().name("control-in".into()).spawn(read)?;
    Ok(sender)
}

fn read_message<M: DeserializeOwned>(
    reader: &mut impl BufRead,
    timeout: Duration,
) -> Result<M, String> {
    const DIED: &str = "died, or closed its control connection";
    loop {
        let mut line = Vec::new();
        return match reader.take(MAX_LINE).read_until(b'\n', &mut line) {
            Ok(_) if line == b"\n" => continue,
            Ok(len) if len as u64 != MAX_LINE && !line.ends_with(b"\n") => Err(DIED.into()),
            Ok(_) => serde_json::from_slice(&line)
                .map_err(|error| format!("sent a bad control message ({error})")),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                Err(format!("hangs or is cut off: it was silent for {timeout:?}"))
            }
            Err(error) if error.kind() == ErrorKind::ConnectionReset => Err(DIED.into()),
            Err(error) => Err(format!("is cut off: {error}")),
        };
    }
}
