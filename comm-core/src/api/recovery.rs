//! Carrying on when members of a team have been lost.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;

use crate::api::team::{Role, Team};
use crate::base::exit_state::{Departure, ExitState};
use crate::base::system::lock;
use crate::group::{Agreement, Decision};
use crate::progress::Step;
use crate::{Error, Result};

/// The flags of an agreement: the caller's own, which call it is in, and whether the team has failed on it.
const YES: u64 = 1;
const AGREE: u64 = 2;
const SHRINK: u64 = 4;
const HAS_FAILED: u64 = 8;

impl Team {
    /// Makes a team of the members that are left, in their old order. Collective among those, on a failed team too.
    ///
    /// All of them get the same team, even if more are lost during the call. A member that has dropped this team counts as
    /// lost. If the network has split, only the larger side gets a team, and the other gets [`Error::PeerLost`].
    ///
    /// ```
    /// # use comm_core::internal::facade as unicomm;
    /// let sizes = unicomm::threads(4, |mut team| {
    ///     if team.rank() == 2 {
    ///         return Ok(0);
    ///     }
    ///     while team.barrier().is_err() {
    ///         team = team.shrink()?;
    ///     }
    ///     Ok(team.size())
    /// })?;
    /// assert_eq!(sizes, [3, 3, 0, 3]);
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    #[track_caller]
    pub fn shrink(&self) -> Result<Team> {
        const CALL: &str = "shrink";
        let (_call, group) = (self.caller().call(CALL, None), self.group());
        group.pass_on_loss(CALL, true);
        let Decision { flags, mut view, .. } =
            self.vote(CALL, SHRINK | (HAS_FAILED * u64::from(group.check().is_err())), 0)?;
        loop {
            let is_over = flags & HAS_FAILED != 0 || !view.gone.is_empty();
            if is_over {
                self.fail_without(CALL, &view.gone)?;
            }
            // A step that finds more members gone keeps their view here, and all ranks begin again.
            let later = RefCell::new(None);
            let step = |flag: bool, name| match self.vote(CALL, SHRINK | u64::from(flag), name)? {
                decision if decision.view.gone == view.gone => Ok(decision),
                decision => Err((later.replace(Some(decision.view)), Error::unusable("more are lost")).1),
            };
            let exchange = |leader: usize, [claim, name]: [u64; 2]| {
                group.own().record.claim.store(claim, SeqCst);
                let Decision { flags, name, .. } = step(self.can_outlive(&view.gone), name)?;
                if flags & YES == 0 {
                    let detail = "shrink cannot finish: a member has died or is cut off, and a job that runs over MPI cannot \
                                  survive that; start it without MPI, and with UNICOMM_LINK=tcp or ucx";
                    return Err(Error::peer_lost(view.gone.first().copied().unwrap_or(0), detail));
                }
                Ok([group.segment.member(group.local_rank_of(leader)).record.claim.load(SeqCst), name])
            };
            let conclude = |team: Result<Team>| match step(team.is_ok(), 0)?.flags & YES {
                0 => {
                    team.and(Err(Error::out_of_memory("shrink has no memory on another rank; see its error")))
                }
                _ => team,
            };
            let ranks = Vec::from_iter((0..self.size()).filter(|rank| !view.gone.contains(rank)));
            lock(&group.job.spare_segment).take();
            group.job.node.release_for_the_dead();
            match (self.form(&ranks, exchange, conclude), later.into_inner()) {
                (_, Some(later)) => view = later,
                (Err(error), None) => return Err(error),
                (Ok(mut team), None) => {
                    // One that was only out of reach may still be writing to them, where the link does that by itself.
                    if is_over && view.gone == view.ended {
                        group.remove_windows(None);
                    }
                    group.note_left_out(view.gone.into_iter().collect());
                    team.role = if self.role == Role::Part { Role::Part } else { Role::Survivors };
                    return Ok(team);
                }
            }
        }
    }

    /// Returns whether all members that are left have given `true`. Collective among those, on a failed team too.
    ///
    /// All of them get the same answer, even if more are lost during the call. A lost member is no error here, and has no
    /// say. The team stays usable, unless a receive from any source has reported a loss that has not been
    /// [acknowledged](Self::acknowledge_lost). That fails it, so that those who wait for this rank come too.
    #[track_caller]
    pub fn agree(&self, flag: bool) -> Result<bool> {
        let _call = self.caller().call("agree", None);
        self.group().pass_on_loss("agree", false);
        Ok(self.vote("agree", AGREE | u64::from(flag), 0)?.flags & YES != 0)
    }

    /// The members that this rank knows to be lost, in ascending order. Not collective.
    ///
    /// Those that only failed because of another are not among them. Once the team has been [shrunk](Self::shrink), they are
    /// exactly those that the new team lacks, and so the same on all its ranks.
    pub fn lost(&self) -> Vec<usize> {
        let group = self.group();
        if group.segment.region.is_held_here() { group.lost() } else { Vec::new() }
    }

    /// Fails the team on all its members, so that those who wait in it can come to [`shrink`](Self::shrink). Not collective.
    ///
    /// Each gets [`Error::Revoked`] from the first call that has to wait, and from all after that. Where the team has
    /// failed already, it keeps its earlier error.
    pub fn revoke(&self) {
        self.group().revoke();
    }

    /// Lets receives and probes from any source go on without the members that have failed so far. Not collective.
    ///
    /// Returns all members that have been acknowledged, in ascending order. A further loss gives [`Error::PeerLost`] again.
    pub fn acknowledge_lost(&self) -> Result<Vec<usize>> {
        let group = self.group();
        let lost = group.check().map(|()| group.acknowledge())?;
        self.go_on_without(&lost);
        Ok(lost)
    }

    fn vote(&self, operation: &'static str, flags: u64, name: u64) -> Result<Decision> {
        let agreement = RefCell::new(Agreement::enter(self.group(), operation, [flags, name])?);
        let look = || match agreement.borrow_mut().advance() {
            Ok(Ok(decision)) => Step::Done(Ok(decision)),
            Ok(Err(true)) => Step::Moved,
            Ok(Err(false)) => Step::Idle,
            Err(error) => Step::Done(Err(self.group().fail_with(error))),
        };
        let decision = self.waiter(operation).despite_failure(look, || agreement.borrow().awaited())??;
        if decision.flags & (AGREE | SHRINK) == 0 {
            let detail = "the ranks disagree about a collective: some called agree, and others shrink";
            return Err(self.group().fail_with(Error::mismatch(detail)));
        }
        self.go_on_without(&decision.view.gone);
        Ok(decision)
    }

    /// A member that has left only a part of the job may yet fail by itself, which the launcher must not pass over.
    fn go_on_without<'a>(&self, ranks: impl IntoIterator<Item = &'a usize>) {
        let (group, job) = (self.group(), &self.group().job);
        let in_job = ranks.into_iter().map(|&rank| group.members[rank]);
        job.go_on_without(&Vec::from_iter(
            in_job.filter(|&rank| self.role != Role::Part || job.has_exited(rank)),
        ));
    }

    /// MPI's link cannot close, and MPI cannot be finalized, without every process.
    fn can_outlive(&self, gone: &BTreeSet<usize>) -> bool {
        let is_dead = |(rank, why): (usize, Departure)| {
            gone.contains(&rank)
                && matches!(why.exit_state, ExitState::Died | ExitState::Reset | ExitState::CutOff)
        };
        !self.group().job.needs_every_rank() || !self.group().departures().any(is_dead)
    }

    /// Fails the team for the lack of these members, and waits until the link has no transfer into its arrays under way.
    fn fail_without(&self, call: &'static str, gone: &BTreeSet<usize>) -> Result<()> {
        let group = self.group();
        if let (Ok(()), Some(&rank)) = (group.check(), gone.first()) {
            let known = group.departures().find(|departure| departure.0 == rank).map(|(_, why)| why);
            group.lose(call, known.unwrap_or(Departure { rank, exit_state: ExitState::Left }));
        }
        let Some(span) = &group.span else { return Ok(()) };
        let left =
            Vec::from_iter((0..self.size()).filter(|it| !gone.contains(it)).map(|it| group.members[it]));
        let look = || (!span.network.lock().is_using_natively(&left)).then_some(()).into();
        self.waiter(call).despite_failure(look, Vec::new)
    }
}
