//! Lines 2, 3 and 7: messages arrive whole and in order, wait for a receive, and never overrun one.

use super::*;

/// A case in which the client sends messages of these lengths, and the server checks them.
fn stream(lengths: fn(&Side) -> Vec<usize>) -> Case {
    Case::new(
        2,
        async move |side| {
            let channel = side.channel().await?;
            side.send_all(&channel, &lengths(side)).await
        },
        async move |side| {
            let channel = side.channel().await?;
            side.receive_all(&channel, &lengths(side)).await?;
            side.expect_silence().await
        },
    )
}

/// Lengths around the point where a provider changes its method.
pub(super) fn edge_lengths(side: &Side) -> Vec<usize> {
    let inject = side.limits().inject_size.max(2);
    vec![0, 1, inject - 1, inject, inject + 1, 64 * KIB + 1, MIB, 0]
}

/// 32 MiB, or the largest that the backend allows.
pub(super) fn largest(side: &Side) -> usize {
    side.limits().message_size.min(32 * MIB)
}

pub(super) fn messages_of_every_size_arrive_intact() -> Case {
    stream(edge_lengths)
}

pub(super) fn small_and_large_messages_keep_their_order() -> Case {
    stream(|_| (0..600).map(|number| [8, 20_000, 8, 8, 300, 0, 64][number % 7]).collect())
}

pub(super) fn a_very_large_message_arrives_intact() -> Case {
    stream(|side| vec![largest(side)]).slow()
}

pub(super) fn both_directions_flow_at_once() -> Case {
    const COUNT: u64 = 48;
    Case::mirrored(2, async |side| {
        let (channel, outgoing) = (side.channel().await?, side.pool(COUNT as usize, 100 * KIB)?);
        post_all(&channel, &side.pool(2, 100 * KIB)?)?;
        ensure_eq!(fill_queue(&channel, &outgoing, 0)?, COUNT, "the sends accepted");
        for number in 0..COUNT {
            let buffer = side.expect_message(&channel, number, 100 * KIB).await?;
            channel.receive(buffer, 0)?;
        }
        for _ in 0..COUNT {
            side.sent(&channel).await?.result?;
        }
        Ok(())
    })
}

pub(super) fn channels_keep_their_messages_apart() -> Case {
    Case::mirrored(2, async |side| {
        let (channels, outgoing) = (side.channels(4).await?, side.pool(20, 400)?);
        for channel in channels.iter() {
            post_all(channel, &side.pool(5, 400)?)?;
        }
        for number in 0..20 {
            channels[number % 4].send(message(&outgoing, number as u64, 400)?, 0)?;
        }
        for (index, channel) in channels.iter().enumerate().rev() {
            for number in (index..20).step_by(4) {
                side.expect_message(channel, number as u64, 400).await?;
            }
        }
        Ok(())
    })
}

pub(super) fn a_batch_arrives_as_separate_messages() -> Case {
    const LENGTHS: [usize; 12] = [900, 900, 3, 900, 0, 900, 900, 900, 900, 900, 900, 900];
    Case::new(
        2,
        async |side| {
            let (channel, pool) = (side.channel().await?, side.pool(LENGTHS.len(), 900)?);
            let numbered =
                (0..).zip(LENGTHS).map(|(number, len)| Ok((message(&pool, number, len)?, number)));
            let mut batch = numbered.collect::<Verdict<VecDeque<_>>>()?;
            fails_with(channel.send_batch(&mut batch), &[ErrorKind::QueueFull])?;
            ensure_eq!(
                batch.front().map(|(_, token)| *token),
                Some(8),
                "the first message left in the batch"
            );
            for token in 0..12 {
                let done = side.sent(&channel).await?;
                ensure_eq!((done.token, done.result), (token, Ok(())), "a completion");
                if token == 7 {
                    channel.send_batch(&mut batch)?;
                }
            }
            Ok(())
        },
        async |side| {
            let channel = side.channel().await?;
            side.receive_all(&channel, &LENGTHS).await
        },
    )
    .with_options(TransportOptions::new().send_depth(8))
}

pub(super) fn parts_are_gathered_and_scattered_as_one_message() -> Case {
    Case::new(
        2,
        async |side| {
            let (channel, whole) = (side.channel().await?, pattern(3, 9000));
            let private = side.transport().register(whole.clone().into(), Access::SEND)?;
            let shared = side.transport().register_shared(&whole.into(), Access::SEND)?;
            let mut parts = Parts::from_iter([shared.slice(17..17)?, shared.slice(17..8001)?]);
            parts.push_front(private.buffer(0..17)?);
            parts.push(private.buffer(8001..9000)?);
            channel.send_parts(parts, 6)?;
            let done = side.sent_parts(&channel).await?;
            ensure_eq!(
                (done.token, done.buffer.len(), done.result),
                (6, 4, Ok(())),
                "token, parts and result"
            );

            let too_many =
                (0..=side.limits().parts).map(|_| shared.slice(0..1)).collect::<Result<_, _>>()?;
            refused(channel.send_parts(too_many, 0), ErrorKind::TooLong).map(drop)
        },
        async |side| {
            let (channel, memory) = (side.channel().await?, SharedMemory::from(vec![0; 20_000]));
            let region = side.transport().register_shared(&memory, Access::RECEIVE)?;
            let mut parts = Parts::from(take(&side.pool(1, 100)?)?);
            parts.push(region.slice(3..20_000)?);
            channel.receive_parts(parts, 0)?;
            let parts = side.received_parts(&channel).await?.into_result()?;
            check_bytes(&parts.to_bytes(), &pattern(3, 9000), "the parts")?;
            check_bytes(&contents(&memory, 3..8903)?, &pattern(3, 9000)[100..], "the shared memory")
        },
    )
}

pub(super) fn a_received_buffer_becomes_bytes_without_a_copy() -> Case {
    Case::mirrored(2, async |side| {
        let (channel, pool) = (side.channel().await?, side.pool(2, 64)?);
        channel.receive(take(&pool)?, 0)?;
        channel.send_copy(&pool, Bytes::from(pattern(0, 50)), 0)?;
        side.sent(&channel).await?.result?;
        let buffer = side.expect_message(&channel, 0, 50).await?;
        let (address, bytes) = (buffer.as_ptr(), buffer.into_bytes());
        ensure_eq!(
            (bytes.as_ptr(), pool.available()),
            (address, 1),
            "the address, and the free buffers"
        );
        drop(bytes);
        check_all_back(&pool)
    })
}

pub(super) fn messages_wait_for_late_receives() -> Case {
    const LENGTHS: [usize; 6] = [0, 8, 5000, 8, 200_000, 8];
    Case::new(
        3,
        async |side| {
            let channel = side.channel().await?;
            side.send_all(&channel, &LENGTHS).await
        },
        async |side| {
            let (channel, pool) = (side.channel().await?, side.pool(1, 200_000)?);
            for (number, len) in (0..).zip(LENGTHS) {
                side.idle(A_WHILE / 3).await?;
                channel.receive(take(&pool)?, 0)?;
                side.expect_message(&channel, number, len).await?;
            }
            Ok(())
        },
    )
}

pub(super) fn receives_posted_before_connected_are_filled() -> Case {
    Case::new(
        3,
        async |side| {
            let address = side.hear_address().await?;
            let channel = side.transport().connect(&address, &patient())?;
            post_all(&channel, &side.pool(1, 500)?)?;
            let first = side.event("Connected", |_| true).await?;
            ensure!(
                matches!(first.kind, EventKind::Connected),
                "expected Connected first, observed {first:?}"
            );
            side.expect_message(&channel, 0, 500).await?;
            side.meet().await
        },
        async |side| {
            let acceptor = side.listen()?;
            let channel = side.accept(&acceptor).await?;
            side.send_all(&channel, &[500]).await?;
            side.meet().await
        },
    )
}

/// The client sends `fitting` messages of 4 bytes, one of `long` bytes, and another of 4.
fn overrun(fitting: u64, long: usize) -> Case {
    const GUARD: u8 = 0xa5;
    Case::new(
        7,
        async move |side| {
            let (channel, pool) = (side.channel().await?, side.pool(8, long)?);
            side.meet().await?;
            for number in 0..fitting + 2 {
                channel.send(
                    message(&pool, number, if number == fitting { long } else { 4 })?,
                    number,
                )?;
            }
            let cause = side.closed_after(&channel, 0..fitting + 2, 0..0).await?;
            fails_with(cause, &[ErrorKind::PeerClosed, ErrorKind::Truncated]).map(drop)
        },
        async move |side| {
            let channel = side.channel().await?;
            let region = side.transport().register(vec![GUARD; 256 * KIB].into(), Access::LOCAL)?;
            for token in 0..fitting + 2 {
                let start = token as usize * 16;
                channel.receive(region.buffer(start..start + 4)?, token)?;
            }
            side.meet_frozen().await?;
            side.pause(A_WHILE).await?;
            for number in 0..fitting {
                side.expect_message(&channel, number, 4).await?;
            }
            fails_with(side.received(&channel).await?.result, &[ErrorKind::Truncated])?;
            fails_with(side.received(&channel).await?.result, &[ErrorKind::Cancelled])?;
            fails_with(side.closed(&channel).await?, &[ErrorKind::Truncated])?;
            let memory = region.buffer(0..region.size())?;
            let is_guard = |at: &usize| at % 16 >= 4 || at / 16 > fitting as usize + 1;
            let spoilt = (0..memory.len()).filter(is_guard).find(|at| memory[*at] != GUARD);
            ensure_eq!(spoilt, None, "the first byte written outside the buffers");
            Ok(())
        },
    )
}

pub(super) fn a_message_longer_than_its_buffer_closes_the_channel() -> Case {
    overrun(0, 8)
}

pub(super) fn messages_before_an_overlong_one_are_delivered() -> Case {
    overrun(3, 100 * KIB)
}
