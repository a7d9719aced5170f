//! The report files of a run on one host.

use evfab_test_support::library;
use rustix::process::{Pid, Signal, kill_process};

use crate::{ALL_REPORTS, Folder, Running, assert_has};

#[test]
fn a_passed_run_has_all_three_forms() {
    let folder = Folder::new();
    let arguments =
        format!("conformance --backend sim --backend sim:tcp --filter reject --json {ALL_REPORTS}");
    let printed = Running::start(&mut folder.evfab(&arguments)).expect_status(0);
    assert_eq!(printed, folder.text("report.json"));
    assert_eq!(serde_json::from_str::<serde_json::Value>(&printed).unwrap()["version"], 1);
    assert!(folder.junit_failures().is_empty());
    let skip = "lacks EMPTY_REJECT";
    assert_has(folder.text("report.xml"), &["classname=\"sim:tcp\"", skip]);
    assert_has(
        folder.text("report.html"),
        &["<th>sim:tcp</th>", "rejections_bring_their_own_data", skip],
    );
}

#[test]
fn a_failure_has_the_expected_the_observed_and_a_command_that_reruns_it() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let case = "full_queues_on_64_channels_survive_a_second_without_polling";
    let mut run = Running::start(
        &mut folder.evfab(&format!("conformance --backend tcp --filter {case} {ALL_REPORTS}")),
    );
    // Only a side that is in the middle of the case has so many descriptors.
    let busy_side = || {
        let children =
            std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", run.0.id())).unwrap();
        let files =
            |pid: &&str| std::fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count);
        children
            .split_whitespace()
            .find(|pid| files(pid) > 64)
            .and_then(|pid| Pid::from_raw(pid.parse().ok()?))
    };
    let looks = std::iter::repeat_with(|| std::thread::sleep(std::time::Duration::from_millis(10)));
    kill_process(looks.take(6000).find_map(|()| busy_side()).unwrap(), Signal::KILL).unwrap();

    let (text, report) = (run.expect_status(1), folder.json("report.json"));
    let [expected, observed, rerun] = ["expected", "observed", "rerun"]
        .map(|field| report["runs"][0]["cases"][0][field].as_str().unwrap());
    assert_has(text, &[expected, observed, rerun]);
    assert_eq!(folder.junit_failures(), [case]);
    for name in ["report.xml", "report.html"] {
        assert_has(folder.text(name), &[expected, rerun]);
    }
    let mut again = Running::start(&mut folder.evfab(rerun.strip_prefix("evfab ").unwrap()));
    assert_has(again.expect_status(0), &["1 passed"]);
}

#[test]
fn a_report_that_cannot_be_written_fails_the_run_and_spares_the_others() {
    let folder = Folder::new();
    let arguments =
        "conformance --backend sim --filter a_batch --junit /dev/full --html report.html";
    let mut run = Running::start(&mut folder.evfab(arguments));
    run.log_line_with("cannot write \"/dev/full\"");
    assert_has(run.expect_status(1), &["1 passed"]);
    assert_has(folder.text("report.html"), &["</html>"]);
}
