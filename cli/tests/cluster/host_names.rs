//! Hosts that give their own name the address 127.0.1.1, as the lab's host0 and host1 do.

use serde_json::{Value, json};

use crate::launched::in_lab;
use crate::{assert_has, column};

#[test]
fn a_server_warns_that_its_name_is_on_loopback() {
    let script = "serve() {
          on host0 evfab bench stream --start-timeout 0.01 --backend $1 --listen $2:7000 >$2-$1 2>&1 || true
        }
        serve tcp host0; serve tcp:rdm host0; serve tcp localhost";
    let Some(lab) = in_lab(script) else { return };
    for log in ["host0-tcp", "host0-tcp:rdm"] {
        assert_has(lab.text(log), &["host0 is 127.0.1.1 here", "no other host can connect"]);
    }
    let asked_for = lab.text("localhost-tcp");
    assert!(asked_for.contains("listening on") && !asked_for.contains("WARN"), "{asked_for}");
}

#[test]
fn ranks_that_meet_at_such_a_name_tell_each_other_addresses_that_work() {
    let script = "rank() {
          on $2 evfab conformance --backend tcp --links-only --patience 4 --json \
            --rendezvous host0:7000 --token secret --ranks 3 --rank $1
        }
        rank 1 host0 & rank 2 host1 & rank 0 host0 >out 2>log; wait";
    let Some(lab) = in_lab(script) else { return };
    let report = lab.json("out");
    let addresses: Value =
        (0..3).map(|rank| report["hosts"][rank]["backends"][0].clone()).collect();
    assert_eq!(column(&addresses, "address"), json!(["10.77.0.10", "10.77.0.10", "10.77.0.11"]));
    assert_eq!(column(&report["links"], "status"), json!(vec!["passed"; 3]));
}

#[test]
fn nodes_at_such_names_reach_each_other() {
    let script = "node() {
          on host$1 evfab events --rank $1 --addresses host0:7000,host1:7000 --json \
            --liveness 30 --deadline 30 --quorum-timeout 30 $2
        }
        rdm='--backend tcp:rdm --events 2400'
        node 1 \"$rdm\" & node 0 \"$rdm\" >rdm.json 2>log; wait
        lseb='--backend tcp --lseb --rate 60000'
        node 1 \"$lseb\" & node 0 \"$lseb --seconds 2\" >lseb.json 2>>log; wait";
    let Some(lab) = in_lab(script) else { return };
    assert_eq!(lab.json("rdm.json")["events_built"], 1200);
    assert!(lab.json("lseb.json")["events_built"].as_u64() > Some(0));
    assert_has(lab.text("log"), &["host0:7000 is on loopback here"]);
}
