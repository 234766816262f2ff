//! Making a team of some ranks of another, in which the rest take no part.

use std::sync::Arc;

use crate::api::team::Team;
use crate::base::label::WORLD;
use crate::group::Group;

use crate::shm::Region;
use crate::{Error, Result};

/// Makes the team of the `count` ranks `start`, `start + stride`, and so on, of `parent`. Those ranks call
/// it, and no others. They talk by messages with `tag`, which they must not use otherwise.
pub fn subset(parent: &Team, (start, stride, count): (usize, usize, usize), tag: u32) -> Result<Team> {
    let last = count.checked_sub(1).and_then(|steps| steps.checked_mul(stride)?.checked_add(start));
    let is_valid = stride > 0 && last.is_some_and(|last| last < parent.size());
    let ranks = Vec::from_iter((0..if is_valid { count } else { 0 }).map(|step| start + step * stride));
    let rank = ranks.iter().position(|&rank| rank == parent.rank()).ok_or_else(|| {
        let detail = format!(
            "rank {} of {} is not among {count} ranks from {start} with a stride of {stride}",
            parent.rank(),
            parent.size()
        );
        Error::invalid("subset", detail)
    })?;
    // The others are waiting for a message, and learn of a failure only from the parent's.
    form(parent, &ranks, rank, stride, tag).map_err(|error| parent.group().fail(error))
}

/// Makes the team of `ranks`, in which this one is number `rank`.
fn form(parent: &Team, ranks: &[usize], rank: usize, stride: usize, tag: u32) -> Result<Team> {
    let (group, job, start, count) = (parent.group(), &parent.group().job, ranks[0], ranks.len());
    let on_node = Vec::from_iter((0..count).filter(|&member| !group.is_remote(ranks[member])));
    let len = Group::layout(job, on_node.len()).len();

    // The first rank on each node finds the memory there, and the first of all names the team.
    let claim = (on_node[0] == rank).then(|| Region::claim(&job.node, len)).transpose()?;
    let name = job.network.as_ref().map_or(!WORLD, |network| network.draw_name());
    let place = |member: usize| job.node_of(group.members[ranks[member]]);
    let mine = [stride as u64, count as u64, claim.as_ref().map_or(0, |claim| claim.name()), name];
    let [.., region, name] = confer(parent, ranks, tag, mine, |all| {
        if let Some(other) = all.iter().position(|theirs| theirs[..2] != mine[..2]) {
            return Err(Error::mismatch(format!(
                "the ranks disagree about a set of ranks from {start}: rank {start} counts {count} with a stride \
                 of {stride}, and rank {} counts {} with a stride of {}",
                ranks[other], all[other][1], all[other][0]
            )));
        }
        let mut regions = std::collections::BTreeMap::new();
        for (member, words) in all.iter_mut().enumerate() {
            (words[2], words[3]) = (*regions.entry(place(member)).or_insert(words[2]), name);
        }
        Ok(())
    })?;
    let members: Arc<[usize]> = ranks.iter().map(|&rank| group.members[rank]).collect();
    let team = Team::new(
        (job, parent.state.helper.clone()),
        Region::open(&job.node, region, len, 1)?,
        members,
        rank,
        name,
    );
    // The team exists on all its ranks before any sends to it.
    confer(parent, ranks, tag, [0; 4], |_| Ok(())).map(|_| team)
}

/// Gathers every rank's words at the first, which changes them, and deals them out again.
fn confer(
    parent: &Team,
    ranks: &[usize],
    tag: u32,
    mut mine: [u64; 4],
    change: impl FnOnce(&mut [[u64; 4]]) -> Result<()>,
) -> Result<[u64; 4]> {
    if parent.rank() != ranks[0] {
        parent.send(&mine, ranks[0], tag)?;
        return parent.recv(&mut mine, ranks[0], tag).map(|_| mine);
    }
    let mut all = vec![mine; ranks.len()];
    for (words, &rank) in all.iter_mut().zip(ranks).skip(1) {
        parent.recv(words, rank, tag)?;
    }
    change(&mut all)?;
    all.iter().zip(ranks).skip(1).try_for_each(|(words, &rank)| parent.send(words, rank, tag))?;
    Ok(all[0])
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;
    use crate::base::settings::Settings;

    #[test]
    fn ranks_that_name_different_sets_all_get_an_error() {
        let settings = Settings { timeout: Some(std::time::Duration::from_secs(30)), ..Settings::default() };
        let all_are_back = Barrier::new(3);
        let errors = crate::api::threads::threads(3, settings, |world| {
            let error = subset(&world, (0, 1, 2 + world.rank().min(1)), 0).err();
            all_are_back.wait();
            Ok(error)
        });
        let errors = errors.unwrap();
        assert!(matches!(errors[0], Some(Error::Mismatch { .. })), "{errors:?}");
        assert!(
            errors[1..].iter().all(|error| matches!(error, Some(Error::PeerLost { rank: 0, .. }))),
            "{errors:?}"
        );
    }
}
