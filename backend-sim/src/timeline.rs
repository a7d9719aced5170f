//! What happened when, in the Trace Event Format that Perfetto opens.

use std::io::{self, Write};

use evfab_api::Time;
use serde_json::json;

/// Bounds the memory of a long run. The earliest records are kept.
const MAX_RECORDS: usize = 1 << 20;

struct Record {
    host: usize,
    name: String,
    start: Time,
    end: Option<Time>,
}

#[derive(Default)]
pub(crate) struct Timeline {
    records: Vec<Record>,
    dropped: u64,
}

impl Timeline {
    /// Without an `end` it is an instant.
    pub(crate) fn add(&mut self, host: usize, name: String, start: Time, end: Option<Time>) {
        if self.records.len() < MAX_RECORDS {
            self.records.push(Record { host, name, start, end });
        } else {
            self.dropped += 1;
        }
    }

    /// Each node is a process. Spans are asynchronous, as they overlap freely.
    pub(crate) fn write(&self, hosts: &[&str], mut out: impl Write) -> io::Result<()> {
        let micros = |time: Time| time.as_nanos() as f64 / 1000.0;
        let names = hosts.iter().enumerate().map(|(host, name)| {
            json!({"ph": "M", "name": "process_name", "pid": host + 1, "args": {"name": name}})
        });
        let records = self.records.iter().enumerate().flat_map(|(id, record)| {
            let (pid, name) = (record.host + 1, &record.name);
            let event = |phase: &str, time| {
                json!({"ph": phase, "cat": "sim", "name": name, "id": id, "pid": pid, "tid": pid, "ts": micros(time)})
            };
            match record.end {
                Some(end) => vec![event("b", record.start), event("e", end)],
                None => vec![event("i", record.start)],
            }
        });
        let about = json!({"format": "evfab-timeline", "version": 1, "dropped": self.dropped});
        write!(out, r#"{{"displayTimeUnit":"ns","otherData":{about},"traceEvents":["#)?;
        for (index, event) in names.chain(records).enumerate() {
            write!(out, "{}\n{event}", if index == 0 { "" } else { "," })?;
        }
        writeln!(out, "\n]}}")?;
        out.flush()
    }
}
