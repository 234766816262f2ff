//! The one-sided calls, which a team and a context both have.

use std::sync::atomic::Ordering::{Release, SeqCst};

use bytemuck::Pod;

use crate::api::context::Context;
use crate::api::team::Team;
use crate::base::atom::{Atom, Cmp, IntegerAtom, Signal};
use crate::base::sync::fence;
use crate::base::update::Action;
use crate::rma::{Condition, Lock, Remote, RemoteAtomic, Spacing};
use crate::{Error, Result};

/// The spacing of `count` elements at these strides, if they fit in a slice of `len`.
#[inline]
fn spacing(
    operation: &'static str,
    [remote, local]: [usize; 2],
    count: usize,
    len: usize,
) -> Result<Spacing> {
    let spacing = Spacing { element: 1, count, remote, local };
    if remote == 0 || local == 0 {
        return Err(Error::invalid(operation, "a stride counts elements and must be at least 1"));
    } else if (Spacing { remote: local, ..spacing }).span() > len {
        let detail =
            format!("{count} elements with a stride of {local} run past the end of a slice of {len}");
        return Err(Error::invalid(operation, detail));
    }
    Ok(spacing)
}

macro_rules! updates {
    ($($fetching:ident, $plain:ident = $action:ident: $bound:ident, $what:literal;)*) => {$(
        #[doc = concat!("Atomically ", $what, ", and returns the word's old value.")]
        #[inline]
        #[track_caller]
        pub fn $fetching<T: $bound>(&self, at: RemoteAtomic<'_, T>, value: T) -> Result<T> {
            let call = (stringify!($fetching), Action::$action, true);
            self.access().update(call, at, [value; 2])
        }

        #[doc = concat!("Atomically ", $what, ". Like a put, it may land after the call returns.")]
        #[inline]
        #[track_caller]
        pub fn $plain<T: $bound>(&self, at: RemoteAtomic<'_, T>, value: T) -> Result<()> {
            let call = (stringify!($plain), Action::$action, false);
            self.access().update(call, at, [value; 2]).map(drop)
        }
    )*};
}

macro_rules! one_sided_calls {
    ($type:ty) => {
        impl $type {
            /// Copies `data` into an array on some rank, which takes no part in it.
            ///
            /// `data` may be changed on return. The copy is sure to have landed after
            /// [`quiet`](Self::quiet).
            #[inline(always)]
            #[track_caller]
            pub fn put<T: Pod>(&self, to: Remote<'_, T>, data: &[T]) -> Result<()> {
                self.access().put_slice(to, data)
            }

            /// Fills `into` from an array on some rank, which takes no part in it.
            #[inline(always)]
            #[track_caller]
            pub fn get<T: Pod>(&self, from: Remote<'_, T>, into: &mut [T]) -> Result<()> {
                self.access().get_slice(from, into)
            }

            /// Puts `count` elements: every `data_stride`th of `data`, to every `stride`th from `to`.
            #[track_caller]
            pub fn put_strided<T: Pod>(
                &self,
                to: Remote<'_, T>,
                stride: usize,
                data: &[T],
                data_stride: usize,
                count: usize,
            ) -> Result<()> {
                let _call = self.access().call("put_strided", Some(to.place.rank));
                let spacing = spacing("put_strided", [stride, data_stride], count, data.len())?;
                // SAFETY: the elements lie in `data`.
                unsafe { self.access().put_spaced(to.place, data.as_ptr(), spacing) }
            }

            /// Gets `count` elements: every `stride`th from `from`, to every `into_stride`th of `into`.
            #[track_caller]
            pub fn get_strided<T: Pod>(
                &self,
                from: Remote<'_, T>,
                stride: usize,
                into: &mut [T],
                into_stride: usize,
                count: usize,
            ) -> Result<()> {
                let _call = self.access().call("get_strided", Some(from.place.rank));
                let spacing = spacing("get_strided", [stride, into_stride], count, into.len())?;
                // SAFETY: the elements lie in `into`, and apart.
                unsafe { self.access().get_spaced(from.place, into.as_mut_ptr(), spacing) }
            }

            /// A [`put`](Self::put), and then a change to `flag`. Whoever sees the change sees the data.
            ///
            /// ```
            /// # use comm_core::internal::facade as unicomm;
            /// use unicomm::{Cmp, Signal};
            ///
            /// unicomm::threads(2, |team| {
            ///     let (me, other) = (team.rank(), 1 - team.rank());
            ///     let (inbox, ready, mut got) = (team.alloc::<usize>(1)?, team.alloc_atomic::<u64>(1)?, [9]);
            ///     team.put_signal(inbox.at(other, 0), &[me], ready.at(other, 0), Signal::Set(1))?;
            ///     team.wait_until(ready.at(me, 0), Cmp::Eq, 1)?;
            ///     team.get(inbox.at(me, 0), &mut got)?;
            ///     assert_eq!(got, [other]);
            ///     team.finalize()
            /// })?;
            /// # Ok::<(), unicomm::Error>(())
            /// ```
            #[inline(always)]
            #[track_caller]
            pub fn put_signal<T: Pod>(
                &self,
                to: Remote<'_, T>,
                data: &[T],
                flag: RemoteAtomic<'_, u64>,
                signal: Signal,
            ) -> Result<()> {
                self.access().put_and_signal(to, data, flag, signal)
            }

            /// Makes the puts and atomics so far land before later ones to the same rank.
            #[inline]
            pub fn fence(&self) -> Result<()> {
                // Pairs with whatever acquire reads a later store.
                fence(Release);
                self.access().fence_remote();
                self.access().group.check()
            }

            /// Returns once the puts and atomics so far have landed.
            #[inline]
            #[track_caller]
            pub fn quiet(&self) -> Result<()> {
                // Pairs with another rank's `quiet`: of two that put, quiet and get, one sees the other's put.
                fence(SeqCst);
                self.access().flush_for_quiet()?;
                self.access().group.check()
            }

            /// Waits until `flag`, which must be on this rank, compares with `value` as `cmp` says.
            /// Returns the value that it saw.
            #[inline]
            #[track_caller]
            pub fn wait_until<T: Atom>(&self, flag: RemoteAtomic<'_, T>, cmp: Cmp, value: T) -> Result<T> {
                if self.access().group.gate() != 0 {
                    return self.wait_until_slowly(flag, cmp, value);
                }
                self.access().note_caller();
                Ok(Condition::new(self.waiter("wait_until"), &[flag], cmp, value)?.wait_any()?.1)
            }

            #[cold]
            #[inline(never)]
            #[track_caller]
            fn wait_until_slowly<T: Atom>(&self, flag: RemoteAtomic<'_, T>, cmp: Cmp, value: T) -> Result<T> {
                let _call = self.access().call("wait_until", None);
                Ok(Condition::new(self.waiter("wait_until"), &[flag], cmp, value)?.wait_any()?.1)
            }

            /// [`wait_until`](Self::wait_until) for a flag that only `writer` will set, a rank of the flag's team.
            /// The wait fails as soon as that rank has left, and errors and reports name it.
            #[inline]
            #[track_caller]
            pub fn wait_until_from<T: Atom>(
                &self,
                flag: RemoteAtomic<'_, T>,
                cmp: Cmp,
                value: T,
                writer: usize,
            ) -> Result<T> {
                let _call = self.access().call("wait_until_from", Some(writer));
                Condition::new(self.waiter("wait_until_from"), &[flag], cmp, value)?.wait_for(writer)
            }

            /// [`wait_until`](Self::wait_until) for any of `flags`. Returns the first such flag's index and value.
            #[track_caller]
            pub fn wait_until_any<T: Atom>(
                &self,
                flags: &[RemoteAtomic<'_, T>],
                cmp: Cmp,
                value: T,
            ) -> Result<(usize, T)> {
                let _call = self.access().call("wait_until_any", None);
                Condition::new(self.waiter("wait_until_any"), flags, cmp, value)?.wait_any()
            }

            /// [`wait_until`](Self::wait_until) for each of `flags` in turn.
            #[track_caller]
            pub fn wait_until_all<T: Atom>(
                &self,
                flags: &[RemoteAtomic<'_, T>],
                cmp: Cmp,
                value: T,
            ) -> Result<()> {
                let _call = self.access().call("wait_until_all", None);
                Condition::new(self.waiter("wait_until_all"), flags, cmp, value)?.wait_all()
            }

            /// Like [`wait_until`](Self::wait_until), but returns `None` instead of waiting.
            #[track_caller]
            pub fn test<T: Atom>(&self, flag: RemoteAtomic<'_, T>, cmp: Cmp, value: T) -> Result<Option<T>> {
                self.access().note_caller();
                let found = Condition::new(self.waiter("test"), &[flag], cmp, value)?.test_any()?;
                Ok(found.map(|(_, seen)| seen))
            }

            /// Like [`wait_until_any`](Self::wait_until_any), but returns `None` instead of waiting.
            #[track_caller]
            pub fn test_any<T: Atom>(
                &self,
                flags: &[RemoteAtomic<'_, T>],
                cmp: Cmp,
                value: T,
            ) -> Result<Option<(usize, T)>> {
                self.access().note_caller();
                Condition::new(self.waiter("test_any"), flags, cmp, value)?.test_any()
            }

            /// Whether all of `flags`, which must be on this rank, compare with `value` as `cmp` says.
            #[track_caller]
            pub fn test_all<T: Atom>(
                &self,
                flags: &[RemoteAtomic<'_, T>],
                cmp: Cmp,
                value: T,
            ) -> Result<bool> {
                self.access().note_caller();
                Condition::new(self.waiter("test_all"), flags, cmp, value)?.test_all()
            }

            /// Atomically reads a word on any rank.
            #[inline]
            #[track_caller]
            pub fn load<T: Atom>(&self, at: RemoteAtomic<'_, T>) -> Result<T> {
                self.access().update(("load", Action::Load, true), at, [T::zeroed(); 2])
            }

            /// Atomically writes a word on any rank. Like a put, it may land after the call returns.
            #[inline]
            #[track_caller]
            pub fn store<T: Atom>(&self, at: RemoteAtomic<'_, T>, value: T) -> Result<()> {
                self.access().update(("store", Action::Store, false), at, [value; 2]).map(drop)
            }

            /// Atomically writes a word, and returns its old value.
            #[inline]
            #[track_caller]
            pub fn swap<T: Atom>(&self, at: RemoteAtomic<'_, T>, value: T) -> Result<T> {
                self.access().update(("swap", Action::Swap, true), at, [value; 2])
            }

            /// Atomically writes `new` if the word is `expected`. Returns the old value, so the write
            /// took place if that is `expected`.
            #[inline]
            #[track_caller]
            pub fn compare_exchange<T: IntegerAtom>(
                &self,
                at: RemoteAtomic<'_, T>,
                expected: T,
                new: T,
            ) -> Result<T> {
                self.access().update(("compare_exchange", Action::CompareExchange, true), at, [new, expected])
            }

            updates! {
                fetch_add, atomic_add = Add: Atom, "adds `value` to a word, wrapping if it is an integer";
                fetch_and, atomic_and = And: IntegerAtom, "takes a word's bitwise and with `value`";
                fetch_or, atomic_or = Or: IntegerAtom, "takes a word's bitwise or with `value`";
                fetch_xor, atomic_xor = Xor: IntegerAtom, "takes a word's bitwise exclusive or with `value`";
                fetch_min, atomic_min = Min: IntegerAtom, "lowers a word to `value` if it is greater";
                fetch_max, atomic_max = Max: IntegerAtom, "raises a word to `value` if it is less";
            }

            /// Adds each of `values` to its word, from `at` on, as [`atomic_add`](Self::atomic_add) would.
            ///
            /// Each addition is atomic, and the whole is not. Between nodes they travel together.
            #[track_caller]
            pub fn atomic_add_slice<T: Atom>(&self, at: RemoteAtomic<'_, T>, values: &[T]) -> Result<()> {
                self.access().add_slice(at, values)
            }

            /// Runs `body` while holding `lock`. The next holder sees all that `body` put through
            /// this team or context.
            ///
            /// The lock is released also if `body` fails or panics. A wait for it that fails, by a
            /// timeout too, fails the lock's team.
            #[track_caller]
            pub fn with_lock<R>(&self, lock: &Lock, body: impl FnOnce() -> Result<R>) -> Result<R> {
                let _call = self.access().call("with_lock", None);
                lock.hold(self.access(), self.waiter("with_lock"), body)
            }
        }
    };
}

one_sided_calls!(Team);
one_sided_calls!(Context);
