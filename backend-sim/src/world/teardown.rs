//! How endpoints and processes end.

use std::time::Duration;

use evfab_api::provider::{ControlEvent, OpId, errno};
use evfab_api::{HandleId, RawError, Time};

use super::World;
use super::packet::Body;
use super::state::{Completion, EndpointId, Process, Stage};

/// How long a queue pair that was not disconnected goes on working after the call to close it.
const CLOSE_TIME: Duration = Duration::from_micros(20);

impl World {
    /// Ends every operation with an error, and stops all use of their memory.
    fn flush(&mut self, id: EndpointId) {
        self.set_stalled(id, false);
        let endpoint = &mut self.endpoints[id];
        endpoint.stage = Stage::Failed;
        if endpoint.inbox.take_all().count() > 0 {
            let sender = endpoint.peer.endpoint;
            self.start_retrying(sender);
        }
        let endpoint = &mut self.endpoints[id];
        let receives = endpoint.receives.take_all().map(|receive| receive.op);
        for op in std::mem::take(&mut endpoint.unanswered).into_iter().chain(receives) {
            self.enqueue(id, Completion::Failed(op, self.profile.flushed()));
        }
    }

    fn tell_peer(&mut self, id: EndpointId) {
        let endpoint = &mut self.endpoints[id];
        let is_silent = self.hosts[endpoint.here.host()].power_losses > 0;
        let told = std::mem::replace(&mut endpoint.disconnected, true);
        if told || is_silent || endpoint.peer.endpoint == EndpointId::NONE {
            return;
        }
        // Closing a socket with unread data resets it.
        let resets = !self.profile.has_queue_pairs() && !endpoint.inbox.is_empty();
        self.send(id, if resets { Body::Reset } else { Body::Disconnect });
    }

    fn raise_shutdown(&mut self, id: EndpointId) {
        let (process, channel) = (self.endpoints[id].process, self.endpoints[id].channel);
        self.raise(process, Some(id), ControlEvent::Shutdown { channel });
    }

    /// A queue pair fails without a word to either event queue; a socket disconnects.
    pub(super) fn fail(&mut self, id: EndpointId) {
        if !self.profile.has_queue_pairs() {
            self.tell_peer(id);
            self.raise_shutdown(id);
        }
        self.flush(id);
    }

    /// `op` is in none of the endpoint's queues.
    pub(super) fn fail_with_completion(&mut self, id: EndpointId, op: OpId, raw: RawError) {
        self.enqueue(id, Completion::Failed(op, raw));
        self.fail(id);
    }

    /// Blames `op`, if it still waits for an answer.
    pub(super) fn fail_operation(&mut self, id: EndpointId, op: Option<OpId>, raw: RawError) {
        match op.filter(|op| self.settle(id, *op)) {
            Some(op) => self.fail_with_completion(id, op, raw),
            None => self.fail(id),
        }
    }

    pub(super) fn fail_with_event(&mut self, id: EndpointId, raw: RawError, data: Vec<u8>) {
        let endpoint = &mut self.endpoints[id];
        // Nothing is flushed: the event is all that the engine gets.
        endpoint.stage = Stage::Abandoned;
        let (process, source) = (endpoint.process, endpoint.channel);
        self.raise(process, Some(id), ControlEvent::Error { source, raw, data });
    }

    pub(super) fn on_refusal(&mut self, id: EndpointId, op: Option<OpId>, raw: RawError) {
        if self.endpoints.is_open(id) {
            self.fail_operation(id, op, raw);
        }
    }

    pub(super) fn on_disconnect(&mut self, id: EndpointId) {
        let Some(endpoint) = self.endpoints.get_mut(id) else { return };
        if std::mem::replace(&mut endpoint.disconnected, true) {
            return;
        }
        if endpoint.stage == Stage::Connecting {
            let raw = self.profile.raw((errno::ECONNREFUSED, -28), (errno::ECONNRESET, 0));
            return self.fail_with_event(id, raw, Vec::new());
        }
        if !self.profile.has_queue_pairs() {
            self.flush(id);
        } else if endpoint.stage != Stage::Failed {
            // What a device had delivered before the disconnect is not lost by a late poll.
            let process = endpoint.process;
            self.read_streams(process);
            self.set_stalled(id, false);
            let endpoint = &mut self.endpoints[id];
            endpoint.stage = Stage::Abandoned;
            drop(endpoint.inbox.take_all());
        }
        self.raise_shutdown(id);
    }

    pub(crate) fn disconnect(&mut self, process: usize, channel: HandleId) {
        let Some(id) = self.endpoint_of(process, channel) else { return };
        self.release_late(process, Time::NEVER);
        self.tell_peer(id);
        if self.profile.flushes_late() {
            let endpoint = &mut self.endpoints[id];
            let receives = endpoint.receives.take_all().map(|receive| receive.op);
            let withheld = self.processes[process].withheld.entry(channel.index()).or_default();
            withheld.extend(endpoint.unanswered.drain(..).chain(receives));
        }
        self.flush(id);
    }

    /// An adapter takes messages, and acknowledges them, between any two calls.
    pub(crate) fn let_adapter_work(&mut self, process: usize, channel: HandleId) {
        let is_open =
            self.endpoint_of(process, channel).is_some_and(|id| self.endpoints.is_open(id));
        if is_open && !self.profile.reads_a_stream() {
            self.run_until(self.now + CLOSE_TIME);
        }
    }

    pub(crate) fn close_endpoint(&mut self, process: usize, channel: HandleId) {
        let Some(id) = self.endpoint_of(process, channel) else { return };
        self.disconnect(process, channel);
        if self.profile.has_queue_pairs() {
            self.purge(id);
        }
        self.processes[process].channels[channel.index()] = None;
        self.endpoints.remove(id);
    }

    pub(crate) fn add_process(&mut self, host: usize, in_flight: usize) -> usize {
        let (sleeper, dead) = (self.add_sleeper(), self.hosts[host].downs > 0);
        self.processes.insert(Process { host, sleeper, dead, in_flight, ..Process::default() })
    }

    /// Does what the kernel does for a process that ends.
    pub(super) fn kill(&mut self, process: usize) {
        for id in self.processes[process].channels.clone().into_iter().flatten() {
            self.close_endpoint(process, self.endpoints[id].channel);
        }
        for request in self.processes[process].requests.keys().copied().collect::<Vec<_>>() {
            let _ = self.reject(process, request, &[]);
        }
        self.kill_rdm(process);
        let state = &mut self.processes[process];
        self.hosts[state.host].listeners.retain(|_, listener| listener.process != process);
        state.dead = true;
        state.completions.clear();
        state.events.clear();
    }

    /// Kills a process whose transport may live on, outside its node's tasks.
    pub(super) fn kill_and_tell(&mut self, process: usize) {
        self.kill(process);
        let (source, raw) = (HandleId::TRANSPORT, RawError::new(errno::ENODEV, 0));
        self.raise(process, None, ControlEvent::Error { source, raw, data: Vec::new() });
    }

    pub(crate) fn remove_process(&mut self, process: usize) {
        self.kill(process);
        let sleeper = self.processes.remove(process).sleeper;
        self.disown_sleeper(sleeper);
    }
}
