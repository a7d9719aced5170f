//! A link's registered buffers.

use std::task::Waker;

use evfab_api::{Access, Memory, MemoryRegion, Pool, Transport};

use super::LinkOptions;
use super::frame::HEADER;
use super::records::RECORD_ROOM;
use crate::Error;

/// Receives kept posted beyond the credits, so that heartbeats get past a stalled receiver.
pub(super) const SPARE_RECEIVES: usize = 2;
/// Headers beyond the credits, for the frames that need none.
const SPARE_HEADERS: usize = 4;

/// The registered memory of one link, and its options. A new link to the same peer can reuse it.
#[derive(Clone, Debug)]
pub struct LinkMemory {
    pub(super) options: LinkOptions,
    pub(super) inbox: Pool,
    pub(super) headers: Pool,
    pub(super) batches: Option<Pool>,
    pub(super) waker: Waker,
}

/// The most bytes before a frame's payload.
fn header_size(options: &LinkOptions) -> usize {
    HEADER + if options.has_records { RECORD_ROOM } else { 0 }
}

/// The size of a buffer for the longest frame, in whole cache lines.
fn frame_size(options: &LinkOptions) -> usize {
    options.message_size.saturating_add(header_size(options) + HEADER - 1) / HEADER * HEADER
}

/// The bytes of the inbox, the headers and the batches.
fn sizes(options: &LinkOptions) -> [usize; 3] {
    let sends = options.sends.unwrap_or(options.credits);
    [
        options.credits.saturating_add(SPARE_RECEIVES).saturating_mul(frame_size(options)),
        sends.saturating_add(SPARE_HEADERS).saturating_mul(header_size(options)),
        options.batch_buffers.saturating_mul(frame_size(options)),
    ]
}

impl LinkMemory {
    /// Allocates and registers the memory for one link.
    pub fn new(transport: &impl Transport, options: &LinkOptions) -> Result<Self, Error> {
        Ok(Self::many(transport, options, 1)?.remove(0))
    }

    /// The memory for `links` links, in one registration.
    pub fn many(
        transport: &impl Transport,
        options: &LinkOptions,
        links: usize,
    ) -> Result<Vec<Self>, Error> {
        check_limits(transport, options, links)?;
        Self::for_each(transport, &vec![*options; links], |len| Ok(Memory::allocate(len)?))
    }

    /// The memory for links whose options differ, in one registration.
    pub(crate) fn for_each(
        transport: &impl Transport,
        links: &[LinkOptions],
        allocate: impl FnOnce(usize) -> Result<Memory, Error>,
    ) -> Result<Vec<Self>, Error> {
        if links.is_empty() {
            return Ok(Vec::new());
        }
        links.iter().try_for_each(|options| check_limits(transport, options, links.len()))?;
        let len = links.iter().map(Self::bytes_needed).fold(0, usize::saturating_add);
        let memory = allocate(len)?;
        let region = transport.register(memory, Access::LOCAL).map_err(|refused| refused.error)?;
        let mut end = 0;
        let mut carve = |len: usize, size| {
            end += len;
            region.pool(end - len..end, size)
        };
        let one = |options: &LinkOptions| {
            let [inbox, headers, batches] = sizes(options);
            Ok(Self {
                options: *options,
                inbox: carve(inbox, frame_size(options))?,
                headers: carve(headers, header_size(options))?,
                batches: (batches > 0).then(|| carve(batches, frame_size(options))).transpose()?,
                waker: transport.waker(),
            })
        };
        links.iter().map(one).collect()
    }

    /// Has `waker` used when a delivery is dropped, and not the transport's.
    pub(crate) fn waking(self, waker: Waker) -> Self {
        Self { waker, ..self }
    }

    /// The bytes that one link with these options takes.
    pub fn bytes_needed(options: &LinkOptions) -> usize {
        sizes(options).into_iter().fold(0, usize::saturating_add)
    }
}

fn check_limits(
    transport: &impl Transport,
    options: &LinkOptions,
    links: usize,
) -> Result<(), Error> {
    let limits = transport.info().limits;
    let LinkOptions { credits, message_size, .. } = *options;
    let most_credits = limits.receive_depth.saturating_sub(SPARE_RECEIVES);
    let longest = limits.message_size.min(u32::MAX as usize).saturating_sub(header_size(options));
    let receives = credits.saturating_add(SPARE_RECEIVES).saturating_mul(links);
    let problem = if !(1..=most_credits).contains(&credits) {
        format!(
            "{credits} credits: the transport's receive depth of {} allows 1 to {most_credits}",
            limits.receive_depth
        )
    } else if message_size > longest {
        format!("messages of {message_size} bytes: the transport carries at most {longest}")
    } else if receives > limits.in_flight / 2 {
        format!(
            "{links} links with {credits} credits need {receives} receives, and the transport \
             allows {}; lower the credits or raise TransportOptions::in_flight",
            limits.in_flight / 2
        )
    } else if options.liveness.is_zero() {
        "the liveness time must be above zero".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::Config(problem))
}
