//! Line 15: a sleeper is always woken, and does not spin.

use super::back_pressure::send_until_stalled;
use super::*;

/// In a second, a transport that naps at the stated bound wakes about 150 times, and one that
/// spins wakes many thousand times.
const MOST_WAKE_UPS: u64 = 600;

async fn expect_sleep(side: &mut Side) -> Verdict {
    side.idle(A_WHILE).await?;
    let (polls, sleeps) = (side.polls(), side.sleeps());
    side.idle(Duration::from_secs(1)).await?;
    ensure!(side.sleeps() > sleeps, "expected it to sleep, observed it spin for a second");
    let wake_ups = side.polls() - polls;
    ensure!(
        wake_ups <= MOST_WAKE_UPS,
        "expected at most {MOST_WAKE_UPS} polls in a second, observed {wake_ups}"
    );
    Ok(())
}

pub(super) fn a_sleeper_is_woken_by_a_request_a_message_and_a_close() -> Case {
    Case::new(
        15,
        async |side| {
            let address = side.hear_address().await?;
            side.idle(A_WHILE).await?;
            let channel = side.connect(&address).await?;
            side.idle(A_WHILE).await?;
            side.send_all(&channel, &[100]).await?;
            side.idle(A_WHILE).await?;
            channel.close(FOR_EVER);
            side.closed(&channel).await??;
            // No note follows that could wake the server in the transport's place.
            side.hear().await
        },
        async |side| {
            let acceptor = side.listen()?;
            let channel = side.accept(&acceptor).await?;
            side.receive_all(&channel, &[100]).await?;
            fails_with(side.closed(&channel).await?, PEER_GONE)?;
            side.tell(());
            Ok(())
        },
    )
}

pub(super) fn timers_wake_a_sleeper_in_order_and_never_early() -> Case {
    Case::mirrored(15, async |side| {
        let start = side.transport().now();
        let due = |context: u64| start + Duration::from_millis(40 * context);
        let timers = [3, 1, 2, 0].map(|context| side.transport().set_timer(due(context), context));
        ensure!(
            side.transport().cancel_timer(timers[2]),
            "expected a running timer to be cancelled"
        );
        for context in [0, 1, 3] {
            let event =
                side.event("a timer", |event| matches!(event.kind, EventKind::Timer)).await?;
            ensure_eq!(event.context, context, "the next timer");
            ensure!(side.transport().now() >= due(context), "timer {context} fired early");
        }
        ensure!(
            !side.transport().cancel_timer(timers[0]),
            "expected a timer that has fired not to be cancelled"
        );
        side.expect_silence().await
    })
}

pub(super) fn the_waker_and_a_new_operation_end_a_sleep() -> Case {
    Case::new(
        15,
        async |side| {
            let (channel, pool) = (side.channel().await?, side.pool(1, 8)?);
            let woken = side.arm()?;
            side.transport().waker().wake();
            side.until_set(&woken, "a wake-up by the waker").await?;
            let woken = side.arm()?;
            channel.send(message(&pool, 0, 8)?, 0)?;
            side.until_set(&woken, "a wake-up for the send").await?;
            Ok(side.sent(&channel).await?.result?)
        },
        async |side| {
            let channel = side.channel().await?;
            side.receive_all(&channel, &[8]).await
        },
    )
}

pub(super) fn an_idle_transport_sleeps() -> Case {
    Case::mirrored(15, async |side| {
        let channels = side.channels(2).await?;
        let _acceptor = side.transport().listen(&side.any_port(), 0)?;
        side.exchange(&channels[0]).await?;
        post_all(&channels[0], &side.pool(4, 64)?)?;
        expect_sleep(side).await
    })
}

pub(super) fn a_message_that_waits_for_a_receive_causes_no_spin() -> Case {
    Case::new(
        15,
        async |side| {
            let channels = side.channels(2).await?;
            fill_queue(&channels[0], &side.pool(2, 20 * KIB)?, 0)?;
            expect_sleep(side).await?;
            side.meet().await?;
            side.idle(A_WHILE).await?;
            side.exchange(&channels[1]).await
        },
        async |side| {
            let channels = side.channels(2).await?;
            expect_sleep(side).await?;
            side.meet().await?;
            side.exchange(&channels[1]).await?;
            side.receive_all(&channels[0], &[20 * KIB; 2]).await
        },
    )
}

pub(super) fn a_sender_stalled_by_back_pressure_sleeps() -> Case {
    Case::new(
        15,
        async |side| {
            let channel = side.channel().await?;
            send_until_stalled(side, &channel, &side.pool(16, 64 * KIB)?).await?;
            expect_sleep(side).await
        },
        hold_channel,
    )
    .needing(Capabilities::BACK_PRESSURE)
}
