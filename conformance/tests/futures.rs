//! The async layer on both backends, and futures and handles that are dropped or forgotten in
//! mid-flight. `scripts/test` also runs this under valgrind.

use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use evfab_api::aio::boxed::{MessageNetwork, Messages};
use evfab_api::aio::{AsyncChannel, AsyncTransport};
use evfab_api::*;
use evfab_libfabric::Options;
use evfab_sim::Simulation;
use evfab_test_support::all_providers;
use futures_lite::future::{poll_once, zip};
use rstest::rstest;

const LARGE: usize = 1 << 20;
const MINUTE: Duration = Duration::from_secs(60);

type Net = AsyncTransport<BoxTransport>;
type ChannelPair = [AsyncChannel<BoxTransport>; 2];

/// One transport on each backend. It plays both ends, so that one driver serves the test.
fn networks() -> impl Iterator<Item = Net> {
    let simulated = erase(Simulation::new(3).add_node("node").open());
    let real = all_providers()
        .into_iter()
        .map(|provider| erase(Options::new().provider(provider).open().unwrap()));
    std::iter::once(simulated).chain(real).map(AsyncTransport::new)
}

fn on_every_backend(test: impl AsyncFn(&Net)) {
    for net in networks() {
        net.block_on(net.timeout(2 * MINUTE, test(&net))).unwrap();
    }
}

fn any_port(net: &Net) -> Address {
    SocketAddr::new(net.transport().info().local_ip, 0).into()
}

async fn link(net: &Net) -> ChannelPair {
    let acceptor = net.listen(&any_port(net)).unwrap();
    let (address, options) = (acceptor.local_addr().into(), ConnectOptions::new().timeout(MINUTE));
    let (outgoing, incoming) = zip(net.connect(&address, &options), acceptor.accept_next()).await;
    [outgoing.unwrap(), incoming.unwrap()]
}

fn filled(pool: &Pool, byte: u8) -> Buffer {
    let mut buffer = pool.take().unwrap();
    buffer.set_len(pool.buffer_size());
    buffer.fill(byte);
    buffer
}

async fn stream_and_close(net: &Net) {
    let ([sender, receiver], pool) = (link(net).await, net.transport().pool(200, 1000).unwrap());
    receiver
        .receive_from(&ReceivePool::new(net.transport().pool(4, 1000).unwrap(), 1).unwrap())
        .unwrap();
    let send = async {
        for number in 0..200 {
            sender.feed(filled(&pool, number)).await.unwrap();
        }
        assert!(sender.counters().stalls > 0, "the queue was never full");
        sender.flush().await.unwrap();
        assert_eq!(pool.available(), 200);
        sender.close(MINUTE).await.unwrap();
    };
    let receive = async {
        for number in 0..200 {
            assert_eq!(*receiver.receive().await.unwrap(), [number; 1000]);
        }
        assert_eq!(receiver.receive().await.unwrap_err().kind(), ErrorKind::PeerClosed);
    };
    zip(send, receive).await;
}

#[test]
fn a_stream_runs_under_block_on() {
    on_every_backend(stream_and_close);
}

#[test]
fn a_stream_runs_on_a_plain_executor_and_on_tokio() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    for provider in all_providers() {
        let net = AsyncTransport::new(erase(Options::new().provider(provider).open().unwrap()));
        let with_a_sleep = async || {
            stream_and_close(&net).await;
            net.sleep(Duration::from_millis(300)).await;
        };
        futures_lite::future::block_on(net.drive(with_a_sleep()));
        runtime.block_on(net.drive_on_tokio(with_a_sleep()));
        assert!(net.transport().counters().sleeps >= 2);
    }
}

#[rstest]
#[case::drive(async |_: &Simulation, net: &Net| net.drive(net.sleep(MINUTE)).await)]
#[case::drive_on_tokio(async |_: &Simulation, net: &Net| net.drive_on_tokio(link(net)).await)]
#[case::sleep(async |sim: &Simulation, _: &Net| sim.sleep(MINUTE).await)]
#[case::task(async |sim: &Simulation, _: &Net| sim.spawn(async {}).await)]
#[case::wait_for_events(async |_: &Simulation, net: &Net| {
    evfab_sim::wait_for_events(net.transport(), &mut Vec::new()).await
})]
fn the_simulator_names_an_executor_that_does_not_run_it<R>(
    #[case] wait: impl AsyncFn(&Simulation, &Net) -> R,
    #[values(false, true)] on_tokio: bool,
) {
    let sim = Simulation::new(3);
    let net = AsyncTransport::new(erase(sim.add_node("node").open()));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let run = || match on_tokio {
        true => drop(runtime.block_on(wait(&sim, &net))),
        false => drop(futures_lite::future::block_on(wait(&sim, &net))),
    };
    let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)).unwrap_err();
    let message = panic.downcast_ref::<&str>().unwrap();
    assert!(message.contains("tokio") && message.contains("Simulation::block_on"), "{message}");
}

#[test]
fn whatever_runs_the_simulation_may_drive_its_transports() {
    let sim = Simulation::new(3);
    sim.set_patience(Duration::ZERO);
    let [outer, net] = ["a", "b"].map(|name| AsyncTransport::new(erase(sim.add_node(name).open())));
    let naps = || {
        net.drive(async {
            for _ in 0..2000 {
                net.sleep(Duration::from_secs(1)).await;
            }
        })
    };
    outer.block_on(naps());

    let mut by_hand = std::pin::pin!(naps());
    while futures_lite::future::block_on(poll_once(&mut by_hand)).is_none() {
        sim.run_for(Duration::from_secs(1));
    }
    assert_eq!((sim.now() - Time::ZERO).as_secs(), 4000);
}

#[test]
fn a_rejection_brings_its_data() {
    on_every_backend(async |net| {
        let (acceptor, options) =
            (net.listen(&any_port(net)).unwrap(), ConnectOptions::new().data("who"));
        let answer = async {
            let request = acceptor.request().await.unwrap();
            assert_eq!(request.data(), b"who");
            acceptor.reject(request, b"no\x1b").unwrap();
        };
        let failed =
            zip(net.connect(&acceptor.local_addr().into(), &options), answer).await.0.unwrap_err();
        if net.transport().info().capabilities.contains(Capabilities::REJECT_DATA) {
            assert!(failed.to_string().ends_with("It said \"no\\x1b\""), "{failed}");
        }
    });
}

#[test]
fn rma_and_deregistration_can_be_awaited() {
    on_every_backend(async |net| {
        let ([initiator, target], pool) = (link(net).await, net.transport().pool(2, 64).unwrap());
        target.post_receive(pool.take().unwrap()).unwrap();
        let region = net
            .transport()
            .register_shared(&SharedMemory::allocate(128).unwrap(), Access::REMOTE)
            .unwrap();
        let handle = region.remote_handle().unwrap();
        let parts = initiator.write(filled(&pool, 9).into(), &handle, 32, Some(5)).await.unwrap();
        assert_eq!(net.notification().await, 5);
        let read = initiator.read(parts, &handle, 0).await.unwrap();
        assert_eq!(read.to_bytes(), [[0; 32], [9; 32]].concat());
        assert!(net.deregister(region).await.is_none());
        assert!(initiator.read(read, &handle, 0).await.is_err());
    });
}

#[test]
fn a_users_own_deregistration_ends_no_other_future() {
    on_every_backend(async |net| {
        let (began, pause) = (net.transport().now(), Duration::from_millis(50));
        for context in 0..4 {
            net.transport().register(vec![0; 8].into(), Access::LOCAL).unwrap().deregister(context);
        }
        net.sleep(pause).await;
        assert!(net.transport().now() - began >= pause);
    });
}

#[test]
fn the_boxed_layer_carries_bytes() {
    on_every_backend(async |net| {
        let network: Box<dyn MessageNetwork> = Box::new(Messages::new(net.clone(), 16));
        let acceptor = network.listen(&any_port(net)).unwrap();
        let (address, options) = (acceptor.local_addr().into(), ConnectOptions::new());
        let (client, server) = zip(network.connect(&address, &options), acceptor.accept()).await;
        let (client, server) = (client.unwrap(), server.unwrap());
        assert_eq!(
            client.send_copy(vec![0; 17].into()).await.unwrap_err().kind(),
            ErrorKind::TooLong
        );
        for _ in 0..20 {
            client.send_copy(Bytes::from_static(b"hello")).await.unwrap();
            assert_eq!(server.receive().await.unwrap(), "hello");
        }
        client.close(MINUTE).await.unwrap();
    });
}

#[test]
fn a_receive_that_times_out_loses_no_message() {
    on_every_backend(async |net| {
        let ([sender, receiver], pool) = (link(net).await, net.transport().pool(2, 8).unwrap());
        receiver.post_receive(pool.take().unwrap()).unwrap();
        net.timeout(Duration::from_millis(20), receiver.receive()).await.unwrap_err();
        sender.send(filled(&pool, 1)).await.unwrap();
        assert_eq!(*receiver.receive().await.unwrap(), [1; 8]);
    });
}

type Pending<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

/// Polls the last future first, which is the worst that an executor can do to their order.
async fn finish_backwards(mut futures: Vec<Pending<'_>>) {
    futures.reverse();
    std::future::poll_fn(|cx| {
        futures.retain_mut(|future| future.as_mut().poll(cx).is_pending());
        if futures.is_empty() { std::task::Poll::Ready(()) } else { std::task::Poll::Pending }
    })
    .await;
}

async fn started<'a>(futures: impl Iterator<Item = Pending<'a>>) -> Vec<Pending<'a>> {
    let mut pending = Vec::new();
    for mut future in futures {
        if poll_once(&mut future).await.is_none() {
            pending.push(future);
        }
    }
    pending
}

/// Each message follows a write of its number, so it must find that number or a later one.
#[test]
fn sends_and_writes_go_in_the_order_of_their_first_poll() {
    const COUNT: u8 = 200;
    on_every_backend(async |net| {
        let ([sender, receiver], pool) = (link(net).await, net.transport().pool(400, 999).unwrap());
        let exposed = SharedMemory::allocate(999).unwrap();
        let region = net.transport().register_shared(&exposed, Access::REMOTE).unwrap();
        let (sender, pool, handle) = (&sender, &pool, &region.remote_handle().unwrap());
        let both = |number: u8| -> [Pending<'_>; 2] {
            let [data, message] = [(); 2].map(|()| filled(pool, number));
            let write = async move { sender.write(data.into(), handle, 0, None).await.unwrap() };
            let send = async move {
                match number % 4 {
                    0 => drop(sender.send(message).await.unwrap()),
                    1 => drop(sender.send_parts(message.into()).await.unwrap()),
                    2 => sender.feed(message).await.unwrap(),
                    _ => sender.feed_parts(message.into()).await.unwrap(),
                }
            };
            [Box::pin(async move { drop(write.await) }), Box::pin(send)]
        };
        let mut futures = started((0..COUNT - 1).flat_map(both)).await;
        assert!(sender.counters().stalls > 0, "the queue was never full");
        let incoming = ReceivePool::new(net.transport().pool(4, 999).unwrap(), 1).unwrap();
        receiver.receive_from(&incoming).unwrap();
        let expect = async |numbers: std::ops::Range<u8>| {
            for number in numbers {
                assert_eq!(receiver.receive().await.unwrap()[0], number);
                let mut written = [0];
                exposed.read_at(0, &mut written).unwrap();
                assert!(written[0] >= number, "message {number} overtook its write");
            }
        };
        // Now the queue has room, which a newcomer must leave to those who wait.
        expect(0..20).await;
        futures.extend(started(both(COUNT - 1).into_iter()).await);
        zip(finish_backwards(futures), expect(20..COUNT)).await;
    });
}

/// Each future is a task of its own here, so one that is not woken stays where it is.
#[rstest]
fn a_dropped_future_gives_up_its_place(#[values(1, 2, 4)] dropped: u8, #[values(0, 1)] late: u8) {
    let sim = Simulation::new(3);
    let node = sim.add_node("node");
    let net = AsyncTransport::new(erase(node.open_with(&TransportOptions::new().send_depth(1))));
    sim.block_on(net.drive(async {
        let ([sender, receiver], pool) = (link(&net).await, net.transport().pool(7, 999).unwrap());
        let (sender, mut kept) = (Rc::new(sender), None);
        for number in 0..5 {
            let (sender, message) = (sender.clone(), filled(&pool, number));
            let mut feed = Box::pin(async move { sender.feed(message).await.unwrap() });
            match poll_once(&mut feed).await {
                None if number == dropped => kept = Some(feed),
                None => drop(sim.spawn(feed)),
                Some(()) => assert_eq!(number, 0),
            }
        }
        for number in (0..5).filter(|number| *number != dropped) {
            // Late is after it was told of the room.
            if number > dropped || late == 0 {
                net.sleep(Duration::from_millis(1)).await;
                drop(kept.take());
            }
            receiver.post_receive(pool.take().unwrap()).unwrap();
            assert_eq!(receiver.receive().await.unwrap()[0], number);
        }
        drop(kept);
        sender.flush().await.unwrap();
        assert_eq!(pool.available(), 7);
    }));
}

#[test]
fn every_waiting_future_learns_that_its_channel_has_closed() {
    let sim = Simulation::new(3);
    let options = TransportOptions::new().send_depth(1);
    let net = AsyncTransport::new(erase(sim.add_node("node").open_with(&options)));
    sim.block_on(net.drive(async {
        let ([sender, receiver], pool) = (link(&net).await, net.transport().pool(4, 999).unwrap());
        let sender = Rc::new(sender);
        let tasks = [0, 1, 2, 3].map(|number| {
            let (sender, message) = (sender.clone(), filled(&pool, number));
            sim.spawn(async move { sender.send(message).await.unwrap_err().error.kind() })
        });
        net.sleep(Duration::from_millis(1)).await;
        receiver.abort();
        for task in tasks {
            assert_eq!(task.await, Some(ErrorKind::PeerClosed));
        }
    }));
}

#[test]
fn boxed_messages_go_in_the_order_of_their_first_poll() {
    on_every_backend(async |net| {
        let network = Messages::new(net.clone(), 999);
        let acceptor = network.listen(&any_port(net)).unwrap();
        let (address, options) = (acceptor.local_addr().into(), ConnectOptions::new());
        let (client, server) = zip(network.connect(&address, &options), acceptor.accept()).await;
        let (client, server) = (&client.unwrap(), server.unwrap());
        let send = |number: u8| -> Pending<'_> {
            Box::pin(async move { client.send_copy(vec![number; 999].into()).await.unwrap() })
        };
        let receive = async {
            for number in 0..40 {
                assert_eq!(server.receive().await.unwrap()[0], number);
            }
        };
        zip(finish_backwards(started((0..40).map(send)).await), receive).await;
    });
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Dropped,
    Forgotten,
}

impl Fate {
    fn befall<T>(self, value: T) {
        if self == Self::Forgotten {
            std::mem::forget(value);
        }
    }

    /// Starts the future, and abandons it while it is pending.
    async fn interrupt(self, future: impl Future) {
        let mut future = Box::pin(future);
        assert!(poll_once(&mut future).await.is_none(), "it was not in flight");
        self.befall(future);
    }
}

/// Memory on the heap, where valgrind sees every use after a free. Only the buffer keeps it.
fn on_the_heap(net: &Net, byte: u8) -> Buffer {
    net.transport()
        .register(vec![byte; LARGE].into(), Access::LOCAL)
        .unwrap()
        .buffer(0..LARGE)
        .unwrap()
}

#[rstest]
fn abandoned_futures_leave_their_operations_whole(
    #[values(Fate::Dropped, Fate::Forgotten)] fate: Fate,
) {
    on_every_backend(async |net| {
        let [near, far] = link(net).await;
        let region =
            net.transport().register_shared(&vec![0; LARGE].into(), Access::REMOTE).unwrap();
        let handle = region.remote_handle().unwrap();
        fate.interrupt(far.receive_parts(on_the_heap(net, 0).into())).await;
        fate.interrupt(far.receive()).await;
        fate.interrupt(near.send(on_the_heap(net, 1))).await;
        fate.interrupt(near.write(on_the_heap(net, 2).into(), &handle, 0, None)).await;
        fate.interrupt(near.read(on_the_heap(net, 3).into(), &handle, 0)).await;
        fate.interrupt(near.send_parts(on_the_heap(net, 4).into())).await;
        fate.interrupt(net.sleep(Duration::from_millis(1))).await;

        let acceptor = net.listen(&any_port(net)).unwrap();
        fate.interrupt(acceptor.accept_next()).await;
        fate.interrupt(net.connect(&acceptor.local_addr().into(), &ConnectOptions::new())).await;
        fate.interrupt(near.close(MINUTE)).await;

        far.post_receive(on_the_heap(net, 0)).unwrap();
        assert!(far.receive().await.unwrap().iter().all(|byte| *byte == 4));
        near.closed().await.unwrap();
        fate.interrupt(net.deregister(region)).await;
        net.sleep(Duration::from_millis(50)).await;
        if fate == Fate::Dropped {
            assert_eq!(net.transport().counters().regions, 0);
        }
    });
}

#[rstest]
fn abandoned_handles_leave_memory_alone(
    #[values(Fate::Dropped, Fate::Forgotten)] fate: Fate,
    #[values(0, 1, 2)] first: usize,
) {
    for net in networks() {
        let ([near, far], exposed) = (net.block_on(link(&net)), SharedMemory::from(vec![0; LARGE]));
        let region = net.transport().register_shared(&exposed, Access::REMOTE).unwrap();
        let handle = region.remote_handle().unwrap();
        drop(exposed);
        net.block_on(async {
            for _ in 0..8 {
                far.post_receive(on_the_heap(&net, 0)).unwrap();
                near.feed(on_the_heap(&net, 1)).await.unwrap();
                Fate::Dropped
                    .interrupt(near.write(on_the_heap(&net, 2).into(), &handle, 0, None))
                    .await;
            }
        });
        let mut handles: [Option<Box<dyn std::any::Any>>; 3] =
            [Some(Box::new(near)), Some(Box::new(far)), Some(Box::new(region))];
        for index in 0..3 {
            fate.befall(handles[(first + index) % 3].take());
            net.block_on(net.sleep(Duration::from_micros(100)));
        }
        if fate == Fate::Dropped {
            let counters = net.transport().counters();
            assert_eq!((counters.channels, counters.traffic.sends_in_flight), (0, 0));
        }
        fate.befall(net);
    }
}
