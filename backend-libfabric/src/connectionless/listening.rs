//! Listening, and the lines that belong to no channel yet.

use std::net::SocketAddr;
use std::time::Duration;

use evfab_api::provider::{ControlEvent, Dialect, errno};
use evfab_api::{Address, HandleId, RawError, SetupError, Step, Time};

use super::Connectionless;
use super::control_message::{ControlMessage, Garbled, VERSION};
use super::control_sockets::{HangUp, Purpose, socket_error};
use crate::os::listening_address;

/// A caller who has not sent a request by then is dropped when the next one calls.
const STRANGERS_WELCOME: Duration = Duration::from_secs(10);
/// Callers taken in one go, which bounds the time that a poll or a close spends on them.
const CALLERS: usize = 256;

impl Connectionless {
    pub(super) fn start_listener(
        &mut self,
        id: HandleId,
        address: &Address,
    ) -> Result<SocketAddr, SetupError> {
        let address = listening_address(address, self.source)?;
        self.lines.listen(id, address).map_err(|error| {
            let raw = socket_error(&error);
            Dialect::Connectionless.decode_control(Step::Listen, raw, &[]).with_peer(address).into()
        })
    }

    pub(super) fn stop_listener(&mut self, id: HandleId) {
        let mut listeners = self.lines.listeners.iter();
        let Some((key, _)) = listeners.find(|(_, (listener, _))| *listener == id) else { return };
        for _ in 0..CALLERS {
            if !matches!(self.lines.pick_up(key, Time::ZERO), Ok(Some(_))) {
                break;
            }
        }
        self.lines.stop_listening(key);
        let mut unheard = self.strangers(|listener, _| listener == id);
        self.links.events.retain(|event| match event {
            ControlEvent::Request { listener, request, .. } if *listener == id => {
                unheard.extend(self.requests.remove(request));
                false
            }
            _ => true,
        });
        for line in unheard {
            self.send_away(line, &ControlMessage::Gone);
        }
    }

    fn strangers(&self, wanted: impl Fn(HandleId, Time) -> bool) -> Vec<usize> {
        let lines = self.lines.open.iter().filter(|(_, line)| {
            matches!(line.purpose, Purpose::Stranger { listener, since } if wanted(listener, since))
        });
        lines.map(|(key, _)| key).collect()
    }

    pub(super) fn pick_up(&mut self, listener: usize, now: Time) {
        if now - self.strangers_checked >= STRANGERS_WELCOME / 10 {
            self.strangers_checked = now;
            for line in self.strangers(|_, since| now - since >= STRANGERS_WELCOME) {
                self.hear_stranger(line, true);
            }
        }
        for _ in 0..CALLERS {
            match self.lines.pick_up(listener, now) {
                Ok(Some(line)) => self.hear_stranger(line, false),
                Ok(None) => return,
                Err(error) => return tracing::info!(%error, "cannot take a caller"),
            }
        }
    }

    fn send_away(&mut self, line: usize, last_word: &ControlMessage) {
        let _ = self.lines.open[line].say(last_word);
        self.lines.hang_up(line);
    }

    pub(super) fn hear_stranger(&mut self, key: usize, last_chance: bool) {
        let line = &mut self.lines.open[key];
        let Purpose::Stranger { listener, .. } = line.purpose else { return };
        match (line.hear(), line.stream.peer_addr()) {
            (Ok(None), _) if !last_chance => return,
            (Ok(Some(ControlMessage::Request { fabric, data })), Ok(mut peer))
                if fabric == self.fabric =>
            {
                self.last_request += 1;
                let request = self.last_request;
                line.purpose = Purpose::Request(request);
                self.requests.insert(request, key);
                peer.set_ip(peer.ip().to_canonical());
                let event = ControlEvent::Request { listener, request, peer, data };
                return self.links.events.push_back(event);
            }
            (Ok(Some(ControlMessage::Request { fabric, .. })), Ok(_)) => {
                tracing::warn!(theirs = ?fabric, ours = self.fabric, "a peer runs on another fabric");
            }
            (Err(HangUp::Garbled(Garbled::OtherVersion(theirs))), _) => tracing::warn!(
                "refused a peer that speaks connectionless version {theirs}; this side speaks \
                 version {VERSION}"
            ),
            _ => {
                self.lines.hang_up(key);
                return;
            }
        }
        self.send_away(key, &ControlMessage::Mismatch { fabric: self.fabric.clone() });
    }

    /// A caller has nothing to say before its answer, so this is one that gave up.
    pub(super) fn hear_requester(&mut self, line: usize, request: u64) {
        if self.lines.open[line].hear() != Ok(None) {
            self.requests.remove(&request);
            self.lines.hang_up(line);
        }
    }

    pub(super) fn reject_request(&mut self, request: u64, data: &[u8]) {
        if let Some(line) = self.requests.remove(&request) {
            self.send_away(line, &ControlMessage::Reject { data: data.to_vec() });
        }
    }

    pub(super) fn take_request(&mut self, request: u64) -> Result<usize, RawError> {
        self.requests.remove(&request).ok_or(RawError::new(errno::ECONNRESET, 0))
    }
}
