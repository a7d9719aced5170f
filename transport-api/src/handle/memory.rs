//! Registering memory from any thread.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use super::reply::Reply;
use super::service::{Scope, Service};
use super::{Failed, TransportHandle};
use crate::error::cause;
use crate::sync::lock;
use crate::{
    Access, BoxRegion, Error, Event, EventKind, Memory, MemoryRegion, Pool, Refused, Region,
    SetupError, SharedMemory, Step, Time, TransportExt,
};

fn for_any_thread(region: &BoxRegion) -> Result<Region, SetupError> {
    Ok(region.share().ok_or(cause::REGION_STAYS.at(Step::Register))?)
}

/// Waits for a `Deregistered` event.
struct Deregistration(Option<Reply<Option<Memory>>>);

impl Service for Deregistration {
    fn handle(&mut self, event: Event, _: &mut Scope<'_>) {
        if let (EventKind::Deregistered(memory), Some(reply)) = (event.kind, self.0.take()) {
            reply.send(memory);
        }
    }

    fn advance(&mut self, _: &mut Scope<'_>) -> ControlFlow<(), Time> {
        match &self.0 {
            Some(reply) if reply.is_awaited() => ControlFlow::Continue(Time::NEVER),
            _ => ControlFlow::Break(()),
        }
    }

    fn stop(&mut self, _: Error) {}
}

/// Has a service advanced when a future is dropped, so that it finds that nobody waits.
struct WakeOnDrop(std::task::Waker);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.wake_by_ref();
    }
}

impl TransportHandle {
    /// Allocates and registers `count` buffers of `buffer_size` bytes, as
    /// [`TransportExt::pool`] does. Any thread can take from the pool, and return to it.
    ///
    /// # Errors
    ///
    /// Those of [`TransportExt::pool`], and [`Closed`](crate::ErrorKind::Closed) if the transport
    /// has stopped.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, so is the pool.
    pub async fn pool(&self, count: usize, buffer_size: usize) -> Result<Pool, SetupError> {
        self.call(move |scope| scope.transport().pool(count, buffer_size)).await?
    }

    /// Registers memory for buffers, as [`Transport::register`](crate::Transport::register) does.
    ///
    /// # Errors
    ///
    /// The error has the memory, unless the transport stopped as it registered that.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, so is the memory.
    pub async fn register(
        &self,
        memory: Memory,
        access: Access,
    ) -> Result<Region, Failed<Memory, SetupError>> {
        let ours = Arc::new(Mutex::new(Some(memory)));
        let theirs = ours.clone();
        let registered = self.call(move |scope| {
            let memory = lock(&theirs).take().expect("only a call that never ran leaves it");
            let region = scope.transport().register(memory, access).map_err(|refused| {
                *lock(&theirs) = Some(refused.value);
                refused.error
            });
            for_any_thread(&region?)
        });
        let registered = registered.await.unwrap_or_else(|stopped| Err(stopped.into()));
        registered.map_err(|error| Refused::new(lock(&ours).take(), error))
    }

    /// Registers memory that peers may also use, as
    /// [`Transport::register_shared`](crate::Transport::register_shared) does.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the registration ends.
    pub async fn register_shared(
        &self,
        memory: &SharedMemory,
        access: Access,
    ) -> Result<Region, SetupError> {
        let memory = memory.clone();
        self.call(move |scope| for_any_thread(&scope.transport().register_shared(&memory, access)?))
            .await?
    }

    /// Ends a registration, and waits until no peer can touch the memory. That needs everything
    /// that was carved from the region to be dropped. A region of a [`Memory`] gives that back.
    ///
    /// # Errors
    ///
    /// [`Closed`](crate::ErrorKind::Closed) if the transport stops first, or if
    /// [`MemoryRegion::deregister`] was called on the region.
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the region is another transport's.
    ///
    /// # Cancel safety
    ///
    /// The registration ends all the same.
    pub async fn deregister(&self, mut region: Region) -> Result<Option<Memory>, Error> {
        let stamp = region.stamp()?;
        self.check(|checks| checks.check_memory(&stamp, Access::empty(), Step::UseMemory))?;
        let (reply, replied) = Reply::new();
        let started = self.call(move |scope| {
            scope.start(|own| {
                region.deregister(own.context);
                Ok::<_, Error>((Deregistration(Some(reply)), WakeOnDrop(own.waker)))
            })
        });
        let _wake_after_the_reply = started.await??;
        match replied.await {
            Some(memory) => Ok(memory),
            None => Err(self.stopped().await),
        }
    }
}
