//! The traits that public types have. The compiler checks these.

use std::error::Error as StdError;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::str::FromStr;

use evfab_api as api;
use evfab_api::{aio, provider};
use evfab_conformance as suite;
use evfab_event_builder as builder;
use evfab_event_builder::{link, mesh};
use evfab_libfabric as fabric;
use evfab_sim as sim;
use serde::Serialize;
use serde::de::DeserializeOwned;

macro_rules! have {
    ($([$($bound:tt)+] $($type:ty),+;)+) => {$(
        const _: () = {
            const fn has<T: $($bound)+>() {}
            $(has::<$type>();)+
        };
    )+};
}

have! {
    [Debug + Send + Sync + Unpin + 'static]
        api::Buffer, api::Memory, api::Part, api::Parts, api::Region, api::Ring, api::StagedRegion,
        api::Event, api::EventKind, api::Completion, api::Completion<api::Parts>, api::Request,
        builder::Block, builder::Packer, link::Delivery, mesh::MeshEvent;
    [Debug + Clone + Send + Sync + Unpin + 'static]
        api::Pool, api::ReceivePool, api::SharedMemory, api::Slice, fabric::Options, builder::Generator,
        link::LinkMemory, mesh::MeshOptions, sim::Campaign, sim::Run;
    [Debug + Clone + Eq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe]
        api::Address, api::ConnectOptions, api::AcceptOptions, api::TransportInfo, provider::ControlEvent,
        provider::RegistrationFailure, fabric::Device, sim::Chaos, sim::Fault, sim::Plan, sim::Summary,
        builder::Config, builder::Stats, builder::lseb::LsebConfig;
    [Debug + Copy + Eq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe]
        api::Counters, api::TransportCounters, api::Limits, api::TransportOptions, api::Error,
        provider::Quirks, provider::Entry, provider::Polled, provider::Registered, provider::RemoteAddress,
        provider::SendMode, provider::Sleep, provider::Armed, aio::Elapsed, sim::Network,
        sim::RegistrationCause, suite::Role, suite::Status, builder::Account, builder::PeerStats,
        builder::Progress, builder::Supply, builder::PackError, builder::FragmentHeader,
        builder::Fragment<'static>, link::LinkOptions, link::LinkState, link::LinkError, link::SendError,
        link::Violation, mesh::Refusal, mesh::Trouble;
    [Debug + Copy + Eq + Hash + Send + Sync]
        api::Access, api::Capabilities, api::Call, api::ErrorKind, api::Step, api::RawError, api::Queue,
        api::RemoteHandle, provider::Dialect, provider::OpId, sim::Profile, builder::Integrity;
    [Debug + Copy + Ord + Hash + Send + Sync] api::HandleId, api::Time, api::TimerId, sim::FaultKind;
    [Debug + Copy + Send + Sync] fabric::Library, builder::LinearShift, builder::BuiltEvent<'static>,
        libfabric_sys::VTable, &'static suite::Case;
    [StdError + Clone + Send + Sync + 'static]
        api::Error, api::SetupError, aio::ConnectError, aio::Elapsed, libfabric_sys::LoadError,
        sim::BadSeeds, sim::UnknownProfile, sim::Failure, suite::HarnessError, builder::Error,
        builder::PackError, link::LinkError, link::SendError, link::Violation, mesh::Refusal, mesh::Trouble;
    [StdError + Send + Sync + 'static] api::Refused<api::Buffer>, api::Refused<api::Memory, api::SetupError>, sim::PlanError;
    [Default]
        api::Capabilities, api::Counters, api::Limits, api::Parts, api::Time, api::TransportOptions,
        provider::Quirks, fabric::Options, sim::Network, sim::Plan, sim::Profile, sim::RegistrationCause,
        sim::Summary, builder::Account, builder::Generator, builder::LinearShift, builder::PeerStats,
        builder::Stats, link::LinkOptions;
    [Display] api::RawError, api::TransportInfo, fabric::Library, sim::FaultKind, suite::Role;
    [Display + FromStr] api::Address, sim::Plan, sim::Profile;
    [Serialize + DeserializeOwned + Clone + PartialEq + Send + Sync]
        suite::Run, suite::CaseResult, suite::Status, suite::Role, builder::Stats, builder::PeerStats;
    [Debug + Clone]
        sim::Simulation, sim::Node, provider::Faults, provider::Segment, aio::AsyncTransport<sim::SimTransport>,
        provider::EngineConnector<sim::SimProvider>;
    [Future + Unpin] aio::Sleep<sim::SimTransport>, sim::Task<u8>;
    [api::Transport<Region = api::Region, Acceptor = provider::EngineAcceptor<sim::SimProvider>,
        Channel = provider::EngineChannel<sim::SimProvider>>] sim::SimTransport;
    [api::Transport<Connector = api::BoxConnector, Acceptor = api::BoxAcceptor, Channel = api::BoxChannel,
        Region = api::BoxRegion>] api::BoxTransport;
    [Sized] Box<dyn builder::Source>, Box<dyn builder::Sink>, Box<dyn builder::Schedule>, Box<dyn provider::Provider>;
}
