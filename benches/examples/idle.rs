//! Prints the percentage of one core that a process uses while its transport sleeps with 500 open
//! channels, each of which has carried a message and waits for another.
//! It is an example since it needs the tests' helpers, which are a dev-dependency.
//!
//! usage: `idle PROVIDER SECONDS`

use std::error::Error;
use std::time::{Duration, Instant};

use evfab_api::prelude::*;
use evfab_libfabric::Options;
use evfab_test_support::Pair;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

const CHANNELS: usize = 500;
const SIZE: usize = 1024;

fn cpu_time() -> Result<Duration, Box<dyn Error>> {
    Ok(clock_gettime(ClockId::ProcessCPUTime).try_into()?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, provider, seconds] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: idle PROVIDER SECONDS".into());
    };
    let duration = Duration::try_from_secs_f64(seconds.parse()?)?;
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;

    let options = Options::new().provider(provider);
    let mut pair = Pair::new(options.open()?, options.open()?);
    let (acceptor, pool) = (pair.listen()?, pair.ends[1].pool(CHANNELS, SIZE)?);
    let mut links = Vec::new();
    while let Some(buffer) = pool.take() {
        let link = pair.link_through(&acceptor)?;
        pair.exchange(&link, SIZE)?;
        link[1].receive(buffer, 0)?;
        links.push(link);
    }
    // Lets the transport release the memory of the exchanges.
    pair.idle(duration / 20);

    let (mut events, start, used) = (Vec::new(), Instant::now(), cpu_time()?);
    if pair.ends[1].next_events(&mut events, Some(duration)) > 0 {
        return Err(format!("the transport was not idle: {events:?}").into());
    }
    println!("{}", 100.0 * (cpu_time()? - used).div_duration_f64(start.elapsed()));
    Ok(())
}
