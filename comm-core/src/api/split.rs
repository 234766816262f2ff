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
        self.require(self.has_ranks(start, stride, count), Call::SplitStrided, || {
            format!(
                "{count} ranks from {start} with a stride of {stride} are not distinct ranks of a team of {}; \
                 the stride and the count must be at least 1",
                self.size()
            )
        })?;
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
        self.require(columns > 0, Call::Split2d, || "a grid needs at least 1 column".into())?;
        let divide = |color| self.divide(Signature::new(Call::Split2d).len(columns), color, 0);
        Ok((divide(self.rank() / columns)?, divide(self.rank() % columns)?))
    }

    /// The number that this team's `rank` has in `other`, if it is in both.
    pub fn translate(&self, rank: usize, other: &Team) -> Option<usize> {
        let (here, there) = (self.group(), other.group());
        let in_job = here.members.get(rank).filter(|_| Arc::ptr_eq(&here.job.node, &there.job.node))?;
        there.members.iter().position(|member| member == in_job)
    }

    /// Whether `start`, `start + stride`, and so on are `count` distinct ranks, and at least one.
    pub(super) fn has_ranks(&self, start: usize, stride: usize, count: usize) -> bool {
        let last = count.checked_sub(1).and_then(|steps| steps.checked_mul(stride)?.checked_add(start));
        stride > 0 && last.is_some_and(|last| last < self.size())
    }

    fn divide(&self, signature: Signature, color: usize, key: usize) -> Result<Team> {
        let wishes = self.collectives().tell_all(signature, [color, key])?;
        let mut ranks: Vec<usize> = (0..self.size()).filter(|&rank| wishes[rank][0] == color).collect();
        ranks.sort_by_key(|&rank| wishes[rank][1]);
        let exchange = |leader: usize, names: [u64; 2]| {
            let all = self.collectives().tell_all(signature, names)?;
            Ok([all[leader][0], all[ranks[0]][1]])
        };
        self.form(&ranks, exchange, |team| self.collectives().agree(signature, team))
    }

    /// Makes the team of `ranks`, which include this one.
    ///
    /// The first of them on each node, its leader, claims the memory there, and the first of all names the team.
    /// `exchange` is given the leader, and this rank's names for both; it returns the two that count.
    /// `conclude` runs once the team exists here, and must not end before it does on all: only then may any send to it.
    pub(super) fn form(
        &self,
        ranks: &[usize],
        exchange: impl FnOnce(usize, [u64; 2]) -> Result<[u64; 2]>,
        conclude: impl FnOnce(Result<Team>) -> Result<Team>,
    ) -> Result<Team> {
        let (group, job) = (self.group(), &self.group().job);
        let members: Arc<[usize]> = ranks.iter().map(|&rank| group.members[rank]).collect();
        let rank = ranks.iter().take_while(|&&rank| rank != self.rank()).count();
        let on_node = Vec::from_iter(ranks.iter().copied().filter(|&rank| !group.is_remote(rank)));
        let len = Group::layout(job, on_node.len()).len();
        let claimed = (on_node[0] == self.rank()).then(|| Region::claim(&job.node, len)).transpose();
        let claim = claimed.iter().flatten().next().map_or(0, |claim| claim.name());
        let name = job.network.as_ref().map_or(!WORLD, |network| network.draw_name());
        let [claim, name] = exchange(on_node[0], [claim, name])?;
        let region =
            claimed.as_ref().map_err(Error::clone).and_then(|_| Region::open(&job.node, claim, len, 1));
        conclude(
            region.map(|region| Team::new((job, self.state.helper.clone()), region, members, rank, name)),
        )
    }
}
