//! Today's ranks against a recorded control connection. Only the nonces and proofs are new.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::{Value, json};

use super::process::{Process, free_address, wait_for};
use super::stored::{Compare, End, Meeting, PATIENCE, Transcript, assert_keeps, library};

struct Connection(BufReader<TcpStream>);

impl Connection {
    fn new(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(BufReader::new(stream))
    }

    fn say(&mut self, value: &Value) {
        self.0.get_mut().write_all(format!("{value}\n").as_bytes()).unwrap();
    }

    /// An empty line is a heartbeat.
    fn hear(&mut self) -> Value {
        let line = (&mut self.0).lines().map(Result::unwrap).find(|line| !line.is_empty());
        serde_json::from_str(&line.expect("the connection has ended")).unwrap()
    }
}

fn proof(speaker: &str, greeting: &Value, hello: &Value) -> Value {
    let [first, second]: [Vec<u8>; 2] =
        [greeting, hello].map(|said| serde_json::from_value(said["nonce"].clone()).unwrap());
    json!(hmac_sha256::HMAC::mac([speaker.as_bytes(), &first, &second].concat(), "t"))
}

/// A rank's version is a text: that of evfab, of the protocol, and of the suite.
#[track_caller]
fn refused(words: &str, theirs: &str, ours: &str) -> Meeting {
    assert!(
        theirs != ours && words.contains(theirs) && words.contains(ours),
        "{theirs} and {ours}: {words}"
    );
    Meeting::Refused
}

fn version(hello: &Value) -> &str {
    hello["identity"]["version"].as_str().unwrap()
}

/// Today's is rank 1. Returns its version too.
fn lead(transcript: &Transcript) -> (Meeting, String) {
    let recorded = |label| transcript.json(End::Listener, label).remove(0);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let mut today = Process::today(&format!(
        "conformance --json --token t --connect {}",
        listener.local_addr().unwrap()
    ));
    let mut rank = Connection::new(wait_for("rank 1", || listener.accept().ok()).0);
    let (greeting, recorded_hello) =
        (recorded("greeting"), transcript.json(End::Connector, "hello").remove(0));
    rank.say(&greeting);
    let hello = rank.hear();
    let (theirs, ours) = (version(&recorded_hello), version(&hello).to_owned());
    // The release must be able to read the hello of any version.
    let mut expected = recorded_hello.clone();
    expected["identity"]["version"] = json!(ours);
    assert_keeps(&expected, &hello, Compare::Types, "hello");
    assert_eq!(hello["proof"], proof("rank", &greeting, &hello));

    let mut verdict = recorded(if theirs == ours { "verdict" } else { "reject" });
    verdict["Verdict"]["proof"] = proof("leader", &greeting, &hello);
    if theirs != ours {
        let words = &mut verdict["Verdict"]["verdict"]["Err"];
        let text = words.as_str().unwrap();
        let later = &text[text.find("LATER").unwrap()..=text.find(')').unwrap()];
        *words = json!(text.replace(later, &ours));
        rank.say(&verdict);
        return (refused(&today.expect(2).text("stderr"), theirs, &ours), ours);
    }
    rank.say(&verdict);
    // The orders in between need a peer on the fabric.
    let [orders, news] = End::BOTH.map(|end| transcript.json(end, "control"));
    let [describe, .., roll_call, finish] = &orders[..] else { panic!() };
    rank.say(describe);
    let findings =
        |news: &Value| serde_json::from_str(news["Process"][1]["Line"].as_str().unwrap()).unwrap();
    assert_keeps(&findings(&news[0]), &findings(&rank.hear()), Compare::Types, "findings");
    rank.say(roll_call);
    while Some(&rank.hear()) != news.last() {}
    rank.say(finish);
    assert_keeps(&finish["Finish"]["result"], &today.expect(0).json(), Compare::Types, "report");
    (Meeting::Worked, ours)
}

/// Today's is rank 0.
fn join(transcript: &Transcript, ours: &str) -> Meeting {
    let address = free_address();
    let _today = Process::today(&format!(
        "conformance --backend tcp --token t --rank-timeout 120 --listen {address}"
    ));
    let mut leader = Connection::new(wait_for("rank 0", || TcpStream::connect(&address).ok()));
    let (greeting, mut hello) = (leader.hear(), transcript.json(End::Connector, "hello").remove(0));
    assert_keeps(
        &transcript.json(End::Listener, "greeting")[0],
        &greeting,
        Compare::Types,
        "greeting",
    );
    hello["proof"] = proof("rank", &greeting, &hello);
    leader.say(&hello);
    let verdict = leader.hear();
    assert_eq!(verdict["Verdict"]["proof"], proof("leader", &greeting, &hello));
    if let Some(words) = verdict["Verdict"]["verdict"]["Err"].as_str() {
        return refused(words, version(&hello), ours);
    }
    assert_keeps(
        &transcript.json(End::Listener, "verdict")[0],
        &verdict,
        Compare::Types,
        "verdict",
    );
    assert_keeps(
        &transcript.json(End::Listener, "control")[0],
        &leader.hear(),
        Compare::Types,
        "order",
    );
    Meeting::Worked
}

pub fn meet(transcript: &Transcript) -> [Meeting; 2] {
    let (led, ours) = lead(transcript);
    [led, join(transcript, &ours)]
}

#[test]
fn a_released_rank_works_or_is_refused_by_version() {
    let Some(_) = library() else { return };
    meet(&Transcript::read("cluster"));
}
