//! The event builder, its files and its other processes.

pub mod block;
pub mod config;
pub mod files;
pub mod node;
pub mod processes;
pub mod ring;
pub mod sink;
pub mod source;

use std::ffi::c_void;

use evfab_event_builder::BoxError;

use crate::error::{evfab_error, evfab_status};

/// The callbacks that sources and sinks have in common.
struct Callbacks {
    user: *mut c_void,
    start_run: Option<unsafe extern "C-unwind" fn(*mut c_void, u64) -> evfab_status>,
    end_run: Option<unsafe extern "C-unwind" fn(*mut c_void) -> evfab_status>,
    destroy: Option<unsafe extern "C-unwind" fn(*mut c_void)>,
}

impl Callbacks {
    fn start_run(&self, run_number: u64) -> Result<(), BoxError> {
        // SAFETY: the header's terms.
        let status = self.start_run.map(|call| unsafe { call(self.user, run_number) });
        Ok(status.map_or(Ok(()), evfab_error::of_callback)?)
    }

    fn end_run(&self) -> Result<(), BoxError> {
        // SAFETY: the header's terms.
        let status = self.end_run.map(|call| unsafe { call(self.user) });
        Ok(status.map_or(Ok(()), evfab_error::of_callback)?)
    }
}

impl Drop for Callbacks {
    fn drop(&mut self) {
        // SAFETY: the header's terms.
        self.destroy.into_iter().for_each(|destroy| unsafe { destroy(self.user) });
    }
}
