//! Listening, and the sockets that belong to no channel yet.

use std::time::Duration;

use super::control_message::{ControlMessage, Garbled, VERSION};
use super::control_sockets::{HangUp, Purpose};
use super::{Connectionless, ControlSockets, Fabric};
use crate::provider::ControlEvent;
use crate::{HandleId, Time};

/// A caller who has not sent a request by then is dropped when the next one calls.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Callers taken in one go, which bounds the time that a poll or a close spends on them.
const CALLERS: usize = 256;

impl<F: Fabric> Connectionless<F> {
    pub(super) fn stop_listener(&mut self, id: HandleId) {
        for _ in 0..CALLERS {
            let Ok(Some(socket)) = self.fabric.sockets().accept(id) else { break };
            self.sockets.set_purpose(socket, Purpose::Stranger { listener: id, since: Time::ZERO });
        }
        self.fabric.sockets().close_listener(id);
        let mut unreported = self.sockets.strangers(|listener, _| listener == id);
        self.channels.events.retain(|event| match event {
            ControlEvent::Request { listener, request, .. } if *listener == id => {
                unreported.extend(self.requests.remove(request));
                false
            }
            _ => true,
        });
        for socket in unreported {
            self.turn_away(socket, &ControlMessage::Gone);
        }
    }

    pub(super) fn take_callers(&mut self, listener: HandleId, now: Time) {
        if now - self.strangers_checked >= REQUEST_TIMEOUT / 10 {
            self.strangers_checked = now;
            for socket in self.sockets.strangers(|_, since| now - since >= REQUEST_TIMEOUT) {
                self.read_stranger(socket, true);
            }
        }
        for _ in 0..CALLERS {
            match self.fabric.sockets().accept(listener) {
                Ok(Some(socket)) => {
                    self.sockets.set_purpose(socket, Purpose::Stranger { listener, since: now });
                    self.read_stranger(socket, false);
                }
                Ok(None) => return,
                Err(raw) => return tracing::info!(%raw, "cannot take a caller"),
            }
        }
    }

    fn turn_away(&mut self, socket: usize, answer: &ControlMessage) {
        let _ = self.write(socket, answer);
        self.sockets.close(self.fabric.sockets(), socket);
    }

    pub(super) fn read_stranger(&mut self, socket: usize, last_chance: bool) {
        let Some(&Purpose::Stranger { listener, .. }) = self.sockets.purpose(socket) else {
            return;
        };
        let ours = &self.settings.name;
        match (
            self.sockets.read(self.fabric.sockets(), socket),
            self.fabric.sockets().addresses(socket),
        ) {
            (Ok(None), _) if !last_chance => return,
            (Ok(Some(ControlMessage::Request { fabric, data })), Ok((_, mut peer)))
                if fabric == *ours =>
            {
                self.last_request += 1;
                let request = self.last_request;
                self.sockets.set_purpose(socket, Purpose::Request(request));
                self.requests.insert(request, socket);
                peer.set_ip(peer.ip().to_canonical());
                let event = ControlEvent::Request { listener, request, peer, data };
                return self.channels.events.push_back(event);
            }
            (Ok(Some(ControlMessage::Request { fabric, .. })), Ok(_)) => {
                tracing::warn!(theirs = ?fabric, ours, "a peer runs on another fabric");
            }
            (Err(HangUp::Garbled(Garbled::OtherVersion(theirs))), _) => tracing::warn!(
                "refused a peer that speaks connectionless version {theirs}; this side speaks \
                 version {VERSION}"
            ),
            _ => {
                self.sockets.close(self.fabric.sockets(), socket);
                return;
            }
        }
        self.turn_away(socket, &ControlMessage::Mismatch { fabric: ours.clone() });
    }

    /// A caller has nothing to say before its answer, so this is one that gave up.
    pub(super) fn read_requester(&mut self, socket: usize, request: u64) {
        if self.sockets.read(self.fabric.sockets(), socket) != Ok(None) {
            self.requests.remove(&request);
            self.sockets.close(self.fabric.sockets(), socket);
        }
    }

    pub(super) fn reject_request(&mut self, request: u64, data: &[u8]) {
        if let Some(socket) = self.requests.remove(&request) {
            self.turn_away(socket, &ControlMessage::Reject { data: data.to_vec() });
        }
    }
}
