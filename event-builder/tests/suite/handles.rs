//! Links, byte streams and meshes as futures.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use evfab_api::aio::try_join;
use evfab_api::handle::{ThreadOptions, TransportHandle};
use evfab_event_builder::Error;
use evfab_event_builder::handle::{ByteStream, LinkHandle, MeshHandle, RankEvent};
use evfab_event_builder::link::{LinkError, LinkOptions, SendError};
use evfab_event_builder::mesh::MeshOptions;
use evfab_sim::{Campaign, Chaos, Fault, FaultKind, Simulation};
use evfab_test_support::examples::channel_between;
use futures_util::future::{join, join_all};
use futures_util::{SinkExt, StreamExt, TryStreamExt};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use crate::{micros, millis, seeds};

fn small() -> LinkOptions {
    LinkOptions::new().message_size(300).credits(3).batch_buffers(2).liveness(millis(200))
}

fn nets(sim: &Simulation) -> [TransportHandle; 2] {
    ["a", "b"].map(|name| sim.add_node(name).open_handle())
}

async fn links([a, b]: &[TransportHandle; 2]) -> Result<(LinkHandle, LinkHandle), Error> {
    let ((near, far), options) = (channel_between(a, b).await?, small());
    try_join(LinkHandle::open(near, &options), LinkHandle::open(far, &options)).await
}

async fn streams([a, b]: &[TransportHandle; 2], options: LinkOptions) -> (ByteStream, ByteStream) {
    let (near, far) = channel_between(a, b).await.unwrap();
    try_join(ByteStream::open(near, &options), ByteStream::open(far, &options)).await.unwrap()
}

fn pattern(number: usize, len: usize) -> Bytes {
    (0..len).map(|place| (number * 31 + place * 7) as u8).collect()
}

/// Sends and pushes numbers, and drops futures. Returns those that were accepted, and the outcome.
async fn send_some(net: &TransportHandle, link: &LinkHandle, seed: u64) -> (Vec<u16>, bool) {
    let (mut random, mut accepted) = (ChaCha8Rng::seed_from_u64(seed), Vec::new());
    let Ok(pool) = net.pool(8, 300).await else { return (accepted, false) };
    for number in 0..random.random_range(0..300u16) {
        let mut message = pattern(number.into(), random.random_range(2..=296)).to_vec();
        message[..2].copy_from_slice(&number.to_le_bytes());
        let (way, patience) = (random.random_range(0..8), micros(random.random_range(0..100)));
        let send = async {
            if way > 1 {
                return link.push(&message).await;
            }
            let mut buffer = pool.acquire().await;
            buffer.set_len(message.len());
            buffer.copy_from_slice(&message);
            link.send(buffer, 5).await.map_err(|refused| refused.error)
        };
        accepted.extend((net.timeout(patience, send).await == Ok(Ok(()))).then_some(number));
    }
    (accepted, link.finish().await.is_ok())
}

/// The numbers that came, and whether the peer's finish followed them.
async fn receive_all(net: &TransportHandle, link: &LinkHandle) -> (Vec<u16>, bool) {
    let mut numbers = Vec::new();
    loop {
        let quick = net.timeout(micros(7), link.receive()).await;
        match if let Ok(next) = quick { next } else { link.receive().await } {
            Ok(Some(message)) => {
                let number = u16::from_le_bytes([message[0], message[1]]);
                assert_eq!(message[2..], pattern(number.into(), message.len())[2..]);
                numbers.push(number);
            }
            end => return (numbers, end.is_ok()),
        }
    }
}

#[test]
fn what_a_link_accepts_arrives_in_order_or_an_error_says_otherwise() {
    Campaign::new(seeds(0..120)).run(|sim| {
        let nets = nets(sim);
        let Ok((near, far)) = sim.block_on(links(&nets)) else { panic!("no fault has struck yet") };
        if sim.seed() % 2 == 1 {
            sim.unleash(Chaos::new(millis(2)));
        }
        let one_way = async |from: usize, sender, receiver| {
            let send = send_some(&nets[from], sender, 2 * sim.seed() + from as u64);
            join(send, receive_all(&nets[1 - from], receiver)).await
        };
        for ((accepted, is_confirmed), (received, has_ended)) in
            sim.block_on(join_all([one_way(0, &near, &far), one_way(1, &far, &near)]))
        {
            assert!(accepted.starts_with(&received), "{accepted:?} {received:?}");
            assert!(!(is_confirmed || has_ended) || accepted == received);
            assert!(!sim.plan().faults().is_empty() || (is_confirmed && has_ended));
        }
    });
}

#[test]
fn a_link_lives_while_nobody_polls_it_and_notices_a_silent_peer() {
    let sim = Simulation::new(1);
    let (near, far) = sim.block_on(links(&nets(&sim))).unwrap();
    let mut pushed = 0;
    while near.try_push(&[1; 296]).is_ok() {
        pushed += 1;
        sim.run_for(millis(500));
    }
    assert_eq!(pushed, 3 + 2, "the credits and the batches");
    drop(far.blocking_receive().unwrap());
    near.blocking_push(b"room again").unwrap();

    sim.inject(Fault::new(FaultKind::PowerLoss, "b").at(sim.now() - evfab_api::Time::ZERO));
    let silent = LinkError::Silent(millis(200));
    assert_eq!(near.blocking_receive(), Err(silent));
    assert_eq!(near.try_push(b""), Err(SendError::Failed(silent)));
    assert_eq!(
        io::Error::from(near.blocking_finish().unwrap_err()).kind(),
        io::ErrorKind::TimedOut
    );
}

#[test]
fn a_batch_leaves_by_itself_and_a_dropped_link_delivers_but_does_not_confirm() {
    let sim = Simulation::new(1);
    let (near, far) = sim.block_on(links(&nets(&sim))).unwrap();
    let start = sim.now();
    near.blocking_push(b"").unwrap();
    assert_eq!(far.blocking_receive().unwrap().unwrap().len(), 0);
    assert_eq!((sim.now() - start).as_millis(), 1);
    assert_eq!(near.try_push(&[0; 297]), Err(SendError::TooLong { len: 297, limit: 296 }));

    (0..5).for_each(|_| near.blocking_push(&[2; 296]).unwrap());
    drop(near);
    let items: Vec<_> = sim.block_on(far.messages().map(|item| item.is_ok()).collect());
    assert_eq!(items, [true, true, true, true, true, false]);
}

#[test]
fn a_message_that_only_a_sender_is_left_for_fails_the_link() {
    let sim = Simulation::new(1);
    let (near, far) = sim.block_on(links(&nets(&sim))).unwrap();
    let sender = far.sender();
    drop(far);
    sender.blocking_push(b"still sends").unwrap();
    assert!(near.blocking_receive().unwrap().is_some());
    near.blocking_push(b"for nobody").unwrap();
    assert!(near.blocking_finish().is_err());
    assert!(
        sim.block_on(sender.closed()).unwrap_err().to_string().contains("only senders are left")
    );
}

#[test]
fn a_link_is_a_sink_and_a_stream() {
    let sim = Simulation::new(1);
    let (near, far) = sim.block_on(links(&nets(&sim))).unwrap();
    let messages = || (0..101).map(|number| pattern(number, number * 2));
    let send = futures_util::stream::iter(messages()).map(Ok).forward(near.sink());
    let receive =
        far.messages().map_ok(|message| Bytes::copy_from_slice(&message)).try_collect::<Vec<_>>();
    assert_eq!(sim.block_on(join(send, receive)), (Ok(()), Ok(messages().collect())));
}

#[test]
fn a_link_needs_an_unused_channel_and_a_peer_that_opens_one() {
    let sim = Simulation::new(1);
    let [a, b] = nets(&sim);
    sim.block_on(async {
        let (near, far) = channel_between(&a, &b).await.unwrap();
        far.post_receive(b.pool(1, 4096).await.unwrap().acquire().await).unwrap();
        let used = LinkHandle::open(far.clone(), &small()).await.unwrap_err();
        assert!(used.to_string().contains("has been used"), "{used}");
        let alone = LinkHandle::open(near.clone(), &small()).await;
        assert!(matches!(alone, Err(Error::Link(LinkError::Silent(_)))), "{alone:?}");
        assert!(near.receive().await.unwrap_err().to_string().contains("has become a link"));
    });
}

/// Echoes frames of many lengths through the codec, as it would run on a socket.
async fn echo_frames(nets: [TransportHandle; 2], options: LinkOptions) {
    let (near, far) = streams(&nets, options).await;
    let server = tokio::spawn(async move {
        let (sink, frames) = Framed::new(far, LengthDelimitedCodec::new()).split();
        frames.map_ok(Bytes::from).forward(sink).await
    });
    let frames = || {
        [0, 1, 299, 70_001, 3, 1_000_003].into_iter().enumerate().map(|(n, len)| pattern(n, len))
    };
    let (mut sink, echoes) = Framed::new(near, LengthDelimitedCodec::new()).split();
    let client = tokio::spawn(async move {
        sink.send_all(&mut futures_util::stream::iter(frames()).map(Ok)).await?;
        sink.close().await
    });
    let echoes: Vec<_> = echoes.map_ok(Bytes::from).try_collect().await.unwrap();
    assert!(echoes.into_iter().eq(frames()));
    client.await.unwrap().unwrap();
    server.await.unwrap().unwrap();
}

#[test]
fn the_length_delimited_codec_runs_over_a_link_on_tcp_and_in_the_simulator() {
    let sim = Simulation::new(1);
    sim.block_on_tokio(echo_frames(nets(&sim), small()));
    if evfab_test_support::providers().contains(&"tcp") {
        let open = || evfab_libfabric::Options::new().provider("tcp").open();
        let nets = [(); 2].map(|()| TransportHandle::spawn(&ThreadOptions::new(), open).unwrap());
        let options = LinkOptions::new().liveness(Duration::from_secs(60));
        tokio::runtime::Runtime::new().unwrap().block_on(echo_frames(nets.clone(), options));
        nets.iter().for_each(|net| net.block_on(net.shutdown()));
    }
}

#[test]
fn a_byte_stream_ends_as_a_socket_does() {
    let sim = Simulation::new(1);
    let nets = nets(&sim);
    sim.block_on(async {
        let (mut client, mut server) = streams(&nets, small()).await;
        client.write_all(b"question").await.unwrap();
        client.shutdown().await.unwrap();
        assert_eq!(client.write(b"more").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        let mut text = String::new();
        server.read_to_string(&mut text).await.unwrap();
        server.write_all(b" and answer").await.unwrap();
        drop(server);
        assert_eq!(client.finish().await.unwrap_err().kind(), io::ErrorKind::InvalidData);
        client.read_to_string(&mut text).await.unwrap();
        assert_eq!((&*text, client.finish().await.ok()), ("question and answer", Some(())));

        let (mut client, mut server) = streams(&nets, small()).await;
        client.write_all(b"half is unread").await.unwrap();
        server.read_exact(&mut [0; 4]).await.unwrap();
        drop(server);
        assert_eq!(client.read(&mut [0]).await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    });
}

async fn mesh(sim: &Simulation, rank: usize, link_to_self: bool) -> MeshHandle {
    let addresses = (0..3).map(|rank| format!("rank{rank}:7000").parse().unwrap()).collect();
    let options = MeshOptions::new(rank, addresses).link(small()).link_to_self(link_to_self);
    MeshHandle::open(&sim.node(&format!("rank{rank}")).unwrap().open_handle(), options)
        .await
        .unwrap()
}

#[test]
fn every_rank_of_a_mesh_hears_every_other_whatever_the_order_of_starting() {
    Campaign::new(seeds(0..24)).run(|sim| {
        (0..3).for_each(|rank| drop(sim.add_node(&format!("rank{rank}"))));
        let link_to_self = sim.seed() % 2 == 0;
        let node = async |rank: usize| {
            sim.sleep(millis((sim.seed() + 5 * rank as u64) % 3 * 150)).await;
            let mesh = mesh(sim, rank, link_to_self).await;
            mesh.all_up().await.unwrap();
            let peers: Vec<_> = (0..3).filter(|peer| link_to_self || *peer != rank).collect();
            let send = join_all(peers.iter().map(async |peer| {
                let sender = mesh.sender(*peer).await.unwrap();
                for number in 0..57 {
                    sender.push(&pattern(rank + number, 100)).await.unwrap();
                }
            }));
            let receive = async {
                let mut counts = [0; 3];
                while counts.iter().sum::<usize>() < 57 * peers.len() {
                    if let Some(RankEvent::Message(from, message)) =
                        mesh.next_event().await.unwrap()
                    {
                        assert_eq!(message[..], pattern(from + counts[from], 100));
                        counts[from] += 1;
                    }
                }
            };
            join(send, receive).await;
            mesh.finish().await.unwrap();
            let rest: Vec<_> = mesh.events().try_collect().await.unwrap();
            assert!(
                rest.iter().all(|event| matches!(event, RankEvent::Down(_, Ok(())))),
                "{rest:?}"
            );
            assert!(matches!(mesh.sender(peers[0]).await, Err(Error::MeshEnded)));
        };
        sim.block_on(join_all([0, 1, 2].map(node)));
    });
}

#[test]
fn a_mesh_tells_of_a_rank_that_comes_and_goes_in_few_events() {
    let sim = Simulation::new(1);
    let nodes = [0, 1, 2].map(|rank| sim.add_node(&format!("rank{rank}")));
    sim.block_on(async {
        let own = mesh(&sim, 0, false).await;
        assert!(
            matches!(own.sender(0).await, Err(Error::Config(_))) && own.try_sender(9).is_none()
        );
        for _ in 0..5 {
            let _other = mesh(&sim, 1, false).await;
            let sender = own.sender(1).await.unwrap();
            sender.push(b"may be lost").await.unwrap();
            nodes[1].crash();
            nodes[1].restart();
            assert!(sender.closed().await.is_err());
        }
        assert!(matches!(own.finish().await, Err(Error::LinkTo { rank: 1, .. })));
        let events: Vec<_> = own.events().try_collect().await.unwrap();
        assert!(matches!(events[..], [RankEvent::Up(1), RankEvent::Down(1, Err(_))]), "{events:?}");
    });
}
