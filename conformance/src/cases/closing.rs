//! Lines 5, 6 and 13: how channels end, and that the others go on.

use super::back_pressure::send_until_stalled;
use super::*;

/// Posts 100 receives, and expects them all back before a `Closed` that blames the peer.
async fn lose_peer_with_receives_posted(side: &mut Side) -> Verdict {
    let (channel, pool) = (side.channel().await?, side.pool(100, 256)?);
    post_all(&channel, &pool)?;
    side.meet().await?;
    let cause = fails_with(side.closed_after(&channel, 0..0, 0..100).await?, PEER_GONE)?;
    ensure_eq!(cause.peer(), channel.peer(), "the peer that the cause names");
    refused(channel.send(take(&pool)?, 0), ErrorKind::Closed)?;
    refused(channel.receive(take(&pool)?, 0), ErrorKind::Closed)?;
    side.expect_silence().await?;
    check_all_back(&pool)
}

pub(super) fn an_abort_returns_every_buffer_before_closed_on_both_ends() -> Case {
    Case::new(
        5,
        async |side| {
            let (channel, pool) = (side.channel().await?, side.pool(100, 256)?);
            post_all(&channel, &pool)?;
            side.meet().await?;
            channel.abort();
            channel.abort();
            for _ in 0..100 {
                fails_with(side.received(&channel).await?.result, &[ErrorKind::Cancelled])?;
            }
            fails_with(side.closed(&channel).await?, &[ErrorKind::Aborted])?;
            side.expect_silence().await?;
            check_all_back(&pool)
        },
        lose_peer_with_receives_posted,
    )
}

pub(super) fn a_dropped_channel_closes_on_both_ends() -> Case {
    Case::new(5, lose_peer_with_receives_posted, async |side| {
        let channel = side.own_channel().await?;
        side.meet().await?;
        let closed = is_closed(&channel);
        drop(channel);
        side.event("Closed of the dropped channel", closed).await.map(drop)
    })
}

pub(super) fn a_channel_with_nothing_posted_learns_of_the_close() -> Case {
    Case::new(
        5,
        async |side| {
            let channel = side.channel().await?;
            channel.close(FOR_EVER);
            Ok(side.closed(&channel).await??)
        },
        expect_peer_gone,
    )
}

pub(super) fn a_killed_peer_ends_every_operation_once() -> Case {
    Case::new(
        5,
        async |side| {
            let channel = side.channel().await?;
            let (incoming, outgoing) =
                (side.pool(10, KIB)?, side.pool(side.limits().send_depth, 128 * KIB)?);
            post_all(&channel, &incoming)?;
            side.meet().await?;
            let count = fill_queue(&channel, &outgoing, 0)?;
            side.meet().await?;
            let cause = side.closed_after(&channel, 0..count, 0..10).await?;
            fails_with(cause, &[ErrorKind::PeerClosed, ErrorKind::TimedOut])?;
            check_all_back(&incoming).and(check_all_back(&outgoing))
        },
        async |side| {
            side.channel().await?;
            side.meet_frozen().await?;
            side.meet_frozen().await?;
            side.pause(A_WHILE).await?;
            side.crash();
            Ok(())
        },
    )
}

pub(super) fn an_injected_event_queue_error_closes_a_live_channel() -> Case {
    Case::new(
        5,
        async |side| {
            let channel = side.channel().await?;
            post_all(&channel, &side.pool(3, 8)?)?;
            let raw = RawError::new(errno::ENODEV, -77);
            side.faults()?.event_queue_error(channel.id(), raw, b"ignored");
            let cause = fails_with(
                side.closed_after(&channel, 0..0, 0..3).await?,
                &[ErrorKind::Unavailable],
            )?;
            ensure_eq!(
                (cause.raw(), cause.peer()),
                (Some(raw), channel.peer()),
                "the raw numbers and the peer"
            );
            Ok(())
        },
        expect_peer_gone,
    )
    .with_faults()
}

/// Sends `count` messages and closes, without waiting for any completion.
fn send_and_close(side: &Side, channel: &BoxChannel, count: usize, len: usize) -> Verdict {
    ensure_eq!(
        fill_queue(channel, &side.pool(count, len)?, 0)?,
        count as u64,
        "the sends accepted"
    );
    channel.close(FOR_EVER);
    Ok(())
}

/// Receives one message at a time, long after they were sent, and then expects the end.
async fn receive_late(side: &mut Side, channel: &BoxChannel, count: u64, len: usize) -> Verdict {
    side.idle(2 * A_WHILE).await?;
    let pool = side.pool(1, len)?;
    for number in 0..count {
        channel.receive(take(&pool)?, 0)?;
        side.expect_message(channel, number, len).await?;
    }
    fails_with(side.closed(channel).await?, PEER_GONE).map(drop)
}

fn close_towards_a_late_receiver(line: u8, count: u64, len: usize, receiver_sends: bool) -> Case {
    Case::new(
        line,
        async move |side| {
            let channel = side.channel().await?;
            send_and_close(side, &channel, count as usize, len)?;
            Ok(side.closed_after(&channel, 0..count, 0..0).await??)
        },
        async move |side| {
            let channel = side.channel().await?;
            if receiver_sends {
                side.idle(A_WHILE).await?;
                // The peer may have finished closing already, so this send is free to fail.
                let _ = channel.send(message(&side.pool(1, 8)?, 0, 8)?, 0);
            }
            receive_late(side, &channel, count, len).await
        },
    )
}

pub(super) fn closed_follows_the_last_message() -> Case {
    close_towards_a_late_receiver(5, 40, 8, false)
}

pub(super) fn a_graceful_close_delivers_to_a_late_receiver() -> Case {
    close_towards_a_late_receiver(6, 20, 64 * KIB, false)
}

pub(super) fn a_graceful_close_delivers_to_a_late_receiver_that_is_sending() -> Case {
    close_towards_a_late_receiver(6, 20, 64 * KIB, true)
}

/// More than one read of the completion queue takes.
const BACKLOG: usize = 128;

/// On an adapter, the messages and the disconnect are all there before the receiver's next poll.
pub(super) fn a_graceful_close_delivers_to_a_receiver_that_polls_late() -> Case {
    Case::new(
        6,
        async |side| {
            let channel = side.channel().await?;
            side.meet().await?;
            send_and_close(side, &channel, BACKLOG, KIB)?;
            close_while_the_peer_is_frozen(side, &channel).await
        },
        async |side| {
            let channel = side.channel().await?;
            post_all(&channel, &side.pool(BACKLOG, KIB)?)?;
            side.meet_frozen().await?;
            side.meet_frozen().await?;
            for number in 0..BACKLOG as u64 {
                side.expect_message(&channel, number, KIB).await?;
            }
            fails_with(side.closed(&channel).await?, PEER_GONE).map(drop)
        },
    )
}

/// A software provider confirms nothing until the peer polls, so the peer is released after a time.
async fn close_while_the_peer_is_frozen(side: &mut Side, channel: &BoxChannel) -> Verdict {
    let closed = side.event_within(4 * A_WHILE, is_closed(channel)).await?;
    side.idle(A_WHILE).await?;
    side.meet().await?;
    match closed.map(|event| event.kind) {
        Some(EventKind::Closed(cause)) => Ok(cause?),
        _ => Ok(side.closed(channel).await??),
    }
}

pub(super) fn an_abort_keeps_the_messages_that_the_peer_saw_confirmed() -> Case {
    Case::new(
        6,
        async |side| {
            let channel = side.channel().await?;
            side.meet().await?;
            send_and_close(side, &channel, 10, KIB)?;
            let confirmed = close_while_the_peer_is_frozen(side, &channel).await.is_ok();
            side.tell(confirmed);
            Ok(())
        },
        async |side| {
            let channel = side.channel().await?;
            post_all(&channel, &side.pool(10, KIB)?)?;
            side.meet_frozen().await?;
            side.meet_frozen().await?;
            channel.abort();
            let confirmed: bool = side.hear().await?;
            for number in 0..10 {
                let done = side.received(&channel).await?;
                if confirmed || done.result.is_ok() {
                    check_bytes(&done.into_result()?, &pattern(number, KIB), "a message")?;
                }
            }
            fails_with(side.closed(&channel).await?, &[ErrorKind::Aborted]).map(drop)
        },
    )
}

pub(super) fn a_graceful_close_goes_on_after_the_handle_is_dropped() -> Case {
    Case::new(
        6,
        async |side| {
            let channel = side.own_channel().await?;
            send_and_close(side, &channel, 10, 20 * KIB)
        },
        async |side| {
            let channel = side.channel().await?;
            receive_late(side, &channel, 10, 20 * KIB).await
        },
    )
}

pub(super) fn a_graceful_close_reports_a_missed_deadline() -> Case {
    Case::new(
        6,
        async |side| {
            let (channel, pool) = (side.channel().await?, side.pool(3, 5000)?);
            fill_queue(&channel, &pool, 0)?;
            let began = side.now();
            channel.close(A_WHILE);
            let cause =
                fails_with(side.closed_after(&channel, 0..3, 0..0).await?, &[ErrorKind::TimedOut])?;
            ensure_eq!(cause.step(), Step::Close, "the step that failed");
            ensure!(side.now() - began >= A_WHILE, "expected the close to wait for its deadline");
            check_all_back(&pool)
        },
        hold_channel,
    )
    .needing(Capabilities::BACK_PRESSURE)
}

pub(super) fn a_closing_channel_takes_nothing_new() -> Case {
    Case::new(
        6,
        async |side| {
            let (channel, pool) = (side.channel().await?, side.pool(1, 8)?);
            send_and_close(side, &channel, 1, 5000)?;
            refused(channel.send(take(&pool)?, 9), ErrorKind::Closed)?;
            refused(channel.receive(take(&pool)?, 9), ErrorKind::Closed)?;
            channel.close(Duration::ZERO);
            Ok(side.closed_after(&channel, 0..1, 0..0).await??)
        },
        async |side| {
            let channel = side.channel().await?;
            receive_late(side, &channel, 1, 5000).await
        },
    )
}

pub(super) fn both_ends_can_close_at_once() -> Case {
    Case::mirrored(6, async |side| {
        let channel = side.channel().await?;
        post_all(&channel, &side.pool(4, 5000)?)?;
        side.meet_frozen().await?;
        send_and_close(side, &channel, 4, 5000)?;
        side.meet_frozen().await?;
        let cause = side.closed(&channel).await?;
        side.tell(cause.is_ok());
        let peer_confirmed: bool = side.hear().await?;
        ensure!(
            cause.is_ok() || peer_confirmed,
            "expected one end to confirm its close, observed {cause:?}"
        );
        for number in (0..4).filter(|_| peer_confirmed) {
            let done = side.take_event(|event| matches!(event.kind, EventKind::Received(_)));
            let Some(EventKind::Received(done)) = done.map(|event| event.kind) else {
                fail!("message {number} is missing")
            };
            check_bytes(&done.into_result()?, &pattern(number, 5000), "a confirmed message")?;
        }
        Ok(())
    })
}

pub(super) fn an_abort_does_not_wait_for_the_peer() -> Case {
    Case::new(
        6,
        async |side| {
            let (channel, pool) = (side.channel().await?, side.pool(64, 256 * KIB)?);
            side.meet().await?;
            let count = fill_queue(&channel, &pool, 0)?;
            channel.close(FOR_EVER);
            channel.abort();
            fails_with(side.closed_after(&channel, 0..count, 0..0).await?, &[ErrorKind::Aborted])?;
            check_all_back(&pool)?;
            side.meet().await
        },
        async |side| {
            side.channel().await?;
            side.meet_frozen().await?;
            side.meet_frozen().await
        },
    )
}

pub(super) fn a_failed_channel_leaves_the_others_working() -> Case {
    Case::mirrored(13, async |side| {
        let (channels, pool) = (side.channels(3).await?, side.pool(1, 4 * KIB)?);
        let incoming = side.pool(1, KIB)?;
        channels[2].receive(take(&incoming)?, 0)?;
        match side.role() {
            Role::Client => channels[1].send(message(&pool, 0, 4 * KIB)?, 0)?,
            Role::Server => post_all(&channels[1], &side.pool(1, 4)?)?,
        }
        fails_with(
            side.closed(&channels[1]).await?,
            &[ErrorKind::PeerClosed, ErrorKind::Truncated],
        )?;
        side.exchange(&channels[0]).await?;
        side.send_all(&channels[2], &[KIB]).await?;
        side.expect_message(&channels[2], 0, KIB).await?;
        let fresh = side.channel().await?;
        side.exchange(&fresh).await
    })
}

pub(super) fn a_stalled_channel_leaves_the_others_working() -> Case {
    Case::mirrored(13, async |side| {
        let channels = side.channels(2).await?;
        if side.role() == Role::Client {
            send_until_stalled(side, &channels[0], &side.pool(16, 64 * KIB)?).await?;
        }
        side.exchange(&channels[1]).await
    })
    .needing(Capabilities::BACK_PRESSURE)
}

pub(super) fn a_failed_acceptor_leaves_its_channels_working() -> Case {
    Case::new(
        13,
        async |side| {
            let address = side.hear_address().await?;
            let channel = side.connect(&address).await?;
            side.meet().await?;
            side.fail_to_connect(&address, &patient(), &[ErrorKind::Refused]).await?;
            side.exchange(&channel).await?;
            side.meet().await
        },
        async |side| {
            let acceptor = side.listen()?;
            let channel = side.accept(&acceptor).await?;
            side.faults()?.event_queue_error(acceptor.id(), RawError::new(errno::ENODEV, 0), &[]);
            let event =
                side.event("the acceptor's failure", |event| event.source == acceptor.id()).await?;
            ensure!(
                matches!(event.kind, EventKind::AcceptorFailed(_)),
                "expected AcceptorFailed, observed {event:?}"
            );
            side.meet().await?;
            side.exchange(&channel).await?;
            side.meet().await
        },
    )
    .with_faults()
}
