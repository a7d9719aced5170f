//! Strangers at every port that evfab or libfabric opens.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use evfab_api::prelude::*;
use evfab_libfabric::Options;
use evfab_test_support::*;

const MOMENT: Duration = Duration::from_millis(100);

/// The ports of this process's own sockets that `/proc/net/{table}` lists in `state`.
fn own_ports(table: &str, state: &str) -> Vec<SocketAddr> {
    let files = std::fs::read_dir("/proc/self/fd").unwrap();
    let own: HashSet<_> = files.filter_map(|file| file.ok()?.path().read_link().ok()).collect();
    let table = std::fs::read_to_string(format!("/proc/net/{table}")).unwrap();
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| {
        row[3] == state && own.contains::<std::path::Path>(format!("socket:[{}]", row[9]).as_ref())
    })
    .map(|row| u16::from_str_radix(row[1].rsplit(':').next().unwrap(), 16).unwrap())
    .map(|port| (Ipv4Addr::LOCALHOST, port).into())
    .collect()
}

/// Nothing, the start of a header, headers that promise more than follows, and junk.
fn openings() -> [Vec<u8>; 7] {
    let header = |start: &[u8]| [start, &[0; 28]].concat();
    [
        Vec::new(),
        vec![3],
        header(&[3, 0, 0, 0x40]),
        header(&[3, 0, 0xff, 0xff]),
        [header(&[0, 0, 0, 0]), vec![0; 3]].concat(),
        vec![0xff; 600],
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec(),
    ]
}

#[test]
fn strangers_at_every_port_stop_no_channel_and_keep_no_peer_out() {
    alone(|| {
        abort_after(Duration::from_secs(120));
        let has_rxd = library().is_some_and(|library| library.version() >= (2, 0));
        for provider in software_providers().chain(has_rxd.then_some("udp")) {
            let open = || Options::new().provider(provider).open().unwrap();
            let mut pair = pair_on(provider);
            let acceptor = pair.listen().unwrap();
            let link = pair.link_through(&acceptor).unwrap();
            pair.exchange(&link, 100).unwrap();

            let (listeners, datagram_ports) = (own_ports("tcp", "0A"), own_ports("udp", "07"));
            let least = if provider == "tcp:rdm" { 3 } else { 1 };
            assert!(listeners.len() >= least && (provider == "udp") != datagram_ports.is_empty());
            let mut strangers = Vec::new();
            for opening in openings() {
                for address in &listeners {
                    strangers.push(TcpStream::connect(address).unwrap());
                    strangers.last().unwrap().write_all(&opening).unwrap();
                }
                for address in &datagram_ports {
                    UdpSocket::bind("127.0.0.1:0").unwrap().send_to(&opening, address).unwrap();
                }
                pair.idle(MOMENT / 4);
                pair.exchange(&link, 100_000).unwrap();
            }
            let _first_client = std::mem::replace(&mut pair.ends[0], open());
            let later = pair.link_through(&acceptor).unwrap();
            pair.exchange(&later, 100_000).unwrap();
        }
    });
}

fn is_turned_away(stranger: &mut TcpStream) -> bool {
    stranger.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let end = stranger.read_to_end(&mut Vec::new());
    end.map_or_else(|error| error.kind() == std::io::ErrorKind::ConnectionReset, |_| true)
}

#[test]
fn a_stranger_in_mid_handshake_outlives_the_listener_harmlessly() {
    alone(|| {
        for provider in software_providers() {
            let mut pair = pair_on(provider);
            let link = pair.link().unwrap();
            pair.exchange(&link, 100).unwrap();
            let files = open_files();

            let acceptor = pair.listen().unwrap();
            let mut strangers =
                [(); 3].map(|()| TcpStream::connect(acceptor.local_addr()).unwrap());
            strangers[0].write_all(&[0xff; 600]).unwrap();
            pair.idle(MOMENT);
            let second = pair.link_through(&acceptor).unwrap();
            pair.exchange(&second, 100).unwrap();
            drop(acceptor);
            // The header of a tcp connection request, and then plain junk.
            let _ = strangers[1].write_all(&[&[3, 0][..], &[0; 30]].concat());
            let _ = strangers[2].write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n");
            pair.idle(MOMENT);
            pair.exchange(&link, 100).unwrap();

            if provider != "sockets" {
                assert!(is_turned_away(&mut strangers[2]), "{provider}");
                drop((strangers, second));
                pair.idle(MOMENT);
                assert_eq!(open_files(), files);
            }
        }
    });
}
