//! The bytes of the messages.

use evfab_api::prelude::*;
use evfab_api::{Buffer, Pool};
use evfab_cluster::Failure;

/// A prime, so that a part that lands in the wrong place shows.
const PERIOD: usize = 251;

/// The bytes that repeat in message `number`.
fn period(number: u64) -> [u8; PERIOD] {
    std::array::from_fn(|place| ((place as u64 + number % PERIOD as u64 * 7) % PERIOD as u64) as u8)
}

pub(super) fn fill(buffer: &mut Buffer, size: usize, number: u64) {
    let period = period(number);
    buffer.set_len(size);
    buffer.chunks_mut(PERIOD).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
}

pub(super) fn check(message: &[u8], size: usize, number: u64) -> Result<(), Failure> {
    let period = period(number);
    if message.len() == size && message.chunks(PERIOD).all(|chunk| period.starts_with(chunk)) {
        return Ok(());
    }
    let expected = period.iter().cycle().take(size);
    let (len, at) =
        (message.len(), expected.zip(message).take_while(|(sent, got)| sent == got).count());
    Err(Failure::Run(format!("what arrived has {len} bytes, and differs from byte {at}")))
}

pub(super) fn take(pool: &Pool) -> Result<Buffer, Failure> {
    pool.take().ok_or(Failure::run("a new pool is empty"))
}

pub(super) fn take_all(pool: &Pool) -> impl Iterator<Item = Buffer> + use<> {
    std::iter::from_fn(|| pool.take()).collect::<Vec<_>>().into_iter()
}

/// Enough buffers to keep the wire busy, and few enough to stay in the cache.
pub(super) fn window(transport: &impl Transport, size: usize) -> Result<Pool, Failure> {
    let pool = transport.pool(((2 << 20) / size).clamp(2, 64), size)?;
    // Pages that were never written are all one page of zeros, which would flatter the cache.
    take_all(&pool).for_each(|mut buffer| fill(&mut buffer, size, 0));
    Ok(pool)
}
