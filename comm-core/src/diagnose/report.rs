//! What a wait does as it grows long: it says so in shared memory, is reported, and times out.
//!
//! One report stands for all the ranks that are held up together. Each node picks one waiting rank, and the
//! lowest node that responds chooses among those.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::inquiry::{Findings, Inquiry, Ticket};
use crate::base::error::list_ranks;
use crate::base::report::warn;
use crate::base::seqlock::Text;
use crate::group::Group;
use crate::group::job::Job;
use crate::net::Frame;
use crate::progress::{Awaited, Verdict, WAIT_ANY, Waiter, Watchdog};
use crate::seam::roster::Roster;
use crate::shm::{ReportRequest, Waiting};
use crate::{Error, Result};

/// How often, at most, a wait asks again to be reported, or says that it goes on.
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
const PERIODS_IN_LEASE: u32 = 3;

/// How long each arbiter has to answer, and how many are tried.
const ANSWER_TIME: Duration = Duration::from_millis(500);
const MOST_ARBITERS: usize = 6;

enum Stage<'a> {
    Quiet,
    /// So many arbiters have been asked, the last of them then.
    Asking(Ticket<'a>, usize, Instant),
    Inquiring(Inquiry<'a>),
    Reported,
}

/// The part of one wait in all this.
struct Reporter<'a> {
    group: &'a Group,
    /// What the rank's wait status says, if it is about this wait.
    published: Option<Waiting>,
    /// Whether this wait speaks for its node, and when it last tried to or said so.
    speaks: bool,
    tried_at: Option<Instant>,
    stage: Stage<'a>,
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
    let stage = Stage::Quiet;
    Box::new(Reporter { group, published: None, speaks: false, tried_at: None, stage, timing_out: None })
}

impl Watchdog for Reporter<'_> {
    fn watch(
        &mut self,
        waiter: Waiter<'_>,
        (began, waited): (u64, Duration),
        awaited: &Awaited,
    ) -> Result<()> {
        let (group, settings) = (self.group, &self.group.job.settings);
        self.publish(waiter, began, awaited);
        if settings.timeout.is_some_and(|limit| waited >= limit) {
            let inquiry = self.timing_out.get_or_insert_with(|| Inquiry::new(group, false));
            return inquiry
                .advance(awaited)
                .map_or(Ok(()), |found| Err(waiter.time_out(waited, awaited, found)));
        }
        let Some(interval) = settings.warn_after.filter(|&interval| waited >= interval) else {
            return Ok(());
        };
        self.ask_to_report(waited, interval.max(SHORTEST_PERIOD), awaited);
        if let Stage::Inquiring(inquiry) = &mut self.stage
            && let Some(found) = inquiry.advance(awaited)
        {
            self.stage = Stage::Reported;
            let advice = "the wait goes on; set UNICOMM_TIMEOUT to make it an error".to_owned();
            let lines = found.doings.iter().chain([&advice]).map(|line| format!("\nunicomm:   {line}"));
            warn(waiter.headline(waited, awaited, &found) + &String::from_iter(lines));
        }
        Ok(())
    }
}

impl Reporter<'_> {
    /// Of a rank's threads, the one that has waited longest is shown.
    fn publish(&mut self, waiter: Waiter<'_>, began: u64, awaited: &Awaited) {
        let (group, job) = (self.group, &self.group.job);
        // Pairs with the release in `drop`: the wait status has one writer at a time.
        if self.published.is_none()
            && job.is_status_taken.compare_exchange(false, true, Acquire, Relaxed).is_err()
        {
            return;
        }
        let ranks = awaited.ranks().unwrap_or_default();
        let waiting = Waiting {
            operation: Text::new(waiter.operation),
            site: Text::new(waiter.caller.site()),
            team: group.name,
            began,
            number: if let Awaited::Collective(_, number) = awaited { *number } else { 0 },
            is_collective: matches!(awaited, Awaited::Collective(..)).into(),
            is_choice: (waiter.operation == WAIT_ANY && ranks.len() > 1).into(),
            count: ranks.len() as u32,
            first: std::array::from_fn(|index| {
                ranks.get(index).map_or(0, |&rank| group.members[rank] as u32)
            }),
        };
        if self.published.replace(waiting) != Some(waiting) {
            job.node.status(job.rank).waiting.write(waiting);
        }
    }

    /// Tries for the right to report. One that is refused tries again, in case the other wait ends and this does not.
    fn ask_to_report(&mut self, waited: Duration, period: Duration, awaited: &Awaited) {
        let (group, job) = (self.group, &*self.group.job);
        let nanoseconds = |time: Duration| time.as_nanos().try_into().unwrap_or(u64::MAX);
        let (waited, lease) = (nanoseconds(waited), nanoseconds(period.saturating_mul(PERIODS_IN_LEASE)));
        let collective = match awaited {
            Awaited::Collective(_, number) => (group.name.rotate_left(20) ^ number) << 1 | 1,
            _ => 0,
        };
        if self.tried_at.is_none_or(|then| then.elapsed() >= period) {
            self.tried_at = Some(Instant::now());
            match self.speaks {
                true => job.node.renew_report(),
                false => self.speaks = job.node.grant_report(ReportRequest { waited, collective, lease }),
            }
            match (&self.stage, job.network.as_deref()) {
                (Stage::Quiet, _) if !self.speaks => {}
                (Stage::Quiet, None) => self.stage = Stage::Inquiring(Inquiry::new(group, true)),
                (Stage::Quiet, Some(network)) => {
                    self.stage = Stage::Asking(Ticket::new(network), 0, Instant::now());
                }
                (Stage::Reported, Some(network)) => {
                    arbiters(job).for_each(|arbiter| network.lock().tell(arbiter, Frame::StillWaiting {}));
                }
                _ => {}
            }
        }
        let Stage::Asking(Ticket(network, inquiry), asked, then) = &mut self.stage else { return };
        let (mut locked, inquiry) = (network.lock(), *inquiry);
        let mut may_report = locked.answers(inquiry).may_report;
        let is_silent = |arbiter| then.elapsed() >= ANSWER_TIME || locked.loss_of(arbiter).is_some();
        if may_report.is_none() && arbiters(job).take(*asked).last().is_none_or(is_silent) {
            match arbiters(job).nth(*asked) {
                Some(arbiter) => {
                    locked.tell(arbiter, Frame::ReportRequest { inquiry, waited, collective, lease })
                }
                None => may_report = Some(true),
            }
            (*asked, *then) = (*asked + 1, Instant::now());
        }
        drop(locked);
        match may_report {
            Some(true) => self.stage = Stage::Inquiring(Inquiry::new(group, true)),
            Some(false) => self.stage = Stage::Quiet,
            None => {}
        }
    }
}

/// Who is asked whether to report: the first and the last rank of each node before this rank's.
fn arbiters(job: &Job) -> impl Iterator<Item = usize> {
    let nodes = job
        .network
        .iter()
        .flat_map(|network| (0..job.node_of(job.rank) as usize).map(|node| network.ranks_on(node)));
    nodes.flat_map(|mut ranks| [ranks.next(), ranks.last()]).flatten().take(MOST_ARBITERS)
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
