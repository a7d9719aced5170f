//! The class of service that a transport's packets ask the network for.

use std::fmt;
use std::str::FromStr;

use evfab_api::provider::Cause;
use evfab_api::{ErrorKind, SetupError, Step};
use libfabric_sys as sys;

pub(crate) const MAX_DSCP: u8 = 63;

pub(crate) static NOT_A_CLASS: Cause = Cause::lasting(
    ErrorKind::InvalidInput,
    "it is not a traffic class",
    "Give dscp:0 to dscp:63, best-effort, low-latency, dedicated-access or bulk-data",
);

/// The class of service for [`Options::traffic_class`](crate::Options::traffic_class).
///
/// ```
/// use evfab_libfabric::TrafficClass;
///
/// assert_eq!("dscp:26".parse::<TrafficClass>()?, TrafficClass::Dscp(26));
/// assert_eq!(TrafficClass::BulkData.to_string(), "bulk-data");
/// # Ok::<(), evfab_api::SetupError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TrafficClass {
    /// The DSCP value of the IP header, from 0 to 63, on verbs and tcp. Sites that quote a RoCE
    /// "traffic class" or "ToS" mean four times this: 104 and 106 are both DSCP 26.
    Dscp(u8),
    /// The default of cxi and efa.
    BestEffort,
    /// For small, urgent messages, on cxi and efa.
    LowLatency,
    /// The highest priority, on cxi.
    DedicatedAccess,
    /// For sustained transfers, on cxi.
    BulkData,
}

const LABELS: [(TrafficClass, &str, u32); 4] = [
    (TrafficClass::BestEffort, "best-effort", sys::FI_TC_BEST_EFFORT),
    (TrafficClass::LowLatency, "low-latency", sys::FI_TC_LOW_LATENCY),
    (TrafficClass::DedicatedAccess, "dedicated-access", sys::FI_TC_DEDICATED_ACCESS),
    (TrafficClass::BulkData, "bulk-data", sys::FI_TC_BULK_DATA),
];

impl TrafficClass {
    /// libfabric's number for a label.
    pub(crate) fn label(self) -> Option<u32> {
        LABELS.iter().find(|(class, ..)| *class == self).map(|(.., label)| *label)
    }

    /// The byte of the IP header for a DSCP value.
    pub(crate) fn type_of_service(self) -> Option<u8> {
        if let Self::Dscp(dscp) = self { Some(dscp << 2) } else { None }
    }
}

impl FromStr for TrafficClass {
    type Err = SetupError;

    fn from_str(text: &str) -> Result<Self, SetupError> {
        let dscp = text.strip_prefix("dscp:").and_then(|number| number.parse().ok());
        let label = LABELS.iter().find(|(_, name, _)| *name == text).map(|(class, ..)| *class);
        let class = dscp.filter(|dscp| *dscp <= MAX_DSCP).map(Self::Dscp).or(label);
        class.ok_or_else(|| NOT_A_CLASS.at(Step::Open).explain(format!("{text:?}")))
    }
}

impl fmt::Display for TrafficClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Self::Dscp(dscp) = self {
            return write!(f, "dscp:{dscp}");
        }
        LABELS.iter().filter(|(class, ..)| class == self).try_for_each(|(_, name, _)| name.fmt(f))
    }
}
