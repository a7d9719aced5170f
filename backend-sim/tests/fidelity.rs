//! The same edge scenarios, at the `Provider` level, on each profile and on the real provider.

mod edges;

use std::process::Stdio;
use std::time::Duration;

use edges::rig::{CHANNEL, Pace, RECEIVE, Rig, SERVER, Transcript};
use edges::scenarios;
use evfab_api::provider::{Batch, Provider};
use evfab_libfabric::{LibfabricProvider, Options};
use evfab_sim::{Node, Profile, SimProvider, Simulation};
use evfab_test_support as support;

/// Where the strict profile is meant to be harsher than verbs.
const STRICT_DIFFERS: &[&str] = &[
    "limits",
    "message_longer_than_buffer",
    "sleep_while_a_message_waits",
    "close_with_receives_posted",
    "send_then_close",
    NEEDS_PURGING,
    "disconnect_with_an_unread_completion",
    "answer_behind_a_waiting_message",
];
/// The scenario in which soft-RoCE is milder than an adapter, unless `purging.c` is preloaded.
const NEEDS_PURGING: &str = "close_with_an_unread_completion";
const VICTIM_ADDRESS: &str = "EVFAB_TEST_VICTIM_ADDRESS";

fn simulated_rig(profile: Profile) -> (Rig<SimProvider>, Node) {
    let simulation = Simulation::with_profile(0, profile);
    let sides = ["client", "server"].map(|name| simulation.add_node(name).open_provider());
    (Rig::new(sides, Pace::Virtual), simulation.add_node("victim"))
}

fn open(provider: &str) -> LibfabricProvider {
    Options::new().provider(provider).open_provider().unwrap()
}

fn real_rig(provider: &str, expected: &Transcript) -> Rig<LibfabricProvider> {
    let quiet = Duration::from_millis(if support::in_guest() { 300 } else { 60 });
    Rig::new([open(provider), open(provider)], Pace::Real { expected: expected.clone(), quiet })
}

fn simulate(profile: Profile) -> Vec<(&'static str, Transcript)> {
    let run = |(name, scenario): scenarios::Scenario<_>| {
        let (mut rig, _) = simulated_rig(profile);
        scenario(&mut rig);
        (name, rig.transcript)
    };
    scenarios::all().into_iter().map(run).collect()
}

/// Soft-RoCE reports a length error with the statuses for any other failed operation.
fn without_known_difference(scenario: &str, line: &mut String) {
    if scenario == "message_longer_than_buffer" {
        *line = line
            .replace("5 prov_errno 2", "5 prov_errno 1")
            .replace("5 prov_errno 11", "5 prov_errno 9");
    }
}

/// The providers here that a profile stands for.
fn modelled_providers() -> Vec<(&'static str, Profile)> {
    let profile = |name| Some((name, format!("sim:{name}").parse().ok()?));
    support::providers().into_iter().filter_map(profile).collect()
}

#[test]
fn each_profile_reports_what_its_provider_does() {
    let mut differences = String::new();
    for (provider, profile) in modelled_providers() {
        let version = support::library().unwrap().version();
        if version != (1, 17) {
            return support::not_here(format_args!("the profiles model 1.17, not {version:?}"));
        }
        for ((name, scenario), (_, expected)) in scenarios::all().into_iter().zip(simulate(profile))
        {
            let purges = std::env::var("LD_PRELOAD").is_ok_and(|list| list.contains("purging"));
            if (provider, name, purges) == ("verbs", NEEDS_PURGING, false) {
                support::not_here(format_args!("{name} needs purging.c preloaded"));
                continue;
            }
            let mut rig = real_rig(provider, &expected);
            scenario(&mut rig);
            rig.transcript
                .iter_mut()
                .flatten()
                .for_each(|line| without_known_difference(name, line));
            let steps = expected.iter().zip(&rig.transcript).enumerate();
            for (step, (simulated, real)) in steps.filter(|(_, (a, b))| a != b) {
                differences += &format!(
                    "{name}, step {step}:\n  {profile}: {simulated:?}\n  {provider}: {real:?}\n"
                );
            }
        }
    }
    assert!(differences.is_empty(), "{differences}");
}

#[test]
fn the_strict_profile_is_verbs_with_the_quirks_of_tcp() {
    let [strict, verbs, tcp] = [Profile::Strict, Profile::Verbs, Profile::Tcp].map(simulate);
    let unlike = |a: &[(&'static str, Transcript)], b: &[(&str, Transcript)]| -> Vec<_> {
        a.iter().zip(b).filter(|(a, b)| a.1 != b.1).map(|(a, _)| a.0).collect()
    };
    assert_eq!(unlike(&strict, &verbs), STRICT_DIFFERS);
    let last_step = |runs: &[(&str, Transcript)], name| {
        runs.iter().find(|run| run.0 == name).unwrap().1.last().cloned().unwrap()
    };
    let [sleep, answer] = ["sleep_while_a_message_waits", "answer_behind_a_waiting_message"];
    assert_eq!(last_step(&strict, sleep), last_step(&tcp, sleep));
    assert!(last_step(&strict, answer).contains(&"client: op 2 done".into()));
}

/// The server has a receive posted when its peer, a third party, is killed.
fn lose_peer<P: Provider>(rig: &mut Rig<P>, kill: impl FnOnce()) {
    rig.settle();
    rig.accept();
    rig.receive(SERVER, 100, RECEIVE);
    kill();
    rig.settle();
}

#[test]
fn a_killed_peer_looks_the_same() {
    for (provider, profile) in modelled_providers() {
        if let Ok(address) = std::env::var(VICTIM_ADDRESS) {
            return await_death(open(provider), &address);
        }
        let (mut simulated, node) = simulated_rig(profile);
        let mut victim = node.open_provider();
        victim.connect(CHANNEL, simulated.listen(), b"hi").unwrap();
        lose_peer(&mut simulated, || node.crash());

        let mut real = real_rig(provider, &simulated.transcript);
        let mut command = support::this_test_alone();
        command.env(VICTIM_ADDRESS, real.listen().to_string()).stdout(Stdio::null());
        let mut victim = command.spawn().unwrap();
        lose_peer(&mut real, || victim.kill().unwrap());
        victim.wait().unwrap();
        assert_eq!(simulated.transcript, real.transcript, "{profile} and {provider}");
    }
}

fn await_death(mut provider: LibfabricProvider, address: &str) {
    provider.connect(CHANNEL, address.parse().unwrap(), b"hi").unwrap();
    for _ in 0..30_000 {
        provider.read_completions(&mut Batch::new());
        provider.read_control();
        std::thread::sleep(Duration::from_millis(1));
    }
}
