//! Run files, on disks that are sound, slow and full, and from builders that are killed.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use evfab_test_support::{compile_c, library};
use rustix::process::{Pid, Signal, kill_process};

use crate::common::{EVFAB, Folder, assert_has, assert_refused};
use crate::{TCP, count, finish, run, signal, start};

/// The events in the blocks that are there to their last byte, found by the manual's description.
fn events_in_whole_blocks(folder: &Path) -> u64 {
    let count = |bytes: Vec<u8>| {
        let word = |at: usize, len: usize| {
            Some(
                bytes
                    .get(at..at + len)?
                    .iter()
                    .rev()
                    .fold(0, |word, byte| word << 8 | usize::from(*byte)),
            )
        };
        let (mut at, mut events) = (20 + word(16, 4).unwrap_or(0), 0);
        while let Some(end) = word(at + 24, 8).map(|len| at + len).filter(|end| *end <= bytes.len())
        {
            (at, events) = (end, events + word(at + 56, 8).unwrap() as u64);
        }
        events
    };
    fs::read_dir(folder).unwrap().map(|entry| count(fs::read(entry.unwrap().path()).unwrap())).sum()
}

#[test]
fn three_sources_and_two_builders_replayed_through_one_have_the_same_digest() {
    let folder = Folder::new();
    let real = library().map(|_| TCP);
    let shape =
        "--sources 3 --builders 2 --events 10007 --source-size 1=700 --first-id 5 --run-number 7";
    let (summary, _) = run(
        folder.evfab(&format!(
            "{} {shape} --output first --file-size 1MiB",
            real.unwrap_or("events")
        )),
        0,
    );
    let (first, _) = run(folder.evfab("inspect first"), 0);
    assert_eq!(
        ["events", "duplicates", "damaged_blocks", "last_id"].map(|key| count(&first, key)),
        [10007, 0, 0, 10011]
    );
    assert!(count(&first, "files") > 8 && first["runs"][0] == 7 && summary["run_number"] == 7);

    let again = [
        format!("events {shape}"),
        "events --input first".into(),
        "events --backend sim:rdm --input first --builders 1".into(),
    ];
    let again = again
        .into_iter()
        .chain(real.map(|tcp| format!("{tcp} --input first --sources 3 --builders 1")));
    for (number, command) in again.enumerate() {
        run(folder.evfab(&format!("{command} --fail-on-loss --output {number}")), 0);
        let (copy, _) = run(folder.evfab(&format!("inspect {number}")), 0);
        assert_eq!(
            (&copy["digest"], &copy["events"]),
            (&first["digest"], &first["events"]),
            "{command}"
        );
    }
    assert_refused(
        &mut folder.evfab("events --output first --run-number 7"),
        "run 7 exists already",
    );
    assert_refused(
        &mut folder.evfab("events --input first --sources 2 --builders 1"),
        "the input has 3 sources",
    );
    assert_refused(&mut folder.evfab("inspect absent"), "absent");
    run(folder.evfab("events --input first --events 1000 --output first --run-number 8"), 0);
    assert_refused(&mut folder.evfab("events --input first"), "--input-run");
    assert_eq!(
        count(&run(folder.evfab("events --input first --input-run 8"), 0).0, "events_built"),
        1000
    );
    assert_eq!(run(folder.evfab("inspect first --run-number 7"), 0).0, first);
}

#[test]
fn after_each_of_100_kills_exactly_the_whole_blocks_read() {
    let mut cut_in_a_block = 0;
    for kill in 0..100_u64 {
        let folder = Folder::new();
        let line = "events --sources 2 --builders 2 --size 8KiB --credits 2 --seconds 1000 --output data --file-size 5MiB --journal log";
        let (mut running, data) = (start(folder.evfab(line)), folder.0.path().join("data"));
        while !fs::read_dir(&data).is_ok_and(|mut files| files.next().is_some()) {
            assert!(running.0.try_wait().unwrap().is_none());
            std::thread::sleep(Duration::from_micros(200));
        }
        std::thread::sleep(Duration::from_micros(kill * 7919 % 30_000));
        signal(&running, Signal::KILL);
        running.0.wait().unwrap();
        let (found, _) = run(folder.evfab("inspect data"), 1);
        assert_eq!(
            (count(&found, "events"), count(&found, "duplicates")),
            (events_in_whole_blocks(&data), 0),
            "{found}"
        );
        // A block is in its journal before it is written, and in the simulator one is written at a time.
        let journals = [2, 3].map(|rank| {
            fs::read_to_string(folder.0.path().join(format!("log/node-{rank}.log"))).unwrap()
        });
        let delivered =
            journals.concat().lines().filter(|line| !line.starts_with('#')).count() as u64;
        assert!(
            (delivered.saturating_sub(1)..=delivered).contains(&count(&found, "blocks")),
            "{delivered}: {found}"
        );
        cut_in_a_block += count(&found, "damaged_blocks");
    }
    // That depends on the machine's load. The full disk always cuts one.
    println!("{cut_in_a_block} of the kills cut a block");
}

#[test]
fn a_builder_that_is_killed_and_restarted_adds_files_and_repeats_no_event() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let line =
        format!("{TCP} --sources 3 --builders 2 --rate 20000 --output data --restart-after 0.1");
    let mut running = start(folder.evfab(&line));
    let builder =
        running.log_line_with("rank 4 is process").rsplit(' ').next().unwrap().parse().unwrap();
    let await_file = |number: &str| {
        let path = folder.0.path().join(format!("data/run000000-builder004-{number}.evfab"));
        let has_block = |_: &u32| fs::metadata(&path).is_ok_and(|file| file.len() > 10_000);
        assert!(
            (0..6000)
                .inspect(|_| std::thread::sleep(Duration::from_millis(10)))
                .find(has_block)
                .is_some()
        );
    };
    await_file("0000");
    kill_process(Pid::from_raw(builder).unwrap(), Signal::KILL).unwrap();
    await_file("0001");
    signal(&running, Signal::TERM);
    let (summary, (found, _)) = (finish(&mut running, 0), run(folder.evfab("inspect data"), 1));
    assert_eq!(["files", "duplicates", "damaged_places"].map(|key| count(&found, key)), [3, 0, 1]);
    assert!(
        (count(&summary, "events_built")..=count(&summary, "events_total"))
            .contains(&count(&found, "events"))
    );
}

#[test]
fn on_a_full_disk_the_run_fails_and_its_built_events_are_those_in_the_files() {
    for backend in [Some("events"), library().map(|_| TCP)].into_iter().flatten() {
        let folder = Folder::new();
        let script = format!(
            "mkdir disk; mount -t tmpfs -o size=3m none disk; \"$0\" {backend} --sources 3 --builders 2 --events 100000 \
             --output disk --file-size 1MiB \"$1\" || status=$?; cp -r disk data; exit ${{status:-0}}"
        );
        let mut command = Command::new("unshare");
        command
            .args(["--map-root-user", "--mount", "sh", "-ec", &script, EVFAB])
            .current_dir(&folder.0);
        let (summary, log) = run(command, 1);
        assert_has(log, &["No space left on device", ".evfab"]);
        let (found, _) = run(folder.evfab("inspect data"), 1);
        let events = events_in_whole_blocks(&folder.0.path().join("data"));
        assert_eq!((count(&found, "events"), count(&summary, "events_built")), (events, events));
        assert!(
            events > 0 && count(&summary, "events_lost") > 0 && count(&found, "damaged_places") > 0
        );
    }
    let folder = Folder::new();
    assert_has(
        run(folder.limited_evfab("-f 1000", "events --output data"), 1).1,
        &["File too large"],
    );
}

#[test]
fn a_slow_disk_lowers_its_builders_share_and_one_that_hangs_fails_the_run() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/experiment/slow_disk.c");
    let Some(preload) = compile_c(&source, &folder.0, &["-shared", "-fPIC"]) else { return };
    let with_delay = |delay: &str, options: &str, status| {
        let mut command = folder.evfab(&format!("{TCP} --sources 3 --builders 2 --block-events 20 --events 20011 --output {delay} {options}"));
        command.env("LD_PRELOAD", &preload).env("DELAY_MS", delay);
        run(command, status)
    };
    let (summary, _) = with_delay("200", "--fail-on-loss", 0);
    assert!(count(&summary["builders"][1], "events") < 20011 / 5, "{summary}");
    assert_eq!(count(&run(folder.evfab("inspect 200"), 0).0, "events"), 20011);

    let (summary, log) = with_delay("1000000", "--sink-timeout 2", 1);
    assert_has(log, &["the disk has not finished"]);
    let built = count(&run(folder.evfab("inspect 1000000"), 1).0, "events");
    assert_eq!(
        (count(&summary, "events_built"), count(&summary["builders"][1], "events")),
        (built, 0)
    );
    assert!(built > 19_000 && count(&summary, "events_lost") > 0, "{summary}");
}
