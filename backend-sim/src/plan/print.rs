//! Writes a plan as text.

use std::fmt;
use std::time::Duration;

use evfab_api::Time;

use super::{HEADER, Plan, VERSION};
use crate::arithmetic::nanos;
use crate::fault::Trigger;
use crate::{Fault, RegistrationCause};

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{HEADER} {VERSION}")?;
        self.seed.iter().try_for_each(|seed| writeln!(f, "seed {seed}"))?;
        self.profile.iter().try_for_each(|profile| writeln!(f, "profile {profile}"))?;
        self.faults.iter().try_for_each(|fault| writeln!(f, "{fault}"))
    }
}

/// Exact to the nanosecond, in ASCII.
fn exact(duration: Duration) -> String {
    format!("{:?}", Duration::from_nanos(nanos(duration))).replace('µ', "u")
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} node={}", self.kind, self.node)?;
        match &self.trigger {
            Trigger::At(time) => write!(f, " at={}", exact(*time - Time::ZERO))?,
            Trigger::Nth(nth) => write!(f, " nth={nth}")?,
            Trigger::Addresses(range) => {
                write!(f, " addresses={:#x}..{:#x}", range.start, range.end)?
            }
        }
        for key in self.kind.settings() {
            self.setting(key).iter().try_for_each(|value| write!(f, " {key}={value}"))?;
        }
        Ok(())
    }
}

impl Fault {
    fn setting(&self, key: &str) -> Option<String> {
        match key {
            "peer" => self.peer.clone(),
            "for" => self.duration.map(exact),
            "delay" => Some(exact(self.delay)),
            "count" => Some(self.count.to_string()),
            "err" => self.raw.map(|raw| raw.err.to_string()),
            "prov_errno" => self.raw.map(|raw| raw.prov_errno.to_string()),
            "data" if !self.data.is_empty() => {
                Some(self.data.iter().map(|byte| format!("{byte:02x}")).collect())
            }
            "cause" => {
                let found = RegistrationCause::NAMES.iter().find(|(cause, _)| *cause == self.cause);
                found.map(|(_, name)| name.to_string())
            }
            _ => None,
        }
    }
}
