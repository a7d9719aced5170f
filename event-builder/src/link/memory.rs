//! A link's registered buffers.

use std::task::Waker;

use evfab_api::{Access, Memory, MemoryRegion, Pool, Transport};

use super::LinkOptions;
use super::frame::HEADER;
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

/// The size of a buffer for the longest frame, in whole cache lines.
fn frame_size(options: &LinkOptions) -> usize {
    options.message_size.saturating_add(2 * HEADER - 1) / HEADER * HEADER
}

/// The bytes of the inbox, the headers and the batches.
fn sizes(options: &LinkOptions) -> [usize; 3] {
    [
        options.credits.saturating_add(SPARE_RECEIVES).saturating_mul(frame_size(options)),
        options.credits.saturating_add(SPARE_HEADERS).saturating_mul(HEADER),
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
        if links == 0 {
            return Ok(Vec::new());
        }
        let each = Self::bytes_needed(options);
        let memory = Memory::allocate(each.saturating_mul(links))?;
        let region = transport.register(memory, Access::LOCAL).map_err(|refused| refused.error)?;
        let [inbox, headers, batches] = sizes(options);
        let carve = |start: usize, len: usize, size| region.pool(start..start + len, size);
        let frame = frame_size(options);
        (0..links)
            .map(|link| link * each)
            .map(|start| {
                Ok(Self {
                    options: *options,
                    inbox: carve(start, inbox, frame)?,
                    headers: carve(start + inbox, headers, HEADER)?,
                    batches: (batches > 0)
                        .then(|| carve(start + inbox + headers, batches, frame))
                        .transpose()?,
                    waker: transport.waker(),
                })
            })
            .collect()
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
    let longest = limits.message_size.min(u32::MAX as usize).saturating_sub(HEADER);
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
