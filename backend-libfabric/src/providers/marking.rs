//! Which traffic classes a provider takes.

use evfab_api::provider::Cause;
use evfab_api::{ErrorKind, SetupError, Step};

use super::{KnownProvider, Marking};
use crate::traffic_class::{MAX_DSCP, NOT_A_CLASS, TrafficClass};

static NOT_TAKEN: Cause = Cause::lasting(
    ErrorKind::Unsupported,
    "the provider cannot use this traffic class",
    "Choose one that it takes, or leave the class to the site's default",
);

impl TrafficClass {
    /// Providers ignore a class that they do not know, and a lossless network would then drop packets.
    pub(crate) fn check(self, backend: &str, is_connectionless: bool) -> Result<(), SetupError> {
        if matches!(self, Self::Dscp(dscp) if dscp > MAX_DSCP) {
            return Err(NOT_A_CLASS.at(Step::Open).explain(self.to_string()));
        }
        let taken = match KnownProvider::of(backend).marking {
            Marking::Needless => return Ok(()),
            Marking::Labels(labels) if labels.contains(&self) => return Ok(()),
            Marking::Labels(labels) => {
                labels.iter().map(Self::to_string).collect::<Vec<_>>().join(", ")
            }
            Marking::Dscp if !is_connectionless => match self {
                Self::Dscp(_) => return Ok(()),
                _ => format!("dscp:0 to dscp:{MAX_DSCP}"),
            },
            Marking::Dscp | Marking::Unsupported => "none".into(),
        };
        Err(NOT_TAKEN.at(Step::Open).explain(format!("{self} was given; {backend} takes {taken}")))
    }
}
