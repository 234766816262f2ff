//! Making new teams out of the ranks of an old one.

use std::sync::Arc;

use crate::api::team::Team;
use crate::base::label::WORLD;
use crate::collective::{Call, Signature};
use crate::group::Group;

use crate::shm::Region;
use crate::{Error, Result};

impl Team {
    /// Makes one team for each `color`, its ranks ordered by `key` and then by their rank here.
    /// Collective.
    ///
    /// Each team has its own messages, flags and work space, so teams do not wait for each other
    /// and can be used from different threads at once.
    ///
    /// ```
    /// # use comm_core::internal::facade as unicomm;
    /// unicomm::threads(4, |team| {
    ///     let half = team.split(team.rank() % 2, 0)?;
    ///     assert_eq!((half.rank(), half.size()), (team.rank() / 2, 2));
    ///     half.finalize()?;
    ///     team.finalize()
    /// })?;
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    #[track_caller]
    pub fn split(&self, color: usize, key: usize) -> Result<Team> {
        let _call = self.caller().call("split", None);
        self.divide(Signature::new(Call::Split), color, key)
    }

    /// Makes a second team of the same ranks in the same order. Collective.
    #[track_caller]
    pub fn duplicate(&self) -> Result<Team> {
        let _call = self.caller().call("duplicate", None);
        self.divide(Signature::new(Call::Duplicate), 0, 0)
    }

    /// Makes the team of the ranks on this rank's node. Collective.
    #[track_caller]
    pub fn split_node(&self) -> Result<Team> {
        let _call = self.caller().call("split_node", None);
        self.divide(Signature::new(Call::SplitNode), self.topology().node(), 0)
    }

    /// Makes the team of the `count` ranks `start`, `start + stride`, and so on. Collective over all
    /// ranks of this team; those that are left out get `None`.
    #[track_caller]
    pub fn split_strided(&self, start: usize, stride: usize, count: usize) -> Result<Option<Team>> {
        let _call = self.caller().call("split_strided", None);
        let stride = if count == 1 { 1 } else { stride };
        let last = count.checked_sub(1).and_then(|steps| steps.checked_mul(stride)?.checked_add(start));
        if stride == 0 || last.is_none_or(|last| last >= self.size()) {
            let detail = format!(
                "{count} ranks from {start} with a stride of {stride} are not distinct ranks of a team of {}; \
                 the stride and the count must be at least 1",
                self.size()
            );
            return Err(self.collectives().refuse(Call::SplitStrided, detail));
        }
        let is_member =
            self.rank().checked_sub(start).is_some_and(|gap| gap % stride == 0 && gap / stride < count);
        let signature = Signature::new(Call::SplitStrided).root(start).len(stride << 32 | count);
        Ok(Some(self.divide(signature, usize::from(is_member), 0)?).filter(|_| is_member))
    }

    /// Lays the ranks out in rows of `columns` and returns the teams of this rank's row and of its
    /// column. The last row may be short. Collective.
    #[track_caller]
    pub fn split_2d(&self, columns: usize) -> Result<(Team, Team)> {
        let _call = self.caller().call("split_2d", None);
        if columns == 0 {
            return Err(self.collectives().refuse(Call::Split2d, "a grid needs at least 1 column".into()));
        }
        let signature = Signature::new(Call::Split2d).len(columns);
        Ok((
            self.divide(signature, self.rank() / columns, 0)?,
            self.divide(signature, self.rank() % columns, 0)?,
        ))
    }

    /// The number that this team's `rank` has in `other`, if it is in both.
    pub fn translate(&self, rank: usize, other: &Team) -> Option<usize> {
        let (here, there) = (self.group(), other.group());
        let in_job = here.members.get(rank).filter(|_| Arc::ptr_eq(&here.job.node, &there.job.node))?;
        there.members.iter().position(|member| member == in_job)
    }

    fn divide(&self, signature: Signature, color: usize, key: usize) -> Result<Team> {
        let (group, job) = (self.group(), &self.group().job);
        let wishes = self.collectives().tell_all(signature, [color, key])?;
        let mut ranks: Vec<usize> = (0..self.size()).filter(|&rank| wishes[rank][0] == color).collect();
        ranks.sort_by_key(|&rank| wishes[rank][1]);
        let members: Arc<[usize]> = ranks.iter().map(|&rank| group.members[rank]).collect();
        let rank = ranks.iter().take_while(|&&rank| rank != self.rank()).count();
        let on_node = Vec::from_iter(ranks.iter().copied().filter(|&rank| !group.is_remote(rank)));
        let len = Group::layout(job, on_node.len()).len();

        // The first rank on each node finds the memory there, and the first of all names the team.
        let claimed = (on_node[0] == self.rank()).then(|| Region::claim(&job.node, len)).transpose();
        let claim = claimed.iter().flatten().next().map_or(0, |claim| claim.name());
        let name = job.network.as_ref().map_or(!WORLD, |network| network.draw_name());
        let found = self.collectives().tell_all(signature, [claim, name])?;
        let opened = claimed
            .as_ref()
            .map_err(Error::clone)
            .and_then(|_| Region::open(&job.node, found[on_node[0]][0], len, 1));
        // The team exists before any rank can know that all have made it, and send to it.
        self.collectives().agree(
            signature,
            opened.map(|region| {
                Team::new((job, self.state.helper.clone()), region, members, rank, found[ranks[0]][1])
            }),
        )
    }
}
