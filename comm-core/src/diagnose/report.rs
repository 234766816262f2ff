//! What a wait does as it grows long: it says so in shared memory, is reported or proved to be in a deadlock, and times out.
//!
//! One rank at a time surveys the job, since a survey that comes by puts off those of the node. It prints a report unless the
//! accounts show that another rank has printed one, or is about to, that stands for its own wait too.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::deadlock::{self, Rounds, Scene, Standing};
use super::findings::{doings, headline, missing};
use super::inquiry::{Accounts, Inquiry};
use crate::base::error::list_ranks;
use crate::base::exit_state::ExitState;
use crate::base::report::warn;
use crate::base::seqlock::Text;
use crate::base::status::{Account, Deadlock, Purpose, Waiting};
use crate::base::sync::now;
use crate::group::Group;
use crate::net::Frame;
use crate::progress::{Awaited, Lull, Rest, Verdict, Waiter, Watchdog, open_scopes};
use crate::seam::roster::Roster;
use crate::{Error, Result};

/// Once a member has left, a wait for anybody looks this often whether all others are stuck, and less often in a large job.
const STANDSTILL: Duration = Duration::from_millis(200);
const FOR_EACH_RANK: Duration = Duration::from_micros(250);

/// Each node sets out later than the one before it: by the first of these at most, and all within the second.
const STAGGER: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];

/// Every wait has looked again after this pause. A survey that has proved nothing in so many rounds gives up.
const BETWEEN_ROUNDS: Duration = Duration::from_millis(60);
const MOST_ROUNDS: u32 = 16;

/// One rank reports, but all may time out. Those ask about every member only in a team of so few ranks. In a larger one they
/// follow the chain of waits, which is as long as the tree is deep, through at most the second number of ranks.
const MOST_ASKED_BY_ALL: [usize; 2] = [128, 512];

/// The part of one wait in all this.
struct Reporter<'a> {
    group: &'a Group,
    /// What the rank's wait status says, if it is about this wait.
    published: Option<Waiting>,
    /// When it set out to report, or 0, and whether it has.
    report_began: u64,
    is_reported: bool,
    /// How long it had lasted when it last looked for a member that has left.
    looked_after: Duration,
    /// The round of questions that is under way, and what the earlier ones of its survey have shown.
    inquiry: Option<Inquiry<'a>>,
    rounds: Rounds,
}

impl Drop for Reporter<'_> {
    fn drop(&mut self) {
        let job = &self.group.job;
        if self.published.is_some() {
            job.node.status(job.rank).waiting.wipe();
            job.is_status_taken.store(false, Release);
        }
    }
}

pub(crate) fn new_watchdog<'a>(group: &'a Group) -> Box<dyn Watchdog + 'a> {
    let (published, report_began, is_reported, looked_after, inquiry, rounds) = Default::default();
    Box::new(Reporter { group, published, report_began, is_reported, looked_after, inquiry, rounds })
}

impl Watchdog for Reporter<'_> {
    fn watch(&mut self, waiter: Waiter<'_>, lull: Lull, awaited: &Awaited) -> Result<()> {
        let (group, job, waited) = (self.group, &self.group.job, lull.waited);
        if let Some(purpose) = self.new_purpose(waiter, waited, awaited) {
            (self.inquiry, self.rounds) =
                (Some(Inquiry::new(group, purpose, Duration::ZERO)), Rounds::default());
        }
        self.publish(waiter, lull, awaited);
        let Some(inquiry @ &mut Inquiry { purpose, .. }) = self.inquiry.as_mut() else { return Ok(()) };
        if purpose == Purpose::Timeout {
            let (first, most) = (to_ask_first(group, awaited), MOST_ASKED_BY_ALL[1] + group.local_size());
            let is_done = inquiry.gather(first.into_iter().map(|rank| group.members[rank]), most);
            return if is_done { Err(waiter.time_out(waited, awaited, &inquiry.accounts)) } else { Ok(()) };
        }
        job.node.begin_inquiry(purpose, Duration::ZERO);
        // Members first, since only they can tell who has called the team's collectives.
        if !inquiry.gather(group.members.iter().copied().chain(0..job.node.job_size()), usize::MAX) {
            return Ok(());
        }
        let accounts = std::mem::take(&mut inquiry.accounts);
        let is_over = self.try_proof(waiter, awaited, purpose, &accounts)?;
        self.inquiry = (!is_over).then(|| Inquiry::new(group, purpose, BETWEEN_ROUNDS));
        if is_over && purpose == Purpose::Report && !self.is_reported {
            self.is_reported = !self.is_covered(&accounts, waited);
            self.report_began *= u64::from(self.is_reported);
            if self.is_reported {
                let missing = missing(group, awaited, &accounts);
                let mut lines = vec![headline(waiter, waited, awaited, &missing)];
                lines.extend(doings(group, &missing, &accounts));
                lines.push("the wait goes on; set UNICOMM_TIMEOUT to make it an error".into());
                warn(lines.join("\nunicomm:   "));
            }
            self.publish(waiter, lull, awaited);
        }
        Ok(())
    }
}

/// The members with which a wait that times out begins its questions.
fn to_ask_first(group: &Group, awaited: &Awaited) -> Vec<usize> {
    match awaited {
        Awaited::Collective(..) if group.size() <= MOST_ASKED_BY_ALL[0] => (0..group.size()).collect(),
        Awaited::Collective(ranks, _) => [ranks, group.topology.neighbours()].concat(),
        _ => missing(group, awaited, &Accounts::new()),
    }
}

impl<'a> Reporter<'a> {
    /// Of a rank's threads, the one that has waited longest is shown.
    fn publish(&mut self, waiter: Waiter<'_>, lull: Lull, awaited: &Awaited) {
        let (group, job) = (self.group, &self.group.job);
        // Pairs with the release in `drop`: the wait status has one writer at a time.
        if self.published.is_none()
            && job.is_status_taken.compare_exchange(false, true, Acquire, Relaxed).is_err()
        {
            return;
        }
        let (ranks, [in_scope, in_other_scope]) =
            (awaited.ranks().unwrap_or_default(), open_scopes(waiter.driver));
        let first =
            std::array::from_fn(|index| ranks.get(index).map_or(0, |&rank| group.members[rank] as u32));
        let holds_team = waiter.driver.is_some_and(|it| it.is_owner() && std::ptr::eq(it.group(), group));
        let in_scope =
            in_scope || waiter.driver.is_some_and(|it| it.group().owned_requests.load(Relaxed) > 0);
        let held = waiter.driver.is_none_or(|driver| driver.is_owner()).into();
        let is_for_flag = matches!(awaited, Awaited::AnyWriter | Awaited::Writer(_));
        let is_for_few =
            matches!(awaited, Awaited::Ranks(_) | Awaited::Writer(_)) && ranks.len() <= first.len();
        let [idle_since, looked_at] =
            if let Rest::Stuck(since, at) = lull.rest { [since, at] } else { [0; 2] };
        let by_job =
            in_other_scope || in_scope && waiter.driver.is_some_and(|it| !std::ptr::eq(it.group(), group));
        let flags = [
            (Waiting::COLLECTIVE, matches!(awaited, Awaited::Collective(..))),
            (Waiting::REPORTED, self.is_reported),
            (Waiting::PASSIVE, lull.rest != Rest::Active),
            // A collective, or a scope's other calls, can take steps before the wait ends, and so free a third rank.
            (Waiting::BY_TEAM, in_scope || !is_for_few),
            (Waiting::BY_JOB, by_job),
            (Waiting::NEEDS_TEAM, holds_team && !is_for_flag && !by_job),
            (Waiting::HOLDS_TEAM, holds_team),
            (Waiting::THREADED, looked_at != 0 && !job.is_single_threaded(held)),
        ];
        let waiting = Waiting {
            operation: Text::new(waiter.operation),
            site: Text::new(waiter.caller.site()),
            team: group.name,
            began: lull.began,
            number: if let Awaited::Collective(_, number) = awaited { *number } else { 0 },
            report_began: self.report_began,
            idle_since,
            looked_at,
            flags: flags.iter().filter(|flag| flag.1).map(|flag| flag.0).sum(),
            count: ranks.len() as u32,
            first,
        };
        if self.published.replace(waiting) != Some(waiting) {
            job.node.status(job.rank).waiting.write(waiting);
        }
    }

    /// What this wait is to begin an inquiry for now, if anything. A timeout takes the place of any other.
    fn new_purpose(&mut self, waiter: Waiter<'_>, waited: Duration, awaited: &Awaited) -> Option<Purpose> {
        let (group, job, current) = (self.group, &self.group.job, self.inquiry.as_ref().map(|it| it.purpose));
        let is_overdue = waiter.timeout().is_some_and(|limit| waited >= limit);
        if is_overdue || current.is_some() {
            return (is_overdue && current != Some(Purpose::Timeout)).then_some(Purpose::Timeout);
        }
        let nodes = job.network.as_ref().map_or(1, |network| network.placement.node_count() as u32);
        let waited = waited.checked_sub(STAGGER[0].min(STAGGER[1] / nodes) * job.node_of(job.rank))?;
        if job.settings.warn_after.is_some_and(|after| waited >= after)
            && job.node.begin_inquiry(Purpose::Report, (waited / 2).max(STANDSTILL))
        {
            self.report_began = if self.is_reported { self.report_began } else { now() };
            return Some(Purpose::Report);
        }
        if awaited.ranks().is_some() || waited < self.looked_after + STANDSTILL {
            return None;
        }
        self.looked_after = waited;
        let is_idle = |&rank: &usize| {
            job.node.status(group.members[rank]).waiting.read().is_some()
                || group.departure_of(rank).is_some()
        };
        let may_stand_still =
            group.topology.neighbours().iter().all(is_idle) && group.any_departure().is_some();
        let pause = STANDSTILL + FOR_EACH_RANK * job.node.job_size() as u32;
        (may_stand_still && job.node.begin_inquiry(Purpose::Standstill, pause)).then_some(Purpose::Standstill)
    }

    /// Takes in a round of a survey, and says whether it was the last. The error is that this wait is in a deadlock.
    fn try_proof(
        &mut self,
        waiter: Waiter<'_>,
        awaited: &Awaited,
        purpose: Purpose,
        accounts: &Accounts,
    ) -> Result<bool> {
        let (group, me) = (self.group, self.group.job.rank);
        // A member of another node that has left the team may have data on its way still.
        let may_act =
            |&rank: &usize| group.span.is_some() || rank == group.rank || group.departure_of(rank).is_none();
        let members = (0..group.size()).filter(may_act).map(|rank| group.members[rank]).collect();
        let scene = Scene { size: group.job.node.job_size(), team: group.name, members };
        let [certain, possible] = self.rounds.add(accounts);
        let [doomed, suspects] = [&certain, &possible].map(|standing| deadlock::doomed(standing, &scene));
        let matters = |&rank: &usize| purpose == Purpose::Report || rank == me;
        if suspects.difference(&doomed).any(matters) && self.rounds.count < MOST_ROUNDS {
            return Ok(false);
        } else if purpose == Purpose::Report {
            self.tell(doomed.iter().copied(), &certain);
        }
        let own = certain.get(&me).copied().flatten().filter(|_| doomed.contains(&me));
        match own.is_some_and(|own| self.published.is_some_and(|it| it.began == own.began)) {
            true => Err(waiter.end_deadlock(awaited, deadlock::chain(me, &certain))),
            false => Ok(true),
        }
    }

    /// Ends the waits of ranks that are in a deadlock.
    fn tell(&self, doomed: impl Iterator<Item = usize>, standing: &Standing) {
        let (job, mut by_node) = (&self.group.job, BTreeMap::<u32, Vec<Deadlock>>::new());
        for rank in doomed {
            let began = standing[&rank].map_or(0, |wait| wait.began);
            let deadlock =
                Deadlock { rank: rank as u64, began, chain: Text::new(deadlock::chain(rank, standing)) };
            match job.is_on_node(rank) {
                true => job.node.tell_deadlock(deadlock),
                false => by_node.entry(job.node_of(rank)).or_default().push(deadlock),
            }
        }
        for (deadlocks, network) in by_node.values().filter_map(|it| Some((it, job.network.as_ref()?))) {
            let (to, body) = (deadlocks[0].rank, bytemuck::cast_slice(deadlocks).into());
            network.lock().route(to as usize, Frame::Deadlock { to }, body);
        }
    }

    /// Whether the report of a wait that still goes on stands for this one too: it was made during this one, or is about the
    /// same collective. Of two ranks that set out together, the lower reports.
    fn is_covered(&self, accounts: &Accounts, waited: Duration) -> bool {
        let collective = |wait: &Waiting| wait.has(Waiting::COLLECTIVE).then_some((wait.team, wait.number));
        let (me, own) = (self.group.job.rank, self.published.as_ref().and_then(collective));
        accounts.values().flatten().any(|Account { rank, waiting, read_at, .. }| {
            let is_meanwhile = Duration::from_nanos(read_at.saturating_sub(waiting.report_began)) < waited;
            waiting.report_began != 0
                && ((*rank as usize) < me || waiting.has(Waiting::REPORTED))
                && (is_meanwhile || own.is_some() && own == collective(waiting))
        })
    }
}

impl Waiter<'_> {
    fn time_out(self, waited: Duration, awaited: &Awaited, accounts: &Accounts) -> Error {
        let (group, missing) = (self.group, missing(self.group, awaited, accounts));
        // A neighbour that timed out first has taken along what it knew, but its own error names the late ranks.
        if let Awaited::Collective(..) = awaited
            && let Some(departure) = missing.iter().find_map(|&rank| group.departure_of(rank))
        {
            return self.give_up(Verdict::Lost(departure));
        }
        let mut detail = headline(self, waited, awaited, &missing);
        if awaited.ranks().is_some() && missing.iter().any(|&rank| group.members[rank] != rank) {
            detail += &format!(" (in which that is {})", list_ranks(&missing));
        }
        detail += ", longer than UNICOMM_TIMEOUT allows";
        doings(group, &missing, accounts).iter().for_each(|line| detail += &format!("; {line}"));
        let error = Error::timeout(waited, missing, detail);
        group.note_own_error(&error, ExitState::Failed);
        error
    }
}
