//! Atomic operations on words in symmetric memory, and waits for them.

use std::ptr::NonNull;

use super::segment::{Place, Reach, Segment};
use super::{Access, RemoteAtomic};
use crate::base::atom::{Atom, Cmp};
use crate::base::statistics::Operation;
use crate::base::update::{Action, Update, narrow, widen};
use crate::progress::{Awaited, Caller, Waiter};
use crate::{Error, Result};

impl<'a, T: Atom> RemoteAtomic<'a, T> {
    #[inline(always)]
    pub(crate) fn cell_at_once(self, caller: &Caller) -> Option<&'a T::Cell> {
        // SAFETY: the word is aligned, stays mapped for `'a`, and is only ever accessed as this atomic.
        self.place.at_once::<T>(caller, 1).map(|address| unsafe { &*address.cast() })
    }

    /// Checks that the word is this rank's own: the only kind that can be watched on every network.
    #[inline(always)]
    fn check_own(self, Waiter { caller, operation, .. }: Waiter<'_>) -> Result<()> {
        #[cold]
        fn foreign(operation: &'static str, theirs: usize, own: usize) -> Error {
            let detail = format!("rank {own} can watch only its own flags, and this one is on rank {theirs}");
            Error::invalid(operation, detail + "; use load")
        }
        let own = self.place.segment.group.rank;
        if self.place.rank != own {
            return Err(foreign(operation, self.place.rank, own));
        }
        match self.cell_at_once(caller) {
            Some(_) => Ok(()),
            None => self.place.resolve::<T>(caller, (operation, None), 1, 0).map(drop),
        }
    }
}

impl Access {
    /// Does `action` to a word. The operands are the value and, for a compare-exchange, the one expected.
    /// Unless it `fetches`, the result means nothing.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn update<T: Atom>(
        &self,
        (name, action, fetches): (&'static str, Action, bool),
        at: RemoteAtomic<'_, T>,
        operands: [T; 2],
    ) -> Result<T> {
        let Place { segment, rank, index } = at.place;
        let Some(cell) = at.cell_at_once(self) else {
            return self.update_slowly((name, action, fetches), segment, rank, index, operands);
        };
        let old = T::atomic_update(cell, action, operands[0], operands[1]);
        if action != Action::Load {
            at.place.wake();
        }
        Ok(old)
    }

    #[cold]
    #[inline(never)]
    #[track_caller]
    fn update_slowly<T: Atom>(
        &self,
        (name, action, fetches): (&'static str, Action, bool),
        segment: &Segment,
        rank: usize,
        index: usize,
        operands: [T; 2],
    ) -> Result<T> {
        let _call = self.call(name, Some(rank));
        let place = Place { segment, rank, index };
        let reach = place.resolve::<T>(self, (name, Some(Operation::Atomic)), 1, size_of::<T>())?;
        self.update_anywhere(name, (place, reach), action, operands, fetches)
    }

    #[track_caller]
    pub(crate) fn add_slice<T: Atom>(&self, at: RemoteAtomic<'_, T>, values: &[T]) -> Result<()> {
        let (name, place) = ("atomic_add_slice", at.place);
        let _call = self.call(name, Some(place.rank));
        match place.resolve::<T>(self, (name, Some(Operation::Atomic)), values.len(), size_of_val(values))? {
            Reach::OnNode(words) => {
                // SAFETY: just resolved for so many words, which are only ever accessed as these atomics.
                let cells = unsafe { std::slice::from_raw_parts(words.cast::<T::Cell>(), values.len()) };
                cells
                    .iter()
                    .zip(values)
                    .for_each(|(cell, &value)| _ = T::atomic_update(cell, Action::Add, value, value));
                place.wake();
                Ok(())
            }
            Reach::Remote(_) if values.is_empty() => Ok(()),
            Reach::Remote(remote) => self.update_each_remote(
                name,
                remote,
                Update::of::<T>(Action::Add),
                bytemuck::must_cast_slice(values),
            ),
        }
    }

    /// `reach` is what `place`, a word of an array of atomics, has resolved to.
    pub(crate) fn update_anywhere<T: Atom>(
        &self,
        name: &'static str,
        (place, reach): (Place<'_>, Reach<'_, T>),
        action: Action,
        operands: [T; 2],
        fetches: bool,
    ) -> Result<T> {
        let (update, [value, expected]) = (Update::of::<T>(action), operands.map(widen));
        Ok(narrow(match reach {
            Reach::Remote(remote) => self.update_remote(name, remote, update, [value, expected], fetches)?,
            Reach::OnNode(word) => {
                // SAFETY: as in `cell_at_once`.
                let old = unsafe { update.apply(NonNull::new_unchecked(word.cast()), value, expected) };
                if action != Action::Load {
                    place.wake();
                }
                old
            }
        }))
    }
}

/// A condition on some of this rank's flags, which have been checked.
pub(crate) struct Condition<'a, T> {
    waiter: Waiter<'a>,
    flags: &'a [RemoteAtomic<'a, T>],
    cmp: Cmp,
    value: T,
}

impl<'a, T: Atom> Condition<'a, T> {
    #[inline(always)]
    pub(crate) fn new(
        mut waiter: Waiter<'a>,
        flags: &'a [RemoteAtomic<'a, T>],
        cmp: Cmp,
        value: T,
    ) -> Result<Self> {
        flags.iter().try_for_each(|flag| flag.check_own(waiter))?;
        waiter.caller.enter(Operation::WaitUntil, 0)?;
        // Only the ranks that allocated a flag can set it.
        waiter.group = flags.first().map_or(waiter.group, |flag| &flag.place.segment.group);
        Ok(Self { waiter, flags, cmp, value })
    }

    #[inline(always)]
    fn met(&self, flag: &RemoteAtomic<'_, T>) -> Option<T> {
        // SAFETY: `new` has checked the place, so it is an atomic word, as in `cell_at_once`.
        let cell = unsafe { &*flag.place.address::<T>(flag.place.segment.group.local_rank).cast() };
        let seen = T::atomic_update(cell, Action::Load, self.value, self.value);
        self.cmp.holds(seen, self.value).then_some(seen)
    }

    #[inline(always)]
    fn first_met(&self) -> Option<(usize, T)> {
        self.flags.iter().enumerate().find_map(|(index, flag)| Some((index, self.met(flag)?)))
    }

    #[inline(always)]
    pub(crate) fn wait_any(self) -> Result<(usize, T)> {
        if self.flags.is_empty() {
            let detail = "there are no flags, so the wait would never end";
            return Err(Error::invalid(self.waiter.operation, detail));
        }
        self.waiter.until(|| self.first_met().into(), || Awaited::AnyWriter)
    }

    /// The wait of a caller who knows that only `writer` will meet the condition.
    #[inline(always)]
    pub(crate) fn wait_for(self, writer: usize) -> Result<T> {
        let size = self.waiter.group.size();
        if writer >= size {
            let detail = format!("there is no rank {writer} in the team of {size} that allocated the flag");
            return Err(Error::invalid(self.waiter.operation, detail));
        } else if writer == self.waiter.group.rank {
            // That would be another thread of this rank.
            return Ok(self.wait_any()?.1);
        }
        Ok(self.waiter.until(|| self.first_met().into(), || Awaited::Writer(writer))?.1)
    }

    /// Each flag must be seen to meet the condition once; it need not stay so.
    pub(crate) fn wait_all(self) -> Result<()> {
        self.flags
            .iter()
            .try_for_each(|flag| self.waiter.until(|| self.met(flag).into(), || Awaited::AnyWriter).map(drop))
    }

    pub(crate) fn test_any(self) -> Result<Option<(usize, T)>> {
        self.waiter.glance(|| self.first_met(), || Awaited::AnyWriter)
    }

    pub(crate) fn test_all(self) -> Result<bool> {
        let all_met = || self.flags.iter().all(|flag| self.met(flag).is_some()).then_some(());
        Ok(self.waiter.glance(all_met, || Awaited::AnyWriter)?.is_some())
    }
}
