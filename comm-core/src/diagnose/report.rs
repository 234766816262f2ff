//! What a wait does as it grows long: it says so in shared memory, is reported or proved to be in a deadlock, and times out.
//!
//! One rank at a time surveys the job, since a survey that comes by puts off those of the node. It prints a report unless the
//! accounts show that another rank has printed one, or is about to, that stands for its own wait too.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::deadlock::{self, Rounds, Scene, Standing};
use super::inquiry::{Findings, Inquiry};
use crate::base::error::list_ranks;
use crate::base::report::warn;
use crate::base::seqlock::Text;
use crate::base::status::{Deadlock, Purpose};
use crate::base::sync::now;
use crate::group::Group;
use crate::net::Frame;
use crate::progress::{Awaited, Lull, Rest, Verdict, Waiter, Watchdog, open_scopes};
use crate::seam::roster::Roster;
use crate::shm::{Account, Waiting};
use crate::{Error, Result};

/// Once a member has left, a wait for anybody looks this often whether all others are stuck, and less often in a large job.
const STANDSTILL: Duration = Duration::from_millis(200);
const FOR_EACH_RANK: Duration = Duration::from_micros(250);

/// Each node sets out later than the one before it: by the first of these at most, and all within the second.
const STAGGER: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(1)];

/// Every wait has looked again after this pause. A survey that has proved nothing in so many rounds gives up.
const BETWEEN_ROUNDS: Duration = Duration::from_millis(60);
const MOST_ROUNDS: u32 = 16;

struct Survey<'a> {
    purpose: Purpose,
    /// The round that is under way, or when the last one ended.
    round: Result<Inquiry<'a>, Instant>,
    rounds: Rounds,
    count: u32,
}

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
    survey: Option<Survey<'a>>,
    timing_out: Option<Inquiry<'a>>,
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
    let (published, report_began, is_reported, looked_after, survey, timing_out) = Default::default();
    Box::new(Reporter { group, published, report_began, is_reported, looked_after, survey, timing_out })
}

impl Watchdog for Reporter<'_> {
    fn watch(&mut self, waiter: Waiter<'_>, lull: Lull, awaited: &Awaited) -> Result<()> {
        let (group, waited) = (self.group, lull.waited);
        if self.survey.is_none() {
            let survey = |purpose| Survey {
                purpose,
                round: Ok(Inquiry::new(group, purpose)),
                rounds: Rounds::default(),
                count: 0,
            };
            self.survey = self.purpose(waited, awaited).map(survey);
        }
        self.publish(waiter, lull, awaited);
        if group.job.settings.timeout.is_some_and(|limit| waited >= limit) {
            let inquiry = self.timing_out.get_or_insert_with(|| Inquiry::new(group, Purpose::Timeout));
            return inquiry
                .follow(awaited)
                .map_or(Ok(()), |found| Err(waiter.time_out(waited, awaited, found)));
        }
        let Some(mut inquiry) = self.advance_survey(waiter, awaited)? else { return Ok(()) };
        if !self.is_reported && !self.is_covered(&inquiry.accounts, waited) {
            let (found, advice) =
                (inquiry.findings(awaited), "the wait goes on; set UNICOMM_TIMEOUT to make it an error");
            let lines = found
                .doings
                .iter()
                .map(String::as_str)
                .chain([advice])
                .map(|line| format!("\nunicomm:   {line}"));
            warn(waiter.headline(waited, awaited, &found) + &String::from_iter(lines));
            self.is_reported = true;
        }
        self.report_began *= u64::from(self.is_reported);
        self.publish(waiter, lull, awaited);
        Ok(())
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

    /// What this wait is to survey the job for now, if anything.
    fn purpose(&mut self, waited: Duration, awaited: &Awaited) -> Option<Purpose> {
        let (group, job) = (self.group, &self.group.job);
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

    /// Returns the last round of a survey for a report, once that has ended with no proof about this wait.
    fn advance_survey(&mut self, waiter: Waiter<'_>, awaited: &Awaited) -> Result<Option<Inquiry<'a>>> {
        let (group, job) = (self.group, &self.group.job);
        let Some(survey) = &mut self.survey else { return Ok(None) };
        job.node.begin_inquiry(survey.purpose, Duration::ZERO);
        if survey.round.as_ref().is_err_and(|ended| ended.elapsed() >= BETWEEN_ROUNDS) {
            survey.round = Ok(Inquiry::new(group, survey.purpose));
        }
        if !survey.round.as_mut().is_ok_and(Inquiry::survey) {
            return Ok(None);
        }
        let Ok(inquiry) = std::mem::replace(&mut survey.round, Err(Instant::now())) else { return Ok(None) };
        survey.count += 1;
        // A member of another node that has left the team may have data on its way still.
        let may_act =
            |&rank: &usize| group.span.is_some() || rank == group.rank || group.departure_of(rank).is_none();
        let members = (0..group.size()).filter(may_act).map(|rank| group.members[rank]).collect();
        let (scene, is_report) = (
            Scene { size: job.node.job_size(), team: group.name, members },
            survey.purpose == Purpose::Report,
        );
        let [certain, possible] = survey.rounds.add(&inquiry.accounts);
        let [doomed, suspects] = [&certain, &possible].map(|standing| deadlock::doomed(standing, &scene));
        let is_open = if is_report {
            suspects != doomed
        } else {
            suspects.contains(&job.rank) && !doomed.contains(&job.rank)
        };
        if is_open && survey.count < MOST_ROUNDS {
            return Ok(None);
        }
        self.survey = None;
        if is_report {
            self.tell(doomed.iter().copied(), &certain);
        }
        let own = certain.get(&job.rank).copied().flatten().filter(|_| doomed.contains(&job.rank));
        match own.is_some_and(|own| self.published.is_some_and(|it| it.began == own.began)) {
            true => Err(waiter.end_deadlock(awaited, deadlock::chain(job.rank, &certain))),
            false => Ok(is_report.then_some(inquiry)),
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
    fn is_covered(&self, accounts: &BTreeMap<usize, Account>, waited: Duration) -> bool {
        let collective = |wait: &Waiting| wait.has(Waiting::COLLECTIVE).then_some((wait.team, wait.number));
        let (me, own) = (self.group.job.rank, self.published.as_ref().and_then(collective));
        accounts.iter().any(|(&rank, Account { waiting, read_at, .. })| {
            let is_meanwhile = Duration::from_nanos(read_at.saturating_sub(waiting.report_began)) < waited;
            waiting.report_began != 0
                && (rank < me || waiting.has(Waiting::REPORTED))
                && (is_meanwhile || own.is_some() && own == collective(waiting))
        })
    }
}

impl Waiter<'_> {
    /// Its ranks count within the job, as do those of the lines that follow it.
    fn headline(self, waited: Duration, awaited: &Awaited, found: &Findings) -> String {
        let group = self.group;
        let in_job = |ranks: &mut dyn Iterator<Item = usize>| {
            let mut ranks = Vec::from_iter(ranks.map(|rank| group.members[rank]));
            ranks.sort_unstable();
            list_ranks(&ranks)
        };
        let whom = match awaited.ranks() {
            Some([_, ..]) => in_job(&mut found.missing.iter().copied()),
            _ => "any rank".into(),
        };
        let team = match group.name {
            crate::base::label::WORLD => format!("the team of all {} ranks", group.size()),
            _ => format!("a team of the job's {}", in_job(&mut (0..group.size()))),
        };
        let (operation, site, rank) = (self.operation, self.caller.site(), group.job.rank);
        format!("{operation}{site} on rank {rank} has waited {waited:.1?} for {whom}, in {team}")
    }

    fn time_out(self, waited: Duration, awaited: &Awaited, found: Findings) -> Error {
        let group = self.group;
        // A neighbour that timed out first has taken along what it knew, but its own error names the late ranks.
        if let Awaited::Collective(..) = awaited
            && let Some(departure) = found.missing.iter().find_map(|&rank| group.departure_of(rank))
        {
            return self.give_up(Verdict::Lost(departure));
        }
        let mut detail = self.headline(waited, awaited, &found);
        if awaited.ranks().is_some() && found.missing.iter().any(|&rank| group.members[rank] != rank) {
            detail += &format!(" (in which that is {})", list_ranks(&found.missing));
        }
        detail += ", longer than UNICOMM_TIMEOUT allows";
        found.doings.iter().for_each(|line| detail += &format!("; {line}"));
        let error = Error::timeout(waited, found.missing, detail);
        group.note_own_error(&error);
        error
    }
}
