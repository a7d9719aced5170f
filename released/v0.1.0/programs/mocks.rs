//! A user's unit tests with the feature `mock`.

use bytes::Bytes;
use evfab_api::aio::boxed::MessageNetwork;
use evfab_api::mock::mockall::predicate::{always, eq};
use evfab_api::mock::{
    self, MockAcceptor, MockChannel, MockConnector, MockMemoryRegion, MockMessageAcceptor,
    MockMessageChannel, MockMessageNetwork, MockProvider, MockSleeper, MockTransport,
};
use evfab_api::prelude::*;
use evfab_api::provider::{Dialect, Provider, Sleeper};
use evfab_api::{
    AcceptOptions, Completion, ConnectOptions, Error, ErrorKind, Event, EventKind, HandleId,
    Refused, Request, Step, Time,
};

use super::Outcome;

const ID: HandleId = HandleId::new(0, 1);

#[test]
fn a_transport_and_its_channels_are_mocked() -> Outcome {
    let mut transport = MockTransport::new();
    transport.expect_connector().once().returning(|| {
        let mut connector = MockConnector::new();
        connector.expect_connect().withf(|address, _| address.port() == 7000).once().returning(
            |_, _| {
                let mut channel = MockChannel::new();
                channel.expect_send().with(always(), eq(1)).once().returning(|_, _| Ok(()));
                channel.expect_send().with(always(), eq(2)).once().returning(|buffer, _| {
                    Err(Refused::new(buffer, Error::new(ErrorKind::QueueFull, Step::Send)))
                });
                Ok(channel)
            },
        );
        connector
    });
    transport.expect_register().once().returning(|_, _| {
        let mut region = MockMemoryRegion::new();
        region
            .expect_pool()
            .once()
            .returning(|range, size| Ok(mock::pool(range.len() / size, size)));
        Ok(region)
    });
    transport.expect_poll().once().returning(|events| {
        events.push(mock::received(ID, 5, b"one"));
        events.push(Event::new(
            ID,
            5,
            EventKind::Sent(Completion::new(mock::buffer(b"two"), 9, Ok(()))),
        ));
        2
    });

    let (channel, pool) =
        (transport.connect(&"host:7000".parse()?, &ConnectOptions::new())?, transport.pool(2, 16)?);
    channel.send_copy(&pool, Bytes::from("a"), 1)?;
    assert_eq!(
        channel.send_copy(&pool, Bytes::from("b"), 2).unwrap_err().kind(),
        ErrorKind::QueueFull
    );
    let mut events = Vec::new();
    assert_eq!(transport.next_events(&mut events, None), 2);
    assert!(matches!(&events[0].kind, EventKind::Received(done) if *done.buffer == *b"one"));
    Ok(())
}

#[test]
fn an_acceptor_a_provider_and_a_sleeper_are_mocked() -> Outcome {
    let mut acceptor = MockAcceptor::new();
    acceptor
        .expect_accept()
        .withf(|request, _| request.id() == 3)
        .once()
        .returning(|_, _| Ok(MockChannel::new()));
    acceptor.accept(Request::new(3, "127.0.0.1:1".parse()?, Vec::new()), &AcceptOptions::new())?;
    let (mut provider, mut sleeper) = (MockProvider::new(), MockSleeper::new());
    provider.expect_dialect().return_const(Dialect::Verbs);
    sleeper.expect_now().return_const(Time::from_nanos(4));
    assert_eq!((provider.dialect(), sleeper.now().as_nanos()), (Dialect::Verbs, 4));
    Ok(())
}

#[test]
fn the_boxed_async_traits_are_mocked() -> Outcome {
    let mut network = MockMessageNetwork::new();
    network.expect_listen().once().returning(|_| {
        let mut acceptor = MockMessageAcceptor::new();
        acceptor.expect_accept().once().returning(|| {
            let mut channel = MockMessageChannel::new();
            channel.expect_receive().once().returning(|| Ok(Bytes::from("hello")));
            Ok(Box::new(channel))
        });
        Ok(Box::new(acceptor))
    });
    futures_lite::future::block_on(async {
        assert_eq!(network.listen(&"host:1".parse()?)?.accept().await?.receive().await?, "hello");
        Ok(())
    })
}
