//! Making one rank's failure the failure of all, with its message, so that none is left waiting.

use crate::api::team::Team;
use crate::collective::Signature;
use crate::{Error, Result};

/// What went wrong on a rank, as far as the others' variant of `Error` goes.
const FINE: usize = 0;
const NO_MEMORY: usize = 1;
const OTHER: usize = 2;

impl Team {
    /// Returns `mine` if all ranks succeeded or this one failed. Otherwise it returns the error of the
    /// first rank that failed. The team stays usable.
    pub(crate) fn settle<R>(&self, signature: Signature, mine: Result<R>) -> Result<R> {
        let (kind, mut message) = match &mine {
            Ok(_) => (FINE, Vec::new()),
            Err(error @ Error::OutOfMemory { .. }) => (NO_MEMORY, error.to_string().into_bytes()),
            Err(error) => (OTHER, error.to_string().into_bytes()),
        };
        let reports = self.tell_all(signature, [kind, message.len()])?;
        let Some(rank) = reports.iter().position(|&[kind, _]| kind != FINE) else { return mine };
        let [kind, len] = reports[rank];
        message.resize(len, 0);
        self.announce(signature, &mut message, rank)?;

        let detail =
            format!("{} failed on rank {rank}: {}", signature.name(), String::from_utf8_lossy(&message));
        mine.and(Err(match kind {
            NO_MEMORY => Error::OutOfMemory { detail },
            _ => comm_bytes::Error::elsewhere(detail).into(),
        }))
    }
}
