//! Consumers and producers as processes that come, go and are killed.

use evfab_test_support::library;
use rustix::process::Signal;

use crate::common::{Folder, Running, assert_has, assert_refused};
use crate::{TCP, count, finish, run, signal, start};

fn name(test: &str) -> String {
    format!("{test}-{}", std::process::id())
}

fn consumer(folder: &Folder, name: &str, options: &str) -> Running {
    let mut consumer =
        start(folder.evfab(&format!("consume {name} --start-timeout 120 {options}")));
    consumer.log_line_with("looking for builders");
    consumer
}

#[test]
fn two_consumers_get_every_event_once_between_them() {
    for backend in [Some("events"), library().map(|_| TCP)].into_iter().flatten() {
        let (folder, name) = (Folder::new(), name("two"));
        let mut consumers = [(); 2].map(|()| consumer(&folder, &name, "--digest --rate 50000"));
        let mut monitor = consumer(&folder, &name, "--monitor");
        let line = format!(
            "{backend} --sources 3 --builders 2 --events 50003 --publish {name} --output data --fail-on-loss"
        );
        run(folder.evfab(&line), 0);
        let (shares, (files, _)) =
            (consumers.each_mut().map(|it| finish(it, 0)), run(folder.evfab("inspect data"), 0));
        assert!(
            shares.iter().all(|share| count(share, "events") > 0)
                && count(&finish(&mut monitor, 0), "blocks") > 0
        );
        for key in ["events", "bytes"] {
            assert_eq!(
                shares.iter().map(|share| count(share, key)).sum::<u64>(),
                count(&files, key)
            );
        }
        let digest = |result: &serde_json::Value| {
            u64::from_str_radix(result["digest"].as_str().unwrap(), 16).unwrap()
        };
        assert_eq!(
            (digest(&shares[0]).wrapping_add(digest(&shares[1])), count(&files, "events")),
            (digest(&files), 50003)
        );
    }
}

#[test]
fn with_a_consumer_killed_or_stopped_the_run_goes_on_and_the_accounts_add_up() {
    let (Some(_), folder, name) = (library(), Folder::new(), name("killed")) else { return };
    // It holds its first block for ever.
    let victim = consumer(&folder, &name, "--rate 0.001");
    let mut events = folder.evfab(&format!(
        "{TCP} --sources 3 --builders 1 --block-events 100 --events 100003 --publish {name}"
    ));
    events.env("EVFAB_LOG", "info");
    let mut events = start(events);
    events.log_line_with("a worker has joined");
    while events.log_line_with(" built, ").contains("; 0 built") {}
    let stopped = consumer(&folder, &name, "--rate 0.001 --monitor");
    signal(&stopped, Signal::STOP);
    signal(&victim, Signal::KILL);
    events.log_line_with("a worker has died");
    let mut survivor = consumer(&folder, &name, "");
    let (summary, share) = (finish(&mut events, 0), finish(&mut survivor, 0));
    assert_eq!(
        ["events_built", "events_lost", "events_total"].map(|key| count(&summary, key)),
        [99903, 100, 100003]
    );
    assert_eq!(
        (count(&share, "events"), count(&summary["fragments_lost"], "abandoned")),
        (99903, 300)
    );
    assert!(!std::fs::read_to_string("/proc/net/unix").unwrap().contains(&name));
}

#[test]
fn a_run_with_no_consumer_and_a_consumer_with_no_run_both_end_and_say_why() {
    let (folder, name) = (Folder::new(), name("alone"));
    let mut lonely = start(folder.evfab(&format!("consume {name} --start-timeout 0.05")));
    lonely.log_line_with("no builder on this host offered");
    lonely.expect_status(1);
    assert_has(
        run(folder.evfab(&format!("events --nodes 1 --publish {name} --sink-timeout 0.1")), 1).1,
        &["no worker finished"],
    );
    assert_refused(&mut folder.evfab("events --publish a/b --check"), "is no name");
    assert_refused(&mut folder.evfab("events --producers a"), "real --backend");
    if library().is_some() {
        let line = format!("{TCP} --nodes 1 --events 1000 --publish {name} --sink-timeout 0.1");
        assert_has(run(folder.evfab(&line), 1).1, &["the sink hangs", "built nothing"]);
    }

    let mut orphan = consumer(&folder, &name, "");
    let mut events =
        start(folder.evfab(&format!("events --nodes 1 --seconds 1000 --publish {name}")));
    events.log_line_with(" built, ");
    signal(&events, Signal::KILL);
    orphan.log_line_with("rank 0 has died");
    assert!(count(&finish(&mut orphan, 1), "events") > 0);
}

#[test]
fn producers_feed_the_sources_and_one_that_is_killed_is_replaced() {
    let (Some(_), folder, name) = (library(), Folder::new(), name("fed")) else { return };
    let producer =
        |options: &str| start(folder.evfab(&format!("produce {name} --size 77 {options}")));
    let mut events = start(folder.evfab(&format!(
        "{TCP} --sources 2 --builders 2 --producers {name} --checksums --events 30011 --output data"
    )));
    let (mut steady, mut victim) =
        (producer("--rank 0 --events 30011"), producer("--rank 1 --rate 50"));
    victim.log_line_with("feeding rank 1");
    while events.log_line_with(" built, ").contains("; 0 built") {}
    signal(&victim, Signal::KILL);
    events.log_line_with("the producer has gone");
    assert_refused(
        &mut folder.evfab(&format!("produce {name} --rank 1 --size 1MiB")),
        "at most 216 bytes",
    );
    let mut replacement = producer("--rank 1");
    let summary = finish(&mut events, 0);
    assert_eq!(["events_built", "events_total"].map(|key| count(&summary, key)), [30011; 2]);
    assert_eq!(count(&finish(&mut steady, 0), "untaken"), 0);
    let rest = finish(&mut replacement, 0);
    assert!(count(&rest, "fragments") - count(&rest, "untaken") < 30011);
    assert_eq!(count(&run(folder.evfab("inspect data"), 0).0, "bytes"), 30011 * 2 * (77 + 24));
}

#[test]
fn a_stop_waits_a_second_at_most_for_a_producer_that_lags() {
    let (Some(_), folder, name) = (library(), Folder::new(), name("lags")) else { return };
    let mut events = start(
        folder.evfab(&format!("{TCP} --sources 2 --builders 1 --producers {name} --seconds 0.5")),
    );
    // The slow one would take 20 minutes to catch up.
    let producers = ["--rank 0", "--rank 1 --rate 10"]
        .map(|options| start(folder.evfab(&format!("produce {name} {options}"))));
    let summary = finish(&mut events, 0);
    let taken = producers
        .map(|mut it| finish(&mut it, 0))
        .map(|it| count(&it, "fragments") - count(&it, "untaken"));
    assert_eq!([count(&summary, "events_total"), count(&summary, "events_built")], taken);
    assert!(taken[1] < taken[0] && count(&summary, "events_lost") == 0);
}

#[test]
fn a_producer_that_comes_after_the_run_has_gone_on_learns_where_it_is() {
    let (Some(_), folder, name) = (library(), Folder::new(), name("late")) else { return };
    let line = format!(
        "events --backend tcp --peer-timeout 30 --source-timeout 0.5 --sources 3 --builders 1 --producers {name}"
    );
    let producer =
        |rank| start(folder.evfab(&format!("produce {name} --rank {rank} --rate 20000")));
    let (mut events, _steady) = (start(folder.evfab(&line)), [producer(0), producer(1)]);
    while events.log_line_with(" built, ").contains(" 0 incomplete") {}
    let _late = producer(2);
    assert!((0..30).any(|_| !events.log_line_with(" built, ").contains("; 0 built")));
}

#[test]
fn a_builder_whose_last_worker_has_left_fails_the_run() {
    let (Some(_), folder, name) = (library(), Folder::new(), name("left")) else { return };
    let mut worker = consumer(&folder, &name, "");
    let mut events = start(
        folder.evfab(&format!("{TCP} --nodes 1 --rate 10000 --publish {name} --sink-timeout 2")),
    );
    while events.log_line_with(" built, ").contains("; 0 built") {}
    signal(&worker, Signal::INT);
    events.log_line_with("its workers took nothing");
    assert_eq!(
        count(&finish(&mut events, 1), "events_built"),
        count(&finish(&mut worker, 0), "events")
    );
}
