//! How the two sides meet, and run through the chosen API.

use std::hint::black_box;
use std::net::SocketAddr;
use std::time::Duration;

use evfab_api::aio::{AsyncTransport, ConnectError};
use evfab_api::prelude::*;
use evfab_api::{AcceptOptions, Address, ConnectOptions, Error, Limits, Request, erase};
use evfab_cluster::{Failure, Watchdog};
use evfab_conformance::measure::{ChannelOpener, Measurement};

use super::fragments;
use super::plan::{Plan, explain_refusal};
use crate::child_commands::Api;
use crate::output::Output;

pub(super) const NO_LINKS: &str = "a link has no futures; use --api poll or --api erased";
const RETRY_EVERY: Duration = Duration::from_millis(200);

pub(super) struct Side<'a> {
    /// From this side's options. A serving side takes the size and duration from its peer.
    pub(super) plan: &'a Plan,
    pub(super) api: Api,
    pub(super) limits: Limits,
    /// How long a serving side waits for its peer.
    pub(super) start_timeout: Duration,
    pub(super) watchdog: Watchdog,
    pub(super) output: Output,
}

impl Side<'_> {
    pub(super) fn serve(self, transport: impl Transport, address: &Address) -> Result<(), Failure> {
        match self.api {
            Api::Poll => self.serve_polling(&{ transport }, address),
            // The compiler must not see through the box, as it could not with a choice at run time.
            Api::Erased => self.serve_polling(&black_box(erase(transport)), address),
            Api::Async => self.serve_with_futures(&AsyncTransport::new(transport), address),
        }
    }

    pub(super) fn drive(
        self,
        transport: impl Transport,
        address: &Address,
        peer: &str,
    ) -> Result<Measurement, Failure> {
        let Plan { patience, .. } = *self.plan;
        self.watchdog.arm(patience, peer);
        let options =
            ConnectOptions::new().data(self.plan.to_bytes()).timeout(patience).retry(RETRY_EVERY);
        match self.api {
            Api::Poll => self.drive_polling(&{ transport }, address, &options, peer),
            Api::Erased => {
                self.drive_polling(&black_box(erase(transport)), address, &options, peer)
            }
            Api::Async => {
                let fabric = AsyncTransport::new(transport);
                let channel = reached(peer, fabric.block_on(fabric.connect(address, &options)))?;
                let workload = self.plan.workload().ok_or(Failure::usage(NO_LINKS))?;
                self.run(peer, self.plan, || workload.drive_with_futures(&fabric, &channel))
            }
        }
    }

    fn drive_polling(
        &self,
        transport: &impl Transport,
        address: &Address,
        options: &ConnectOptions,
        peer: &str,
    ) -> Result<Measurement, Failure> {
        let channel = reached(peer, ChannelOpener::new(transport).connect(address, options))?;
        self.run(peer, self.plan, || match self.plan.workload() {
            Some(workload) => workload.drive(transport, &channel),
            None => fragments::drive(transport, channel, self.plan),
        })
    }

    fn serve_polling(&self, transport: &impl Transport, address: &Address) -> Result<(), Failure> {
        let acceptor = transport.listen(address, 0)?;
        let address = self.announce(acceptor.local_addr())?;
        let accepted =
            ChannelOpener::new(transport)
                .accept(&{ acceptor }, self.start_timeout, |request| self.judge(request));
        let (channel, (peer, plan)) = accepted?.ok_or_else(|| self.nobody_came(address))?;
        self.run(&peer, &plan, || match plan.workload() {
            Some(workload) => workload.serve(transport, &channel),
            None => fragments::serve(transport, channel, &plan),
        })
    }

    fn serve_with_futures(
        &self,
        fabric: &AsyncTransport<impl Transport>,
        address: &Address,
    ) -> Result<(), Failure> {
        let acceptor = fabric.listen(address)?;
        let address = self.announce(acceptor.local_addr())?;
        let accepting = async move {
            loop {
                let request = acceptor.request().await?;
                match self.judge(&request) {
                    Ok(judged) => {
                        if let Ok(channel) = acceptor.accept(request, &AcceptOptions::new()).await {
                            return Ok::<_, Error>((channel, judged));
                        }
                    }
                    Err(reason) => drop(acceptor.reject(request, reason.as_bytes())),
                }
            }
        };
        let accepted = fabric.block_on(fabric.timeout(self.start_timeout, accepting));
        let (channel, (peer, plan)) = accepted.map_err(|_| self.nobody_came(address))??;
        let workload = plan.workload().ok_or(Failure::usage(NO_LINKS))?;
        self.run(&peer, &plan, || workload.serve_with_futures(fabric, &channel))
    }

    fn announce(&self, address: SocketAddr) -> Result<SocketAddr, Failure> {
        self.output.listening(address).map(|()| address)
    }

    fn nobody_came(&self, address: SocketAddr) -> Failure {
        Failure::Run(format!(
            "no driving side connected to {address} within {:?}; --start-timeout sets that time",
            self.start_timeout
        ))
    }

    /// Who asks, and for what. The error is for the peer.
    fn judge(&self, request: &Request) -> Result<(String, Plan), String> {
        let plan = self.plan.with_terms(request.data())?;
        plan.check_against(&self.limits)?;
        Ok((format!("the driving side at {}", request.peer()), plan))
    }

    /// Gives a run its deadline, and names the peer in its failure.
    fn run<T>(
        &self,
        peer: &str,
        plan: &Plan,
        run: impl FnOnce() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let with_warm_up = plan.duration + plan.duration / 10;
        self.watchdog.arm(with_warm_up + plan.patience, peer);
        run().map_err(|failure| match failure {
            Failure::Run(why) => Failure::Run(format!("the run with {peer} failed: {why}")),
            usage => usage,
        })
    }
}

fn reached<C>(peer: &str, connected: Result<C, ConnectError>) -> Result<C, Failure> {
    connected.map_err(|failed| {
        Failure::Run(format!("cannot reach {peer}: {}", explain_refusal(&failed)))
    })
}
