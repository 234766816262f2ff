//! Keeping this rank's part of a region open to other nodes until every rank has let go of it.
//!
//! A drop tells nobody. Instead each collective's header has a bit for each of the team's windows that
//! the rank has dropped, and a window whose bit all ranks have set is removed on all of them.

use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use crate::Result;
use crate::network::WindowId;
use crate::node::Region;
use crate::team::Team;
use crate::wait::Awaited;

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
        let mut next = windows.open.len().min(windows.first + BITS);
        if let Some(span) = self.group().span.as_ref().filter(|_| released != 0) {
            let mut wire = span.network.lock();
            for bit in (0..next - windows.first).rev().filter(|bit| released >> bit & 1 == 1) {
                wire.remove_window(windows.open.remove(windows.first + bit).0);
                next -= 1;
            }
        }
        windows.first = if next < windows.open.len() { next } else { 0 };
    }

    /// How many collectives it takes to pass over all windows.
    pub(super) fn window_turns(&self) -> usize {
        self.heap.borrow().windows.open.len().div_ceil(BITS)
    }

    /// Lets go of all windows, for the collectives that end the team. A native transfer that another thread
    /// has under way must finish first, since a link may not check that its target is still there.
    pub(crate) fn release_windows(&self) -> Result<()> {
        let Some(span) = &self.group().span else { return Ok(()) };
        span.network.lock().retire_windows_of(span.id);
        let look = || (!span.network.lock().is_using_natively(&self.group().members)).then_some(()).into();
        self.waiter("finalize").until(look, || Awaited::Ranks(Vec::new()))?;
        self.heap.borrow_mut().windows.is_ending = true;
        Ok(())
    }
}
