//! Line 8: connecting ends by its deadline, and says how.

use super::*;

/// How a rejection without data may look.
const TURNED_AWAY: &[ErrorKind] = &[ErrorKind::Rejected, ErrorKind::Refused];

/// Tells the other side an address at which nothing listens.
async fn offer_closed_port(side: &mut Side) -> Verdict<Address> {
    let address = side.transport().listen(&side.any_port(), 0)?.local_addr();
    side.tell(address);
    Ok(address.into())
}

fn check_wording(error: &Error, address: &Address, word: &str) -> Verdict {
    let text = error.to_string();
    let misleading = ["Success", "Unknown error", "Exec format", "No space"]
        .iter()
        .any(|bad| text.contains(bad));
    let telling = text.contains(&address.to_string()) && text.contains(word);
    ensure!(
        telling && !misleading,
        "expected a message with {address} and {word:?}, observed {text:?}"
    );
    Ok(())
}

pub(super) fn connect_and_accept_data_arrive() -> Case {
    Case::new(
        8,
        async |side| {
            let (address, most) = (side.hear_address().await?, side.limits().connect_data);
            for len in [most, 0, 1] {
                let channel =
                    side.transport().connect(&address, &patient().data(pattern(1, len)))?;
                side.connected(&channel).await?;
                check_bytes(&channel.peer_data(), &pattern(2, len), "the accept data")?;
                ensure_eq!(channel.peer(), address.socket_addr(), "the peer");
                side.keep(channel);
            }
            side.tell(side.transport().info().local_ip);
            Ok(())
        },
        async |side| {
            let (acceptor, mut peers) = (side.listen()?, Vec::new());
            for len in [side.limits().connect_data, 0, 1] {
                let request = side.request().await?;
                check_bytes(request.data(), &pattern(1, len), "the connect data")?;
                peers.push(request.peer().ip());
                let channel =
                    acceptor.accept(request, &AcceptOptions::new().data(pattern(2, len)))?;
                side.connected(&channel).await?;
                check_bytes(&channel.peer_data(), &pattern(1, len), "the channel's peer data")?;
                side.keep(channel);
            }
            ensure_eq!(peers, [side.hear::<IpAddr>().await?; 3], "the requests' addresses");
            Ok(())
        },
    )
}

pub(super) fn data_over_the_limit_is_refused_locally() -> Case {
    Case::new(
        8,
        async |side| {
            let (address, too_long) =
                (side.hear_address().await?, vec![7; side.limits().connect_data + 1]);
            fails_with(
                side.transport().connect(&address, &patient().data(too_long)),
                &[ErrorKind::TooLong],
            )?;
            let channel = side.connect(&address).await?;
            side.keep(channel);
            Ok(())
        },
        async |side| {
            let (acceptor, too_long) = (side.listen()?, vec![7; side.limits().connect_data + 1]);
            let request = side.request().await?;
            ensure_eq!(request.data().len(), 0, "the data of the only request");
            let request = refused(acceptor.reject(request, &too_long), ErrorKind::TooLong)?;
            let request = refused(
                acceptor.accept(request, &AcceptOptions::new().data(too_long)),
                ErrorKind::TooLong,
            )?;
            let channel = acceptor.accept(request, &AcceptOptions::new())?;
            side.connected(&channel).await?;
            side.keep(channel);
            Ok(())
        },
    )
}

pub(super) fn a_port_with_no_listener_refuses() -> Case {
    Case::new(
        8,
        async |side| {
            let (address, pool) = (side.hear_address().await?, side.pool(2, 8)?);
            let channel = side.transport().connect(&address, &patient())?;
            // A provider that fails inside the call has closed the channel already.
            let posted = std::iter::from_fn(|| pool.take())
                .zip(0..2)
                .map_while(|(buffer, token)| channel.receive(buffer, token).ok());
            let posted = posted.count() as u64;
            let error = fails_with(
                side.closed_after(&channel, 0..0, 0..posted).await?,
                &[ErrorKind::Refused],
            )?;
            ensure!(error.is_retryable(), "expected a refusal to be retryable");
            ensure_eq!(error.raw().map(|raw| raw.err), Some(errno::ECONNREFUSED), "the raw err");
            check_wording(&error, &address, "nothing listens")
        },
        async |side| offer_closed_port(side).await.map(drop),
    )
}

pub(super) fn rejections_bring_their_own_data() -> Case {
    fn answers(side: &Side) -> [Vec<u8>; 2] {
        [b"busy!".into(), pattern(4, side.limits().connect_data)]
    }
    Case::new(
        8,
        async |side| {
            let (address, mut channels) = (side.hear_address().await?, Vec::new());
            for _ in 0..2 {
                let options = patient().retry(A_WHILE);
                let (error, channel) =
                    side.fail_to_connect(&address, &options, &[ErrorKind::Rejected]).await?;
                check_wording(&error, &address, "rejected")?;
                channels.push(channel);
            }
            for (channel, answer) in channels.iter().zip(answers(side)) {
                check_bytes(&channel.peer_data(), &answer, "the reject data")?;
            }
            Ok(())
        },
        async |side| {
            let acceptor = side.listen()?;
            for answer in answers(side) {
                acceptor.reject(side.request().await?, &answer)?;
            }
            side.keep(acceptor);
            Ok(())
        },
    )
    .needing(Capabilities::REJECT_DATA)
}

pub(super) fn a_rejection_without_data_is_no_refusal() -> Case {
    Case::new(
        8,
        async |side| {
            let address = side.hear_address().await?;
            let (_, channel) =
                side.fail_to_connect(&address, &patient(), &[ErrorKind::Rejected]).await?;
            check_bytes(&channel.peer_data(), &[], "the reject data")
        },
        async |side| {
            let acceptor = side.listen()?;
            acceptor.reject(side.request().await?, &[])?;
            side.keep(acceptor);
            Ok(())
        },
    )
    .needing(Capabilities::EMPTY_REJECT)
}

pub(super) fn rejected_and_dropped_requests_are_all_answered() -> Case {
    const WARM_UP: usize = 4;
    const COUNT: usize = 60;
    Case::new(
        8,
        async |side| {
            let (address, mut files) = (side.hear_address().await?, None);
            for attempt in 0..COUNT {
                side.fail_to_connect(&address, &patient(), TURNED_AWAY).await?;
                files = if attempt == WARM_UP { side.open_files() } else { files };
            }
            check_files(side, files).await
        },
        async |side| {
            let (acceptor, mut files) = (side.listen()?, None);
            for attempt in 0..COUNT {
                let request = side.request().await?;
                files = if attempt == WARM_UP { side.open_files() } else { files };
                if attempt % 2 == 0 {
                    acceptor.reject(request, b"no")?;
                }
            }
            side.keep(acceptor);
            check_files(side, files).await
        },
    )
    .slow()
}

pub(super) fn a_dropped_acceptor_answers_its_requests_and_frees_its_port() -> Case {
    Case::new(
        8,
        async |side| {
            let address = side.hear_address().await?;
            let channel = side.connect(&address).await?;
            side.fail_to_connect(&address, &patient(), TURNED_AWAY).await?;
            side.exchange(&channel).await?;
            side.fail_to_connect(&address, &patient(), &[ErrorKind::Refused]).await?;
            side.meet().await
        },
        async |side| {
            let acceptor = side.listen()?;
            let channel = side.accept(&acceptor).await?;
            let _unanswered = side.request().await?;
            drop(acceptor);
            side.exchange(&channel).await?;
            side.meet().await
        },
    )
}

pub(super) fn an_unanswered_request_times_out() -> Case {
    Case::new(
        8,
        async |side| {
            let (address, began) = (side.hear_address().await?, side.now());
            let options = ConnectOptions::new().timeout(4 * A_WHILE);
            let (error, _) =
                side.fail_to_connect(&address, &options, &[ErrorKind::TimedOut]).await?;
            ensure!(
                side.now() - began >= 4 * A_WHILE,
                "expected connecting to last until its deadline"
            );
            check_wording(&error, &address, "deadline")
        },
        async |side| {
            let acceptor = side.listen()?;
            side.keep(acceptor);
            Ok(())
        },
    )
}

pub(super) fn accepting_a_peer_that_gave_up_ends_in_closed() -> Case {
    Case::new(
        8,
        async |side| {
            let address = side.hear_address().await?;
            let channel = side.transport().connect(&address, &patient())?;
            side.meet().await?;
            channel.abort();
            fails_with(side.closed(&channel).await?, &[ErrorKind::Aborted])?;
            side.meet().await
        },
        async |side| {
            let acceptor = side.listen()?;
            let request = side.request().await?;
            side.meet().await?;
            side.meet().await?;
            let channel = acceptor.accept(request, &AcceptOptions::new().timeout(4 * A_WHILE))?;
            let cause = side.closed(&channel).await?;
            ensure!(cause.is_err(), "expected a failure, observed a clean close");
            Ok(())
        },
    )
}

pub(super) fn retries_reach_a_listener_that_starts_later() -> Case {
    Case::new(
        8,
        async |side| {
            let address = side.hear_address().await?;
            side.fail_to_connect(&address, &patient(), &[ErrorKind::Refused]).await?;
            let files = side.open_files();
            let channel =
                side.transport().connect(&address, &patient().retry(Duration::from_millis(50)))?;
            side.idle(Duration::from_secs(1)).await?;
            side.meet().await?;
            side.connected(&channel).await?;
            side.exchange(&channel).await?;
            side.meet().await?;
            drop(channel);
            check_files(side, files).await
        },
        async |side| {
            let address = offer_closed_port(side).await?;
            side.meet().await?;
            let acceptor = side.transport().listen(&address, 0)?;
            let channel = side.accept(&acceptor).await?;
            side.exchange(&channel).await?;
            side.meet().await
        },
    )
}

pub(super) fn retries_end_at_the_deadline_with_the_refusal() -> Case {
    Case::new(
        8,
        async |side| {
            let (address, began) = (side.hear_address().await?, side.now());
            let options = ConnectOptions::new().timeout(Duration::from_secs(1)).retry(A_WHILE);
            side.fail_to_connect(&address, &options, &[ErrorKind::Refused]).await?;
            ensure!(
                side.now() - began >= Duration::from_secs(1),
                "expected retries until the deadline"
            );
            Ok(())
        },
        async |side| offer_closed_port(side).await.map(drop),
    )
}

pub(super) fn a_port_in_use_is_reported_as_that() -> Case {
    Case::mirrored(8, async |side| {
        let acceptor = side.transport().listen(&side.any_port(), 0)?;
        let address = acceptor.local_addr().into();
        let second = side.open_another()?.listen(&address, 0).map_err(|error| *error);
        check_wording(&fails_with(second, &[ErrorKind::AddressInUse])?, &address, "in use")
    })
}

pub(super) fn injected_connect_errors_are_told_apart() -> Case {
    Case::new(
        8,
        async |side| {
            let address = side.hear_address().await?;
            for (raw, data, kind) in [
                (RawError::new(errno::ECONNREFUSED, -28), &b"why"[..], ErrorKind::Rejected),
                (RawError::new(errno::EHOSTUNREACH, 0), &[], ErrorKind::Unreachable),
                (RawError::new(errno::EMFILE, 3), &[], ErrorKind::Exhausted),
                (RawError::new(9999, i32::MIN), &[], ErrorKind::Provider),
            ] {
                side.faults()?.fail_next_connect(raw, data);
                let (error, channel) = side.fail_to_connect(&address, &patient(), &[kind]).await?;
                ensure_eq!(
                    (error.raw(), channel.peer_data()),
                    (Some(raw), data.to_vec()),
                    "the numbers and the data"
                );
                check_wording(&error, &address, "cannot connect")?;
            }
            side.faults()?.fail_next_connect(RawError::new(errno::ENETUNREACH, 0), &[]);
            let channel = side.transport().connect(&address, &patient().retry(A_WHILE))?;
            side.connected(&channel).await?;
            side.meet().await
        },
        async |side| {
            let acceptor = side.listen()?;
            let _channel = side.accept(&acceptor).await?;
            side.meet().await
        },
    )
    .with_faults()
}
