//! Lines 9, 10, 11 and 16: RMA, its notifications, deregistration, and a transport without RMA.

use std::rc::Rc;

use super::messages::{edge_lengths, largest};
use super::*;

const SIZE: usize = 4 * KIB;
/// tcp hangs up without a word on a bad access.
const DENIED: &[ErrorKind] = &[ErrorKind::RemoteAccess, ErrorKind::PeerClosed];

fn rma_case(
    line: u8,
    initiator: impl AsyncFn(&mut Side) -> Verdict + Copy + Send + Sync + 'static,
    target: impl AsyncFn(&mut Side) -> Verdict + Copy + Send + Sync + 'static,
) -> Case {
    Case::new(line, initiator, target).needing(Capabilities::RMA)
}

fn one_part(side: &Side, seed: u64, len: usize) -> Verdict<Parts> {
    Ok(message(&side.pool(1, len.max(1))?, seed, len)?.into())
}

async fn notification(side: &mut Side) -> Verdict<u32> {
    let event =
        side.event("a notification", |event| matches!(event.kind, EventKind::Notified(_))).await?;
    ensure_eq!(event.source, HandleId::TRANSPORT, "the source of a notification");
    let EventKind::Notified(value) = event.kind else { fail!("expected a notification") };
    Ok(value)
}

async fn deregistered(side: &mut Side, context: u64) -> Verdict<Option<Memory>> {
    let event = side
        .event("Deregistered", |event| matches!(event.kind, EventKind::Deregistered(_)))
        .await?;
    ensure_eq!(event.context, context, "the context of Deregistered");
    let EventKind::Deregistered(memory) = event.kind else { fail!("expected Deregistered") };
    Ok(memory)
}

pub(super) fn a_write_lands_at_its_offset_and_nowhere_else() -> Case {
    rma_case(
        9,
        async |side| {
            let (channel, handle) = (side.channel().await?, side.hear_handle().await?);
            channel.write(one_part(side, 1, 300)?, &handle, 100, None, 8)?;
            let done = side.written(&channel).await?;
            ensure_eq!((done.token, done.result), (8, Ok(())), "the write's completion");
            ensure_eq!(channel.counters().bytes_written, 300, "the bytes counted");
            side.meet().await
        },
        async |side| {
            side.channel().await?;
            let (memory, _region) = side.expose(vec![0; SIZE + 3], Access::REMOTE_WRITE)?;
            side.meet().await?;
            let expected = [vec![0; 100], pattern(1, 300), vec![0; SIZE - 397]].concat();
            check_bytes(&contents(&memory, 0..SIZE + 3)?, &expected, "the target")?;
            side.expect_silence().await
        },
    )
}

pub(super) fn writes_and_reads_of_every_size_are_intact() -> Case {
    rma_case(
        9,
        async |side| {
            let (channel, handle) = (side.channel().await?, side.hear_handle().await?);
            for (number, len) in (0..).zip(edge_lengths(side)) {
                channel.write(one_part(side, number, len)?, &handle, 1, None, 0)?;
                side.written(&channel).await?.result?;
                channel.read(one_part(side, 999, len)?, &handle, 1, number)?;
                let done = side.read(&channel).await?;
                ensure_eq!(done.token, number, "the read's token");
                check_bytes(
                    &done.into_result()?.to_bytes(),
                    &pattern(number, len),
                    "what was read back",
                )?;
            }
            side.meet().await
        },
        async |side| {
            side.channel().await?;
            let _exposed = side.expose(vec![0; MIB + 1], Access::REMOTE)?;
            side.meet().await
        },
    )
}

/// Each round has a long write, a short one over its end, and a signal, with no wait in between. The
/// short ones are what a provider could let overtake.
pub(super) fn writes_land_in_order_and_before_later_messages() -> Case {
    const ROUNDS: u64 = 8;
    const LONG: usize = 256 * KIB;
    const SHORT: usize = 16;
    let is_notified = |round: u64| round % 2 == 1;
    rma_case(
        9,
        async move |side| {
            let (channel, handle) = (side.channel().await?, side.hear_handle().await?);
            let (long, short) = (side.pool(1, LONG)?, side.pool(2, SHORT)?);
            for round in 0..ROUNDS {
                let (body, tail) = (message(&long, round, LONG)?, message(&short, !round, SHORT)?);
                let notification = is_notified(round).then_some(round as u32);
                channel.write(body.into(), &handle, 0, None, 0)?;
                channel.write(tail.into(), &handle, (LONG - SHORT) as u64, notification, 0)?;
                if notification.is_none() {
                    channel.send(message(&short, round, SHORT)?, 0)?;
                    side.sent(&channel).await?.result?;
                }
                for _ in 0..2 {
                    side.written(&channel).await?.result?;
                }
                side.meet().await?;
            }
            Ok(())
        },
        async move |side| {
            let channel = side.channel().await?;
            post_all(&channel, &side.pool(ROUNDS as usize, SHORT)?)?;
            let (memory, _region) = side.expose(vec![0; LONG], Access::REMOTE_WRITE)?;
            for round in 0..ROUNDS {
                if is_notified(round) {
                    ensure_eq!(notification(side).await?, round as u32, "the value");
                } else {
                    side.expect_message(&channel, round, SHORT).await?;
                }
                let observed = contents(&memory, 0..LONG)?;
                let expected = [pattern(round, LONG - SHORT), pattern(!round, SHORT)].concat();
                check_bytes(&observed, &expected, "the target")?;
                side.meet().await?;
            }
            Ok(())
        },
    )
}

pub(super) fn a_read_fills_several_parts_in_order() -> Case {
    rma_case(
        9,
        async |side| {
            let (channel, handle) = (side.channel().await?, side.hear_handle().await?);
            let region = side
                .transport()
                .register_shared(&SharedMemory::allocate(SIZE)?, Access::RECEIVE)?;
            let mut parts = one_part(side, 0, 10)?;
            parts.push(region.slice(2000..3000)?);
            parts.push(region.slice(7..8)?);
            channel.read(parts, &handle, 50, 0)?;
            let read = side.read(&channel).await?.into_result()?.to_bytes();
            check_bytes(&read, &pattern(5, SIZE)[50..1061], "the parts")?;
            side.meet().await
        },
        async |side| {
            side.channel().await?;
            let _exposed = side.expose(pattern(5, SIZE), Access::REMOTE_READ)?;
            side.meet().await
        },
    )
}

/// The server exposes memory with `access`, and checks at the end that it is unchanged.
async fn guard_memory(side: &mut Side, access: Access) -> Verdict {
    side.channel().await?;
    let (memory, _region) = side.expose(pattern(5, SIZE), access)?;
    side.meet().await?;
    check_bytes(&contents(&memory, 0..SIZE)?, &pattern(5, SIZE), "the target")
}

pub(super) fn what_a_handle_rules_out_is_refused_locally() -> Case {
    rma_case(
        9,
        async |side| {
            let (channel, handle) = (side.channel().await?, side.hear_handle().await?);
            let mut parts = one_part(side, 0, 2)?;
            for offset in [SIZE as u64 - 1, SIZE as u64, u64::MAX] {
                parts = refused(
                    channel.write(parts, &handle, offset, None, 0),
                    ErrorKind::RemoteAccess,
                )?;
            }
            refused(channel.read(parts, &handle, 0, 0), ErrorKind::RemoteAccess)?;
            for place in 0..RemoteHandle::ENCODED_LEN {
                let mut bytes = handle.to_bytes();
                bytes[place] ^= 0x10;
                fails_with(RemoteHandle::from_bytes(&bytes), &[ErrorKind::RemoteAccess])?;
            }
            side.expect_silence().await?;
            side.meet().await
        },
        async |side| guard_memory(side, Access::REMOTE_WRITE).await,
    )
}

/// Writes 200 bytes with a handle that the target must not honour.
async fn write_in_vain(
    side: &mut Side,
    channel: &BoxChannel,
    handle: RemoteHandle,
    offset: u64,
) -> Verdict {
    channel.write(one_part(side, 1, 200)?, &handle, offset, None, 0)?;
    fails_with(side.written(channel).await?.result, DENIED)?;
    fails_with(side.closed(channel).await?, DENIED)?;
    side.meet().await
}

fn forged_write(access: Access, offset: u64, forge: fn(RemoteHandle) -> RemoteHandle) -> Case {
    rma_case(
        9,
        async move |side| {
            let (channel, handle) = (side.channel().await?, side.hear_handle().await?);
            write_in_vain(side, &channel, forge(handle), offset).await
        },
        async move |side| guard_memory(side, access).await,
    )
}

fn with_all_rights(real: RemoteHandle) -> RemoteHandle {
    RemoteHandle::new(real.key(), real.base(), real.size(), Access::REMOTE)
}

pub(super) fn a_write_with_a_wrong_key_fails_and_changes_nothing() -> Case {
    forged_write(Access::REMOTE, 0, |real| {
        RemoteHandle::new(real.key() ^ 0x5a5a, real.base(), real.size(), real.access())
    })
}

pub(super) fn a_write_one_byte_past_the_end_fails_and_changes_nothing() -> Case {
    forged_write(Access::REMOTE, SIZE as u64 - 199, |real| {
        RemoteHandle::new(real.key(), real.base(), real.size() + 1, real.access())
    })
}

pub(super) fn a_write_without_the_right_fails_and_changes_nothing() -> Case {
    forged_write(Access::REMOTE_READ | Access::LOCAL, 0, with_all_rights)
}

pub(super) fn a_read_without_the_right_fails_and_reveals_nothing() -> Case {
    rma_case(
        9,
        async |side| {
            let (channel, handle) = (side.channel().await?, side.hear_handle().await?);
            channel.read(one_part(side, 1, 200)?, &with_all_rights(handle), 0, 0)?;
            let done = side.read(&channel).await?;
            fails_with(done.result, DENIED)?;
            check_bytes(&done.buffer.to_bytes(), &pattern(1, 200), "the buffer")?;
            side.meet().await
        },
        async |side| guard_memory(side, Access::REMOTE_WRITE | Access::LOCAL).await,
    )
}

pub(super) fn notifications_come_once_and_after_their_data() -> Case {
    const VALUES: [u32; 4] = [0, u32::MAX, 7, 7];
    const PIECE: usize = 200 * KIB;
    rma_case(
        10,
        async |side| {
            let (channel, handle) = (side.channel().await?, side.hear_handle().await?);
            for (number, value) in (0..).zip(VALUES) {
                channel.write(
                    one_part(side, number, PIECE)?,
                    &handle,
                    number * PIECE as u64,
                    Some(value),
                    0,
                )?;
            }
            for _ in VALUES {
                side.written(&channel).await?.result?;
            }
            side.expect_silence().await?;
            side.meet().await
        },
        async |side| {
            let channel = side.channel().await?;
            post_all(&channel, &side.pool(1, 8)?)?;
            let (memory, _region) = side.expose(vec![0; 4 * PIECE], Access::REMOTE_WRITE)?;
            for (number, value) in VALUES.into_iter().enumerate() {
                ensure_eq!(notification(side).await?, value, "the notification's value");
                let piece = contents(&memory, number * PIECE..(number + 1) * PIECE)?;
                check_bytes(
                    &piece,
                    &pattern(number as u64, PIECE),
                    "the data before its notification",
                )?;
            }
            side.expect_silence().await?;
            side.meet().await
        },
    )
}

pub(super) fn a_notification_uses_up_no_receive() -> Case {
    rma_case(
        10,
        async |side| {
            let (channel, handle) = (side.channel().await?, side.hear_handle().await?);
            let pool = side.pool(3, 500)?;
            for number in 0..3 {
                channel.write(one_part(side, 0, number as usize)?, &handle, 0, Some(number), 0)?;
                channel.send(message(&pool, number.into(), 500)?, 0)?;
            }
            side.meet().await
        },
        async |side| {
            let channel = side.channel().await?;
            post_all(&channel, &side.pool(3, 500)?)?;
            let _exposed = side.expose(vec![0; SIZE], Access::REMOTE_WRITE)?;
            for number in 0..3 {
                ensure_eq!(notification(side).await?, number, "the notification's value");
                side.expect_message(&channel, number.into(), 500).await?;
            }
            side.expect_silence().await?;
            side.meet().await
        },
    )
}

pub(super) fn a_write_after_deregistration_fails_and_changes_nothing() -> Case {
    rma_case(
        11,
        async |side| {
            let (channel, handle) = (side.channel().await?, side.hear_handle().await?);
            channel.write(one_part(side, 5, SIZE)?, &handle, 0, None, 0)?;
            side.written(&channel).await?.result?;
            side.meet().await?;
            side.meet().await?;
            write_in_vain(side, &channel, handle, 0).await
        },
        async |side| {
            side.channel().await?;
            let (memory, mut region) = side.expose(vec![0; SIZE], Access::REMOTE)?;
            side.meet().await?;
            region.deregister(31);
            fails_with(region.remote_handle(), &[ErrorKind::Closed])?;
            deregistered(side, 31).await?;
            side.meet().await?;
            side.meet().await?;
            check_bytes(&contents(&memory, 0..SIZE)?, &pattern(5, SIZE), "the target")
        },
    )
}

/// Some providers connect each direction on its own if both ends send before they poll.
async fn open(side: &mut Side, both_send_first: bool) -> Verdict<Rc<BoxChannel>> {
    let channel = side.channel().await?;
    if both_send_first {
        side.meet_frozen().await?;
        post_all(&channel, &side.pool(1, KIB)?)?;
        channel.send(message(&side.pool(1, KIB)?, 0, KIB)?, 0)?;
        side.meet_frozen().await?;
        side.expect_message(&channel, 0, KIB).await?;
    }
    Ok(channel)
}

fn deregister_in_the_middle_of_a_write(both_send_first: bool) -> Case {
    rma_case(
        11,
        async move |side| {
            let (channel, handle) = (open(side, both_send_first).await?, side.hear_handle().await?);
            channel.write(one_part(side, 1, largest(side))?, &handle, 0, None, 0)?;
            // With this side frozen, a software provider cannot finish the write.
            side.poll()?;
            side.meet_frozen().await?;
            side.meet_frozen().await?;
            side.pause(A_WHILE).await?;
            let succeeded = side.written(&channel).await?.result.is_ok();
            side.tell(succeeded);
            Ok(())
        },
        async move |side| {
            open(side, both_send_first).await?;
            let (memory, mut region) = side.expose(vec![0; largest(side)], Access::REMOTE_WRITE)?;
            side.meet().await?;
            side.idle(A_WHILE / 10).await?;
            region.deregister(0);
            side.meet().await?;
            deregistered(side, 0).await?;
            let at_the_event = contents(&memory, 0..largest(side))?;
            if side.hear().await? {
                check_bytes(&at_the_event, &pattern(1, largest(side)), "a write that succeeded")?;
            }
            check_bytes(
                &contents(&memory, 0..largest(side))?,
                &at_the_event,
                "the memory after Deregistered",
            )
        },
    )
    .slow()
}

pub(super) fn memory_is_still_once_deregistered_in_the_middle_of_a_write() -> Case {
    deregister_in_the_middle_of_a_write(false)
}

pub(super) fn memory_is_still_once_deregistered_with_traffic_both_ways() -> Case {
    deregister_in_the_middle_of_a_write(true).needing(Capabilities::FINAL_DEREGISTRATION)
}

pub(super) fn deregistration_waits_for_buffers_and_returns_the_memory() -> Case {
    Case::mirrored(11, async |side| {
        let channel = side.channel().await?;
        let mut region = side.transport().register(vec![0; 600].into(), Access::LOCAL)?;
        channel.receive(region.buffer(100..600)?, 0)?;
        region.deregister(5);
        side.expect_silence().await?;
        side.meet().await?;
        side.send_all(&channel, &[500]).await?;
        side.expect_message(&channel, 0, 500).await?;
        let memory = deregistered(side, 5).await?.map(Memory::into_vec).unwrap_or_default();
        check_bytes(&memory, &[vec![0; 100], pattern(0, 500)].concat(), "the memory that came back")
    })
}

pub(super) fn large_reads_and_writes_finish_while_both_ends_sleep() -> Case {
    rma_case(
        15,
        async |side| {
            let (channel, handle) = (side.channel().await?, side.hear_handle().await?);
            let (mut data, mut space) =
                (one_part(side, 1, largest(side))?, one_part(side, 2, largest(side))?);
            for _ in 0..2 {
                channel.write(data, &handle, 0, None, 0)?;
                data = side.written(&channel).await?.into_result()?;
                channel.read(space, &handle, 0, 0)?;
                space = side.read(&channel).await?.into_result()?;
            }
            check_bytes(&space.to_bytes(), &pattern(1, largest(side)), "what was read back")?;
            side.meet().await
        },
        async |side| {
            side.channel().await?;
            let _exposed = side.expose(vec![0; largest(side)], Access::REMOTE)?;
            side.meet().await
        },
    )
    .slow()
}

pub(super) fn an_undeclared_capability_is_unsupported() -> Case {
    Case::mirrored(16, async |side| {
        let (channel, capabilities) = (side.channel().await?, side.transport().info().capabilities);
        ensure!(
            !capabilities.contains(Capabilities::RMA),
            "expected RMA to be withheld, as the options ask"
        );
        let registered =
            side.transport().register_shared(&SharedMemory::allocate(SIZE)?, Access::REMOTE);
        fails_with(registered.map_err(|error| *error), &[ErrorKind::Unsupported])?;
        let handle = RemoteHandle::new(1, 0, 100, Access::REMOTE);
        let parts = refused(
            channel.write(one_part(side, 0, 8)?, &handle, 0, None, 0),
            ErrorKind::Unsupported,
        )?;
        refused(channel.read(parts, &handle, 0, 0), ErrorKind::Unsupported)?;
        let has_fd = side.transport().wait_fd().is_some();
        ensure_eq!(
            has_fd,
            capabilities.contains(Capabilities::WAIT_FD),
            "whether there is a wait descriptor"
        );
        side.exchange(&channel).await
    })
    .with_options(TransportOptions::new().without_rma())
}
