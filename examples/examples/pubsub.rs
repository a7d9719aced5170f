//! Publishers and subscribers by tag, as in netio3, on tokio's multi-threaded runtime.
//!
//! Each subscriber has a link to each publisher, and there a task of its own. One that falls behind
//! runs out of credits, which stalls only that task. It then misses messages, and is told how many.
//!
//! `cargo run --example pubsub`

use std::net::SocketAddr;
use std::time::Duration;

use evfab::ConnectOptions;
use evfab::bytes::{Buf, Bytes};
use evfab::event_builder::BoxError;
use evfab::event_builder::handle::LinkHandle;
use evfab::event_builder::link::LinkOptions;
use evfab::handle::{AcceptorHandle, ThreadOptions, TransportHandle};
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

/// The tags of each publisher.
const PUBLISHERS: [&[u8]; 2] = [&[1, 2], &[3]];
/// The tags of each subscriber. The last is the slow one.
const SUBSCRIBERS: [&[u8]; 3] = [&[1, 3], &[1, 2, 3], &[2, 3]];
const MESSAGES_PER_TAG: u32 = 5_003;
/// The messages that a publisher keeps for a subscriber that is behind.
const BACKLOG: usize = 1024;

/// On the wire a message is its tag, its number within the tag, and bytes that follow from these.
fn message(tag: u8, number: u32) -> Bytes {
    let payload = (0..number % 200).map(|place| (number + place) as u8 ^ tag);
    [tag].into_iter().chain(number.to_le_bytes()).chain(payload).collect()
}

fn link_options() -> LinkOptions {
    LinkOptions::new().message_size(8192).credits(4).liveness(Duration::from_secs(20))
}

/// Passes on what one subscriber wants. A message of tag 0 says how many it has missed.
async fn forward(
    link: LinkHandle,
    mut messages: broadcast::Receiver<Bytes>,
) -> Result<(), BoxError> {
    loop {
        match messages.recv().await {
            Ok(message) => link.push(&message).await?,
            Err(RecvError::Lagged(missed)) => {
                link.push(&[&[0][..], &(missed as u32).to_le_bytes()].concat()).await?
            }
            Err(RecvError::Closed) => return Ok(link.finish().await?),
        }
    }
}

async fn publish(acceptor: AcceptorHandle, tags: &[u8]) -> Result<(), BoxError> {
    let (mut queues, mut tasks) = (Vec::new(), JoinSet::new());
    for _ in SUBSCRIBERS {
        let channel = acceptor.accept_next().await?;
        let (wanted, (queue, messages)) = (channel.peer_data(), broadcast::channel(BACKLOG));
        tasks.spawn(forward(LinkHandle::open(channel, &link_options()).await?, messages));
        queues.push((wanted, queue));
    }
    for number in 0..MESSAGES_PER_TAG {
        for &tag in tags {
            let message = message(tag, number);
            for (_, queue) in queues.iter().filter(|(wanted, _)| wanted.contains(&tag)) {
                queue.send(message.clone())?;
            }
        }
        // A detector sets the pace, whoever listens.
        if number % 50 == 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
    drop(queues);
    tasks.join_all().await.into_iter().collect()
}

/// Checks every message of one link, and returns how many it received and missed.
async fn check(link: LinkHandle, tags: &[u8]) -> Result<(u32, u32), BoxError> {
    let (mut received, mut missed, mut next) = (0, 0, [0; 256]);
    while let Some(bytes) = link.receive().await? {
        let mut header = &bytes[..];
        let (tag, number) = (header.try_get_u8()?, header.try_get_u32_le()?);
        if tag == 0 {
            missed += number;
            continue;
        }
        let earliest = std::mem::replace(&mut next[usize::from(tag)], number + 1);
        if !tags.contains(&tag) || number < earliest || bytes[..] != message(tag, number) {
            return Err(format!("message {number} of tag {tag} is wrong").into());
        }
        received += 1;
    }
    link.closed().await?;
    Ok((received, missed))
}

/// Subscribes at every publisher, but reads nothing until `start` has ended.
async fn subscribe(
    net: TransportHandle,
    publishers: Vec<SocketAddr>,
    tags: &'static [u8],
    start: impl Future,
) -> Result<(u32, u32), BoxError> {
    let mut links = Vec::new();
    for publisher in publishers {
        let channel = net.connect(&publisher.into(), &ConnectOptions::new().data(tags)).await?;
        links.push(LinkHandle::open(channel, &link_options()).await?);
    }
    start.await;
    let (mut received, mut missed) = (0, 0);
    for counts in
        JoinSet::from_iter(links.into_iter().map(|link| check(link, tags))).join_all().await
    {
        let counts = counts?;
        (received, missed) = (received + counts.0, missed + counts.1);
    }
    println!("tags {tags:?}: {received} messages received, {missed} missed");
    if received + missed != tags.len() as u32 * MESSAGES_PER_TAG {
        return Err("messages were lost without a word".into());
    }
    Ok((received, missed))
}

/// A transport on a thread of its own. Each publisher and subscriber would be on its own host.
fn open() -> Result<TransportHandle, BoxError> {
    Ok(TransportHandle::spawn(&ThreadOptions::new(), || evfab::libfabric::Options::new().open())?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (publishing, subscribing) = (open()?, open()?);
    let (mut publishers, mut addresses) = (JoinSet::new(), Vec::new());
    for tags in PUBLISHERS {
        let acceptor =
            publishing.listen(&SocketAddr::new(publishing.info().local_ip, 0).into()).await?;
        addresses.push(acceptor.local_addr());
        publishers.spawn(publish(acceptor, tags));
    }

    // The slow subscriber reads nothing until the others have ended, so it cannot have held them up.
    let [quick @ .., slow] = SUBSCRIBERS;
    let (others_have_ended, start) = oneshot::channel::<()>();
    let slow = tokio::spawn(subscribe(subscribing.clone(), addresses.clone(), slow, start));
    let quick = quick.map(|tags| subscribe(subscribing.clone(), addresses.clone(), tags, async {}));
    for counts in JoinSet::from_iter(quick).join_all().await {
        counts?;
    }
    drop(others_have_ended);
    if slow.await??.1 == 0 {
        return Err("the slow subscriber has missed nothing, so its backlog has no bound".into());
    }
    publishers.join_all().await.into_iter().collect::<Result<(), _>>()?;
    tokio::join!(publishing.shutdown(), subscribing.shutdown());
    println!("every message is accounted for");
    Ok(())
}
