//! Runs from a TOML file, their placement and their log.

use std::fs;

use evfab_test_support::library;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::common::{Folder, assert_has, assert_refused};
use crate::{TCP, count, finish, free_addresses, run, signal, start};

/// Builders and sources take turns in its ranks.
fn describe(folder: &Folder, top: &str) {
    let nodes = ["builder", "source", "builder", "source"]
        .into_iter()
        .zip(free_addresses::<4>())
        .enumerate();
    let nodes = nodes.map(|(rank, (role, address))| {
        format!("[[node]]\nname = 'n{rank}'\nrole = '{role}'\naddress = '{address}'\n")
    });
    let top = format!(
        "backend = 'tcp'\npeer_timeout = 30\nsource_timeout = 30\noutput = 'data'\nfail_on_loss = true\n{top}\n"
    );
    folder.write("run.toml", top + &nodes.collect::<String>() + "size = '1KiB'\n");
}

#[test]
fn one_file_serves_nodes_by_hand_all_nodes_here_and_the_simulator() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    describe(&folder, "events = 5003");
    let nodes = ["--name n0", "--name n1", "--rank 2", "--rank 3"]
        .map(|who| start(folder.evfab(&format!("events --run run.toml {who}"))));
    assert_eq!(
        nodes.map(|mut node| count(&finish(&mut node, 0), "events_built")).iter().sum::<u64>(),
        5003
    );
    run(folder.evfab("events --run run.toml --alone --run-number 1"), 0);
    run(folder.evfab("events --run run.toml --backend sim --run-number 2"), 0);
    run(folder.evfab("events --input data --input-run 0 --output data --run-number 3"), 0);
    let digests = [0, 1, 2, 3].map(|number| {
        run(folder.evfab(&format!("inspect data --run-number {number}")), 0).0["digest"].clone()
    });
    assert!(digests.iter().all(|digest| *digest == digests[0]), "{digests:?}");
    assert_refused(&mut folder.evfab("events --run run.toml"), "give --name or --rank, or --alone");
}

#[test]
fn a_node_retires_on_sigusr1_and_the_others_go_on() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    describe(&folder, "rate = 5000");
    let mut nodes = [0, 1, 2, 3]
        .map(|rank| start(folder.evfab(&format!("events --run run.toml --rank {rank}"))));
    while nodes[0].log_line_with(" built, ").contains("; 0 built") {}
    signal(&nodes[0], Signal::USR1);
    let early = count(&finish(&mut nodes[0], 0), "events_built");
    assert!(nodes[1..].iter_mut().all(|node| node.0.try_wait().unwrap().is_none()));
    signal(&nodes[3], Signal::TERM);
    let late: u64 = nodes[1..].iter_mut().map(|node| count(&finish(node, 0), "events_built")).sum();
    let (found, _) = run(folder.evfab("inspect data"), 0);
    assert_eq!(
        (count(&found, "events"), count(&found, "last_id") + 1),
        (early + late, early + late)
    );
}

#[test]
fn options_override_the_file_and_its_mistakes_name_their_line() {
    let folder = Folder::new();
    folder.write(
        "run.toml",
        "sources = 3\nbuilders = 2\ncredits = 7\nchecksums = true\nseconds = 5\n",
    );
    let check = |options: &str, keys: [&str; 4]| {
        let (settings, _) =
            run(folder.evfab(&format!("events --run run.toml --check {options}")), 0);
        Value::from(keys.map(|key| settings[key].clone()).to_vec())
    };
    let keys = ["builders", "credits", "checksums", "seconds"];
    assert_eq!(check("", keys), json!([2, 7, true, 5.0]));
    assert_eq!(
        check("--builders 1 --credits 9 --checksums=false --events 10", keys),
        json!([1, 9, false, null])
    );
    assert_eq!(check("--nodes 6", keys), json!([6, 7, true, 5.0]));
    for (text, advice) in [
        ("backend = 'tpc'", "did you mean tcp?"),
        ("backend = 'sim:x'", "sim:"),
        ("traffic_class = 'x'", "dscp"),
        ("\"\\u001b[2J\" = 1", "\\u{1b}"),
    ] {
        folder.write("run.toml", format!("# A run\n{text}\n"));
        assert_has(
            assert_refused(&mut folder.evfab("events --run run.toml"), advice),
            &["\"run.toml\", line 2: "],
        );
    }
}

#[test]
fn a_node_runs_on_its_cores_with_memory_from_its_numa_node() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let core = evfab_experiment::placement::Cores::of_this_thread().iter().last().unwrap();
    let has_numa = fs::exists("/proc/self/numa_maps").unwrap()
        && folder
            .evfab("events --backend tcp --numa-node 0 --check")
            .output()
            .unwrap()
            .status
            .success();
    let mut running = start(folder.evfab(&format!(
        "{TCP} --nodes 1 --rate 1000 --cores {core} {}",
        if has_numa { "--numa-node 0" } else { "" }
    )));
    let process = running.log_line_with("rank 0 is process").rsplit(' ').next().unwrap().to_owned();
    while running.log_line_with(" built, ").contains("; 0 built") {}
    assert_has(
        fs::read_to_string(format!("/proc/{process}/status")).unwrap(),
        &[&format!("Cpus_allowed_list:\t{core}\n")],
    );
    match has_numa {
        true => assert_has(
            fs::read_to_string(format!("/proc/{process}/numa_maps")).unwrap(),
            &["bind:0"],
        ),
        false => evfab_test_support::not_here("this kernel sets no memory policy"),
    }
    assert_refused(
        &mut folder.evfab(&format!("{TCP} --cores {core},1023")),
        "cannot have all of the cores",
    );
    assert_refused(&mut folder.evfab(&format!("{TCP} --numa-node 1023")), "no NUMA node 1023");
    assert_has(
        &run(folder.evfab("doctor --backend tcp --numa-node 1023"), 1).0["problems"],
        &["no NUMA node 1023"],
    );
}

#[test]
fn in_json_every_line_of_the_log_is_an_object_also_from_children_and_failures() {
    let (Some(_), folder) = (library(), Folder::new()) else { return };
    let (_, log) = run(
        folder.evfab(&format!(
            "{TCP} --nodes 1 --events 1000 --sink-rate 0 --sink-timeout 0.1 --log-format json"
        )),
        1,
    );
    let lines: Vec<Value> =
        log.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    assert!(
        lines
            .iter()
            .all(|line| ["timestamp", "level", "message"].iter().all(|key| line[key].is_string()))
    );
    assert!(lines.iter().any(|line| line["level"] == "WARN" && line["rank"] == 0), "{log}");
    assert_eq!(
        (&lines[0]["level"], &lines.last().unwrap()["level"]),
        (&json!("INFO"), &json!("ERROR"))
    );
}
