//! `evfab echo` runs until it is interrupted, so it is in no list of command lines.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::process::Process;
use super::stored::{
    self, Compare, End, Meeting, PATIENCE, Transcript, assert_keeps, library, refused,
};

#[test]
fn echo_and_ping_keep_their_status_and_keys() {
    let Some(_) = library() else { return };
    let mut echo = Process::today("echo --json --backend tcp --listen 127.0.0.1:0");
    assert_keeps(&stored::json("reports/listening.json"), &echo.json(), Compare::Types, "echo");
    let mut ping = Process::today(&format!(
        "ping {} --json --backend tcp --count 2 --size 1KiB --timeout 60 --retry",
        echo.listening()
    ));
    assert_keeps(
        &stored::json("reports/ping.json"),
        &ping.expect(0).json(),
        Compare::Types,
        "ping",
    );
    echo.interrupt().expect(0);
}

/// A connectionless listener answers in the caller's version, or else logs both.
pub fn call(transcript: &Transcript) -> Meeting {
    let mut echo = Process::today("echo --json --backend tcp:rdm --listen 127.0.0.1:0");
    let (mut socket, mut answer) = (TcpStream::connect(echo.listening()).unwrap(), [0; 8]);
    let request = transcript.first(End::Connector, "greeting").unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.write_all(&request).and_then(|()| socket.read_exact(&mut answer)).unwrap();
    if answer[..5] == request[..5] {
        return Meeting::Worked;
    }
    refused(&echo.interrupt().expect(0).text("stderr"), request[4].into(), answer[4].into())
}

#[test]
fn a_released_connectionless_caller_is_answered_or_refused_by_version() {
    let Some(_) = library() else { return };
    call(&Transcript::read("connectionless"));
}
