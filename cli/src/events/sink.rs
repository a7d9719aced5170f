//! The command's sinks: run files, consumers, and one that only keeps a rate and a journal.

use std::fs::File;
use std::io::Write;
use std::task::Waker;
use std::time::Duration;

use evfab_api::Time;
use evfab_cluster::Failure;
use evfab_event_builder::{Block, Integrity, Sink, Tee};
use evfab_experiment::consumers::Publisher;
use evfab_experiment::files::Writer;

use super::settings::{Pace, Settings};
use crate::{failure, files};

/// A sink that its node wakes this much too late makes up for it.
const LONGEST_DELAY: Duration = Duration::from_millis(5);

pub(super) fn new(settings: &Settings, rank: usize, pace: Pace) -> Result<Box<dyn Sink>, Failure> {
    let (run, mut sink) = (&settings.run, Box::new(Discard::new(settings, rank)?) as Box<dyn Sink>);
    if let Some(folder) = run.output(rank) {
        let writer =
            Writer::new(folder, &settings.without_addresses(), rank).map_err(failure::usage)?;
        let writer =
            run.file_size.into_iter().fold(writer, |writer, size| writer.file_size(size as u64));
        let writer = run.notes.iter().fold(writer, Writer::notes).resume(settings.resumes);
        sink =
            Box::new(Tee(sink, if pace == Pace::Simulated { writer.lockstep() } else { writer }));
    }
    if let Some(name) = run.publish.as_ref().filter(|_| run.role(rank).is_builder()) {
        let mut publisher =
            Publisher::new(name, &settings.without_addresses(), rank).map_err(failure::usage)?;
        if run.samples_only == Some(true) {
            publisher = publisher.samples_only();
        }
        if pace == Pace::Simulated {
            publisher = publisher.lockstep(settings.sink_timeout());
        }
        sink = Box::new(Tee(sink, publisher));
    }
    Ok(sink)
}

struct Discard {
    journal: Option<File>,
    events_per_second: Option<u64>,
    busy_until: Option<Time>,
}

impl Discard {
    fn new(settings: &Settings, rank: usize) -> Result<Self, Failure> {
        let open = |(folder, path): (&std::path::PathBuf, std::path::PathBuf)| {
            std::fs::create_dir_all(folder)
                .and_then(|()| File::options().create(true).append(true).open(&path))
                .and_then(|mut file| file.write_all(b"# evfab journal 1\n").map(|()| file))
                .map_err(|error| files::cannot_write(&path, error))
        };
        Ok(Self {
            journal: settings
                .journal
                .as_ref()
                .zip(settings.journal_of(rank))
                .map(open)
                .transpose()?,
            events_per_second: settings.sink_rate(rank),
            busy_until: None,
        })
    }
}

/// The first id, the id after the last, how many events are whole, and the sources that the first lacks.
fn journal_line(block: &Block) -> String {
    let whole = block.events().filter(|event| event.integrity() == Integrity::Whole).count();
    let missing = block.events().take(1).flat_map(|event| event.missing());
    let missing: String = missing.map(|source| format!(" {source}")).collect();
    format!("{} {} {whole}{missing}\n", block.ids().start, block.ids().end)
}

impl Sink for Discard {
    fn take(&mut self, block: Block) {
        if let Some((rate, busy_until)) = self.events_per_second.zip(self.busy_until.as_mut()) {
            *busy_until =
                *busy_until + Duration::from_secs_f64(block.event_count() as f64 / rate as f64);
        }
        if let Some(journal) = &mut self.journal
            && let Err(error) = journal.write_all(journal_line(&block).as_bytes())
        {
            block.fail(format!("cannot write the journal: {error}"));
        }
    }

    fn ready_at(&mut self, now: Time, _: &Waker) -> Time {
        match self.events_per_second {
            None => now,
            Some(0) => Time::NEVER,
            Some(_) => {
                let ready_at = self.busy_until.filter(|until| now <= *until + LONGEST_DELAY);
                *self.busy_until.insert(ready_at.unwrap_or(now))
            }
        }
    }
}
