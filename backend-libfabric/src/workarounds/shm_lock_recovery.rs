//! Opens the spin locks of shm that a killed process held.
//!
//! Each endpoint's file has one, which its owner and every sender take. If the holder is killed, the
//! others spin inside libfabric for ever, so only another thread can help them. A lock that is never
//! seen open in the second after a peer's death was that peer's.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use super::Workaround;
use crate::connectionless::shm;
use crate::sync::lock;

pub(crate) static WORKAROUND: Workaround = Workaround {
    provider: "shm",
    without: "A peer that is killed in the middle of a send can stall this process for good",
    checked: &[(1, 15)..=(2, 6)],
};

const LOOK_EVERY: Duration = Duration::from_millis(200);
const SAMPLES: u32 = 1000;
const SAMPLE_EVERY: Duration = Duration::from_millis(1);

/// Where `struct smr_region` has the lock, by each release's source. 2.5 has none.
fn offset_in(version: (u32, u32)) -> Option<u64> {
    let offset = match version {
        (1, ..=20) => 24,
        (1, _) | (2, ..=4) => 56,
        (2, 6) => 64,
        _ => return None,
    };
    (WORKAROUND.is_on(version) && cfg!(target_pointer_width = "64")).then_some(offset)
}

struct Locks {
    offset: u64,
    /// The bytes of a lock that nobody holds, which differ between processors.
    when_open: [u8; 4],
    own: File,
    peers: Mutex<Vec<Arc<File>>>,
}

impl Locks {
    fn is_held(&self, file: &File) -> bool {
        let mut word = [0; 4];
        file.read_exact_at(&mut word, self.offset).is_ok() && word != self.when_open
    }

    fn open_if_abandoned(&self, file: &File) {
        for _ in 0..SAMPLES {
            if !self.is_held(file) {
                return;
            }
            std::thread::sleep(SAMPLE_EVERY);
        }
        let outcome = file.write_all_at(&self.when_open, self.offset);
        tracing::warn!(?outcome, "opening a lock of shm that a dead process held");
    }

    fn look(&self) {
        // Only one survivor at a time gets a dead peer's file, so no lock is opened twice.
        let dead: Vec<_> =
            lock(&self.peers).extract_if(.., |file| file.try_lock().is_ok()).collect();
        if dead.is_empty() {
            return;
        }
        for file in dead {
            self.open_if_abandoned(&file);
            let _ = file.unlock();
        }
        // A sweep passes over a file while we have it.
        shm::sweep();
        self.open_if_abandoned(&self.own);
    }
}

/// Watches over one endpoint until it is dropped.
pub(crate) struct LockRecovery {
    locks: Arc<Locks>,
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl LockRecovery {
    /// For an endpoint whose name no peer has yet. `None` if this version's lock is not known.
    pub(crate) fn start(name: &[u8], version: (u32, u32)) -> io::Result<Option<Self>> {
        let Some(offset) = offset_in(version) else { return Ok(None) };
        let (own, mut when_open) = (shm::open_to_write(name)?, [0; 4]);
        own.read_exact_at(&mut when_open, offset)?;
        let locks = Arc::new(Locks { offset, when_open, own, peers: Mutex::default() });
        let ((keep_going, stop), watched) = (mpsc::channel(), locks.clone());
        let thread = std::thread::Builder::new().name("evfab-shm".into()).spawn(move || {
            while stop.recv_timeout(LOOK_EVERY) == Err(RecvTimeoutError::Timeout) {
                watched.look();
            }
        })?;
        Ok(Some(Self { locks, thread: Some((keep_going, thread)) }))
    }

    pub(crate) fn watch(&self, peer: &[u8]) -> io::Result<Watched> {
        let file = Arc::new(shm::open_to_write(peer)?);
        lock(&self.locks.peers).push(file.clone());
        Ok(Watched { locks: self.locks.clone(), file })
    }
}

impl Drop for LockRecovery {
    fn drop(&mut self) {
        if let Some((keep_going, thread)) = self.thread.take() {
            drop(keep_going);
            let _ = thread.join();
        }
    }
}

/// A peer in the address vector.
pub(crate) struct Watched {
    locks: Arc<Locks>,
    file: Arc<File>,
}

impl Drop for Watched {
    fn drop(&mut self) {
        // It may have died with our lock, and the thread not have seen that yet.
        if !self.locks.is_held(&self.locks.own) {
            lock(&self.locks.peers).retain(|file| !Arc::ptr_eq(file, &self.file));
        }
    }
}
