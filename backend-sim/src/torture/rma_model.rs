//! What the contract says of RMA. A window is a region with remote rights, cut into slots that
//! are each used once, so that every byte has one right value.

use std::collections::BTreeMap;

use evfab_api::{Error, RemoteHandle, SharedMemory};

use super::model::{Life, Model, require};
use super::pattern;

pub(super) const SLOT: usize = 2048;
pub(super) const SLOTS: usize = 8;

pub(super) struct Window {
    pub(super) life: Life,
    memory: SharedMemory,
    pub(super) handle: RemoteHandle,
    pub(super) slots_used: usize,
    pub(super) retiring: bool,
    /// Its bytes when `Deregistered` came.
    last_bytes: Option<Vec<u8>>,
}

/// A read or a write of the start of a slot.
#[derive(Clone, Copy)]
pub(super) struct Rma {
    pub(super) window: usize,
    pub(super) slot: usize,
    pub(super) len: usize,
    pub(super) is_write: bool,
    /// Its key, range or right is wrong.
    pub(super) is_bad: bool,
}

struct Notice {
    rma: Rma,
    is_due: bool,
    came: bool,
}

#[derive(Default)]
pub(super) struct Windows {
    pub(super) all: Vec<Window>,
    /// By value, which is the write's token.
    notices: BTreeMap<u32, Notice>,
    /// Operations that must leave their slot as it was.
    harmless: Vec<Rma>,
}

impl Rma {
    /// Names the bytes that a write brings.
    pub(super) fn tag(&self) -> u64 {
        !((self.window * SLOTS + self.slot) as u64)
    }
}

fn first_bytes(window: usize, slot: usize, len: usize) -> Vec<u8> {
    pattern::of(1 << 62 | (window * SLOTS + slot) as u64, len)
}

impl Window {
    fn bytes(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read_at(offset, &mut bytes).expect("the range is in the window");
        bytes
    }
}

impl Windows {
    pub(super) fn add(&mut self, life: Life, memory: SharedMemory, handle: RemoteHandle) -> usize {
        self.all.push(Window {
            life,
            memory,
            handle,
            slots_used: 0,
            retiring: false,
            last_bytes: None,
        });
        self.all.len() - 1
    }

    /// Takes the next slot of a window, and gives it its first bytes.
    pub(super) fn take_slot(
        &mut self,
        index: usize,
        len: usize,
        is_write: bool,
        is_bad: bool,
    ) -> Rma {
        let window = &mut self.all[index];
        let slot = window.slots_used;
        window.slots_used += 1;
        let is_gone = window.last_bytes.is_some();
        let rma = Rma { window: index, slot, len, is_write, is_bad: is_bad || is_gone };
        let first = first_bytes(index, slot, len);
        window.memory.write_at(slot * SLOT, &first).expect("the slot is in the window");
        if let Some(last) = &mut window.last_bytes {
            last[slot * SLOT..][..len].copy_from_slice(&first);
        }
        self.harmless.extend((rma.is_bad || !is_write).then_some(rma));
        rma
    }

    pub(super) fn expect_notice(&mut self, value: u32, rma: Rma) {
        self.notices.insert(value, Notice { rma, is_due: false, came: false });
    }

    fn holds(&self, rma: Rma, bytes: &[u8]) -> bool {
        self.all[rma.window].bytes(rma.slot * SLOT, rma.len) == bytes
    }

    pub(super) fn notified(&mut self, life: Life, value: u32) {
        let notice = self.notices.get_mut(&value).filter(|n| self.all[n.rma.window].life == life);
        require!(
            10,
            notice.is_some(),
            "node{} got notification {value}, which is not its",
            life.node
        );
        let Some(Notice { rma, came, .. }) = notice else { return };
        require!(10, !std::mem::replace(came, true), "notification {value} came twice");
        let rma = *rma;
        let has_data = self.holds(rma, &pattern::of(rma.tag(), rma.len));
        require!(10, has_data, "notification {value} came before its data");
    }

    pub(super) fn deregistered(&mut self, index: usize) {
        let window = &mut self.all[index];
        let is_expected = window.retiring && window.last_bytes.is_none();
        require!(11, is_expected, "window {index} had a Deregistered that was not asked for");
        window.last_bytes = Some(window.bytes(0, SLOTS * SLOT));
    }
}

impl Model {
    /// Operations that are under way may now be refused, which ends their channels.
    pub(super) fn retire_window(&mut self, window: usize) {
        self.windows.all[window].retiring = true;
        for end in &mut self.ends {
            end.poisoned |=
                end.posted.values().any(|op| op.rma.is_some_and(|rma| rma.window == window));
        }
    }

    /// `bytes` are what the initiator's buffer holds now.
    pub(super) fn rma_ended(
        &mut self,
        end: usize,
        token: u64,
        rma: Rma,
        bytes: &[u8],
        result: Result<(), Error>,
    ) {
        if result.is_err() {
            return;
        }
        require!(9, !rma.is_bad, "{} succeeded with a bad key, range or right", self.name(end));
        if rma.is_write {
            let has_landed = self.windows.holds(rma, &pattern::of(rma.tag(), rma.len));
            require!(9, has_landed, "{} wrote, but the data is not there", self.name(end));
            self.windows.notices.entry(token as u32).and_modify(|notice| notice.is_due = true);
        } else {
            let is_right = bytes == first_bytes(rma.window, rma.slot, rma.len);
            require!(9, is_right, "{} read the wrong bytes", self.name(end));
        }
    }

    pub(super) fn audit_windows(&self) {
        let windows = &self.windows;
        for (index, window) in windows.all.iter().enumerate() {
            match &window.last_bytes {
                Some(last) => {
                    let is_untouched = *last == window.bytes(0, SLOTS * SLOT);
                    require!(11, is_untouched, "window {index} changed after Deregistered");
                }
                None => {
                    let is_overdue = window.retiring && self.is_alive(window.life);
                    require!(11, !is_overdue, "window {index} has had no Deregistered");
                }
            }
        }
        for &rma in &windows.harmless {
            let is_untouched = windows.holds(rma, &first_bytes(rma.window, rma.slot, rma.len));
            require!(9, is_untouched, "a refused write or a read changed window {}", rma.window);
        }
        for (value, Notice { rma, is_due, came }) in &windows.notices {
            let is_lost = *is_due && !came && self.is_alive(windows.all[rma.window].life);
            require!(
                10,
                !is_lost,
                "the write with notification {value} succeeded, but it never came"
            );
        }
    }
}
