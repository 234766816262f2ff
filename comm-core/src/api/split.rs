//! Making new teams out of the ranks of an old one.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::api::team::Team;
use crate::base::system::lock;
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
        let (group, collectives) = (self.group(), self.collectives());
        // A forked child must not take the lock.
        group.check()?;
        let mut spare = lock(&group.job.spare_segment).take();
        spare = spare.take_if(|spare| spare.region.is_unique());
        let offer = spare.as_ref().map_or(0, |spare| spare.region.name() << 16 | spare.me as u64);
        let wishes = collectives.tell_all(signature, [color as u64, key as u64, offer, self.draw_name()])?;
        let mut ranks: Vec<usize> =
            (0..self.size()).filter(|&rank| wishes[rank][0] == color as u64).collect();
        ranks.sort_by_key(|&rank| wishes[rank][1]);

        // Only a segment's old members have it, so if as many offer it, they are the same ranks and all are done with it.
        // Each needs its old place, since its rings lie in its own NUMA node.
        let on_node = || ranks.iter().filter(|&&rank| !group.is_remote(rank));
        let spare = spare.filter(|spare| {
            spare.layout.size == on_node().count()
                && on_node()
                    .zip(0..)
                    .all(|(&rank, place)| wishes[rank][2] == spare.region.name() << 16 | place)
        });
        // SAFETY: the offers came after all earlier use, and the exchange below comes before any other.
        spare.iter().for_each(|spare| unsafe { spare.clear_own_flags() });
        let exchange = |leader: usize, [claim, _]: [u64; 2]| {
            Ok([collectives.value_of(signature, group.local_rank_of(leader), claim)?, wishes[ranks[0]][3]])
        };
        self.form_in(spare.map(|spare| spare.region), &ranks, exchange, |team| {
            collectives.agree(signature, team)
        })
    }

    /// Mapping and faulting in a segment takes ten times as long as the rest of making a team. So a rank keeps the last one.
    pub(super) fn keep_segment(&self) {
        let group @ Group { job, segment, .. } = self.group();
        let has_failed =
            group.departure_at(group.local_rank).is_some_and(|why| why.is_failure_of(group.rank));
        // Loom cannot be told that its atomics are zeros again.
        if !cfg!(loom) && !has_failed && segment.region.is_small_part(segment.layout.len()) {
            *lock(&job.spare_segment) = Some(segment.clone());
        }
    }

    /// A name for a team that no other in the job has.
    fn draw_name(&self) -> u64 {
        static DRAWN: AtomicU64 = AtomicU64::new(1);
        let job = &self.group().job;
        let on_one_node = || DRAWN.fetch_add(1, Relaxed) << 24 | job.rank as u64;
        job.network.as_ref().map_or_else(on_one_node, |network| network.draw_name())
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
        self.form_in(None, ranks, exchange, conclude)
    }

    /// The same, where the node's members may already have their memory.
    fn form_in(
        &self,
        region: Option<Region>,
        ranks: &[usize],
        exchange: impl FnOnce(usize, [u64; 2]) -> Result<[u64; 2]>,
        conclude: impl FnOnce(Result<Team>) -> Result<Team>,
    ) -> Result<Team> {
        let (group, job) = (self.group(), &self.group().job);
        let members: Arc<[usize]> = ranks.iter().map(|&rank| group.members[rank]).collect();
        let rank = ranks.iter().take_while(|&&rank| rank != self.rank()).count();
        let on_node = Vec::from_iter(ranks.iter().copied().filter(|&rank| !group.is_remote(rank)));
        let len = Group::layout(job, on_node.len()).len();
        let claimed = (region.is_none() && on_node[0] == self.rank())
            .then(|| Region::claim(&job.node, len))
            .transpose();
        let claim = claimed.iter().flatten().next().map_or(0, |claim| claim.name());
        let [claim, name] = exchange(on_node[0], [claim, self.draw_name()])?;
        let open =
            || claimed.as_ref().map_err(Error::clone).and_then(|_| Region::open(&job.node, claim, len, 1));
        let region = region.map_or_else(open, Ok);
        conclude(
            region.map(|region| Team::new((job, self.state.helper.clone()), region, members, rank, name)),
        )
    }
}
