//! The straggler check: finds a team's longest wait on the GPU, and the ranks that it is waiting for.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Health;
use super::stream_state::StreamState;
use super::waits::{Awaited, Wait};

/// How long a kernel's wait status is believed. One that takes turns on its GPU does not repeat it at every look.
const STATUS_LASTS: Duration = Duration::from_millis(500);
/// A rank whose last status is this much older than the others' has arrived since.
const STATUSES_APART: Duration = Duration::from_millis(200);

pub(super) struct Finding {
    pub(super) wait: Wait,
    pub(super) waited: Duration,
    /// It is empty if any rank could end the wait.
    pub(super) missing: Vec<usize>,
    /// Whether the wait has been seen since the last look.
    pub(super) is_fresh: bool,
}

#[derive(Clone, Copy)]
struct WaitStatus {
    wait: Wait,
    waited: Duration,
    seen_at: Instant,
}

pub(super) struct Stragglers {
    rank: usize,
    unmapped: Vec<usize>,
    /// What kernels and the host's threads have said of each rank.
    statuses: BTreeMap<usize, WaitStatus>,
    /// When each stream, by its state's address, was first seen in its present marked wait.
    marked_since: HashMap<(usize, u64), Instant>,
}

impl Stragglers {
    pub(super) fn new(rank: usize, unmapped: Vec<usize>) -> Self {
        Self { rank, unmapped, statuses: BTreeMap::new(), marked_since: HashMap::new() }
    }

    pub(super) fn look(&mut self, health: &Health, states: &[Arc<StreamState>]) -> Option<Finding> {
        let (now, marked_before) = (Instant::now(), std::mem::take(&mut self.marked_since));
        self.statuses.retain(|_, status| now - status.seen_at < STATUS_LASTS);
        for (rank, call, waited) in health.take_long_waits() {
            let status = WaitStatus { wait: Wait::numbered(call), waited, seen_at: now };
            let kept = self.statuses.entry(rank).or_insert(status);
            if kept.waited <= waited || now - kept.seen_at >= STATUSES_APART {
                *kept = status;
            }
        }
        let marked = states.iter().filter_map(|state| {
            let call = state.present_call()?;
            let key = (Arc::as_ptr(state).addr(), call.number);
            let since = marked_before.get(&key).copied().unwrap_or(now);
            self.marked_since.insert(key, since);
            Some(WaitStatus { wait: call.wait, waited: now - since, seen_at: now })
        });
        let WaitStatus { wait, waited, seen_at } =
            marked.chain(self.statuses.values().copied()).max_by_key(|status| status.waited)?;
        let missing = match wait.on {
            Awaited::Rank(rank) => vec![rank],
            Awaited::Unmapped => self.unmapped.clone(),
            Awaited::Named | Awaited::Host => (self.statuses.iter())
                .filter(|&(&rank, status)| {
                    rank != self.rank && status.wait == wait && status.waited + STATUSES_APART >= waited
                })
                .map(|(&rank, _)| rank)
                .collect(),
        };
        Some(Finding { wait, waited, missing, is_fresh: seen_at == now })
    }
}
