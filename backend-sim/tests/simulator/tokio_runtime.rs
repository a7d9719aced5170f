//! Code that was written for tokio, in the simulator.

use std::time::Duration;

use evfab_api::handle::TransportHandle;
use evfab_api::{ReceivePool, Time};
use evfab_sim::{Campaign, Fault, FaultKind, Simulation};
use evfab_test_support::examples::channel_between;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

/// Three tasks send at their own pace. Returns who came when, on tokio's clock.
async fn application(client: TransportHandle, server: TransportHandle) -> Vec<(u8, Duration)> {
    let (start, (sender, mut arrivals)) = (Instant::now(), mpsc::channel(2));
    let (near, far) = channel_between(&client, &server).await.unwrap();
    let pool = client.pool(4, 4096).await.unwrap();
    for task in 1..=3 {
        let (near, pool) = (near.clone(), pool.clone());
        tokio::spawn(async move {
            for _ in 0..5 {
                sleep(Duration::from_micros(700 * u64::from(task))).await;
                let mut buffer = pool.acquire().await;
                buffer.set_len(4096);
                buffer[0] = task;
                near.send(buffer).await.unwrap();
            }
        });
    }
    tokio::spawn(async move {
        far.receive_from(&ReceivePool::new(server.pool(4, 4096).await.unwrap(), 1).unwrap())
            .await
            .unwrap();
        while let Ok(Ok(message)) = timeout(Duration::from_secs(60), far.receive()).await {
            sender.send((message[0], start.elapsed())).await.unwrap();
        }
    });
    let mut all = Vec::new();
    while let Some(arrival) = arrivals.recv().await {
        all.push(arrival);
    }
    all
}

fn run(sim: &Simulation) -> Vec<(u8, Duration)> {
    let [client, server] = ["client", "server"].map(|name| sim.add_node(name).open_handle());
    sim.block_on_tokio(application(client, server))
}

#[test]
fn a_seed_gives_the_same_run_under_tokio() {
    let [first, again, other] = [1, 1, 2].map(|seed| {
        let sim = Simulation::new(seed);
        (run(&sim), sim.trace_hash(), sim.now())
    });
    assert_eq!(first, again);
    assert_ne!(first.1, other.1);
    let silence = first.2 - (Time::ZERO + first.0[14].1);
    assert_eq!(silence.as_millis(), 60_000, "both clocks agree");
    Campaign::new(0..20).run(|sim| assert_eq!(run(sim).len(), 15));
}

#[test]
fn a_crash_in_a_long_sleep_comes_at_its_time() {
    let sim = Simulation::new(1);
    let net = sim.add_node("a").open_handle();
    let due = Duration::from_micros(5_000_250);
    sim.inject(Fault::new(FaultKind::Crash, "a").at(due));
    let waited = sim.block_on_tokio(async {
        let start = Instant::now();
        tokio::select! {
            biased;
            _ = net.stopped() => start.elapsed(),
            () = sleep(Duration::from_secs(3600)) => Duration::MAX,
        }
    });
    assert_eq!(waited, due);
}

#[test]
#[should_panic(expected = "deadlock")]
fn a_wait_that_nothing_can_end_is_a_deadlock() {
    let sim = Simulation::new(1);
    let net = sim.add_node("a").open_handle();
    sim.set_time_limit(Duration::from_secs(600));
    let _ = sim.block_on_tokio(net.notification());
}
