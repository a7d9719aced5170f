//! Line 14: handles drop in any order, and nothing leaks.

use super::*;

/// The orders in which four things can be dropped.
fn orders() -> impl Iterator<Item = [usize; 4]> {
    let digits = (0..256).map(|code| [0, 2, 4, 6].map(|shift| code >> shift & 3));
    digits.filter(|order| (0..4).all(|thing| order.contains(&thing)))
}

pub(super) fn handles_drop_in_any_order_with_work_in_flight() -> Case {
    Case::new(
        14,
        async |side| {
            for _ in orders() {
                let address = side.hear_address().await?;
                let (channel, pool) = (side.connect(&address).await?, side.pool(2, 64 * KIB)?);
                fill_queue(&channel, &pool, 0)?;
                post_all(&channel, &side.pool(8, 64 * KIB)?)?;
                side.meet().await?;
                ensure!(
                    side.closed_after(&channel, 0..2, 0..8).await?.is_err(),
                    "expected the peer to be gone"
                );
            }
            Ok(())
        },
        async |side| {
            let mut files = None;
            for order in orders() {
                side.reopen()?;
                let acceptor = side.listen()?;
                let channel = side.accept(&acceptor).await?;
                let region = side.transport().register(Memory::allocate(MIB)?, Access::LOCAL)?;
                let (incoming, outgoing) =
                    (region.pool(0..MIB / 2, 64 * KIB)?, region.pool(MIB / 2..MIB, 64 * KIB)?);
                post_all(&channel, &incoming)?;
                side.meet().await?;
                fill_queue(&channel, &outgoing, 0)?;

                let handles: [Box<dyn Any>; 4] = [
                    Box::new(channel),
                    Box::new(acceptor),
                    Box::new(region),
                    Box::new(side.take_transport()),
                ];
                let mut handles = handles.map(Some);
                order.into_iter().for_each(|thing| handles[thing] = None);
                check_all_back(&incoming).and(check_all_back(&outgoing))?;
                files = files.or(side.open_files());
            }
            check_files(side, files).await
        },
    )
    .slow()
}

pub(super) fn handles_that_outlive_their_transport_refuse_work() -> Case {
    Case::new(
        14,
        async |side| {
            let (channel, pool) = (side.own_channel().await?, side.pool(2, 64)?);
            let (connector, address) =
                (side.transport().connector(), channel.peer().map(Address::from));
            channel.receive(take(&pool)?, 0)?;
            drop(side.take_transport());
            check_all_back(&pool)?;
            refused(channel.send(message(&pool, 0, 64)?, 0), ErrorKind::Closed)?;
            let address = address.ok_or(Failure("expected the channel to have a peer".into()))?;
            fails_with(connector.connect(&address, &patient()), &[ErrorKind::Closed])?;
            side.keep(channel);
            Ok(())
        },
        expect_peer_gone,
    )
}

pub(super) fn many_connections_leak_no_descriptor_or_registration() -> Case {
    Case::mirrored(14, async |side| {
        let mut files = None;
        for _ in 0..12 {
            let channel = side.own_channel().await?;
            side.exchange(&channel).await?;
            side.meet().await?;
            channel.abort();
            side.closed(&channel).await?.ok();
            files = files.or(side.open_files());
        }
        side.discard_backlog();
        let counters = side.transport().counters();
        ensure_eq!(
            [counters.channels, counters.regions, counters.registered_bytes],
            [0; 3],
            "channels, regions and bytes"
        );
        check_files(side, files).await
    })
    .slow()
}
