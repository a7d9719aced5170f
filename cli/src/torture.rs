use crate::backend::BackendArgs;
use crate::failure::Failure;
use crate::output::Output;

#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(_: &Args, _: &BackendArgs, _: Output) -> Result<(), Failure> {
    Err(Failure::usage("this command is not built yet"))
}
