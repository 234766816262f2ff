//! Atomic operations on words in symmetric memory, and waits for them.

use super::segment::Caller;
use super::{Atom, Cmp, RemoteAtomic};
use crate::context::Context;
use crate::statistics::Operation;
use crate::wait::{Awaited, Waiter};
use crate::{Error, Result};

impl<'a, T: Atom> RemoteAtomic<'a, T> {
    #[inline(always)]
    pub(super) fn cell(self, context: &Context, caller: Caller) -> Result<&'a T::Cell> {
        let address = self.place.resolve::<T>(context, caller, 1, size_of::<T>())?;
        // SAFETY: the word is aligned, stays mapped for `'a`, and is only ever accessed as this atomic.
        Ok(unsafe { &*address.cast() })
    }

    /// The word, if it is this rank's own: the only kind that can be watched on every network.
    #[inline(always)]
    fn own_cell(self, waiter: Waiter<'_>) -> Result<&'a T::Cell> {
        #[cold]
        fn foreign(operation: &'static str, theirs: usize, own: usize) -> Error {
            Error::invalid(
                operation,
                format!(
                    "rank {own} can watch only its own flags, and this one is on rank {theirs}; use load"
                ),
            )
        }
        let own = self.place.segment.group.rank;
        if self.place.rank != own {
            return Err(foreign(waiter.operation, self.place.rank, own));
        }
        self.cell(waiter.context, (waiter.operation, None))
    }
}

impl Context {
    /// Applies an operation that may change the word.
    #[inline(always)]
    pub(super) fn update<T: Atom, R>(
        &self,
        name: &'static str,
        at: RemoteAtomic<'_, T>,
        operation: impl FnOnce(&T::Cell) -> R,
    ) -> Result<R> {
        let old = operation(at.cell(self, (name, Some(Operation::Atomic)))?);
        at.place.wake();
        Ok(old)
    }
}

/// A condition on some of this rank's flags, which have been checked.
pub(super) struct Watch<'a, T> {
    waiter: Waiter<'a>,
    flags: &'a [RemoteAtomic<'a, T>],
    cmp: Cmp,
    value: T,
}

impl<'a, T: Atom> Watch<'a, T> {
    #[inline(always)]
    pub(super) fn new(
        mut waiter: Waiter<'a>,
        flags: &'a [RemoteAtomic<'a, T>],
        cmp: Cmp,
        value: T,
    ) -> Result<Self> {
        flags.iter().try_for_each(|flag| flag.own_cell(waiter).map(drop))?;
        waiter.context.enter(Operation::WaitUntil, 0)?;
        // Only the ranks that allocated a flag can set it.
        waiter.group = flags.first().map_or(waiter.group, |flag| &flag.place.segment.group);
        Ok(Self { waiter, flags, cmp, value })
    }

    #[inline(always)]
    fn met(&self, flag: &RemoteAtomic<'_, T>) -> Option<T> {
        // SAFETY: `new` has checked the place, so it is an atomic word, as in `cell`.
        let seen = T::atomic_load(unsafe { &*flag.place.address::<T>().cast() });
        self.cmp.holds(seen, self.value).then_some(seen)
    }

    #[inline(always)]
    fn first_met(&self) -> Option<(usize, T)> {
        self.flags.iter().enumerate().find_map(|(index, flag)| Some((index, self.met(flag)?)))
    }

    #[inline(always)]
    pub(super) fn wait_any(self) -> Result<(usize, T)> {
        if self.flags.is_empty() {
            return Err(Error::invalid(
                self.waiter.operation,
                "there are no flags, so the wait would never end",
            ));
        }
        self.waiter.until(|| self.first_met().into(), || Awaited::AnyWriter)
    }

    /// Each flag must be seen to meet the condition once; it need not stay so.
    pub(super) fn wait_all(self) -> Result<()> {
        self.flags
            .iter()
            .try_for_each(|flag| self.waiter.until(|| self.met(flag).into(), || Awaited::AnyWriter).map(drop))
    }

    pub(super) fn test_any(self) -> Result<Option<(usize, T)>> {
        self.waiter.glance(|| self.first_met(), || Awaited::AnyWriter)
    }

    pub(super) fn test_all(self) -> Result<bool> {
        let all_met = || self.flags.iter().all(|flag| self.met(flag).is_some()).then_some(());
        Ok(self.waiter.glance(all_met, || Awaited::AnyWriter)?.is_some())
    }
}
