//! Where fragments come from.

use evfab_api::Time;

use super::Packer;
use crate::BoxError;

/// Supplies one node's fragments, by ascending id. A closure is a source.
///
/// The packer says which id is next. After a failure that can be further on than the last one
/// supplied: drop what lies between.
pub trait Source {
    /// Adds fragments until the packer [is full](Packer::is_full) or none is ready. Must not block.
    fn fill(&mut self, packer: &mut Packer) -> Supply;

    /// Whether it could supply an event again after its node restarts, as a file or a generator
    /// can. That is the default, and a restarted node then skips all that it may have sent. A
    /// live detector says `false`, and rejoins without that gap.
    fn can_replay(&self) -> bool {
        true
    }

    /// The id after the last that it supplied before its node restarted, if it has stored that. The
    /// node goes on no earlier, and so repeats no event even if all nodes were down at once.
    fn resume_at(&self) -> Option<u64> {
        None
    }

    /// Called when the node has joined a run, before the first `fill`. Ids start anew in each run.
    fn start_run(&mut self, run_number: u64) -> Result<(), BoxError> {
        let _ = run_number;
        Ok(())
    }

    /// Called at the end of each run that it started. An error becomes the run's result on this node.
    fn end_run(&mut self) -> Result<(), BoxError> {
        Ok(())
    }
}

impl<F: FnMut(&mut Packer) -> Supply> Source for F {
    fn fill(&mut self, packer: &mut Packer) -> Supply {
        self(packer)
    }
}

impl Source for Box<dyn Source + '_> {
    fn fill(&mut self, packer: &mut Packer) -> Supply {
        (**self).fill(packer)
    }

    fn can_replay(&self) -> bool {
        (**self).can_replay()
    }

    fn resume_at(&self) -> Option<u64> {
        (**self).resume_at()
    }

    fn start_run(&mut self, run_number: u64) -> Result<(), BoxError> {
        (**self).start_run(run_number)
    }

    fn end_run(&mut self) -> Result<(), BoxError> {
        (**self).end_run()
    }
}

/// When a [`Source`] has more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Supply {
    /// At once.
    More,
    /// At this time, or when it uses the [waker](Packer::waker); [`Time::NEVER`] for only then. It
    /// may be asked earlier.
    At(Time),
    /// At once, and its next id is this later one: see [`Packer::skip_to`].
    JumpTo(u64),
    /// Never in this run. The events of the other sources are still built.
    End,
}
