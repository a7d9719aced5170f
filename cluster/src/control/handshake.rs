//! How a rank gets in. Both ends prove that they have the run's token, without sending it.
//!
//! Later versions must keep these messages readable, so that each can name the other in a refusal.

use std::io::{self, Read};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use hmac_sha256::HMAC;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::lines::{self, Lines};
use crate::tasks::Program;

const PROTOCOL: u32 = 2;
const MAX_LINE: u64 = 4096;
pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

type Nonce = [u8; 16];

#[derive(Clone)]
pub(crate) struct Token(pub(crate) String);

impl Token {
    pub(crate) fn random() -> io::Result<Self> {
        Ok(Self(format!("{:032x}", u128::from_le_bytes(nonce()?))))
    }

    /// `speaker` keeps one end's proof from serving as the other's.
    fn proof(&self, speaker: &str, nonces: [Nonce; 2]) -> HMAC {
        let mut proof = HMAC::new(&self.0);
        proof.update(speaker);
        proof.update(nonces.as_flattened());
        proof
    }
}

fn nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(nonce)
}

/// What a process says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) version: String,
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    pub(crate) host: String,
    pub(crate) command: String,
    /// Those that were asked for by name.
    pub(crate) backends: Vec<String>,
}

impl Identity {
    pub(crate) fn version_of(program: &dyn Program) -> String {
        format!("{} (protocol {PROTOCOL})", program.version())
    }

    /// Why `other` cannot take part in the run that this one leads.
    pub(crate) fn objection_to(&self, other: &Self) -> Option<String> {
        let named = |identity: &Self| match &identity.backends[..] {
            [] => "no --backend".into(),
            names => format!("--backend {}", names.join(" and ")),
        };
        let (theirs, ours) = if other.version != self.version {
            (format!("is evfab {}", other.version), format!("is {}", self.version))
        } else if other.command != self.command {
            (format!("runs `{}`", other.command), format!("runs `{}`", self.command))
        } else if other.ranks != self.ranks {
            (format!("expects {} ranks", other.ranks), format!("expects {}", self.ranks))
        } else if !other.backends.is_empty() && other.backends != self.backends {
            (format!("has {}", named(other)), format!("has {}", named(self)))
        } else {
            return None;
        };
        Some(format!("it {theirs}, and rank 0 {ours}"))
    }
}

/// What rank 0 tells a rank that it lets in.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub(crate) host: String,
    pub(crate) rank_timeout: Duration,
}

#[derive(Serialize, Deserialize)]
struct Challenge {
    evfab_control: u32,
    nonce: Nonce,
}

#[derive(Serialize, Deserialize)]
struct Hello {
    nonce: Nonce,
    proof: [u8; 32],
    identity: Identity,
}

#[derive(Serialize, Deserialize)]
enum Answer {
    WrongToken,
    Verdict { proof: [u8; 32], verdict: Result<Welcome, String> },
}

/// A stream that has [`HANDSHAKE_TIMEOUT`] for all its reads, so that a trickle of bytes holds nobody.
struct Limited<'a>(&'a TcpStream, Instant);

impl Read for Limited<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let Self(stream, began) = self;
        let left = HANDSHAKE_TIMEOUT.checked_sub(began.elapsed()).filter(|left| !left.is_zero());
        stream.set_read_timeout(Some(left.ok_or(io::ErrorKind::WouldBlock)?))?;
        stream.read(bytes)
    }
}

fn read_line<M: DeserializeOwned>(stream: &TcpStream) -> io::Result<M> {
    Ok(Lines::unbuffered(Limited(stream, Instant::now()), MAX_LINE).message()?)
}

/// A process that has shown the token, and waits for rank 0's verdict.
pub(crate) struct Applicant {
    pub(crate) identity: Identity,
    stream: TcpStream,
    proof: [u8; 32],
}

impl Applicant {
    pub(crate) fn examine(stream: TcpStream, token: &Token) -> io::Result<Self> {
        let ours = nonce()?;
        lines::write(&stream, &Challenge { evfab_control: PROTOCOL, nonce: ours })?;
        let Hello { nonce, proof, identity } = read_line(&stream)?;
        if !token.proof("rank", [ours, nonce]).finalize_verify(&proof) {
            lines::write(&stream, &Answer::WrongToken)?;
            return Err(io::Error::other("it has another token"));
        }
        Ok(Self { identity, stream, proof: token.proof("leader", [ours, nonce]).finalize() })
    }

    pub(crate) fn answer(self, verdict: Result<Welcome, String>) -> io::Result<TcpStream> {
        lines::write(&self.stream, &Answer::Verdict { proof: self.proof, verdict })?;
        Ok(self.stream)
    }
}

/// The inner error is a refusal, which trying again will not change.
pub(crate) fn apply(
    stream: &TcpStream,
    token: &Token,
    identity: &Identity,
) -> io::Result<Result<Welcome, String>> {
    let nonces = [read_line::<Challenge>(stream)?.nonce, nonce()?];
    let proof = token.proof("rank", nonces).finalize();
    lines::write(stream, &Hello { nonce: nonces[1], proof, identity: identity.clone() })?;
    Ok(match read_line(stream)? {
        Answer::Verdict { proof, verdict }
            if token.proof("leader", nonces).finalize_verify(&proof) =>
        {
            verdict
        }
        _ => Err("the tokens differ; it may be another run's rank 0".into()),
    })
}
