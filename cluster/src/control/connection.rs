//! The control connection between rank 0 and another rank: one JSON value a line, and an empty
//! line as a heartbeat.

use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::failure::Failure;
use crate::lines::{self, End, Lines};
use crate::process::ProcessEvent;
use crate::tasks::Assignment;

const MAX_LINE: u64 = 16 << 20;
const BEATS_PER_TIMEOUT: u32 = 5;

/// From rank 0. It numbers the processes that it asks for.
#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Start(u64, Assignment),
    Input(u64, String),
    Kill(u64),
    RollCall,
    Finish(Ending),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Ending {
    pub(crate) result: Option<serde_json::Value>,
    pub(crate) failure: Option<Failure>,
}

/// To rank 0.
#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Process(u64, ProcessEvent),
    Present,
    Interrupted,
}

/// Starts the threads of a connection. `deliver` gets each message, and at last why there are no
/// more.
pub(crate) fn attach<In: DeserializeOwned, Out: Serialize + Send + 'static>(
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
            Ok(message) => lines::write(&*writer, &message).is_ok(),
            Err(RecvTimeoutError::Timeout) => (&*writer).write_all(b"\n").is_ok(),
            Err(RecvTimeoutError::Disconnected) => false,
        } {}
    };
    let read = move || {
        let mut reader = Lines::new(&*stream, MAX_LINE);
        let end = loop {
            match reader.message() {
                Ok(message) => deliver(Ok(message)),
                Err(end) => break end,
            }
        };
        let _ = stream.shutdown(Shutdown::Both);
        deliver(Err(describe(end, timeout)));
    };
    std::thread::Builder::new().name("control-out".into()).spawn(write)?;
    std::thread::Builder::new().name("control-in".into()).spawn(read)?;
    Ok(sender)
}

fn describe(end: End, timeout: Duration) -> String {
    match end {
        End::Closed => "died, or closed its control connection".into(),
        End::Silent => format!("hangs or is cut off: it was silent for {timeout:?}"),
        End::Malformed(error) => format!("sent a bad control message ({error})"),
        End::Failed(error) => format!("is cut off: {error}"),
    }
}
