//! An application that polls, written against the five traits.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::BufMut;
use evfab_api::prelude::*;
use evfab_api::{
    AcceptOptions, Access, Address, BoxTransport, Completion, ConnectOptions, ErrorKind, Event,
    EventKind, HandleId, Parts, ReceivePool, RemoteHandle, SharedMemory, erase,
};
use evfab_sim::{Profile, Simulation};

use super::{Outcome, PATIENCE};

const LISTENER: u64 = 1;
const CLIENT: u64 = 2;
const SERVER: u64 = 3;

/// Hands out events by their kind, in whichever order they came.
struct Inbox<'a, T> {
    transport: &'a T,
    events: Vec<Event>,
}

macro_rules! take {
    ($inbox:ident, $context:expr, $pattern:pat => $value:expr) => {{
        #[allow(unused_variables)]
        let wanted = |event: &Event| event.context == $context && matches!(&event.kind, $pattern);
        let $pattern = $inbox.take(wanted).kind else { unreachable!() };
        $value
    }};
}

impl<T: Transport> Inbox<'_, T> {
    fn take(&mut self, wanted: impl Fn(&Event) -> bool) -> Event {
        loop {
            if let Some(index) = self.events.iter().position(&wanted) {
                return self.events.remove(index);
            }
            let count = self.transport.next_events(&mut self.events, Some(PATIENCE));
            assert!(count > 0, "nothing follows {:?}", self.events);
        }
    }
}

/// Connects a transport to itself, and moves data in every way that a channel has.
pub fn talk_to_itself<T: Transport>(transport: &T) -> Outcome {
    let mut inbox = Inbox { transport, events: Vec::new() };
    let pool = transport.pool(16, 256)?;
    let buffer = |bytes: &[u8]| {
        let mut buffer = pool.take().unwrap();
        buffer.put_slice(bytes);
        buffer
    };
    let any_port = Address::from(SocketAddr::new(transport.info().local_ip, 0));
    let acceptor = transport.listen(&any_port, LISTENER)?;
    let address = acceptor.local_addr().into();

    let options = ConnectOptions::new().context(9).data("who").timeout(PATIENCE);
    let stranger = transport.connect(&address, &options)?;
    acceptor.reject(take!(inbox, LISTENER, EventKind::Request(request) => request), b"no")?;
    let end = take!(inbox, 9, EventKind::Closed(end) => end);
    assert!(matches!(end.unwrap_err().kind(), ErrorKind::Rejected | ErrorKind::Refused));
    stranger.abort();

    let client = transport.connector().connect(&address, &options.context(CLIENT))?;
    let Event { source, kind, .. } = inbox.take(|event| event.context == LISTENER);
    let EventKind::Request(request) = kind else { panic!("{kind:?}") };
    assert_eq!((source, request.data()), (acceptor.id(), &b"who"[..]));
    let server = acceptor.accept(request, &AcceptOptions::new().data("me").timeout(PATIENCE))?;
    server.set_context(SERVER);
    assert_eq!(inbox.take(|event| event.context == CLIENT).source, client.id());
    take!(inbox, SERVER, EventKind::Connected => ());
    assert_eq!((client.peer_data(), client.peer()), (b"me".into(), Some(acceptor.local_addr())));

    server.receive(buffer(b""), 10)?;
    client.send(buffer(b"one"), 11)?;
    let Completion { buffer: message, token, result, .. } =
        take!(inbox, SERVER, EventKind::Received(done) => done);
    assert_eq!((&message[..], token, result), (&b"one"[..], 10, Ok(())));
    assert_eq!(take!(inbox, CLIENT, EventKind::Sent(done) => done.token), 11);

    server.receive_parts(buffer(b"").into(), 12)?;
    client.send_parts([buffer(b"tw"), buffer(b"o")].into_iter().collect(), 13)?;
    let parts = take!(inbox, SERVER, EventKind::ReceivedParts(done) => done.into_result()?);
    assert_eq!(parts.to_bytes(), b"two");
    take!(inbox, CLIENT, EventKind::SentParts(done) => done.result?);

    server.receive_from(&ReceivePool::new(transport.pool(4, 256)?, 1)?)?;
    client.send_batch(&mut VecDeque::from([(buffer(b"3"), 0), (buffer(b"4"), 0)]))?;
    client.send_copy(&pool, &b"5"[..], 0)?;
    for expected in ["3", "4", "5"] {
        let message = take!(inbox, SERVER, EventKind::Received(done) => done.into_result()?);
        assert_eq!(message.into_bytes(), expected);
    }

    let memory = SharedMemory::allocate(4096)?;
    let mut window = transport.register_shared(&memory, Access::REMOTE)?;
    let handle = RemoteHandle::from_bytes(&window.remote_handle()?.to_bytes())?;
    client.write(Parts::from(buffer(b"written!")), &handle, 8, Some(77), 14)?;
    take!(inbox, CLIENT, EventKind::Written(done) => done.result?);
    let notified = inbox.take(|event| matches!(event.kind, EventKind::Notified(77)));
    assert_eq!(notified.source, HandleId::TRANSPORT);
    assert_eq!(memory.load_u64(8)?.to_ne_bytes(), *b"written!");
    client.read(buffer(&[0; 7]).into(), &handle, 8, 15)?;
    let parts = take!(inbox, CLIENT, EventKind::Read(done) => done.into_result()?);
    assert_eq!(parts.to_bytes(), b"written");
    window.deregister(16);
    assert!(take!(inbox, 16, EventKind::Deregistered(memory) => memory).is_none());

    assert!(transport.cancel_timer(transport.set_timer(transport.now() + PATIENCE, 17)));
    let due = transport.now() + Duration::from_millis(1);
    transport.set_timer(due, 18);
    take!(inbox, 18, EventKind::Timer => assert!(transport.now() >= due));

    assert_eq!((client.counters().messages_sent, server.counters().bytes_received), (5, 9));
    assert_eq!(transport.counters().traffic.bytes_written, 8);
    client.close(PATIENCE);
    take!(inbox, CLIENT, EventKind::Closed(end) => end?);
    let end = take!(inbox, SERVER, EventKind::Closed(end) => end);
    assert_eq!(end.unwrap_err().kind(), ErrorKind::PeerClosed);
    let refused = client.send(buffer(b"late"), 0).unwrap_err();
    assert_eq!((&refused.value[..], refused.error.kind()), (&b"late"[..], ErrorKind::Closed));
    Ok(())
}

#[test]
fn it_runs_on_each_profile() -> Outcome {
    for profile in [Profile::Strict, Profile::Verbs, Profile::Tcp] {
        talk_to_itself(&Simulation::with_profile(1, profile).add_node("host").open())?;
    }
    Ok(())
}

#[test]
fn it_runs_on_boxed_traits() -> Outcome {
    let transport: BoxTransport = erase(Simulation::new(1).add_node("host").open());
    talk_to_itself(&transport)
}
