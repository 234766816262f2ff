//! Keeping this rank's part of a region open to other nodes until every rank has let go of it.
//!
//! A drop tells nobody. Instead each collective's header has a bit for each of the team's windows that
//! the rank has dropped, and a window whose bit all ranks have set is removed on all of them.

use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use crate::Result;
use crate::api::team::Team;
use crate::collective::{Call, Signature};
use crate::group::Span;
use crate::net::WindowId;
use crate::progress::Awaited;
use crate::shm::Region;

/// A region as the handles to its arrays hold it.
#[derive(Debug)]
pub(super) struct Block {
    pub(super) region: Arc<Region>,
    /// Its name on other nodes, if the team has any.
    pub(super) window: WindowId,
}

/// A team's windows, in the same order on all ranks.
#[derive(Default)]
pub(super) struct Windows {
    open: Vec<(WindowId, Weak<Block>)>,
    /// Where the bits of the next header begin. Beyond 64 windows, collectives take turns.
    first: usize,
    /// Whether the last header had no bit for some.
    last_was_partial: bool,
    /// The team is being finalized, so all count as dropped.
    is_ending: bool,
}

const BITS: usize = u64::BITS as usize;

impl Team {
    /// Opens this rank's part of a new block. If the allocation then fails, the block is simply dropped.
    ///
    /// # Safety
    /// `part` lies in the block's region.
    pub(super) unsafe fn open_window(&self, block: &Block, part: NonNull<[u8]>) {
        if let Some(span) = &self.group().span {
            span.network.lock().open_window(
                span.id,
                block.window,
                block.region.clone(),
                part,
                self.context.copier,
            );
        }
    }

    /// Lists the window if all ranks have opened theirs, and otherwise removes it.
    pub(super) fn settle_window(&self, window: WindowId, block: Option<&Arc<Block>>) {
        match (&self.group().span, block) {
            (None, _) => {}
            (Some(_), Some(block)) => {
                self.heap.borrow_mut().windows.open.push((window, Arc::downgrade(block)))
            }
            (Some(span), None) => span.network.lock().remove_window(window),
        }
    }

    /// This rank's bits for the next header.
    #[inline]
    pub(crate) fn released_windows(&self) -> u64 {
        let windows = &self.heap.borrow().windows;
        let bits = windows.open[windows.first..].iter().take(BITS).enumerate();
        bits.fold(0, |all, (bit, (_, block))| {
            all | u64::from(windows.is_ending || block.strong_count() == 0) << bit
        })
    }

    /// Removes the windows whose bits all ranks had set.
    #[inline]
    pub(crate) fn remove_windows(&self, released: u64) {
        let windows = &mut self.heap.borrow_mut().windows;
        windows.last_was_partial = windows.first > 0 || windows.open.len() > BITS;
        let mut next = windows.open.len().min(windows.first + BITS);
        if let Some(span) = self.group().span.as_ref().filter(|_| released != 0) {
            let mut locked = span.network.lock();
            for bit in (0..next - windows.first).rev().filter(|bit| released >> bit & 1 == 1) {
                locked.remove_window(windows.open.remove(windows.first + bit).0);
                next -= 1;
            }
        }
        windows.first = if next < windows.open.len() { next } else { 0 };
    }

    /// Meets until all windows have had their turn. Ranks count them alike only after the first meeting,
    /// before which some may have earlier collectives to finish.
    pub(super) fn sweep_windows(&self, signature: Signature) -> Result<()> {
        self.meet(signature)?;
        let count = self.heap.borrow().windows.open.len();
        let turns = if self.heap.borrow().windows.last_was_partial { count / BITS + 2 } else { 0 };
        (0..turns).try_for_each(|_| self.meet(signature))
    }

    /// Holds the last meeting of a team on several nodes, and removes all windows. A native transfer that another thread
    /// has under way must finish first, since a link may not check that its target is still there.
    pub(crate) fn finalize_across(&self, span: &Span) -> Result<()> {
        span.network.lock().retire_windows_of(span.id);
        let look = || (!span.network.lock().is_using_natively(&self.group().members)).then_some(()).into();
        self.waiter("finalize").until(look, || Awaited::Ranks(Vec::new()))?;
        self.heap.borrow_mut().windows.is_ending = true;
        self.sweep_windows(Signature::new(Call::Finalize))
    }
}
