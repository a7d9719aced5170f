//! The applications on real providers, over loopback.

use std::net::IpAddr;

use evfab_api::aio::AsyncTransport;
use evfab_api::provider::Engine;
use evfab_api::{Transport, TransportOptions};
use evfab_libfabric::{Device, LibfabricProvider, LibfabricTransport, Library, Options};

use super::own_provider::AllMethods;
use super::{Outcome, asynchronous, library, polling};

pub fn on_loopback(provider: &str) -> Options {
    Options::new().provider(provider).device("127.0.0.1")
}

#[test]
fn an_application_polls_on_connected_and_connectionless_endpoints() -> Outcome {
    let Some(library) = library() else { return Ok(()) };
    for options in [on_loopback("tcp"), on_loopback("tcp:rdm"), Options::new().provider("shm")] {
        let transport: LibfabricTransport =
            options.library(library).transport(TransportOptions::new()).open()?;
        assert_eq!(transport.info().version, Some(library.version()));
        polling::talk_to_itself(&transport)?;
    }
    polling::talk_to_itself(&on_loopback("tcp").for_busy_polling().open()?)
}

#[test]
fn futures_run_on_tokio_and_on_another_executor() -> Outcome {
    let Some(_) = library() else { return Ok(()) };
    let net = AsyncTransport::new(on_loopback("tcp").open()?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    runtime.block_on(net.drive_on_tokio(asynchronous::talk_to_itself(&net)))?;
    futures_lite::future::block_on(net.drive(asynchronous::talk_to_itself(&net)))
}

#[test]
fn a_users_provider_wraps_libfabrics() -> Outcome {
    let Some(_) = library() else { return Ok(()) };
    let provider: LibfabricProvider = on_loopback("tcp").open_provider()?;
    polling::talk_to_itself(&Engine::new(AllMethods(provider), &TransportOptions::new()))
}

#[test]
fn the_library_lists_what_it_offers() -> Outcome {
    assert!(Library::load_from("/no/such/libfabric.so.1").is_err());
    let Some(library) = library() else { return Ok(()) };
    assert_eq!(Library::load_from(library.path())?.version(), library.version());
    assert!(library.providers()?.contains(&"tcp".to_owned()));
    assert!(library.devices()?.iter().any(|device| device.provider == "tcp"));
    let Device {
        provider,
        connectionless,
        name,
        address,
        message_size,
        inject_size,
        send_depth,
        receive_depth,
        parts,
        ..
    } = library.devices_of("tcp")?.remove(0);
    let _: (String, Option<IpAddr>, usize) = (name, address, inject_size);
    assert_eq!((provider.as_str(), connectionless), ("tcp", false));
    assert!([message_size, send_depth, receive_depth, parts].iter().all(|size| *size > 0usize));
    assert!(Options::new().provider("no-such-provider").open().is_err());
    Ok(())
}
