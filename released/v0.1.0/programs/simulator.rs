//! A user's tests in the simulator.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use evfab_api::prelude::*;
use evfab_api::{ConnectOptions, ErrorKind, EventKind, Time, TransportOptions};
use evfab_sim::{
    Campaign, Chaos, Fault, FaultKind, Network, Plan, PlanError, Profile, RegistrationCause,
    Simulation, Summary, next_events, parse_seeds, torture,
};

use super::Outcome;

const MILLI: Duration = Duration::from_millis(1);

fn dial_nobody(sim: &Simulation) {
    let (client, server) = (sim.add_node("client"), sim.add_node("server"));
    let transport = client.open_with(&TransportOptions::new());
    let outcome = client.spawn(async move {
        let _channel = transport.connect(&server.address(7000), &ConnectOptions::new()).unwrap();
        let mut events = Vec::new();
        next_events(&transport, &mut events).await;
        events.remove(0).kind
    });
    let Some(EventKind::Closed(Err(error))) = sim.block_on(outcome) else { panic!("not closed") };
    assert_eq!(error.kind(), ErrorKind::Refused);
}

#[test]
fn a_campaign_passes_and_a_seed_replays() -> Outcome {
    let campaign = Campaign::new(parse_seeds("0..=5")?).time_limit(Duration::from_secs(60));
    let Summary { runs, failures, trace_hash, faults, .. } = campaign.run(dial_nobody);
    assert_eq!(
        (runs, failures, faults.get(&FaultKind::Crash).copied().unwrap_or(0)),
        (6u64, 0u64, 0u64)
    );
    assert_eq!(campaign.check(dial_nobody)?.trace_hash, trace_hash);
    let run = campaign.run_seed(3, dial_nobody);
    assert_eq!(campaign.run_plan(run.plan(), dial_nobody).trace_hash(), run.trace_hash());
    assert!(run.failure().is_none() && campaign.shrink(&run, dial_nobody).is_none());
    let mut summary = Summary::default();
    summary.add(&run);
    assert_eq!(summary.runs, 1);
    Ok(())
}

#[test]
fn a_failure_shrinks_to_a_plan_that_replays() -> Outcome {
    let test = |sim: &Simulation| {
        let (node, _) = (sim.add_node("weak"), sim.add_node("spared"));
        for _ in 0..100 {
            sim.run_for(MILLI / 10);
            assert!(node.is_up() && node.restarts() == 0, "it went down");
        }
    };
    let chaos = Chaos::new(5 * MILLI)
        .only(&[FaultKind::Crash, FaultKind::Busy])
        .without(&[FaultKind::Busy])
        .sparing("spared")
        .intensity(4);
    let folder = tempfile::tempdir()?;
    let campaign = Campaign::new(0..200)
        .profile(Profile::Verbs)
        .chaos(chaos)
        .timeline(folder.path().join("timeline"));
    let failure = campaign.check(test).unwrap_err();
    assert!(failure.message().contains("it went down"));
    let path = failure.save_plan()?;
    let plan = Plan::load(&path)?;
    std::fs::remove_file(path)?;
    assert_eq!((plan.seed(), plan.profile()), (Some(failure.seed()), Some(Profile::Verbs)));
    assert_eq!((plan.faults()[0].kind(), plan.faults()[0].node()), (FaultKind::Crash, "weak"));
    assert!(&plan == failure.plan() && campaign.run_plan(&plan, test).failure().is_some());
    assert_eq!(Simulation::replay(&plan).seed(), failure.seed());
    Ok(())
}

#[test]
fn nodes_boot_crash_and_restart() -> Outcome {
    let sim = Simulation::with_profile(7, "sim:tcp".parse()?);
    assert_eq!((sim.seed(), sim.profile().name()), (7, "sim:tcp"));
    assert!(Profile::ALL.contains(&Profile::Tcp));
    sim.set_network(
        Network::new()
            .latency(MILLI)
            .jitter(MILLI)
            .bits_per_second(1 << 30)
            .wake_time(MILLI)
            .socket_buffer(1 << 16),
    );
    sim.set_time_limit(Duration::from_secs(60));
    sim.set_patience(Duration::from_secs(60));
    sim.unleash(Chaos::new(MILLI).only(&[FaultKind::Busy]));
    sim.record_timeline();
    let (node, boots) = (sim.add_node("a"), Rc::new(Cell::new(0)));
    let counter = boots.clone();
    node.boot(move |node| {
        counter.set(counter.get() + 1);
        async move { assert_eq!(node.name(), "a") }
    });
    sim.apply(&Plan::new([Fault::new(FaultKind::Crash, "a").at(MILLI).lasting(MILLI)]));
    sim.check_faults()?;
    sim.block_on(sim.sleep(5 * MILLI));
    assert_eq!((boots.get(), node.restarts()), (2, 1));
    assert!(sim.now() >= Time::ZERO + 5 * MILLI && sim.clock().now() == sim.now());

    let doomed = node.spawn(std::future::pending::<()>());
    node.crash();
    assert!(sim.block_on(doomed).is_none() && !node.is_up());
    node.restart();
    let task = sim.spawn(async { 7 });
    sim.run_for(MILLI);
    assert!(task.has_ended() && sim.block_on(task) == Some(7));
    assert_eq!(sim.node("a").map(|node| node.ip()), Some(node.in_span(|| node.ip())));
    assert!(sim.plan().faults().iter().any(|fault| fault.kind() == FaultKind::Crash));
    let mut timeline = Vec::new();
    sim.write_timeline(&mut timeline)?;
    assert!(serde_json::from_slice::<serde_json::Value>(&timeline)?["traceEvents"].is_array());
    let _: u64 = sim.trace_hash();
    sim.stop();
    sim.assert_no_leaks();
    Ok(())
}

#[test]
fn registrations_fail_as_scripted() {
    use RegistrationCause::{Device, Memlock, Protected, Regions, Unmapped};
    for cause in [Memlock, Device, Unmapped, Protected, Regions] {
        let sim = Simulation::new(1);
        sim.inject(Fault::new(FaultKind::RegistrationError, "readout").nth(2).cause(cause));
        let node = sim.add_node("readout");
        node.inspect_mappings(false);
        node.set_memlock(1 << 20);
        let transport = node.open();
        assert_eq!(
            [1, 1, 1, 1024].map(|count| transport.pool(count, 4096).is_ok()),
            [true, false, true, false]
        );
    }
}

#[test]
fn a_bad_plan_says_where_it_is_wrong() {
    assert!(matches!(Plan::load("/no/such.plan"), Err(PlanError::Io(_))));
    assert!(matches!(
        "evfab-plan 1\nnonsense".parse::<Plan>(),
        Err(PlanError::Syntax { line: 2, problem: _, .. })
    ));
    let plan = Plan::new(["nobody", "x"].map(|node| Fault::new(FaultKind::Crash, node)));
    let plan = plan.shrink(|plan| plan.faults().iter().any(|fault| fault.node() == "nobody"));
    let Err(PlanError::UnknownNode { node, fault: _, known: _, .. }) = torture::check_plan(&plan)
    else {
        panic!()
    };
    assert_eq!((node.as_str(), plan.faults().len()), ("nobody", 1));
    assert!(FaultKind::ALL.iter().any(|kind| kind.name() == "power-loss"));
}

#[test]
fn torture_passes() {
    assert_eq!(Campaign::new(0..3).run(torture::run).runs, 3);
}
