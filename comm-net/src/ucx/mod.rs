//! The link over UCX, which is found at run time.
//!
//! A frame is one active message, and UCX picks its protocol. A long one goes by rendezvous, straight into
//! the memory that the core names. Since a short one can overtake it, frames are numbered and put in order.

mod codec;
mod engine;
#[cfg(test)]
pub(crate) mod fuzz;
mod link;
mod peer;
mod raw;
mod safe;
mod sockets;

use std::collections::BTreeSet;
use std::path::PathBuf;

use comm_backend::{Attempt, Search};
use comm_core::internal::{Link, Settings, WireUp};
use comm_core::{Error, Result};

use self::link::UcxLink;
use self::safe::{Api, Context};

/// Opens the UCX link, on whatever devices UCX finds.
pub fn open_ucx(wire_up: &WireUp<'_>) -> Result<Box<dyn Link>> {
    open_ucx_with(wire_up, &[])
}

/// [`open_ucx`] with `options` that override UCX's variables, and are named like them without `UCX_`.
pub fn open_ucx_with(wire_up: &WireUp<'_>, options: &[(&str, &str)]) -> Result<Box<dyn Link>> {
    let context = Context::new(load(wire_up.settings, ASKED)?, wire_up.size, options)?;
    Ok(Box::new(UcxLink::new(context, wire_up)?))
}

/// What `unicomm info` says about UCX.
#[derive(Debug)]
pub struct UcxSurvey {
    /// The library that a program would use.
    pub path: Option<PathBuf>,
    /// Its version.
    pub version: Option<String>,
    /// What was tried without success.
    pub attempts: Vec<Attempt>,
}

/// Loads the library that a program would use, and does not start it.
pub fn survey_ucx(settings: &Settings) -> UcxSurvey {
    let Search { found, mut attempts, .. } = Api::search(settings);
    let api = found.and_then(|library| {
        let candidate = library.path().display().to_string();
        Api::bind(&library)
            .map_err(|error| attempts.push(Attempt { candidate, reason: error.to_string() }))
            .ok()
    });
    let version = api.as_ref().map(|api| api.version.map(|number| number.to_string()).join("."));
    UcxSurvey { path: api.map(|api| api.path), version, attempts }
}

const ASKED: &str = "UNICOMM_LINK asks for ucx";

/// Fails unless there is a usable library. It opens no device and no port.
pub fn require_ucx(settings: &Settings) -> Result<()> {
    load(settings, ASKED).map(drop)
}

/// Opens the link without UCX's TCP transport, whose port admits anybody, if `accept` takes the resources that UCX
/// has found: each transport with its device, as in `rc_mlx5/mlx5_0:1`.
pub(crate) fn open_if<T>(
    wire_up: &WireUp<'_>,
    options: &[(&str, &str)],
    accept: impl FnOnce(&[String]) -> Result<T>,
) -> Result<(Box<dyn Link>, T)> {
    // A context opens no port. Only its worker does.
    let start = |options: &[(&str, &str)]| {
        Context::new(load(wire_up.settings, "using it takes UCX")?, wire_up.size, options)
    };
    let is_tcp = |resource: &String| resource.starts_with("tcp/");
    let mut context = start(options)?;
    let resources = context.resources();
    let accepted = accept(&resources)?;
    if resources.iter().any(is_tcp) {
        // Naming the other devices leaves the user's choice of transports as it is, however it was written.
        let others = resources.iter().filter(|it| !is_tcp(it)).filter_map(|it| Some(it.split_once('/')?.1));
        let devices = Vec::from_iter(BTreeSet::from_iter(others)).join(",");
        drop(context);
        context = start(&[options, &[("NET_DEVICES", &devices)]].concat())?;
    }
    if context.resources().iter().any(is_tcp) {
        return Err(Error::library("UCX", "it insists on its TCP transport; take tcp out of UCX_TLS"));
    }
    Ok((Box::new(UcxLink::new(context, wire_up)?), accepted))
}

fn load(settings: &Settings, reason: &str) -> Result<Api> {
    Api::bind(&Api::search(settings).require(reason)?)
}
