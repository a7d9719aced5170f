//! A bar on a terminal, and a line now and then under a launcher or in a log.

use std::time::Duration;

use evfab_cluster::stderr;
use indicatif::{ProgressBar, ProgressStyle};

use crate::log;

const LINE_EVERY: Duration = Duration::from_secs(10);

pub(super) struct Progress(ProgressBar);

impl Progress {
    pub(super) fn new() -> Self {
        let style = ProgressStyle::with_template("{prefix}: {pos}/{len} {wide_msg}");
        Self(
            log::progress_bar(None)
                .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar())),
        )
    }

    pub(super) fn begin(&self, title: &str, unit: &'static str, total: usize) {
        self.0.set_prefix(stderr::printable(title));
        self.0.set_message(unit);
        self.0.set_length(total as u64);
        self.0.reset();
    }

    pub(super) fn advance(&self) {
        let Self(bar) = self;
        bar.inc(1);
        if bar.is_hidden() && bar.elapsed() > LINE_EVERY {
            bar.reset_elapsed();
            let (done, total) = (bar.position(), bar.length().unwrap_or(0));
            stderr::note(format_args!("{}: {done} of {total} {}", bar.prefix(), bar.message()));
        }
    }

    pub(super) fn note(&self, text: &str) {
        self.0.suspend(|| stderr::note(text));
    }

    pub(super) fn clear(&self) {
        self.0.finish_and_clear();
    }
}
