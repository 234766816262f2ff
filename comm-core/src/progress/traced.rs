//! Recording the calls of one context.

use std::sync::Arc;

use super::Caller;
use crate::base::error::list_ranks;
use crate::base::label::WORLD;
use crate::base::seqlock::Text;
use crate::base::system::lock;
use crate::group::trace::What;
use crate::group::{CLOSED, Group, TRACING};

/// What has become known about a call since it began.
struct OpenCall {
    is_recorded: bool,
    bytes: usize,
    from: Option<usize>,
}

#[derive(Default)]
pub(crate) struct OpenCalls {
    /// The innermost is last.
    calls: Vec<OpenCall>,
    team: Option<Arc<str>>,
}

/// The same on all of a team's ranks. Its number tells teams of the same ranks apart.
fn label(group: &Group) -> Arc<str> {
    if group.name == WORLD {
        return "world".into();
    }
    let mut ranks = group.members.to_vec();
    ranks.sort_unstable();
    let number = group.name.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48;
    format!("{} #{number:04x}", Text::<48>::new(list_ranks(&ranks))).into()
}

impl Caller {
    #[cold]
    pub(crate) fn begin_traced(&self, name: &'static str, peer: Option<usize>) {
        let mut open = self.open_calls.borrow_mut();
        let team = open.team.get_or_insert_with(|| label(&self.group)).clone();
        let what = What::Begin { name, team, peer, site: self.site() };
        // A team that has failed is not traced. In a forked child, that keeps the call away from the lock.
        let trace = self.group.job.trace.as_ref().filter(|_| self.group.gate() & CLOSED == 0);
        let is_recorded = trace.is_some_and(|trace| trace.begin(what));
        open.calls.push(OpenCall { is_recorded, bytes: 0, from: None });
    }

    #[cold]
    pub(crate) fn end_traced(&self) {
        if let Some(OpenCall { is_recorded: true, bytes, from }) = self.open_calls.borrow_mut().calls.pop()
            && let Some(trace) = &self.group.job.trace
        {
            lock(&trace.buffer).push(What::End { bytes, from });
        }
    }

    /// Adds bytes to the innermost call, and the sender if they were received.
    pub(crate) fn trace_bytes(&self, bytes: usize, from: Option<usize>) {
        if self.group.gate() & TRACING != 0
            && let Some(call) = self.open_calls.borrow_mut().calls.last_mut()
        {
            (call.bytes, call.from) = (call.bytes.saturating_add(bytes), from.or(call.from));
        }
    }
}
