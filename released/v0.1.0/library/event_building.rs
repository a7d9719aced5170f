//! Today's link, mesh and node against recorded ones, as the listener and as the connector.

use std::time::Duration;

use evfab_sim::Simulation;

use super::player::Player;
use super::programs::{self, Program, Start};
use super::stored::{End, Meeting, Transcript, refused};

/// Runs to the program's end, and on until its last messages have arrived.
fn run(
    simulation: &Simulation,
    mut program: Program,
    players: &mut [Player],
) -> Result<(), String> {
    let mut turn = || {
        players.iter_mut().for_each(Player::step);
        simulation.run_for(Duration::from_millis(2));
    };
    let outcome = (0..10_000).find_map(|_| {
        turn();
        program()
    });
    (0..10).for_each(|_| turn());
    outcome.expect("the program neither ends nor fails")
}

/// The mesh's version, the first agreed setting, which is a node's version, and the link's version.
/// The release reads them at these places, so a later version has to keep them there.
fn versions(introduction: &[u8], frames: &[Vec<u8>]) -> [Option<u64>; 3] {
    let version =
        |bytes: &[u8], magic: &[u8]| Some(u64::from(*bytes.strip_prefix(magic)?.first()?));
    [
        version(introduction, b"evMS"),
        introduction.get(25..29).map(|word| u32::from_le_bytes(word.try_into().unwrap()).into()),
        frames.first().and_then(|frame| version(frame, b"evLK")),
    ]
}

/// What does not depend on timing: the kind, tag and payload of each message, and the steps of the
/// finish with the flags of a node's note.
fn contents(frames: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let content = |frame: &Vec<u8>| match frame[5] {
        3 | 4 => Some([&frame[..12], &frame[24..32], &frame[64..]].concat()),
        5 => Some([&frame[..12], &frame[60..]].concat()),
        6 => Some(frame[..12].to_vec()),
        _ => None,
    };
    let mut contents: Vec<_> = frames.iter().filter_map(content).collect();
    contents.sort();
    contents
}

/// Runs today's program against the `recorded` end of a transcript.
pub fn meet(start: Start, transcript: &Transcript, recorded: End) -> Meeting {
    let simulation = Simulation::new(1);
    let hosts = ["a", "b"].map(|name| simulation.add_node(name));
    let addresses: Vec<_> = hosts.iter().map(|host| host.address(7000)).collect();
    let rank = recorded.other() as usize;
    let mut players = [Player::new(hosts[1 - rank].open(), transcript, recorded, &addresses[0])];
    let outcome = run(&simulation, start(hosts[rank].open(), rank, addresses), &mut players);
    let [Player { introduction, heard, .. }] = &players;
    let Err(words) = outcome else {
        assert_eq!(contents(heard), contents(&transcript.all(recorded.other(), "message")));
        return Meeting::Worked;
    };
    let theirs = transcript.first(recorded, "connect").or(transcript.first(recorded, "reject"));
    let theirs = versions(&theirs.unwrap_or_default(), &transcript.all(recorded, "message"));
    let mut pairs =
        theirs.into_iter().zip(versions(introduction, heard)).filter_map(|(a, b)| a.zip(b));
    let Some((theirs, ours)) = pairs.find(|(theirs, ours)| theirs != ours) else {
        panic!("a peer of the same version does not work: {words}");
    };
    refused(&words, theirs, ours)
}

fn meet_both_ends(start: Start, name: &str) {
    for recorded in End::BOTH {
        meet(start, &Transcript::read(name), recorded);
    }
}

#[test]
fn a_released_link_works_or_is_refused_by_version() {
    meet_both_ends(programs::link, "link");
}

#[test]
fn a_released_mesh_works_or_is_refused_by_version() {
    meet_both_ends(programs::mesh, "mesh");
}

#[test]
fn a_released_node_works_or_is_refused_by_version() {
    meet_both_ends(programs::node, "node");
}

#[test]
fn the_wire_format_of_lseb_never_changes() {
    let simulation = Simulation::new(1);
    let [today, recorded] = ["a", "b"].map(|name| simulation.add_node(name));
    let addresses = vec![today.address(7000), recorded.address(7000)];
    let mut players = [
        Player::new(
            recorded.open(),
            &Transcript::read("lseb-0-to-1"),
            End::Listener,
            &addresses[1],
        ),
        Player::new(
            recorded.open(),
            &Transcript::read("lseb-1-to-0"),
            End::Connector,
            &addresses[0],
        ),
    ];
    run(&simulation, programs::lseb_node(today.open(), 0, addresses), &mut players).unwrap();
    assert!(players[0].introduction.is_empty());
    assert_eq!(players[0].heard, Transcript::read("lseb-0-to-1").all(End::Connector, "message"));
}
