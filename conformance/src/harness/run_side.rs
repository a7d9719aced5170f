//! One side of a case from start to end, and the words for how it went wrong.

use std::any::Any;
use std::rc::Rc;
use std::time::Duration;

use crate::side::{Opener, Side};
use crate::side_runtime::{LocalFuture, SideRuntime};
use crate::verdict::{Failure, Verdict};
use crate::{Case, Role};

/// One whole side of a case.
pub(super) fn run_side(
    case: &Case,
    role: Role,
    runtime: Rc<dyn SideRuntime>,
    open: Rc<Opener>,
) -> LocalFuture<'_, Verdict> {
    Box::pin(async move {
        let mut side = Side::new(role, runtime, open, case.options);
        let played = async {
            side.reopen()?;
            case.body(&mut side).await?;
            side.finish().await
        };
        played.await.map_err(|Failure(reason)| Failure(format!("{role}: {reason}")))
    })
}

pub(super) fn describe_panic(payload: &(dyn Any + Send)) -> String {
    let text =
        payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
    format!("panicked: {}", text.unwrap_or("with no message"))
}

/// `waits` has what the client and the server last waited for.
pub(super) fn describe_hang(deadline: Duration, waits: &[String; 2]) -> String {
    let [client, server] =
        waits.each_ref().map(|what| if what.is_empty() { "nothing" } else { what });
    format!(
        "not done after {deadline:?}; the client last waited for {client}, and the server for {server}"
    )
}
