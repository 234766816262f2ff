//! The straggler check: finds a team's longest wait on the GPU, and the ranks that it is waiting for.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Health;
use super::stream_state::StreamState;
use super::waits::{Awaited, Wait};

/// How long a kernel's word is believed. One that takes turns on its GPU does not repeat it at every look.
const NOTE_LASTS: Duration = Duration::from_millis(500);
/// A rank whose last note is this much older than the others' has arrived since.
const NOTES_APART: Duration = Duration::from_millis(200);

pub(super) struct Finding {
    pub(super) wait: Wait,
    pub(super) waited: Duration,
    /// It is empty if any rank could end the wait.
    pub(super) missing: Vec<usize>,
    /// Whether the wait has been seen since the last look.
    pub(super) is_fresh: bool,
}

#[derive(Clone, Copy)]
struct Note {
    wait: Wait,
    waited: Duration,
    seen_at: Instant,
}

pub(super) struct Stragglers {
    rank: usize,
    unmapped: Vec<usize>,
    /// What kernels have said of each rank.
    notes: BTreeMap<usize, Note>,
    /// When each stream, by its state's address, was first seen in its present marked call.
    marked_since: HashMap<(usize, u64), Instant>,
}

impl Stragglers {
    pub(super) fn new(rank: usize, unmapped: Vec<usize>) -> Self {
        Self { rank, unmapped, notes: BTreeMap::new(), marked_since: HashMap::new() }
    }

    pub(super) fn look(&mut self, health: &Health, states: &[Arc<StreamState>]) -> Option<Finding> {
        let (now, marked_before) = (Instant::now(), std::mem::take(&mut self.marked_since));
        self.notes.retain(|_, note| now - note.seen_at < NOTE_LASTS);
        for (rank, call, waited) in health.take_long_waits() {
            let note = Note { wait: Wait::numbered(call), waited, seen_at: now };
            let kept = self.notes.entry(rank).or_insert(note);
            if kept.waited <= waited || now - kept.seen_at >= NOTES_APART {
                *kept = note;
            }
        }
        let marked = states.iter().filter_map(|state| {
            let call = state.present_call()?;
            let key = (Arc::as_ptr(state).addr(), call.number);
            let since = marked_before.get(&key).copied().unwrap_or(now);
            self.marked_since.insert(key, since);
            Some(Note { wait: call.wait, waited: now - since, seen_at: now })
        });
        let Note { wait, waited, seen_at } =
            marked.chain(self.notes.values().copied()).max_by_key(|note| note.waited)?;
        let missing = match wait.on {
            Awaited::Rank(rank) => vec![rank],
            Awaited::Unmapped => self.unmapped.clone(),
            Awaited::Named | Awaited::HostCollective => (self.notes.iter())
                .filter(|&(&rank, note)| {
                    rank != self.rank && note.wait == wait && note.waited + NOTES_APART >= waited
                })
                .map(|(&rank, _)| rank)
                .collect(),
        };
        Some(Finding { wait, waited, missing, is_fresh: seen_at == now })
    }
}
