//! Line 1: an accepted operation completes once, and a refused one returns its buffer.

use super::*;

pub(super) fn sends_complete_once_with_their_buffer_and_token() -> Case {
    const LENGTHS: [usize; 8] = [0, 5, 4096, 9, 1, 70_000, 64, 300];
    Case::new(
        1,
        async |side| {
            let (channel, pool) = (side.channel().await?, side.pool(LENGTHS.len(), 70_000)?);
            let mut posted = Vec::new();
            for (number, len) in (0..).zip(LENGTHS) {
                let buffer = message(&pool, number, len)?;
                posted.push((u64::MAX - number, buffer.as_ptr(), len));
                channel.send(buffer, u64::MAX - number)?;
            }
            for expected in posted {
                let done = side.sent(&channel).await?;
                done.result?;
                ensure_eq!(
                    (done.token, done.buffer.as_ptr(), done.buffer.len()),
                    expected,
                    "token, address and length"
                );
            }
            side.expect_silence().await?;
            check_all_back(&pool)
        },
        async |side| {
            let channel = side.channel().await?;
            side.receive_all(&channel, &LENGTHS).await
        },
    )
}

pub(super) fn receives_complete_once_with_their_buffer_and_token() -> Case {
    Case::new(
        1,
        async |side| {
            let channel = side.channel().await?;
            side.send_all(&channel, &[100; 6]).await
        },
        async |side| {
            let (channel, pool) = (side.channel().await?, side.pool(8, 128)?);
            let mut posted = HashMap::new();
            for token in 1000..1008 {
                let buffer = take(&pool)?;
                posted.insert(token, buffer.as_ptr());
                channel.receive(buffer, token)?;
            }
            for _ in 0..6 {
                let done = side.received(&channel).await?;
                done.result?;
                ensure_eq!(
                    Some(done.buffer.as_ptr()),
                    posted.remove(&done.token),
                    "the buffer of token {}",
                    done.token
                );
            }
            side.expect_silence().await
        },
    )
}

pub(super) fn a_send_before_connected_returns_its_buffer() -> Case {
    Case::new(
        1,
        async |side| {
            let (address, pool) = (side.hear_address().await?, side.pool(1, 64)?);
            let channel = side.transport().connect(&address, &patient())?;
            let buffer = refused(channel.send(message(&pool, 0, 64)?, 1), ErrorKind::NotConnected)?;
            side.connected(&channel).await?;
            channel.send(buffer, 2)?;
            ensure_eq!(side.sent(&channel).await?.token, 2, "the only token to complete");
            side.expect_silence().await?;
            side.meet().await
        },
        async |side| {
            let acceptor = side.listen()?;
            let channel = side.accept(&acceptor).await?;
            side.receive_all(&channel, &[64]).await?;
            side.meet().await
        },
    )
}

pub(super) fn memory_of_another_transport_or_without_the_right_is_refused() -> Case {
    Case::mirrored(1, async |side| {
        let channel = side.channel().await?;
        let other = side.open_another()?;
        let foreign = message(&other.pool(1, 64)?, 1, 64)?;
        let foreign = refused(channel.send(foreign, 0), ErrorKind::InvalidInput)?;
        check_bytes(&foreign, &pattern(1, 64), "the refused buffer")?;
        refused(channel.receive(foreign, 0), ErrorKind::InvalidInput)?;

        let only = |right| {
            Ok::<_, Failure>(side.transport().register(vec![0; 64].into(), right)?.buffer(0..64)?)
        };
        refused(channel.receive(only(Access::SEND)?, 0), ErrorKind::InvalidInput)?;
        refused(channel.send(only(Access::RECEIVE)?, 0), ErrorKind::InvalidInput)?;
        side.exchange(&channel).await
    })
}

pub(super) fn events_carry_their_channels_context() -> Case {
    Case::new(
        1,
        async |side| {
            let (address, pool) = (side.hear_address().await?, side.pool(1, 8)?);
            let channel = side.transport().connect(&address, &patient().context(41))?;
            let event = side.event("Connected", |_| true).await?;
            ensure_eq!(
                (event.source, event.context),
                (channel.id(), 41),
                "the source and context of {event:?}"
            );
            side.meet().await?;
            channel.set_context(42);
            channel.send(message(&pool, 0, 8)?, 0)?;
            channel.abort();
            for _ in ["Sent", "Closed"] {
                let event = side.event("the last events", |_| true).await?;
                ensure_eq!(
                    (event.source, event.context),
                    (channel.id(), 42),
                    "the source and context of {event:?}"
                );
            }
            Ok(())
        },
        async |side| {
            let acceptor = side.transport().listen(&side.any_port(), 7)?;
            side.tell(acceptor.local_addr());
            let event = side.event("a request", |_| true).await?;
            ensure_eq!(
                (event.source, event.context),
                (acceptor.id(), 7),
                "the source and context of {event:?}"
            );
            let EventKind::Request(request) = event.kind else {
                fail!("expected a request, observed {event:?}")
            };
            let channel = acceptor.accept(request, &AcceptOptions::new().context(9))?;
            let event = side.event("Connected", |_| true).await?;
            ensure_eq!(
                (event.source, event.context),
                (channel.id(), 9),
                "the source and context of {event:?}"
            );
            side.keep(channel);
            side.meet().await
        },
    )
}

pub(super) fn counters_match_the_traffic() -> Case {
    const LENGTHS: [usize; 3] = [10, 0, 5000];
    async fn check(side: &mut Side, channel: &BoxChannel, expected: [u64; 4]) -> Verdict {
        for (counters, whose) in
            [(channel.counters(), "channel"), (side.transport().counters().traffic, "transport")]
        {
            let observed = [
                counters.messages_sent,
                counters.bytes_sent,
                counters.messages_received,
                counters.bytes_received,
            ];
            ensure_eq!(observed, expected, "the {whose}'s messages and bytes, sent and received");
            ensure_eq!(
                counters.sends_in_flight + counters.receives_posted,
                0,
                "the {whose}'s operations in flight"
            );
        }
        ensure_eq!(side.transport().counters().channels, 1, "the open channels");
        side.meet().await
    }
    Case::new(
        1,
        async |side| {
            let channel = side.channel().await?;
            side.send_all(&channel, &LENGTHS).await?;
            check(side, &channel, [3, 5010, 0, 0]).await
        },
        async |side| {
            let channel = side.channel().await?;
            side.receive_all(&channel, &LENGTHS).await?;
            check(side, &channel, [0, 0, 3, 5010]).await
        },
    )
}

pub(super) fn full_queues_on_64_channels_survive_a_second_without_polling() -> Case {
    const DEPTH: usize = 32;
    Case::mirrored(1, async |side| {
        let channels = side.channels(64).await?;
        let mut pools = Vec::new();
        for channel in channels.iter() {
            post_all(channel, &side.pool(DEPTH, 512)?)?;
            pools.push(side.pool(DEPTH + 1, 512)?);
        }
        side.meet_frozen().await?;
        for (channel, pool) in channels.iter().zip(&pools) {
            ensure_eq!(fill_queue(channel, pool, 0)?, DEPTH as u64, "the sends that a queue took");
        }
        side.pause(Duration::from_secs(1)).await?;
        for channel in channels.iter() {
            for number in 0..DEPTH as u64 {
                side.expect_message(channel, number, 512).await?;
                let done = side.sent(channel).await?;
                ensure_eq!((done.token, done.result), (number, Ok(())), "a send's completion");
            }
        }
        side.expect_silence().await?;
        side.meet().await
    })
    .with_options(TransportOptions::new().send_depth(DEPTH).receive_depth(DEPTH))
    .slow()
}

pub(super) fn an_injected_completion_error_returns_the_buffer_and_closes() -> Case {
    Case::new(
        1,
        async |side| {
            let (channel, pool) = (side.channel().await?, side.pool(1, 4 * KIB)?);
            let raw = RawError::new(errno::FI_EOTHER, 1234);
            side.faults()?.fail_next_completion(channel.id(), Queue::Send, raw);
            channel.send(message(&pool, 0, 4 * KIB)?, 5)?;
            let done = side.sent(&channel).await?;
            ensure_eq!(done.token, 5, "the token");
            ensure_eq!(
                fails_with(done.result, &[ErrorKind::Provider])?.raw(),
                Some(raw),
                "the raw numbers"
            );
            let cause = fails_with(side.closed(&channel).await?, &[ErrorKind::Provider])?;
            ensure_eq!((cause.raw(), cause.step()), (Some(raw), Step::Send), "the cause");
            Ok(())
        },
        async |side| {
            let channel = side.channel().await?;
            post_all(&channel, &side.pool(2, 4 * KIB)?)?;
            fails_with(side.closed_after(&channel, 0..0, 0..2).await?, PEER_GONE).map(drop)
        },
    )
    .with_faults()
}
