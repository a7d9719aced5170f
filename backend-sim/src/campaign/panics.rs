//! Catches a run's panic without printing it, as shrinking fails many times on purpose.

use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

/// A panic's message, and its place in the source.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Caught {
    pub(super) message: String,
    pub(super) place: String,
}

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    static LATEST: RefCell<Option<Caught>> = const { RefCell::new(None) };
}

/// Wraps the process's hook, which still gets every panic outside [`catch`].
fn install_hook() {
    let earlier = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if !CATCHING.get() {
            return earlier(info);
        }
        let message = info.payload_as_str().unwrap_or("a panic without a message").to_owned();
        let place = info.location().map(ToString::to_string).unwrap_or_default();
        LATEST.set(Some(Caught { message, place }));
    }));
}

/// Runs `code`, and gives the message of its panic in place of printing it. For evfab's C API.
#[doc(hidden)]
pub fn catch_quietly(code: impl FnOnce()) -> Result<(), String> {
    catch(code).map_err(|caught| caught.message)
}

pub(super) fn catch(code: impl FnOnce()) -> Result<(), Caught> {
    static HOOK: Once = Once::new();
    HOOK.call_once(install_hook);
    let was_catching = CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(code));
    CATCHING.set(was_catching);
    let latest = LATEST.take();
    outcome.map_err(|payload| {
        // The hook saw nothing if the program has replaced it since.
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let message = text.or(payload.downcast_ref().copied()).unwrap_or("a panic").to_owned();
        latest.unwrap_or(Caught { message, place: String::new() })
    })
}
