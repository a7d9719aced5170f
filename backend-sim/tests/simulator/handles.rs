//! Handles and futures: what they promise when they wait, fail or are dropped.

use std::io;
use std::pin::pin;
use std::time::Duration;

use evfab_api::aio::try_join;
use evfab_api::handle::{ChannelHandle, ThreadOptions, TransportHandle};
use evfab_api::prelude::*;
use evfab_api::{
    Access, Buffer, ConnectOptions, ErrorKind, Memory, Parts, Pool, ReceivePool, SharedMemory,
    TransportOptions,
};
use evfab_sim::{Campaign, Profile, Simulation, torture};
use evfab_test_support::examples::{channel_between, connected, with_handles};
use futures_util::{FutureExt, SinkExt, StreamExt, TryStreamExt, stream};

use crate::MILLI;

fn numbered(pool: &Pool, number: u8, len: usize) -> Buffer {
    let mut buffer = pool.take().unwrap();
    buffer.set_len(len);
    buffer[0] = number;
    buffer
}

/// A channel from a new node `a` to a new node `b`, with queues of two places.
fn shallow(sim: &Simulation) -> (ChannelHandle, ChannelHandle, Pool) {
    let options = TransportOptions::new().send_depth(2);
    let [a, b] = ["a", "b"].map(|name| sim.add_node(name).open_handle_with(&options));
    let (near, far) = sim.block_on(channel_between(&a, &b)).unwrap();
    (near, far, sim.block_on(a.pool(16, 4096)).unwrap())
}

#[test]
fn futures_that_are_dropped_at_random_keep_the_contract_and_replay() {
    let campaigns = [Campaign::new(0..240), Campaign::new(0..40).profile(Profile::Rdm)];
    let summaries = campaigns.each_ref().map(|campaign| campaign.run(torture::run_futures));
    assert!(summaries[0].faults.len() > 5, "{summaries:?}");
    assert_eq!(campaigns[1].run(torture::run_futures), summaries[1]);
}

#[test]
fn handles_and_their_futures_can_go_to_any_thread() {
    fn shared(_: &(impl Clone + Send + Sync)) {}
    fn sent(_: impl Send) {}
    with_handles(async |net, channel, _, pool| {
        let (address, options) = ("host0:7".parse()?, ConnectOptions::new());
        let acceptor = net.listen(&address).await?;
        shared(&(net.clone(), channel.clone(), acceptor.clone(), pool.clone()));
        sent((net.connect(&address, &options), net.register(Memory::allocate(1)?, Access::LOCAL)));
        sent((net.sleep(MILLI), net.notification(), acceptor.accept_next(), acceptor.incoming()));
        sent((channel.send(pool.acquire().await), channel.receive(), channel.close(MILLI)));
        sent((channel.sink(), channel.messages(), channel.exchange_handles(&[], &pool)));
        assert_eq!(channel.transport().info(), net.info());
        Ok(())
    });
}

#[test]
fn the_queue_is_bounded_and_keeps_its_order() {
    let sim = Simulation::new(1);
    let (near, far, pool) = shallow(&sim);
    let mut accepted = 0;
    while near.try_feed(numbered(&pool, accepted, 4096)).is_ok() {
        accepted += 1;
        sim.run_for(MILLI);
    }
    assert_eq!(accepted, 4, "two in the transport, and two in the handle");
    let full = near.try_feed(numbered(&pool, 4, 4096)).unwrap_err();
    assert_eq!((full.error.kind(), full.was_posted()), (ErrorKind::QueueFull, false));

    let mut dropped = Box::pin(near.feed(numbered(&pool, 99, 4096)));
    let mut kept = pin!(near.feed(full.value));
    assert!((&mut dropped).now_or_never().is_none() && (&mut kept).now_or_never().is_none());
    drop(dropped);
    let incoming = ReceivePool::new(sim.block_on(far.transport().pool(8, 4096)).unwrap(), 1);
    sim.block_on(far.receive_from(&incoming.unwrap())).unwrap();
    sim.block_on(kept).unwrap();
    near.blocking_close(10 * MILLI).unwrap();
    let numbers = std::iter::from_fn(|| far.blocking_receive().ok()).map(|message| message[0]);
    assert_eq!(numbers.collect::<Vec<_>>(), [0, 1, 2, 3, 4]);
}

#[test]
fn a_sink_whose_future_is_dropped_holds_up_no_other_sender() {
    let sim = Simulation::new(1);
    let (near, far, pool) = shallow(&sim);
    let mut sink = near.sink();
    while sim.block_on(near.transport().timeout(MILLI, sink.feed(numbered(&pool, 0, 4096)))).is_ok()
    {
    }
    let incoming = ReceivePool::new(sim.block_on(far.transport().pool(8, 4096)).unwrap(), 1);
    sim.block_on(far.receive_from(&incoming.unwrap())).unwrap();
    assert!(near.blocking_feed(numbered(&pool, 1, 4096)).is_ok());
}

#[test]
fn a_blocking_call_runs_the_simulation_also_after_its_transport_has_stopped() {
    let sim = Simulation::new(1);
    let (near, far, _) = shallow(&sim);
    let net = near.transport();
    let ended = net.block_on(net.shutdown().then(|()| far.closed()));
    assert_eq!((ended.unwrap_err().kind(), net.now()), (ErrorKind::PeerClosed, sim.now()));
}

#[test]
fn an_error_says_whether_the_message_was_posted() {
    for stops_the_transport in [false, true] {
        let sim = Simulation::new(1);
        let (near, _far, pool) = shallow(&sim);
        let sends = (0..5).map(|number| (near.clone(), numbered(&pool, number, 4096)));
        let sends = sends.map(|(near, buffer)| {
            let send = sim.spawn(async move { near.send(buffer).await.unwrap_err() });
            sim.run_for(MILLI);
            send
        });
        let sends: Vec<_> = sends.collect();
        match stops_the_transport {
            true => sim.node("a").unwrap().crash(),
            false => near.abort(),
        }
        for (number, send) in (0..).zip(sends) {
            let failed = sim.block_on(send).unwrap();
            assert_eq!(failed.was_posted(), number < 2, "{failed}");
            let is_back = !(stops_the_transport && number < 2);
            assert_eq!(failed.value.map(|buffer| buffer[0]), is_back.then_some(number));
        }
        assert_eq!(pool.available(), pool.count());
    }
}

#[test]
fn the_futures_of_one_thread_say_so_too() {
    connected(async |net, channel, _peer, pool| {
        let abort = async {
            net.sleep(MILLI).await;
            channel.abort();
        };
        let (failed, ()) =
            futures_util::future::join(channel.send(numbered(&pool, 1, 4096)), abort).await;
        let failed = failed.unwrap_err();
        assert!(failed.was_posted());
        assert!(!channel.send(failed.value).await.unwrap_err().was_posted());
        Ok(())
    });
}

#[test]
fn every_waiter_gets_an_error_when_the_transport_stops() {
    let sim = Simulation::new(1);
    let (near, _far, pool) = shallow(&sim);
    let net = near.transport().clone();
    let acceptor = sim.block_on(net.listen(&"a:7".parse().unwrap())).unwrap();
    let region = sim.block_on(net.register(Memory::allocate(8).unwrap(), Access::LOCAL)).unwrap();
    let _held = region.buffer(0..8).unwrap();
    near.blocking_feed(numbered(&pool, 0, 4096)).unwrap();
    let (nowhere, options) = ("b:9".parse().unwrap(), ConnectOptions::new().retry(MILLI));
    let waiters = [
        near.receive().map(Result::err).boxed(),
        near.flush().map(Result::err).boxed(),
        near.closed().map(Result::err).boxed(),
        acceptor.accept_next().map(Result::err).boxed(),
        net.notification().map(Result::err).boxed(),
        net.sleep(Duration::MAX).map(Result::err).boxed(),
        net.deregister(region).map(Result::err).boxed(),
        net.connect(&nowhere, &options).map(|it| it.err().map(|failed| *failed.error)).boxed(),
    ];
    let stop = sim.sleep(MILLI).then(|()| net.shutdown());
    let (errors, ()) =
        sim.block_on(futures_util::future::join(futures_util::future::join_all(waiters), stop));
    let later = sim.block_on(net.pool(1, 1)).err().map(|error| *error);
    for error in errors.into_iter().chain([later]) {
        assert!(error.unwrap().to_string().contains("the transport has stopped"), "{error:?}");
    }
}

#[test]
fn a_panic_on_the_transports_thread_is_an_error_for_its_waiters() {
    let net = TransportHandle::spawn(&ThreadOptions::new(), || {
        Ok(evfab_api::erase(Simulation::new(1).add_node("a").open()))
    });
    let net = net.unwrap();
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| net.block_on(net.notification()));
        let called = net.block_on(net.call(|_| panic!("on purpose")));
        for error in [called.map(|()| 0).unwrap_err(), waiter.join().unwrap().unwrap_err()] {
            assert!(error.to_string().contains("panicked"), "{error}");
            assert_eq!(io::Error::from(error).kind(), io::ErrorKind::BrokenPipe);
        }
    });
}

#[test]
fn a_thread_that_cannot_be_pinned_or_named_is_refused() {
    let open = || Ok(Simulation::new(1).add_node("a").open());
    for options in [1023, usize::MAX].map(|cpu| ThreadOptions::new().pin(cpu)) {
        let error = TransportHandle::spawn(&options, open).unwrap_err();
        assert!(error.to_string().contains(&format!("CPU {}", options.cpu.unwrap())), "{error}");
    }
    let error = TransportHandle::spawn(&ThreadOptions::new().name("a\0"), open).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_driver_ends_once_its_dropped_channels_have_delivered() {
    let sim = Simulation::new(1);
    let ((a, driver), b) =
        (TransportHandle::new(sim.add_node("a").open()), sim.add_node("b").open_handle());
    let driver = sim.spawn(driver.run());
    let (near, far) = sim.block_on(channel_between(&a, &b)).unwrap();
    near.blocking_feed(numbered(&a.block_on(a.pool(1, 4096)).unwrap(), 7, 4096)).unwrap();
    drop((a, near));
    sim.run_for(100 * MILLI);
    assert!(!driver.has_ended());
    far.post_receive(b.block_on(b.pool(1, 4096)).unwrap().take().unwrap()).unwrap();
    assert_eq!(far.blocking_receive().unwrap()[0], 7);
    sim.block_on(driver);
}

#[test]
fn a_buffer_of_another_transport_comes_back_at_once() {
    let sim = Simulation::new(1);
    let (near, far, pool) = shallow(&sim);
    let refused = far.try_feed(numbered(&pool, 0, 8)).unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::InvalidInput);
    assert_eq!(far.post_receive(refused.value).unwrap_err().error.kind(), ErrorKind::InvalidInput);
    assert_eq!(near.blocking_close(MILLI), Ok(()));
}

#[test]
fn a_dropped_accept_loses_no_channel() {
    with_handles(async |net, _, _, _| {
        let address = "host0:7".parse()?;
        let acceptor = net.listen(&address).await?;
        assert!(acceptor.accept_next().now_or_never().is_none());
        let _channel = net.connect(&address, &ConnectOptions::new().data("first")).await?;
        assert_eq!(acceptor.incoming().next().await.unwrap()?.peer_data(), b"first");
        Ok(())
    });
}

#[test]
fn notifications_beyond_the_limit_are_reported_in_their_place() {
    with_handles(async |net, channel, peer, pool| {
        let memory = SharedMemory::allocate(64)?;
        let region = net.register_shared(&memory, Access::REMOTE_WRITE).await?;
        let regions = [&region];
        let both = (channel.exchange_handles(&[], &pool), peer.exchange_handles(&regions, &pool));
        let target = try_join(both.0, both.1).await?.0[0];
        peer.post_receive(pool.acquire().await)?;
        let mut parts = Parts::from(numbered(&pool, 42, 8));
        for value in 0..(1 << 16) + 3 {
            parts = channel.write(parts, &target, 8, Some(value)).await?;
        }
        net.sleep(MILLI).await?;
        for value in 0..1 << 16 {
            assert_eq!(net.notification().await?, value);
        }
        assert!(
            net.notification().await.unwrap_err().to_string().contains("3 notifications were lost")
        );
        channel.write(parts, &target, 8, Some(1)).await?;
        assert_eq!((net.notification().await?, memory.view(8..16)?.array(0)?), (1, [42]));
        Ok(())
    });
}

/// Sends 7 messages into the sink, closes it, and checks what the stream gives.
async fn sink_to_stream(
    mut sink: impl futures_util::Sink<Buffer, Error = evfab_api::Error> + Unpin,
    messages: impl futures_util::Stream<Item = Result<Buffer, evfab_api::Error>>,
    pool: &Pool,
) {
    let mut numbers = stream::iter(0..7).map(|number| Ok(numbered(pool, number, 4096)));
    let send = async { sink.send_all(&mut numbers).await.and(sink.close().await) };
    let receive =
        messages.map_ok(|message| message[0]).map_err(|error| error.kind()).collect::<Vec<_>>();
    let (sent, received) = futures_util::future::join(send, receive).await;
    assert_eq!(sent, Ok(()));
    assert_eq!(received, (0..7).map(Ok).chain([Err(ErrorKind::PeerClosed)]).collect::<Vec<_>>());
}

#[test]
fn buffers_that_complete_together_wake_a_waiter_once_all_are_back() {
    struct Notes(Pool, std::sync::Mutex<Vec<usize>>);
    impl std::task::Wake for Notes {
        fn wake(self: std::sync::Arc<Self>) {
            self.1.lock().unwrap().push(self.0.available());
        }
    }
    let sim = Simulation::new(1);
    let net = sim.add_node("host").open_handle();
    sim.block_on(async {
        let (near, _far) = channel_between(&net, &net).await.unwrap();
        let pool = net.pool(4, 64).await.unwrap();
        // These are injected, so they complete at once.
        (0..4).for_each(|number| near.try_feed(numbered(&pool, number, 1)).unwrap());
        let notes = std::sync::Arc::new(Notes(pool.clone(), Default::default()));
        let waker = notes.clone().into();
        assert!(pool.poll_take(&mut std::task::Context::from_waker(&waker)).is_pending());
        near.flush().await.unwrap();
        assert_eq!(*notes.1.lock().unwrap(), [4]);
    });
}

#[test]
fn channels_are_sinks_and_streams() {
    let sim = Simulation::new(1);
    let (near, far, pool) = shallow(&sim);
    sim.block_on(async {
        let incoming = ReceivePool::new(far.transport().pool(2, 4096).await.unwrap(), 1).unwrap();
        far.receive_from(&incoming).await.unwrap();
        sink_to_stream(near.sink(), far.messages(), &pool).await;
        assert!(near.messages().next().await.is_none());
    });
    connected(async |net, channel, peer, pool| {
        peer.receive_from(&ReceivePool::new(net.transport().pool(2, 4096)?, 1)?)?;
        sink_to_stream(channel.sink(), peer.messages(), &pool).await;
        assert!(channel.messages().next().await.is_none());
        let (address, options) = ("host0:7".parse()?, ConnectOptions::new().data("x"));
        let acceptor = net.listen(&address)?;
        let both = futures_util::future::join(
            net.connect(&address, &options),
            acceptor.incoming().into_future(),
        );
        assert_eq!(both.await.1.0.unwrap()?.peer_data(), b"x");
        Ok(())
    });
}

#[test]
fn a_message_in_parts_stays_for_the_call_that_can_take_it() {
    connected(async |net, channel, peer, pool| {
        peer.post_receive_parts(pool.acquire().await.into())?;
        assert!(net.timeout(MILLI, peer.next_parts()).await.is_err());
        channel.send(numbered(&pool, 5, 1)).await?;
        assert_eq!(peer.receive().await.unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(peer.next_parts().await?.to_bytes(), [5]);
        Ok(())
    });
}

#[test]
fn an_error_becomes_the_io_error_of_a_socket() {
    with_handles(async |net, channel, peer, _| {
        let refused = net.connect(&"host0:9".parse()?, &ConnectOptions::new()).await.unwrap_err();
        assert_eq!(io::Error::from(refused).kind(), io::ErrorKind::ConnectionRefused);
        let late = net.timeout(MILLI, peer.receive()).await.unwrap_err();
        assert_eq!(io::Error::from(late).kind(), io::ErrorKind::TimedOut);
        channel.abort();
        let reset = io::Error::from(peer.receive().await.unwrap_err());
        assert_eq!(reset.kind(), io::ErrorKind::ConnectionReset);
        assert_eq!(reset.downcast::<evfab_api::Error>()?.kind(), ErrorKind::PeerClosed);
        Ok(())
    });
}
