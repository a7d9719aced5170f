//! Today's harness against a recorded side, and today's side against a recorded harness.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Sender};

use evfab_conformance::{Harness, Status, Subject, cases, serve};
use evfab_sim::Simulation;
use serde_json::{Value, json};

use super::stored::{Compare, End, Meeting, PATIENCE, Transcript, assert_keeps, refused};

const SIDE: &str = "EVFAB_RELEASED_SIDE";

fn lines(stream: &UnixStream) -> impl Iterator<Item = Value> {
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    BufReader::new(stream)
        .lines()
        .map_while(Result::ok)
        .map(|line| serde_json::from_str(&line).unwrap())
}

fn be_the_recorded_side(stream: UnixStream, transcript: Transcript, heard: Sender<Value>) {
    let recorded = transcript.json(End::Connector, "order");
    let replies = transcript.json(End::Listener, "reply");
    let refusal = transcript.json(End::Listener, "reject")[0].to_string();
    let say = |line: String| drop((&stream).write_all((line + "\n").as_bytes()));
    let (last, during) = replies[1..].split_last().unwrap();
    for order in lines(&stream) {
        let _ = heard.send(order.clone());
        match order["Describe"]["protocol"].as_u64() {
            Some(ours) if recorded[0]["Describe"]["protocol"] == ours => {
                say(replies[0].to_string())
            }
            Some(ours) => say(refusal.replace("999", &ours.to_string())),
            None if order.get("Play").is_some() => {
                during.iter().for_each(|reply| say(reply.to_string()))
            }
            None if Some(&order) == recorded.last() => say(last.to_string()),
            None => {}
        }
    }
}

pub fn meet_side(transcript: &Transcript) -> Meeting {
    let ((sender, heard), copy) = (mpsc::channel(), transcript.clone());
    let mut harness = Harness::remote(move |_| {
        let ((ours, theirs), transcript, sender) =
            (UnixStream::pair()?, copy.clone(), sender.clone());
        std::thread::spawn(move || be_the_recorded_side(theirs, transcript, sender));
        Ok(ours)
    })
    .patience(10.0);
    let (begun, recorded) = (harness.begin(), transcript.json(End::Connector, "order"));
    if let Err(error) = begun {
        let [theirs, ours] = [&recorded[0], &heard.recv().unwrap()]
            .map(|order| order["Describe"]["protocol"].as_u64());
        return refused(&error.to_string(), theirs.unwrap(), ours.unwrap());
    }
    let case = cases().iter().find(|case| recorded[1]["Play"]["case"] == case.name()).unwrap();
    assert_eq!(harness.run(case).status, Status::Passed);
    let heard: Vec<_> = heard.try_iter().collect();
    assert!(recorded.iter().all(|order| heard.contains(order)), "{heard:?}");
    Meeting::Worked
}

/// Today's version, which its harness tells in its first order.
fn version_of_today() -> u64 {
    let (sender, streams) = mpsc::channel();
    let listener = std::thread::spawn(move || lines(&streams.recv().unwrap()).next().unwrap());
    let start = move |_| UnixStream::pair().map(|(ours, theirs)| (sender.send(theirs), ours).1);
    assert!(Harness::remote(start).begin().is_err());
    listener.join().unwrap()["Describe"]["protocol"].as_u64().unwrap()
}

/// The side is the calling test again, in a process of its own.
pub fn meet_harness(transcript: &Transcript) -> Meeting {
    if std::env::var_os(SIDE).is_some() {
        let node = Simulation::new(1).add_node("side");
        serve(move |_, options| Ok(Subject::new(node.open_with(options)))).unwrap();
        std::process::exit(0);
    }
    let (mut stream, theirs) = UnixStream::pair().unwrap();
    let mut side = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(SIDE, "1")
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let mut orders = transcript.json(End::Connector, "order");
    // A real case would need the other side too.
    orders[1]["Play"]["case"] = json!("no such case");
    writeln!(stream, "{}\n{}", orders[0], orders[1]).unwrap();
    let mut replies = lines(&stream);
    let facts = replies.next().unwrap();
    let meeting = if let Some(words) = facts["Facts"]["Err"].as_str() {
        refused(words, orders[0]["Describe"]["protocol"].as_u64().unwrap(), version_of_today())
    } else {
        let mut recorded = transcript.json(End::Listener, "reply").remove(0);
        // The simulator has no library, and so no version.
        recorded["Facts"]["Ok"].as_object_mut().unwrap().remove("version");
        assert_keeps(&recorded, &facts, Compare::Types, "facts");
        assert!(replies.next().unwrap()["Ended"]["Err"].is_string());
        Meeting::Worked
    };
    let _ = (side.kill(), side.wait());
    meeting
}

#[test]
fn a_released_side_works_or_is_refused_by_version() {
    meet_side(&Transcript::read("conformance"));
}

#[test]
fn a_released_harness_works_or_is_refused_by_version() {
    meet_harness(&Transcript::read("conformance"));
}
