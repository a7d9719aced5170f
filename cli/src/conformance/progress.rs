//! A bar on a terminal, and a line now and then under a launcher or in a log.

use std::fmt::Display;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::{log, output};

const LINE_EVERY: Duration = Duration::from_secs(10);

pub(super) struct Progress {
    bar: ProgressBar,
    unit: &'static str,
    last_line: Mutex<Instant>,
}

impl Progress {
    pub(super) fn new(title: &str, unit: &'static str, total: usize) -> Self {
        let style = ProgressStyle::with_template(&format!(
            "{{prefix}}: {{pos}}/{{len}} {unit} {{wide_msg}}"
        ))
        .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = log::progress_bar(Some(total as u64))
            .with_style(style)
            .with_prefix(output::printable(title));
        Self { bar, unit, last_line: Mutex::new(Instant::now()) }
    }

    pub(super) fn begin(&self, what: &'static str) {
        self.bar.set_message(what);
    }

    pub(super) fn advance(&self) {
        let Self { bar, unit, last_line } = self;
        bar.inc(1);
        if bar.is_hidden()
            && let Ok(mut last_line) = last_line.lock()
            && last_line.elapsed() > LINE_EVERY
        {
            *last_line = Instant::now();
            let total = bar.length().unwrap_or(0);
            output::note(format_args!("{}: {} of {total} {unit}", bar.prefix(), bar.position()));
        }
    }

    pub(super) fn note(&self, text: impl Display) {
        self.bar.suspend(|| output::note(text));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
