//! The name service of MPICH's mpiexec, over the PMI-1 wire protocol. Unlike PMI's key-value store
//! it needs no barrier, which a rank that never starts would block.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::lines::Lines;

const MAX_LINE: u64 = 64 << 10;
const TIME_TO_ANSWER: Duration = Duration::from_secs(30);

pub(crate) struct Pmi {
    answers: Lines<UnixStream>,
    service: String,
}

#[allow(unsafe_code)]
fn inherited_socket(fd: i32) -> io::Result<UnixStream> {
    if !std::fs::metadata(format!("/proc/self/fd/{fd}"))?.file_type().is_socket() {
        return Err(io::Error::other("PMI_FD is no socket"));
    }
    // SAFETY: the descriptor is open, as was just seen. It was inherited, so nothing in this
    // process owns it or closes it while it is being duplicated.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?.into())
}

impl Pmi {
    pub(crate) fn open(fd: i32) -> io::Result<Self> {
        let stream = inherited_socket(fd)?;
        stream.set_read_timeout(Some(TIME_TO_ANSWER))?;
        let mut pmi = Self { answers: Lines::new(stream, MAX_LINE), service: String::new() };
        pmi.ask("init pmi_version=1 pmi_subversion=1", "rc")?;
        let job = pmi.ask("get_my_kvsname", "kvsname")?.unwrap_or_default();
        pmi.service = format!("evfab-{job}");
        Ok(pmi)
    }

    /// Returns one field of the answer.
    fn ask(&mut self, command: &str, field: &str) -> io::Result<Option<String>> {
        self.answers.source().write_all(format!("cmd={command}\n").as_bytes())?;
        let answer = self.answers.text().inspect_err(|_| {
            // Later questions, such as the last, then fail at once.
            let _ = self.answers.source().shutdown(Shutdown::Both);
        })?;
        let mut fields = answer.split_whitespace().filter_map(|pair| pair.split_once('='));
        Ok(fields.find(|(key, _)| *key == field).map(|(_, value)| value.into()))
    }

    /// Each rank publishes one value, which has no spaces and less than 900 bytes.
    pub(crate) fn publish(&mut self, rank: usize, value: &str) -> io::Result<()> {
        let command = format!("publish_name service={}-{rank} port={value}", self.service);
        match self.ask(&command, "rc")? {
            Some(code) if code != "0" => Err(io::Error::other("it refused to publish a name")),
            _ => Ok(()),
        }
    }

    pub(crate) fn look_up(&mut self, rank: usize) -> io::Result<Option<String>> {
        self.ask(&format!("lookup_name service={}-{rank}", self.service), "port")
    }
}

impl Drop for Pmi {
    /// Without this, mpiexec takes the end of the process for a crash.
    fn drop(&mut self) {
        let _ = self.ask("finalize", "cmd");
    }
}
