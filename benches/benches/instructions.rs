//! Counts evfab's own instructions for a send with callgrind: from taking a buffer, through one
//! poll, to the buffer's return to its pool. Two runs of different lengths cancel the set-up out.

use std::process::Command;

use evfab_api::prelude::*;
use evfab_benches::{message, null, open_channels};

const SENDS: usize = 100_000;

fn send(sends: usize, size: usize, channels: usize) {
    let transport = null();
    let (channels, pool) = (open_channels(&transport, channels), transport.pool(1, size).unwrap());
    let mut events = Vec::new();
    for channel in channels.iter().cycle().take(sends) {
        channel.send(message(&pool), 0).unwrap();
        transport.poll(&mut events);
        events.clear();
    }
}

fn count(numbers: [usize; 3]) -> usize {
    let mut callgrind = Command::new("valgrind");
    callgrind.args(["--tool=callgrind", "--callgrind-out-file=/dev/null"]);
    callgrind.arg(std::env::current_exe().unwrap()).args(numbers.map(|number| number.to_string()));
    let log = String::from_utf8(callgrind.output().expect("this needs valgrind").stderr).unwrap();
    log.lines().find_map(|line| line.split_once("Collected : ")?.1.parse().ok()).expect(&log)
}

fn main() {
    let numbers: Vec<usize> = std::env::args().filter_map(|word| word.parse().ok()).collect();
    if let [sends, size, channels] = numbers[..] {
        return send(sends, size, channels);
    }
    for (size, channels) in [(64, 1), (4096, 1), (4096, 500)] {
        let each = (count([2 * SENDS, size, channels]) - count([SENDS, size, channels])) / SENDS;
        println!("{each} instructions for a send of {size} bytes, with {channels} channels");
    }
}
