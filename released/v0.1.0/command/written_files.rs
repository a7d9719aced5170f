//! The files that commands write stay readable by what reads the stored ones.

use std::collections::BTreeSet;

use super::process::Process;
use super::stored::{self, Compare, assert_keeps};

/// Each attribute, after the name of its element.
fn attributes(xml: &str) -> BTreeSet<(&str, &str)> {
    let tags = xml.split('<').filter_map(|tag| tag.split('>').next()?.split_once(' '));
    tags.flat_map(|(element, rest)| {
        let names = rest.split('"').step_by(2).filter_map(|name| name.trim().strip_suffix('='));
        names.map(move |name| (element, name))
    })
    .collect()
}

#[test]
fn the_reports_of_the_suite_keep_their_keys_and_attributes() {
    let mut run = Process::today(
        "conformance --backend sim --filter sends_complete_once --patience 10 --junit a.xml --json-file a.json --html a.html",
    );
    let today = serde_json::from_str(&run.expect(0).text("a.json")).unwrap();
    assert_keeps(&stored::json("reports/conformance.json"), &today, Compare::Types, "report");
    let (stored, today) = (stored::text("reports/conformance.xml"), run.text("a.xml"));
    assert!(attributes(&stored).contains(&("testcase", "classname")));
    assert!(attributes(&stored).is_subset(&attributes(&today)), "{today}");
    assert!(run.text("a.html").contains("</html>"));
}

#[test]
fn a_journal_keeps_its_lines() {
    let mut run =
        Process::today("events --backend sim --nodes 2 --events 100 --block-events 30 --journal j");
    run.expect(0);
    // Which node builds a block is the schedule's choice.
    let lines =
        |files: [String; 2]| files.concat().lines().map(String::from).collect::<BTreeSet<_>>();
    let today = lines([0, 1].map(|rank| run.text(&format!("j/node-{rank}.log"))));
    assert_eq!(today, lines([0, 1].map(|rank| stored::text(&format!("files/journal-{rank}.log")))));
}
