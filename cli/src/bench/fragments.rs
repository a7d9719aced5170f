//! Small messages through a link.

use evfab_api::Transport;

use super::{Measurement, Plan};
use crate::failure::Failure;

pub(super) fn drive<T: Transport>(_: &T, _: T::Channel, _: &Plan) -> Result<Measurement, Failure> {
    Err(Failure::usage("this benchmark is not built yet"))
}

pub(super) fn serve<T: Transport>(_: &T, _: T::Channel, _: &Plan) -> Result<(), Failure> {
    Err(Failure::usage("this benchmark is not built yet"))
}
