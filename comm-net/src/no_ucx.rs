//! What stands in for the UCX link in a build without it.

use comm_core::internal::{Link, Settings, WireUp};
use comm_core::{Error, Result};

/// Fails, since this build has no UCX link.
pub fn open_ucx(wire_up: &WireUp<'_>) -> Result<Box<dyn Link>> {
    Err(absent(wire_up.settings))
}

/// Fails, since this build has no UCX link.
pub fn require_ucx(settings: &Settings) -> Result<()> {
    Err(absent(settings))
}

pub(crate) fn open_if<T>(
    wire_up: &WireUp<'_>,
    _: &[(&str, &str)],
    _: impl FnOnce(&[String]) -> Result<T>,
) -> Result<(Box<dyn Link>, T)> {
    Err(absent(wire_up.settings))
}

fn absent(settings: &Settings) -> Error {
    let asked =
        if settings.link == comm_core::LinkChoice::Ucx { "UNICOMM_LINK asks for ucx, but " } else { "" };
    Error::library(
        "UCX",
        format!("{asked}this program was built without unicomm's feature `ucx`; turn that on"),
    )
}
