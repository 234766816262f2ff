//! The exchange with which every collective begins on the host, so that ranks that disagree queue nothing.

use bytemuck::{Pod, Zeroable};
use comm_core::internal::agreement::{Signature, mismatch};
use comm_core::{Error, Result};

use crate::Gpu;
use crate::heap::Location;
use crate::team::agreement::{agree_as, gather};

/// The highest bit of a location's offset, which no segment is long enough to use.
const IS_SHARED: u64 = 1 << 47;
const OUTSIDE: Location = !IS_SHARED;

/// What a rank tells the others of its call. It is short enough to be the inline payload of a collective of the host.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct CallRecord {
    signature: Signature,
    /// A location or [`OUTSIDE`], with [`IS_SHARED`].
    place: u64,
}

impl CallRecord {
    /// Where the rank's data is in the heap, if it is.
    pub(super) fn input(self) -> Option<Location> {
        Some(self.place & !IS_SHARED).filter(|&input| input != OUTSIDE)
    }

    /// Whether the rank shares its GPU. Then all ranks wait for each other without spinning.
    pub(super) fn is_shared(self) -> bool {
        self.place & IS_SHARED != 0
    }
}

impl Gpu {
    /// Tells all ranks of a call whose arguments have been `checked`, and returns that and every rank's record.
    pub(crate) fn announce<R>(
        &self,
        signature: Signature,
        input: Option<Location>,
        checked: Result<R>,
    ) -> Result<(R, Vec<CallRecord>)> {
        self.health.check()?;
        let mine = CallRecord {
            signature: if checked.is_ok() { signature } else { signature.refused() },
            place: input.unwrap_or(OUTSIDE) | if self.shares_device() { IS_SHARED } else { 0 },
        };
        let calls =
            gather(&self.team, mine).map_err(|error| self.health.fail(renamed(error, signature.name())))?;
        let signatures = || calls.iter().map(|theirs| theirs.signature);
        if signatures().any(Signature::is_refused)
            && signatures().all(|theirs| theirs.name() == signature.name())
        {
            return agree_as(&self.team, signature.refused(), checked).map(|checked| (checked, calls));
        } else if signatures().all(|theirs| theirs == signature) {
            return checked.map(|checked| (checked, calls));
        }
        // No rank may leave before all know why, or a slow one's watchdog would blame it for leaving.
        let error = mismatch(signatures().enumerate());
        self.health.foresee(error.clone());
        _ = self.team.barrier();
        Err(self.health.fail(error))
    }
}

/// Words an error of the exchange of records as one of the program's own call.
fn renamed(mut error: Error, name: &str) -> Error {
    if let Error::PeerLost { detail, .. } | Error::Timeout { detail, .. } = &mut error
        && let Some(rest) = detail.strip_prefix("all_gather")
    {
        *detail = format!("{name}{rest}");
    }
    error
}
