//! Writing, reading and replaying run files.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::Mutex;

use evfab_experiment::files::{Blocks, Recording, Replay, Writer};

use super::block::{Held, evfab_block};
use super::config::evfab_config;
use super::sink::evfab_sink;
use super::source::evfab_source;
use crate::boundary::{self, create, exclusive, give, given, need};
use crate::error::{EVFAB_DAMAGED, evfab_error, evfab_status};

/// Adds files to those that the folder has of this run, as after a restart, and does not refuse the run.
pub const EVFAB_FILES_RESUME: u64 = 1;

/// How to write run files.
#[repr(C)]
#[derive(Debug, Default)]
pub struct evfab_file_options {
    /// Set by EVFAB_INIT.
    pub struct_size: usize,
    /// The next file begins before one would pass this many bytes. Default 1 GiB.
    pub file_size: u64,
    /// Text to store in each file.
    pub notes: *const c_char,
    /// EVFAB_FILES_ flags.
    pub flags: u64,
}

/// A run file, or a folder of them, and how far it has been read.
#[derive(derive_more::Debug)]
#[debug("{:?}", self.recording)]
pub struct evfab_recording {
    recording: Recording,
    blocks: Mutex<Blocks>,
}

/// Makes the sink that writes the run files of `rank` to `folder`, for evfab_node_new or evfab_sink_free. Nothing
/// is ever overwritten. In a simulated program the simulation waits for the disk, so a seed gives the same run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_sink_files(
    config: Option<&evfab_config>,
    rank: usize,
    folder: *const c_char,
    options: *const evfab_file_options,
    out: Option<&mut MaybeUninit<*mut evfab_sink>>,
) -> evfab_status {
    create(out, || {
        // SAFETY: the header's terms.
        let (folder, options) =
            unsafe { (boundary::path(folder, "folder")?, boundary::read_struct(options)?) };
        // SAFETY: the header's terms.
        let notes = unsafe { boundary::optional_text(options.notes, "notes") }?;
        boundary::check_flags(options.flags, EVFAB_FILES_RESUME)?;
        let mut writer = Writer::new(folder, &need(config, "config")?.config, rank)?;
        writer = writer.notes(notes.unwrap_or_default()).resume(options.flags != 0);
        writer = given(options.file_size).into_iter().fold(writer, Writer::file_size);
        Ok(evfab_sink::in_real_time(writer, Writer::lockstep))
    })
}

/// Opens a run file or a folder of them, for evfab_recording_free. Unless `run_number` is NULL, the files of
/// other runs are left out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_recording_open(
    path: *const c_char,
    run_number: Option<&u64>,
    out: Option<&mut MaybeUninit<*mut evfab_recording>>,
) -> evfab_status {
    create(out, || {
        // SAFETY: the header's terms.
        let all = Recording::open(unsafe { boundary::path(path, "path") }?)?;
        let recording = run_number.into_iter().try_fold(all, |all, run| all.of_run(*run))?;
        Ok(evfab_recording { blocks: recording.blocks().into(), recording })
    })
}

/// Gives the next block by run and id, for evfab_block_free, or NULL after the last. EVFAB_DAMAGED says where
/// something is wrong; call it again for the blocks that follow.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_recording_next(
    recording: Option<&evfab_recording>,
    out: Option<&mut MaybeUninit<*mut evfab_block>>,
) -> evfab_status {
    boundary::write(out, || {
        let next = exclusive(&need(recording, "recording")?.blocks)?.next().transpose();
        let next = next.map_err(|damage| evfab_error::new(EVFAB_DAMAGED, damage))?;
        Ok(next.map(|block| give(evfab_block::new(Held::Stored(block)))).unwrap_or_default())
    })
}

/// Gives a copy of `config` with the recording's ids, sizes and checksums, for evfab_config_free. Its sources
/// must have the recorded ranks.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_recording_config(
    recording: Option<&evfab_recording>,
    config: Option<&evfab_config>,
    out: Option<&mut MaybeUninit<*mut evfab_config>>,
) -> evfab_status {
    create(out, || {
        let settings = need(recording, "recording")?.recording.settings()?;
        evfab_config::new(settings.apply_to(need(config, "config")?.config.clone()), None)
    })
}

/// Makes the source that supplies the recorded fragments of `rank` again, for evfab_node_new or
/// evfab_source_free. With `events_per_second` of 0 they come as fast as they are taken.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_source_replay(
    recording: Option<&evfab_recording>,
    rank: usize,
    events_per_second: u64,
    out: Option<&mut MaybeUninit<*mut evfab_source>>,
) -> evfab_status {
    create(out, || {
        let replay = need(recording, "recording")?.recording.replay(rank)?;
        let replay = given(events_per_second)
            .into_iter()
            .fold(replay, |it, rate| it.events_per_second(rate));
        Ok(evfab_source::in_real_time(replay, Replay::lockstep))
    })
}

/// Closes its files. Its blocks and sources stay usable.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_recording_free(recording: Option<Box<evfab_recording>>) {
    boundary::free(recording);
}
