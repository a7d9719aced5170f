//! Consumers and producers: other processes of the same user on a node's host.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::Mutex;
use std::time::Duration;

use evfab_experiment::consumers::{Monitor, Next, Publisher, Worker};
use evfab_experiment::producers::{Producer, RingSource};

use super::block::{Held, evfab_block};
use super::config::evfab_config;
use super::sink::evfab_sink;
use super::source::evfab_source;
use crate::boundary::{self, create, duration, exclusive, give, guard, need, value};
use crate::error::{
    EVFAB_TIMED_OUT, EVFAB_UNSUPPORTED, Result, evfab_error, evfab_status, invalid,
};
use crate::sim::program::Program;
use crate::transport::evfab_transport;

/// For a consumer: it gets copies of some blocks, and the run never waits for it. For a publishing sink: it
/// serves only such consumers, and drops each block.
pub const EVFAB_MONITOR: u64 = 1;

/// How long a simulated builder waits for its workers, in real time.
const LOCKSTEP_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug)]
enum Consumer {
    Worker(Worker),
    Monitor(Monitor),
}

/// Takes blocks from all builders of this host that publish one name.
#[derive(Debug)]
pub struct evfab_consumer(Mutex<Consumer>);

/// Writes fragments into the ring of a source on this host.
#[derive(Debug)]
pub struct evfab_producer(Mutex<Producer>);

/// These wait in real time, which would stop the whole simulation.
fn check_not_simulated() -> Result<()> {
    let refusal = || {
        evfab_error::new(
            EVFAB_UNSUPPORTED,
            "a simulated program cannot be a consumer or use producers",
        )
        .advise("Run a consumer on a thread of its own, and replay run files in place of producers")
    };
    Program::current().map_or(Ok(()), |_| Err(refusal()))
}

/// Makes the sink that hands each block of `rank` to one consumer of `name`, without a copy. It is for
/// evfab_node_new or evfab_sink_free. In a simulated program, the simulation waits up to a minute for each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_sink_publish(
    config: Option<&evfab_config>,
    rank: usize,
    name: *const c_char,
    flags: u64,
    out: Option<&mut MaybeUninit<*mut evfab_sink>>,
) -> evfab_status {
    create(out, || {
        boundary::check_flags(flags, EVFAB_MONITOR)?;
        // SAFETY: the header's terms.
        let name = unsafe { boundary::text(name, "name") }?;
        let publisher = Publisher::new(name, &need(config, "config")?.config, rank)?;
        Ok(match flags {
            EVFAB_MONITOR => evfab_sink::new(publisher.samples_only()),
            _ => evfab_sink::in_real_time(publisher, |it| it.lockstep(LOCKSTEP_PATIENCE)),
        })
    })
}

/// Waits up to `timeout_ns` for the first builder that publishes `name`, and gives a consumer for
/// evfab_consumer_free. Without flags it is a worker: each block goes to one of those, in the builder's memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_consumer_connect(
    name: *const c_char,
    flags: u64,
    timeout_ns: u64,
    out: Option<&mut MaybeUninit<*mut evfab_consumer>>,
) -> evfab_status {
    create(out, || {
        boundary::check_flags(flags, EVFAB_MONITOR).and(check_not_simulated())?;
        // SAFETY: the header's terms.
        let name = unsafe { boundary::text(name, "name") }?;
        Ok(evfab_consumer(Mutex::new(match flags {
            EVFAB_MONITOR => Consumer::Monitor(Monitor::connect(name, duration(timeout_ns))?),
            _ => Consumer::Worker(Worker::connect(name, duration(timeout_ns))?),
        })))
    })
}

fn held<B>(next: Next<B>, hold: fn(B) -> Held) -> Result<*mut evfab_block> {
    match next {
        Next::Block(block) => Ok(give(evfab_block::new(hold(block)))),
        Next::End => Ok(std::ptr::null_mut()),
        _ => Err(evfab_error::new(EVFAB_TIMED_OUT, "no block came in time")),
    }
}

/// Gives the next block, for evfab_block_free, or NULL once every builder has gone. After EVFAB_TIMED_OUT, and
/// after an error of one builder such as EVFAB_NODE_DIED, you can go on. Blocks that a worker holds when its
/// process ends count as lost.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_consumer_next(
    consumer: Option<&evfab_consumer>,
    timeout_ns: u64,
    out: Option<&mut MaybeUninit<*mut evfab_block>>,
) -> evfab_status {
    boundary::write(out, || match &mut *exclusive(&need(consumer, "consumer")?.0)? {
        Consumer::Worker(worker) => held(worker.next_within(duration(timeout_ns))?, Held::Taken),
        Consumer::Monitor(monitor) => {
            held(monitor.next_within(duration(timeout_ns))?, Held::Stored)
        }
    })
}

/// Leaves. Blocks that you hold stay readable.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_consumer_free(consumer: Option<Box<evfab_consumer>>) {
    boundary::free(consumer);
}

/// Makes the source of `rank` that sends what a producer of `name` writes, for evfab_node_new on the same
/// transport or for evfab_source_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_source_producers(
    transport: Option<&evfab_transport>,
    config: Option<&evfab_config>,
    rank: usize,
    name: *const c_char,
    out: Option<&mut MaybeUninit<*mut evfab_source>>,
) -> evfab_status {
    create(out, || {
        check_not_simulated()?;
        let (transport, config) = (evfab_transport::here(transport)?, need(config, "config")?);
        // SAFETY: the header's terms.
        let name = unsafe { boundary::text(name, "name") }?;
        Ok(evfab_source::new(RingSource::new(name, &transport.erased, &config.config, rank)?))
    })
}

/// Waits up to `timeout_ns` for the source of `rank` that takes producers of `name`, and for its run. It gives a
/// producer for evfab_producer_finish or evfab_producer_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_producer_connect(
    name: *const c_char,
    rank: usize,
    timeout_ns: u64,
    out: Option<&mut MaybeUninit<*mut evfab_producer>>,
) -> evfab_status {
    create(out, || {
        check_not_simulated()?;
        // SAFETY: the header's terms.
        let name = unsafe { boundary::text(name, "name") }?;
        Ok(evfab_producer(Producer::connect(name, rank, duration(timeout_ns))?.into()))
    })
}

/// The lowest id that it can still push.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_producer_next_id(producer: Option<&evfab_producer>) -> u64 {
    value(|| Ok(exclusive(&need(producer, "producer")?.0)?.next_id()))
}

/// Copies the payload of `id` into the ring. Ids must ascend. While the ring is full it waits, and after
/// `timeout_ns` it gives EVFAB_TIMED_OUT with nothing written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn evfab_producer_push(
    producer: Option<&evfab_producer>,
    id: u64,
    payload: *const c_void,
    len: usize,
    timeout_ns: u64,
) -> evfab_status {
    guard(|| {
        // SAFETY: the header's terms.
        let payload = unsafe { boundary::array(payload.cast(), len, "payload") }?;
        let is_written = exclusive(&need(producer, "producer")?.0)?.push_within(
            id,
            payload,
            duration(timeout_ns),
        )?;
        is_written
            .then_some(())
            .ok_or_else(|| evfab_error::new(EVFAB_TIMED_OUT, "the ring stayed full"))
    })
}

/// Says that it has no fragment below `id`.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_producer_skip_to(
    producer: Option<&evfab_producer>,
    id: u64,
) -> evfab_status {
    guard(|| Ok(exclusive(&need(producer, "producer")?.0)?.skip_to(id)?))
}

/// Ends the source's data, and waits until the source has taken all of it. It frees the producer, also if it fails.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_producer_finish(producer: Option<Box<evfab_producer>>) -> evfab_status {
    guard(|| Ok(need(producer, "producer")?.0.into_inner().map_err(invalid)?.finish()?))
}

/// Leaves without finishing, so that another producer can follow. What it has pushed is still sent.
#[unsafe(no_mangle)]
pub extern "C" fn evfab_producer_free(producer: Option<Box<evfab_producer>>) {
    boundary::free(producer);
}
