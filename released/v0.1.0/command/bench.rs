//! Today's `evfab bench` against the recorded plans, as the serving and as the driving side.

use bytes::{Buf, BufMut};
use evfab_api::aio::AsyncTransport;
use evfab_api::prelude::*;
use evfab_api::{ConnectOptions, Error};
use evfab_libfabric::{LibfabricTransport, Options};

use super::process::Process;
use super::stored::{End, Meeting, PATIENCE, Transcript, library, refused};

fn open() -> AsyncTransport<LibfabricTransport> {
    AsyncTransport::new(Options::new().provider("tcp").device("127.0.0.1").open().unwrap())
}

/// Today's side drives. Returns its version too.
fn be_driven(transcript: &Transcript, kind: &str, api: &str) -> (Meeting, u8) {
    let (net, plan) = (open(), transcript.first(End::Connector, kind).unwrap());
    let acceptor = net.listen(&"127.0.0.1:0".parse().unwrap()).unwrap();
    let address = acceptor.local_addr();
    let mut today = Process::today(&format!(
        "bench {kind} --backend tcp --api {api} --size 64 --seconds 1.5 --connect {address}"
    ));
    let request = net.block_on(net.timeout(PATIENCE, acceptor.request())).unwrap().unwrap();
    let ours = request.data()[4];
    if ours == plan[4] {
        assert_eq!(request.data(), plan);
        return (Meeting::Worked, ours);
    }
    acceptor.reject(request, &transcript.first(End::Listener, "reject").unwrap()).unwrap();
    while !today.has_ended() {
        net.block_on(net.sleep(PATIENCE / 10_000));
    }
    assert_ne!(today.status(), Some(0));
    (refused(&today.text("stderr"), plan[4].into(), ours.into()), ours)
}

/// Today's side serves. What follows the plan of `fragments` is a link, which has its own test.
fn drive(transcript: &Transcript, kind: &str, api: &str, ours: u8) -> Meeting {
    let (net, plan) = (open(), transcript.first(End::Connector, kind).unwrap());
    let mut today = Process::today(&format!(
        "bench {kind} --json --backend tcp --api {api} --listen 127.0.0.1:0"
    ));
    let options = ConnectOptions::new().data(plan.clone()).timeout(PATIENCE);
    let channel = match net.block_on(net.connect(&today.listening().parse().unwrap(), &options)) {
        Ok(channel) => channel,
        Err(error) => {
            return refused(&String::from_utf8_lossy(&error.data), plan[4].into(), ours.into());
        }
    };
    let pool = net.transport().pool(2, 64).unwrap();
    let exchange = async |lengths: &[usize]| {
        channel.post_receive(pool.acquire().await)?;
        for len in lengths {
            let mut message = pool.acquire().await;
            message.put_bytes(1, *len);
            channel.send(message).await?;
        }
        Ok::<_, Error>(channel.receive().await?)
    };
    let answer = |lengths| net.block_on(net.timeout(PATIENCE, exchange(lengths))).unwrap().unwrap();
    match kind {
        "pingpong" => assert_eq!(answer(&[64]).len(), 64),
        "stream" => {
            // The answer is the messages after the warm-up, and their time.
            let mut report = answer(&[64, 64, 64, 0]);
            assert!(report.len() == 16 && (1..=3).contains(&report.get_u64_le()));
        }
        _ => {}
    }
    Meeting::Worked
}

pub fn meet(transcript: &Transcript, kind: &str, api: &str) -> [Meeting; 2] {
    let (driven, ours) = be_driven(transcript, kind, api);
    [driven, drive(transcript, kind, api, ours)]
}

#[test]
fn a_released_bench_works_or_is_refused_by_version() {
    let Some(_) = library() else { return };
    for (kind, api) in [("pingpong", "async"), ("stream", "poll"), ("fragments", "poll")] {
        meet(&Transcript::read("bench"), kind, api);
    }
}
