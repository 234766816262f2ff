//! Joining a job, which makes the team of all its ranks.

use std::sync::Arc;

use crate::Result;
use crate::api::team::Team;
use crate::base::exit_state::ExitState;
use crate::base::label::WORLD;
use crate::base::settings::Settings;
use crate::group::Group;
use crate::group::job::Job;
use crate::net::Network;
use crate::progress::Helper;
use crate::seam::bootstrap::SharedBootstrap;
use crate::seam::closing::Closing;
use crate::seam::link::Links;
use crate::seam::roster::Roster;
use crate::shm::{Node, Region};

/// Makes the team of all ranks, for one that is in its node's roster. If it fails or `links` has, the node is told.
pub fn start_rank(
    (node, rank): (Arc<Node>, usize),
    links: Result<Option<Links>>,
    settings: Settings,
    bootstrap: SharedBootstrap,
) -> Result<Team> {
    let connect = |links| Network::new(links, node.clone(), rank, node.job_size());
    links
        .and_then(|links| links.map(connect).transpose())
        .and_then(|network| Job::new((node.clone(), network), rank, settings, bootstrap))
        .and_then(|job| start(&job, node.job_size()))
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
