//! Finding out where the ranks of a collective are in their programs, once they are known to disagree, and
//! telling those on other nodes of a refusal without waiting for them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Group;
use crate::Error;
use crate::base::error::list_ranks;
use crate::base::exit_state::{Departure, ExitState};
use crate::base::seqlock::Text;
use crate::base::site::{Site, SiteText};
use crate::base::status::Refusal;
use crate::base::system::lock;

/// The ranks that wait in a collective all see a mismatch at once. One that started it in a scope may not
/// be looking, and is left out after this long.
const PATIENCE: Duration = Duration::from_millis(200);

const MOST_SITES_SHOWN: usize = 8;

/// Adds to a mismatch where each rank made its call, for those that are known.
#[cold]
pub fn with_sites(error: Error, sites: impl IntoIterator<Item = (usize, SiteText)>) -> Error {
    let mut parties: Vec<(SiteText, Vec<usize>)> = Vec::new();
    for (rank, site) in sites.into_iter().filter(|(_, site)| !site.is_empty()) {
        match parties.iter_mut().find(|party| party.0 == site) {
            Some(party) => party.1.push(rank),
            None => parties.push((site, vec![rank])),
        }
    }
    let show = |(site, ranks): &(SiteText, Vec<usize>)| {
        format!("; {} {}{site}", list_ranks(ranks), if ranks.len() == 1 { "is" } else { "are" })
    };
    Error::mismatch(error.to_string() + &String::from_iter(parties.iter().take(MOST_SITES_SHOWN).map(show)))
}

impl Group {
    /// Fails the team with the error of a round, which all ranks of the node come to if it is a mismatch.
    #[cold]
    pub(crate) fn fail_round(&self, error: Error, site: Site) -> Error {
        if !matches!(error, Error::Mismatch { .. }) {
            return self.fail(error);
        }
        self.publish_site(site);
        self.fail(with_sites(error, self.topology.neighbours().iter().copied().zip(self.sites_on_node())))
    }

    /// Tells this node where the rank made a call that is known to be a mismatch.
    pub(crate) fn publish_site(&self, site: Site) {
        self.own().record.mismatch_at.write(Text::new(site));
        self.segment.wake_all();
    }

    /// What each rank of this node publishes so, or nothing for one that does not in time.
    pub(crate) fn sites_on_node(&self) -> Vec<SiteText> {
        let began = Instant::now();
        let site_of = |local_rank: usize| loop {
            let is_over =
                began.elapsed() >= PATIENCE || self.departure_of(self.rank_at(local_rank)).is_some();
            match self.segment.member(local_rank).record.mismatch_at.read() {
                None if !is_over => std::thread::sleep(began.elapsed() / 8),
                site => return site.unwrap_or(Text::new("")),
            }
        };
        (0..self.local_size()).map(site_of).collect()
    }

    /// Counts a call of a collective in a team on several nodes.
    #[inline]
    pub(crate) fn count_collective(&self) {
        let called = &self.own().record.called;
        called.store(called.load(Relaxed) + 1, Relaxed);
    }

    /// Says that the collective just counted was refused, to this node and to this rank's `neighbours` in the
    /// tree: nobody takes the rank's steps in it before its next call. The collective `running` has not finished.
    pub(crate) fn announce_refusal(&self, call: (&str, Site), running: u64, neighbours: &[usize]) {
        let (Some(span), record) = (&self.span, &self.own().record) else { return };
        let last = record.called.load(Relaxed);
        let first = record.refusal.read().filter(|run| run.last + 1 == last).map_or(last, |run| run.first);
        let (operation, site) = (Text::new(call.0), Text::new(call.1));
        let refusal = Refusal { rank: self.rank as u64, first, last, operation, site };
        let mut refused = lock(&span.refused);
        *refused = refused.split_off(&running);
        refused.insert(last);
        record.refusal.write(refusal);
        for &rank in neighbours.iter().filter(|&&rank| self.is_remote(rank)) {
            span.network.lock().tell_refusal(self.members[rank], span.id, &refusal);
        }
    }

    /// A collective from `running` on that this rank has called and another was refused, and that refusal.
    pub(crate) fn one_sided_refusal(&self, running: u64) -> Option<(u64, Refusal)> {
        let (span, called) = (self.span.as_ref()?, self.own().record.called.load(Relaxed));
        let on_node = (0..self.local_size()).filter_map(|it| self.segment.member(it).record.refusal.read());
        let remote = span.network.lock().refusals(span.id);
        let refused = lock(&span.refused);
        on_node.chain(remote).find_map(|refusal| {
            let mut both = refusal.first.max(running)..=refusal.last.min(called);
            Some((both.find(|number| !refused.contains(number))?, refusal))
        })
    }

    /// Fails the team with what [`one_sided_refusal`](Self::one_sided_refusal) has found. The ranks that wait for
    /// this one will [share](Self::share_mismatch) the error.
    pub(crate) fn fail_on_refusal(&self, (number, refusal): (u64, Refusal), site: Site) -> Error {
        let (other, is_last) = (refusal.rank as usize, number == refusal.last);
        let operation = if is_last { refusal.operation } else { Text::new("it") };
        let error = Error::mismatch(format!(
            "the ranks disagree about a collective: rank {other} called {operation} with a bad argument, and \
             rank {} did not; all ranks must make the same calls in the same order",
            self.rank
        ));
        let mut sites = Vec::from_iter(is_last.then_some((other, refusal.site)));
        sites.insert(usize::from(is_last && other < self.rank), (self.rank, Text::new(site)));
        self.disagree(with_sites(error, sites))
    }

    /// Fails the team with a mismatch that the other ranks may not see for themselves.
    pub(crate) fn disagree(&self, error: Error) -> Error {
        self.note_own_error(&error, ExitState::Disagreed);
        self.close(error, Departure { rank: self.rank, exit_state: ExitState::Disagreed })
    }
}
