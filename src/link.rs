//! The choice of the link between nodes, for a job that does not take MPI's.

use comm_backend::Census;
use comm_core::internal::{Link, Settings, WireUp, warn};

use crate::{Error, LinkChoice, Result};

pub(crate) fn open(wire_up: &WireUp<'_>, census: &mut Census<'_>) -> Result<Box<dyn Link>> {
    match wire_up.settings.link {
        LinkChoice::Tcp => comm_net::internal::open_tcp(wire_up),
        LinkChoice::Ucx => comm_net::internal::open_ucx(wire_up),
        LinkChoice::Mpi => require(wire_up.settings).and(Err(Error::setting(
            "UNICOMM_LINK",
            "the MPI link needs a job that starts through MPI, by `init` or `init_with_mpi`; choose another link",
        ))),
        _ => {
            let (link, decision) = comm_net::internal::open_best(wire_up, census)?;
            if let (0, Some(warning)) = (wire_up.rank, decision.warning) {
                warn(warning);
            }
            Ok(link)
        }
    }
}

/// Fails if the link that is asked for is absent. A job on one node opens none, but should not pass for a
/// trial of settings that would fail on two.
pub(crate) fn require(settings: &Settings) -> Result<()> {
    match settings.link {
        LinkChoice::Ucx => comm_net::internal::require_ucx(settings),
        LinkChoice::Mpi if cfg!(not(feature = "mpi")) => Err(Error::library(
            "MPI",
            "UNICOMM_LINK asks for mpi, but this program was built without unicomm's feature `mpi`; turn that on",
        )),
        _ => Ok(()),
    }
}
