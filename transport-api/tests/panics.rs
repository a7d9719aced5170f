//! A provider may run the user's code, such as a log subscriber, and so may panic in any call. Memory
//! that it may still use must not come free then.
#![cfg(feature = "mock")]

use std::net::Ipv4Addr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;

use evfab_api::mock::MockProvider;
use evfab_api::prelude::*;
use evfab_api::provider::{
    ControlEvent, Dialect, Engine, EngineChannel, OsSleeper, Polled, Quirks, Registered,
};
use evfab_api::{
    Access, Capabilities, ConnectOptions, EventKind, Parts, SharedMemory, TransportInfo,
    TransportOptions,
};

/// An engine with one open channel, over a provider that `script` tells what else to do.
fn connected(
    script: impl FnOnce(&mut MockProvider),
) -> (Engine<MockProvider>, EngineChannel<MockProvider>) {
    let mut provider = MockProvider::new();
    script(&mut provider);
    let mut info = TransportInfo::new("mock", Ipv4Addr::LOCALHOST.into());
    info.capabilities = Capabilities::RMA;
    let (sleeper, (dialled, connections)) =
        (Rc::new(OsSleeper::new().unwrap()), std::sync::mpsc::channel());
    provider.expect_info().return_const(info);
    provider.expect_dialect().return_const(Dialect::Tcp);
    provider.expect_quirks().return_const(Quirks::RMA_OUTLIVES_REGION);
    provider.expect_sleeper().returning_st(move || sleeper.clone());
    provider.expect_coarse_now().returning(OsSleeper::coarse_now);
    provider.expect_register().returning(|_, _| Ok(Registered::new(0, 0, 0, 0)));
    provider.expect_deregister().return_const(Ok(()));
    provider.expect_receive().return_const(Ok(()));
    provider.expect_close_endpoint().return_const(Ok(()));
    provider.expect_read_completions().return_const(Polled::Empty);
    provider.expect_connect().returning(move |channel, _, _| {
        dialled.send(ControlEvent::Connected { channel, data: Vec::new() }).unwrap();
        Ok(())
    });
    provider.expect_read_control().returning(move || connections.try_recv().ok());

    let engine = Engine::new(provider, &TransportOptions::new());
    let channel = engine.connect(&"127.0.0.1:1".parse().unwrap(), &ConnectOptions::new()).unwrap();
    let mut events = Vec::new();
    while engine.poll(&mut events) == 0 {}
    assert!(matches!(events[0].kind, EventKind::Connected));
    (engine, channel)
}

fn panics<R>(action: impl FnOnce() -> R) -> bool {
    catch_unwind(AssertUnwindSafe(action)).is_err()
}

#[test]
fn parts_stay_taken_if_their_post_panics() {
    let (engine, channel) = connected(|provider| {
        provider.expect_send().returning(|_, _, _, _| panic!("after taking the message"));
    });
    let pool = engine.pool(1, 8).unwrap();
    assert!(panics(|| channel.send_parts(Parts::from(pool.take().unwrap()), 0)));
    assert_eq!(pool.available(), 0);
}

#[test]
fn a_close_that_panics_does_not_count() {
    let (closes, closed) = std::sync::mpsc::channel();
    let (engine, channel) = connected(|provider| {
        provider.expect_close_endpoint().once().returning(|_| panic!("before closing"));
        provider.expect_close_endpoint().returning(move |id| {
            closes.send(id).unwrap();
            Ok(())
        });
    });
    channel.receive(engine.pool(1, 8).unwrap().take().unwrap(), 0).unwrap();
    assert!(panics(|| channel.abort()));
    channel.abort();
    assert_eq!(closed.try_recv(), Ok(channel.id()));
}

#[test]
#[allow(unsafe_code)]
fn memory_that_peers_can_reach_stays_if_its_fence_panics() {
    let (engine, _channel) = connected(|provider| {
        provider.expect_fence().returning(|_, _| panic!("before the fence"));
    });
    let owner = Arc::new(std::sync::atomic::AtomicU64::new(0));
    let start = std::ptr::NonNull::new(owner.as_ptr().cast()).unwrap();
    // SAFETY: the word lives as long as its `Arc`, and nothing else accesses it.
    let memory = unsafe { SharedMemory::from_raw(start, 8, owner.clone()) };
    drop((engine.register_shared(&memory, Access::REMOTE_WRITE).unwrap(), memory));
    assert!(panics(|| engine.poll(&mut Vec::new())));
    assert_eq!(Arc::strong_count(&owner), 2);
}
