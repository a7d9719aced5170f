//! What the harness and a side in another thread or process say: one JSON value a line.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use evfab_api::TransportOptions;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Note;
use crate::side::{Opener, Role};

pub(super) const VERSION: u32 = 1;
const MAX_LINE: u64 = 1 << 20;

/// What decides which cases can run.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Facts {
    pub(super) backend: String,
    pub(super) description: String,
    pub(super) version: Option<(u32, u32)>,
    pub(super) capabilities: u64,
    pub(super) injects_faults: bool,
}

impl Facts {
    pub(super) fn gather(open: &Opener) -> Result<Self, String> {
        let subject =
            open(Role::Client, &TransportOptions::new()).map_err(|error| error.to_string())?;
        let info = subject.transport.info();
        Ok(Self {
            backend: info.backend.clone(),
            description: info.to_string(),
            version: info.version,
            capabilities: info.capabilities.bits(),
            injects_faults: subject.faults.is_some(),
        })
    }

    /// What holds for two sides, whose libraries may differ.
    pub(super) fn shared_with(self, other: Self) -> Self {
        let Self { backend, mut description, .. } = self;
        if description != other.description {
            description = format!("{description} against {}", other.description);
        }
        Self {
            backend,
            description,
            version: self.version.min(other.version),
            capabilities: self.capabilities & other.capabilities,
            injects_faults: self.injects_faults && other.injects_faults,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Order {
    Describe { protocol: u32 },
    Play { case: String, role: Role },
    Note(Note),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Reply {
    Facts(Result<Facts, String>),
    Note(Note),
    Waiting(String),
    /// The side has passed, and now ends its process on purpose.
    Crashing,
    Ended(Result<(), String>),
}

pub(super) fn write(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

/// The end of a stream, with its last line if that was no message.
pub(super) struct End(pub(super) String);

/// Starts a thread that passes on each message, until the stream ends or makes no sense.
pub(super) fn read_on_thread<M: DeserializeOwned>(
    stream: &UnixStream,
    mut deliver: impl FnMut(Result<M, End>) + Send + 'static,
) -> io::Result<()> {
    let mut reader = BufReader::new(stream.try_clone()?);
    let read = move || {
        let mut line = Vec::new();
        while (&mut reader).take(MAX_LINE).read_until(b'\n', &mut line).is_ok()
            && let Ok(message) = serde_json::from_slice(&line)
        {
            deliver(Ok(message));
            line.clear();
        }
        deliver(Err(End(String::from_utf8_lossy(&line).trim().into())));
    };
    std::thread::Builder::new().name("evfab-notes".into()).spawn(read).map(drop)
}
