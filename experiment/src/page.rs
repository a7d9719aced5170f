//! Memory that two processes both write.

use std::os::fd::{AsFd, OwnedFd};

use evfab_api::SharedMemory;
use rustix::fs::{self, MemfdFlags, SealFlags};

use crate::Error;

/// Its words are at offsets that the protocol fixes, and that its length was chosen for.
#[derive(Clone, Debug)]
pub(crate) struct Page(pub(crate) SharedMemory);

const FITS: &str = "the page has room for every word of its protocol";

impl Page {
    pub(crate) fn create(len: usize) -> Result<(Self, OwnedFd), Error> {
        let create = || {
            let file = fs::memfd_create("evfab", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&file, len as u64)?;
            fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            Ok::<_, rustix::io::Errno>(file)
        };
        let file = create().map_err(|errno| Error::system(format!("share {len} bytes"), errno))?;
        Ok((Self::open(&file, len)?, file))
    }

    pub(crate) fn open(file: &OwnedFd, len: usize) -> Result<Self, Error> {
        check_sealed(file)?;
        Ok(Self(SharedMemory::map(file, 0, len)?))
    }

    pub(crate) fn get(&self, offset: usize) -> u64 {
        self.0.load_u64(offset).expect(FITS)
    }

    pub(crate) fn set(&self, offset: usize, value: u64) {
        self.0.store_u64(offset, value).expect(FITS);
    }

    pub(crate) fn replace(&self, offset: usize, current: u64, new: u64) -> bool {
        self.0.compare_exchange_u64(offset, current, new).expect(FITS)
    }

    /// Clears a flag with which the other process asked to be woken, and returns whether it was set.
    pub(crate) fn take_flag(&self, offset: usize) -> bool {
        // Either that process sees what was stored before this, or this sees its flag.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        self.get(offset) == 1 && self.replace(offset, 1, 0)
    }

    /// Asks to be woken. Look once more for what is awaited, and then sleep.
    pub(crate) fn set_flag(&self, offset: usize) {
        self.set(offset, 1);
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    }
}

/// A mapping of a file that shrinks would kill this process.
pub(crate) fn check_sealed(file: impl AsFd) -> Result<(), Error> {
    match fs::fcntl_get_seals(file) {
        Ok(seals) if seals.contains(SealFlags::SHRINK) => Ok(()),
        _ => Err(Error::Peer("the node sent memory whose size is not sealed".into())),
    }
}
