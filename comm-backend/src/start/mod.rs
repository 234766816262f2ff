//! How the ranks that a bootstrap describes find each other: on each node, and then between nodes.

mod census;
mod job_header;
mod node;
mod wire_up;

use std::sync::{Arc, Mutex};

use comm_core::internal::{Bootstrap, Link, Settings, WireUp, lock, start_rank};
use comm_core::{Result, Team};

pub use self::census::Census;
use self::node::join_node;
pub use self::node::ranks_on_this_node;
use self::wire_up::wire_up;

/// Joins the job that `bootstrap` describes, and returns the team of all its ranks.
///
/// In a job on several nodes every rank calls `open`, with the same choice of link. It must take the
/// same censuses on each, also where it fails. In a job that keeps going it is called again, for a TCP link and no census.
/// `made_up_node` is 0, unless a test divides one machine into nodes.
pub fn join(
    mut bootstrap: Box<dyn Bootstrap>,
    made_up_node: u64,
    settings: Settings,
    open: impl FnMut(&WireUp<'_>, &mut Census<'_>) -> Result<Box<dyn Link>>,
) -> Result<Team> {
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    let (node, header) = join_node(&mut *bootstrap, &settings, made_up_node)?;
    let bootstrap = Arc::new(Mutex::new(Some(bootstrap)));
    // A rank that could not join its node looks like one on another, and gives its reason in place of its address.
    let links = match header.filter(|_| !node.as_ref().is_ok_and(|node| node.ranks_here().count() == size)) {
        Some(header) => Some(wire_up(&bootstrap, (&node, &header), &settings, open)?),
        None => node.clone()?.check_entries().map(|()| None)?,
    };
    let finished = lock(&bootstrap).iter_mut().try_for_each(|it| it.finish_start(wire_up::KEY));
    start_rank((node?, rank), finished.map(|()| links), settings, bootstrap)
}
