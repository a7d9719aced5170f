//! The variables that libfabric reads once, as it starts.

use std::fmt::Display;
use std::time::Duration;

use evfab_api::provider::Cause;
use evfab_api::{ErrorKind, SetupError, Step};

use crate::providers::{CONNECTIONLESS, When};
use crate::{Adapter, AdapterKind, KnownProvider, process};

const RNR_TIMER: &str = "FI_VERBS_MIN_RNR_TIMER";
/// InfiniBand's receiver-not-ready delays in tens of microseconds, for the codes 1 to 31 and then 0.
const RNR_DELAYS: [u64; 32] = [
    1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048,
    3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152, 65536,
];

static DELAY_TOO_LONG: Cause = Cause::lasting(
    ErrorKind::InvalidInput,
    "the receiver-not-ready delay is longer than an adapter can wait",
    "Give at most 655.36 ms",
);

static STARTED_EARLIER: Cause = Cause::lasting(
    ErrorKind::InvalidInput,
    "libfabric takes the receiver-not-ready delay only as it starts, and has started with another",
    "Give it to the options that first load the library, or set FI_VERBS_MIN_RNR_TIMER",
);

/// The code of the shortest delay that is at least `delay`.
pub(crate) fn rnr_code(delay: Duration) -> Result<u8, SetupError> {
    let place = RNR_DELAYS.iter().position(|tens| Duration::from_micros(tens * 10) >= delay);
    let place = place.ok_or_else(|| DELAY_TOO_LONG.at(Step::Open).explain(format!("{delay:?}")))?;
    Ok((place as u8 + 1) % 32)
}

/// What the caller who starts a library means to do with it.
#[derive(Clone, Copy, Default)]
pub(crate) struct StartSettings<'a> {
    pub(crate) provider: Option<&'a str>,
    pub(crate) rnr_code: Option<u8>,
}

impl StartSettings<'_> {
    /// Refuses a library that was started with other settings than these.
    pub(crate) fn check(
        &self,
        started_with: Option<u8>,
        library: impl Display,
    ) -> Result<(), SetupError> {
        let by_user = || std::env::var(RNR_TIMER).ok()?.trim().parse().ok();
        match self.rnr_code {
            Some(code) if started_with.or_else(by_user) != Some(code) => {
                Err(STARTED_EARLIER.at(Step::Open).explain(library.to_string()))
            }
            _ => Ok(()),
        }
    }

    /// The provider that will drive the host's adapters: the one that was named if it drives any,
    /// and else the best.
    fn driver_of(&self, adapters: &[Adapter]) -> Option<&'static str> {
        let named = self.provider.and_then(KnownProvider::named);
        let has_adapter = |row: &&KnownProvider| {
            adapters.iter().any(|adapter| row.adapters.contains(&adapter.kind))
        };
        let named = named.filter(|row| !row.adapters.is_empty());
        named.or_else(|| KnownProvider::all().iter().find(has_adapter)).map(KnownProvider::name)
    }

    pub(crate) fn variables(&self, adapters: &[Adapter]) -> Vec<(&'static str, String)> {
        let driver = self.driver_of(adapters);
        let only_soft_roce = !adapters.is_empty()
            && adapters.iter().all(|adapter| adapter.kind == AdapterKind::SoftRoce);
        let rows = KnownProvider::all().iter();
        let all = rows.flat_map(|row| row.variables.iter().map(move |variable| (row, variable)));
        all.filter(|(row, variable)| match variable.when {
            When::Always => true,
            When::ForItsAdapters => driver == Some(row.name()),
            When::ForSoftRoce => only_soft_roce && !process::is_set(variable.name),
            When::ForItsRdm => {
                let named = self.provider.and_then(|name| name.strip_suffix(CONNECTIONLESS));
                named == Some(row.name()) && adapters.is_empty() && !process::is_set(variable.name)
            }
            When::ForRxm | When::ForTaggedRxm => false,
        })
        .map(|(_, variable)| (variable.name, variable.value.into()))
        .chain(self.rnr_code.map(|code| (RNR_TIMER, code.to_string())))
        .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::AdapterKind::*;

    #[test]
    fn the_registration_cache_is_turned_off_for_verbs_alone() {
        for (kinds, provider, is_off) in [
            (&[][..], None, false),
            (&[InfiniBandOrRoce], None, true),
            (&[InfiniBandOrRoce], Some("tcp"), true),
            (&[Efa], None, false),
            (&[InfiniBandOrRoce, Slingshot], None, false),
            (&[InfiniBandOrRoce, Slingshot], Some("verbs"), true),
            (&[InfiniBandOrRoce], Some("cxi"), false),
        ] {
            let adapter = |&kind| Adapter { name: String::new(), kind, ports: Vec::new() };
            let adapters: Vec<_> = kinds.iter().map(adapter).collect();
            let variables = StartSettings { provider, rnr_code: None }.variables(&adapters);
            let off = variables.contains(&("FI_MR_CACHE_MAX_COUNT", "0".into()));
            assert_eq!(off, is_off, "{kinds:?} {provider:?}");
        }
    }

    #[test]
    fn rxm_gets_fewer_buffers_only_where_it_runs_over_tcp() {
        let adapter = [Adapter { name: String::new(), kind: InfiniBandOrRoce, ports: Vec::new() }];
        for (adapters, provider, has_fewer) in [
            (&[][..], Some("tcp:rdm"), true),
            (&[], Some("tcp"), false),
            (&[], None, false),
            (&adapter, Some("tcp:rdm"), false),
        ] {
            let variables = StartSettings { provider, rnr_code: None }.variables(adapters);
            let is_set = variables.iter().any(|(name, _)| *name == "FI_OFI_RXM_MSG_RX_SIZE");
            assert_eq!(is_set, has_fewer, "{provider:?}");
        }
    }

    #[test]
    fn a_delay_is_rounded_up_to_one_that_adapters_have() {
        let codes = [0, 10, 11, 640, 491_520, 655_360, 655_361]
            .map(|micros| rnr_code(Duration::from_micros(micros)).ok());
        assert_eq!(codes, [Some(1), Some(1), Some(2), Some(12), Some(31), Some(0), None]);
    }
}
