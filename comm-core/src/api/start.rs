//! Joining a job, which makes the team of all its ranks.

use std::sync::{Arc, Mutex};

use crate::Result;
use crate::api::team::Team;
use crate::base::exit_state::ExitState;
use crate::base::label::WORLD;
use crate::base::settings::Settings;
use crate::base::system::lock;
use crate::group::Group;
use crate::group::job::Job;
use crate::group::wire_up::{self, wire_up};
use crate::progress::Helper;
use crate::seam::bootstrap::Bootstrap;
use crate::seam::census::Census;
use crate::seam::closing::Closing;
use crate::seam::link::{Link, WireUp};
use crate::seam::roster::Roster;
use crate::shm::{self, Region};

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
    let (node, header) = shm::join_node(&mut *bootstrap, &settings, made_up_node)?;
    let bootstrap = Arc::new(Mutex::new(Some(bootstrap)));
    // A rank that could not join its node looks like one on another, and gives its reason in place of its address.
    let network = match header.filter(|_| !node.as_ref().is_ok_and(|node| node.ranks_here().count() == size))
    {
        Some(header) => Some(wire_up(&bootstrap, (&node, &header), &settings, open)?),
        None => node.clone()?.check_entries().map(|()| None)?,
    };
    let node = node?;
    let finished = lock(&bootstrap).iter_mut().try_for_each(|it| it.finish_start(wire_up::KEY));
    finished
        .and_then(|()| Job::new((node.clone(), network), rank, settings, bootstrap))
        .and_then(|job| start(&job, size))
        .inspect_err(|_| node.depart(rank, ExitState::Failed))
}

pub(crate) fn start(job: &Arc<Job>, size: usize) -> Result<Team> {
    let world = world(job, size)?;
    job.network.iter().for_each(|network| network.connect_lifelines());
    job.network.iter().try_for_each(|network| network.start_serving(Closing::at_exit(&job.settings)))?;
    // No rank may use or let go of the region before all hold it.
    world.meet_for_init().map(|()| world)
}

/// The team of all ranks, before they have met in it.
pub(super) fn world(job: &Arc<Job>, size: usize) -> Result<Team> {
    let layout = Group::layout(job, job.node.ranks_here().count());
    let (helper, region) = (Arc::new(Helper::new(!job.spins)), Region::open_first(&job.node, layout.len())?);
    Ok(Team::new((job, helper), region, (0..size).collect(), job.rank, WORLD))
}
