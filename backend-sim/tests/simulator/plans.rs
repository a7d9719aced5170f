//! The plan format.

use evfab_sim::{Plan, Profile, torture};
use proptest::prelude::*;

const SAMPLE: &str = "\
evfab-plan 1
seed 7
profile sim:tcp
partition node=a at=1.000001ms peer=b for=18446744073.709551615s
connect-error node=b nth=2 err=111 prov_errno=-28 data=00ff
registration-error node=a addresses=0x1000..0x2000 cause=device
slow-node node=a at=2.5us delay=1ns
";

#[test]
fn text_round_trips() {
    assert_eq!(SAMPLE.parse::<Plan>().unwrap().to_string(), SAMPLE);
}

#[test]
fn every_fault_of_version_1_opens_whole() {
    let stored = include_str!("version-1.plan");
    assert_eq!(stored.parse::<Plan>().unwrap().to_string(), stored);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let typed =
        SAMPLE.replace('=', " = ").replace("5us", "5 µs").replace("\nslow", " # why\n\n\tSlow");
    let utf16 = format!("\u{feff}{SAMPLE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    for bytes in [typed.into_bytes(), utf16, windows.into(), SAMPLE.replace('\n', "\r").into()] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        assert_eq!(Plan::load(&file).unwrap().to_string(), SAMPLE);
    }
}

#[test]
fn a_mistake_names_its_line() {
    for (line, problem) in [
        ("crahs node=a at=1ms", "\"crahs\" is not seed, profile or a fault"),
        ("crash node=a at=5", "a time such as 5ms"),
        ("crash node=a at=1,5ms", "a time such as 5ms"),
        ("crash node=a at=0.5ns", "a time such as 5ms"),
        ("crash node=a at=99999999999s", "a time such as 5ms"),
        ("crash node=a", "exactly one of: at"),
        ("crash at=1ms", "needs node"),
        ("crash node=a nth=1", "has no \"nth\"; it has node, at, for"),
        ("crash node=a at=1ms at=2ms", "twice"),
        ("crash a", "key=value"),
        ("busy node=a nth=0", "a number from 1"),
        ("busy node=a nth=1 at=1ms", "exactly one of"),
        ("connect-error node=a nth=1 prov_errno=-8", "needs `err`"),
        ("connect-error node=a nth=1 data=abc", "hex"),
        ("registration-error node=a nth=1 cause=luck", "one of memlock"),
        ("seed 2", "twice"),
        ("profile sim:ib", "sim, sim:verbs, sim:tcp"),
    ] {
        let error =
            format!("evfab-plan 1\nseed 1\n\n{line}").parse::<Plan>().unwrap_err().to_string();
        assert!(error.starts_with("line 4 ") && error.contains(problem), "{line}: {error}");
    }
    for (text, problem) in
        [("", "empty"), ("seed 1", "starts with"), ("evfab-plan 2", "reads version 1")]
    {
        assert!(text.parse::<Plan>().unwrap_err().to_string().contains(problem), "{text}");
    }
    assert!(Plan::load("/dev/zero").unwrap_err().to_string().contains("16 MiB"));
}

#[test]
fn profiles_have_their_names() {
    Profile::ALL.iter().copied().for_each(|p| assert_eq!(p.to_string().parse(), Ok(p)));
    assert_eq!(Profile::default().to_string(), "sim");
}

#[test]
fn extreme_settings_break_only_the_contracts_deadlines() {
    let forever = "18446744073709551615ns";
    for fault in [
        format!("slow-node node=node0 at=1ms delay={forever} for={forever}"),
        format!("late-completion node=node0 nth=1 delay={forever}"),
        format!("crash node=node0 at={forever} for={forever}"),
        format!("busy node=node0 nth=1 count={}", u64::MAX),
    ] {
        let plan = format!("evfab-plan 1\n{fault}").parse().unwrap();
        let run = evfab_sim::Campaign::new(0..1).run_plan(&plan, torture::run);
        assert!(run.failure().is_none_or(|why| why.starts_with("contract")), "{fault}: {run:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_plan_is_refused_or_round_trips(at in 0..SAMPLE.len(), cut in 0..4usize, text in "[ =.#0-9a-zµ\"\n+-]{0,3}") {
        let damaged = format!("{}{text}{}", &SAMPLE[..at], &SAMPLE[(at + cut).min(SAMPLE.len())..]);
        if let Ok(plan) = damaged.parse::<Plan>() {
            prop_assert_eq!(plan.to_string().parse::<Plan>().unwrap(), plan);
        }
    }
}
