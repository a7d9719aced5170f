//! Line 4: a full queue says so, and a later event says that there is room.

use super::*;

pub(super) fn a_full_send_queue_says_so_and_then_has_room() -> Case {
    Case::new(
        4,
        async |side| {
            let (channel, pool) = (side.channel().await?, side.pool(5, 4 * KIB)?);
            ensure_eq!(fill_queue(&channel, &pool, 0)?, 4, "the sends accepted");
            let last = refused(channel.send(message(&pool, 4, 4 * KIB)?, 4), ErrorKind::QueueFull)?;
            ensure!(channel.counters().stalls > 0, "expected the stall to be counted");
            ensure_eq!(side.room(&channel).await?, Queue::Send, "the queue that has room");
            Ok(channel.send(last, 4)?)
        },
        async |side| {
            let channel = side.channel().await?;
            side.receive_all(&channel, &[4 * KIB; 5]).await
        },
    )
    .with_options(TransportOptions::new().send_depth(4))
}

pub(super) fn a_full_receive_queue_says_so_and_then_has_room() -> Case {
    Case::new(
        4,
        async |side| {
            let channel = side.channel().await?;
            side.meet().await?;
            side.send_all(&channel, &[8]).await
        },
        async |side| {
            let channel = side.channel().await?;
            post_all(&channel, &side.pool(side.limits().receive_depth, 8)?)?;
            let extra =
                refused(channel.receive(take(&side.pool(1, 8)?)?, 0), ErrorKind::QueueFull)?;
            side.meet().await?;
            ensure_eq!(side.room(&channel).await?, Queue::Receive, "the queue that has room");
            Ok(channel.receive(extra, 0)?)
        },
    )
}

/// Sends to a peer that posts no receive until nothing completes any more, and returns how many
/// messages were accepted.
pub(super) async fn send_until_stalled(
    side: &mut Side,
    channel: &BoxChannel,
    pool: &Pool,
) -> Verdict<u64> {
    send_until_stalled_from(side, channel, pool, 0).await
}

async fn send_until_stalled_from(
    side: &mut Side,
    channel: &BoxChannel,
    pool: &Pool,
    mut count: u64,
) -> Verdict<u64> {
    /// Far more than sockets and adapters buffer.
    const TOO_MUCH: u64 = 64 * MIB as u64;
    loop {
        count += fill_queue(channel, pool, count)?;
        ensure!(
            count * (pool.buffer_size() as u64) < TOO_MUCH,
            "expected a stall, observed {count} sends accepted"
        );
        let is_sent = |event: &Event| matches!(event.kind, EventKind::Sent(_));
        if side.event_within(2 * A_WHILE, is_sent).await?.is_none() {
            return Ok(count);
        }
        while side
            .take_event(|event| is_sent(event) || matches!(event.kind, EventKind::Room(_)))
            .is_some()
        {}
    }
}

fn flood(len: fn(&Side) -> usize) -> Case {
    Case::new(
        4,
        async move |side| {
            let (channel, pool) =
                (side.channel().await?, side.pool(side.limits().send_depth + 1, len(side))?);
            let count = send_until_stalled(side, &channel, &pool).await?;
            refused(channel.send(take(&pool)?, 0), ErrorKind::QueueFull)?;
            side.tell(count);
            side.room(&channel).await.map(drop)
        },
        async move |side| {
            let channel = side.channel().await?;
            let count = side.hear().await?;
            side.receive_all(&channel, &vec![len(side); count]).await
        },
    )
    .needing(Capabilities::BACK_PRESSURE)
    .slow()
}

pub(super) fn a_receiver_without_receives_stalls_the_sender() -> Case {
    flood(|_| 64 * KIB).with_options(TransportOptions::new().send_depth(16))
}

pub(super) fn injected_messages_do_not_queue_without_bound() -> Case {
    flood(|side| side.limits().inject_size.max(64))
}

pub(super) fn a_flood_fills_the_queue_and_leaves_memory_flat() -> Case {
    /// A provider that buffers without bound takes hundreds of MiB in the time.
    const MOST_GROWTH: usize = 32 * MIB;
    fn check_growth(side: &Side, before: Option<usize>) -> Verdict {
        let growth =
            side.resident_bytes().zip(before).map_or(0, |(now, then)| now.saturating_sub(then));
        ensure!(growth <= MOST_GROWTH, "expected flat memory, observed {growth} bytes more");
        Ok(())
    }
    Case::new(
        4,
        async |side| {
            let channel = side.channel().await?;
            let pool = side.pool(side.limits().send_depth + 1, 4000)?;
            side.meet().await?;
            let (before, mut count) = (side.resident_bytes(), 0);
            for _ in 0..3 {
                count = send_until_stalled_from(side, &channel, &pool, count).await?;
                refused(channel.send(take(&pool)?, 0), ErrorKind::QueueFull)?;
            }
            check_growth(side, before)?;
            side.tell(count);
            side.room(&channel).await.map(drop)
        },
        async |side| {
            let channel = side.channel().await?;
            let before = side.resident_bytes();
            side.meet().await?;
            let count = side.hear().await?;
            check_growth(side, before)?;
            side.receive_all(&channel, &vec![4000; count]).await
        },
    )
    .needing(Capabilities::BACK_PRESSURE)
    .slow()
}

pub(super) fn channels_share_the_transports_budget_and_all_get_room() -> Case {
    const EACH: u64 = 12;
    Case::new(
        4,
        async |side| {
            let (channels, pool) = (side.channels(3).await?, side.pool(3 * EACH as usize, KIB)?);
            let mut next = [0; 3];
            let mut ready: Vec<usize> = (0..3).collect();
            while next != [EACH; 3] {
                let Some(index) = ready.pop() else {
                    let event = side
                        .event("room", |event| matches!(event.kind, EventKind::Room(_)))
                        .await?;
                    ready.extend(channels.iter().position(|channel| channel.id() == event.source));
                    continue;
                };
                while next[index] < EACH {
                    match channels[index].send(message(&pool, next[index], KIB)?, 0) {
                        Err(refused) if refused.error.kind() == ErrorKind::QueueFull => break,
                        sent => sent?,
                    }
                    next[index] += 1;
                }
                let in_flight = side.transport().counters().traffic.sends_in_flight;
                ensure!(in_flight <= 4, "expected at most 4 sends in flight, observed {in_flight}");
            }
            Ok(())
        },
        async |side| {
            let (channels, pool) = (side.channels(3).await?, side.pool(3, KIB)?);
            for channel in channels.iter() {
                channel.receive(take(&pool)?, 0)?;
            }
            for _ in 0..3 * EACH {
                let event = side.event("a message", |_| true).await?;
                let EventKind::Received(done) = event.kind else {
                    fail!("expected a message, observed {event:?}")
                };
                check_bytes(&done.buffer, &pattern(done.token, KIB), "a message")?;
                let channel = channels.iter().find(|channel| channel.id() == event.source);
                channel
                    .ok_or(Failure("a message from no channel".into()))?
                    .receive(done.buffer, done.token + 1)?;
            }
            Ok(())
        },
    )
    .with_options(TransportOptions::new().in_flight(8))
}

pub(super) fn a_burst_of_try_again_loses_nothing() -> Case {
    Case::new(
        4,
        async |side| {
            let (channel, pool) = (side.channel().await?, side.pool(1, KIB)?);
            side.faults()?.refuse_posts(3);
            for _ in 0..3 {
                refused(channel.send(message(&pool, 0, KIB)?, 0), ErrorKind::QueueFull)?;
                side.room(&channel).await?;
            }
            side.send_all(&channel, &[KIB]).await
        },
        async |side| {
            let channel = side.channel().await?;
            side.faults()?.refuse_posts(5);
            side.receive_all(&channel, &[KIB]).await
        },
    )
    .with_faults()
}

pub(super) fn endless_try_again_closes_the_channel() -> Case {
    Case::new(
        4,
        async |side| {
            let channel = side.channel().await?;
            side.faults()?.refuse_posts(u64::MAX);
            post_all(&channel, &side.pool(1, 8)?)?;
            fails_with(side.closed_after(&channel, 0..0, 0..1).await?, &[ErrorKind::Provider])
                .map(drop)
        },
        expect_peer_gone,
    )
    .with_faults()
}
