//! The user's own memory, shared receive pools, and line 12: registration that fails helpfully.

use super::*;

pub(super) fn a_ring_sends_in_place_and_frees_in_order() -> Case {
    const RING: usize = 10_007;
    const PIECE: usize = 3001;
    const PIECES: u64 = 12;
    Case::new(
        2,
        async |side| {
            let (channels, memory) =
                (side.channels(2).await?, SharedMemory::from(vec![0; RING + 5]));
            let region = side.transport().register_shared(&memory, Access::SEND)?;
            let mut ring = Ring::new(region.slice(5..RING + 5)?, 8)?;
            for first in (0..PIECES).step_by(2) {
                for (number, channel) in (first..).zip(channels.iter()) {
                    let start = ring.taken_position() as usize;
                    for (place, byte) in pattern(number, PIECE).into_iter().enumerate() {
                        memory.write_at(5 + (start + place) % RING, &[byte])?;
                    }
                    channel.send_parts(ring.take(PIECE)?, number)?;
                }
                let earlier = side.sent_parts(&channels[0]).await?.into_result()?;
                side.sent_parts(&channels[1]).await?.result?;
                ensure_eq!(
                    ring.free_position(),
                    first * PIECE as u64,
                    "the free position behind a held piece"
                );
                drop(earlier);
                ensure_eq!(ring.free_position(), (first + 2) * PIECE as u64, "the free position");
            }
            Ok(())
        },
        async |side| {
            let channels = side.channels(2).await?;
            for channel in channels.iter() {
                post_all(channel, &side.pool(6, PIECE)?)?;
            }
            for number in 0..PIECES {
                side.expect_message(&channels[number as usize % 2], number, PIECE).await?;
            }
            Ok(())
        },
    )
}

pub(super) fn a_read_only_mapping_can_be_sent_but_not_received_into() -> Case {
    Case::new(
        12,
        async |side| {
            let channel = side.channel().await?;
            let mut file = File::from(
                memfd_create("evfab", MemfdFlags::CLOEXEC).map_err(std::io::Error::from)?,
            );
            file.write_all(&[vec![0; 4099], pattern(0, 6000)].concat())?;
            let memory = SharedMemory::map_read_only(&file, 4099, 6000)?;
            let writable = side.transport().register_shared(&memory, Access::LOCAL);
            fails_with(writable.map_err(|error| *error), &[ErrorKind::BadMemory])?;
            let region = side.transport().register_shared(&memory, Access::SEND)?;
            channel.send_parts(region.slice(0..6000)?.into(), 0)?;
            Ok(side.sent_parts(&channel).await?.result?)
        },
        async |side| {
            let channel = side.channel().await?;
            side.receive_all(&channel, &[6000]).await
        },
    )
}

pub(super) fn a_failed_registration_gives_the_memory_back() -> Case {
    Case::mirrored(12, async |side| {
        let channel = side.channel().await?;
        let mut memory = Memory::from(pattern(1, 5000));
        for (failure, kind, words) in [
            (
                RegistrationFailure::Memlock { in_use: 11, limit: 22 },
                ErrorKind::Exhausted,
                "5000 bytes asked, 11 in use",
            ),
            (
                RegistrationFailure::DeviceMapping { path: "/dev/card".into() },
                ErrorKind::BadMemory,
                "/dev/card",
            ),
            (RegistrationFailure::Protected { offset: 4096 }, ErrorKind::BadMemory, "byte 4096"),
            (
                RegistrationFailure::Other(RawError::of_call(Call::MrReg, errno::EIO)),
                ErrorKind::Provider,
                "fi_mr_reg",
            ),
        ] {
            side.faults()?.fail_registration(1, failure);
            side.pool(1, 8)?;
            let Err(refused) = side.transport().register(memory, Access::LOCAL) else {
                fail!("expected the second registration to fail");
            };
            let text = refused.error.to_string();
            ensure!(
                refused.error.kind() == kind && text.contains(words),
                "expected {kind:?} with {words:?}, observed {text}"
            );
            memory = refused.value;
        }
        let region = side.transport().register(memory, Access::LOCAL)?;
        check_bytes(&region.buffer(0..5000)?, &pattern(1, 5000), "the memory")?;
        ensure_eq!(side.transport().counters().regions, 1, "the regions registered");
        side.exchange(&channel).await
    })
    .with_faults()
}

pub(super) fn unpinnable_memory_goes_through_a_staged_region() -> Case {
    Case::mirrored(12, async |side| {
        let (channel, card) =
            (side.channel().await?, SharedMemory::from([pattern(0, 900), vec![0; 900]].concat()));
        let addresses = card.as_ptr().addr() + 100..card.as_ptr().addr() + 101;
        side.faults()?.fail_registration_of(
            addresses,
            RegistrationFailure::DeviceMapping { path: "/dev/mem".into() },
        );
        let Err(error) = side.transport().register_shared(&card, Access::LOCAL) else {
            fail!("expected a failure")
        };
        ensure!(
            error.to_string().contains("StagedRegion"),
            "expected the remedy, observed {error}"
        );

        let staged = StagedRegion::new(card.clone(), side.pool(2, KIB)?);
        staged.receive(&*channel, 0)?;
        staged.send_copy(&*channel, 0..900, 0)?;
        staged.copy_in(900, &side.received(&channel).await?.into_result()?)?;
        ensure_eq!(staged.bytes_copied(), 1800, "the bytes copied");
        check_bytes(&contents(&card, 900..1800)?, &pattern(0, 900), "the card's memory")
    })
    .with_faults()
}

pub(super) fn the_cap_on_regions_is_named_and_frees_up() -> Case {
    Case::mirrored(12, async |side| {
        let register = || {
            side.transport()
                .register(vec![0; 64].into(), Access::LOCAL)
                .map_err(|refused| *refused.error)
        };
        let (first, _second) = (register()?, register()?);
        fails_with(register(), &[ErrorKind::Exhausted])?;
        let buffer = first.buffer(0..8)?;
        drop(first);
        fails_with(register(), &[ErrorKind::Exhausted])?;
        drop(buffer);
        Ok(register().map(drop)?)
    })
    .with_options(TransportOptions::new().regions(2))
}

pub(super) fn a_shared_pool_serves_every_channel_in_order() -> Case {
    const CHANNELS: usize = 6;
    /// The first channel floods, and the last sends one message.
    fn count(index: usize) -> u64 {
        [100, 20, 20, 5, 0, 1][index]
    }
    Case::new(
        3,
        async |side| {
            let channels = side.channels(CHANNELS).await?;
            for (index, channel) in
                channels.iter().enumerate().filter(|(index, _)| count(*index) > 0)
            {
                fill_queue(
                    channel,
                    &side.pool(count(index) as usize, 2 * KIB)?,
                    1000 * index as u64,
                )?;
            }
            side.meet().await
        },
        async |side| {
            let (channels, pool) = (side.own_channels(CHANNELS).await?, side.pool(10, 2 * KIB)?);
            let shared = ReceivePool::new(pool.clone(), CHANNELS)?;
            for (index, channel) in channels.iter().enumerate() {
                channel.set_context(index as u64);
                channel.receive_from(&shared)?;
            }
            let mut next = [0; CHANNELS];
            while (0..CHANNELS).any(|index| next[index] < count(index)) {
                let event = side.event("a message", |_| true).await?;
                let EventKind::Received(done) = event.kind else {
                    fail!("expected a message, observed {event:?}")
                };
                let index = event.context as usize;
                check_bytes(
                    &done.into_result()?,
                    &pattern(1000 * event.context + next[index], 2 * KIB),
                    "a message",
                )?;
                next[index] += 1;
            }
            side.meet().await?;
            for channel in &channels {
                channel.abort();
                side.closed_after(channel, 0..0, 0..0).await?.ok();
            }
            check_all_back(&pool)
        },
    )
}

pub(super) fn a_shared_pool_keeps_a_buffer_for_a_late_channel() -> Case {
    Case::new(
        3,
        async |side| {
            let channels = side.channels(3).await?;
            side.send_all(&channels[0], &[300; 200]).await?;
            side.send_all(&channels[1], &[300]).await
        },
        async |side| {
            let (channels, shared) =
                (side.channels(3).await?, ReceivePool::new(side.pool(9, 300)?, 2)?);
            channels[0].receive_from(&shared)?;
            for number in 0..200 {
                side.expect_message(&channels[0], number, 300).await?;
            }
            side.idle(A_WHILE).await?;
            let lent = channels[0].counters().receives_posted;
            ensure!(
                (2..9).contains(&lent),
                "expected the busy channel to hold 2 to 8 buffers, observed {lent}"
            );
            channels[1].receive_from(&shared)?;
            fails_with(channels[2].receive_from(&shared), &[ErrorKind::Exhausted])?;
            side.expect_message(&channels[1], 0, 300).await.map(drop)
        },
    )
}

pub(super) fn a_shared_pool_waits_behind_a_full_queue_of_own_receives() -> Case {
    Case::new(
        4,
        async |side| {
            let channel = side.channel().await?;
            side.meet().await?;
            side.send_all(&channel, &[300; 3]).await
        },
        async |side| {
            let channel = side.channel().await?;
            post_all(&channel, &side.pool(1, 300)?)?;
            channel.receive_from(&ReceivePool::new(side.pool(1, 300)?, 1)?)?;
            // Longer than a provider may answer "try again".
            side.idle(Duration::from_secs(6)).await?;
            side.meet().await?;
            for number in 0..3 {
                side.expect_message(&channel, number, 300).await?;
            }
            Ok(())
        },
    )
    .with_options(TransportOptions::new().receive_depth(1))
}

pub(super) fn a_buffer_that_returns_to_an_empty_pool_is_lent_again() -> Case {
    Case::new(
        15,
        async |side| {
            let channel = side.channel().await?;
            side.send_all(&channel, &[300; 2]).await
        },
        async |side| {
            let channel = side.channel().await?;
            channel.receive_from(&ReceivePool::new(side.pool(1, 300)?, 1)?)?;
            let held = side.expect_message(&channel, 0, 300).await?;
            side.expect_silence().await?;
            let woken = side.arm()?;
            drop(held);
            side.until_set(&woken, "a wake-up for the returned buffer").await?;
            side.expect_message(&channel, 1, 300).await.map(drop)
        },
    )
}
