//! Typed handles to symmetric memory, and places in it.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::segment::{Place, Segment};
use crate::base::atom::Atom;

/// An array with a part on every rank of a team. Made by [`Team::alloc`](crate::Team::alloc).
///
/// Other ranks can write it at any time, so it lends no references. Use `put` and `get`, or
/// [`with_local`](crate::Team::with_local). Dropping it waits for nobody; the contents stay until
/// every rank has dropped its handle.
///
/// ```
/// # use comm_core::internal::facade as unicomm;
/// unicomm::threads(2, |team| {
///     let (me, other) = (team.rank(), 1 - team.rank());
///     let (array, mut copy) = (team.alloc::<usize>(4)?, [0; 4]);
///     team.put(array.at(other, 2), &[me + 1; 2])?;
///     team.barrier()?;
///     team.get(array.at(me, 0), &mut copy)?;
///     assert_eq!(copy, [0, 0, other + 1, other + 1]);
///     team.finalize()
/// })?;
/// # Ok::<(), unicomm::Error>(())
/// ```
pub struct Symmetric<T> {
    pub(crate) segment: Segment,
    element: PhantomData<fn(T) -> T>,
}

/// Like [`Symmetric`], for words that are accessed atomically. Made by
/// [`Team::alloc_atomic`](crate::Team::alloc_atomic).
///
/// ```
/// # use comm_core::internal::facade as unicomm;
/// unicomm::threads(3, |team| {
///     let counter = team.alloc_atomic::<u64>(1)?;
///     let ticket = team.fetch_add(counter.at(0, 0), 1)?;
///     team.barrier()?;
///     assert!(ticket < 3 && team.load(counter.at(0, 0))? == 3);
///     team.finalize()
/// })?;
/// # Ok::<(), unicomm::Error>(())
/// ```
pub struct Atomics<T> {
    segment: Segment,
    element: PhantomData<fn(T) -> T>,
}

/// An element of a [`Symmetric`] array on some rank.
pub struct Remote<'a, T> {
    pub(crate) place: Place<'a>,
    element: PhantomData<fn(T) -> T>,
}

/// An element of [`Atomics`] on some rank.
pub struct RemoteAtomic<'a, T> {
    pub(crate) place: Place<'a>,
    element: PhantomData<fn(T) -> T>,
}

macro_rules! handle {
    ($array:ident, $remote:ident, $bound:ident) => {
        impl<T: $bound> $array<T> {
            /// The segment's elements must be `T`s.
            pub(crate) fn new(segment: Segment) -> Self {
                Self { segment, element: PhantomData }
            }

            /// Element `index` on `rank`, a rank of the team that allocated the array. Both are
            /// checked when the place is used.
            #[inline]
            pub fn at(&self, rank: usize, index: usize) -> $remote<'_, T> {
                $remote { place: Place { segment: &self.segment, rank, index }, element: PhantomData }
            }

            /// The number of elements on each rank.
            #[inline]
            pub fn len(&self) -> usize {
                self.segment.len
            }

            /// Whether there are none.
            #[inline]
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }
        }

        impl<T> fmt::Debug for $array<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let Segment { number, len, .. } = &self.segment;
                f.debug_struct(stringify!($array)).field("array", number).field("len", len).finish()
            }
        }

        impl<T> Clone for $remote<'_, T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T> Copy for $remote<'_, T> {}

        impl<T> fmt::Debug for $remote<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let Place { segment, rank, index } = &self.place;
                let mut fields = f.debug_struct(stringify!($remote));
                fields.field("array", &segment.number).field("rank", rank).field("index", index).finish()
            }
        }
    };
}

handle!(Symmetric, Remote, Pod);
handle!(Atomics, RemoteAtomic, Atom);

impl<T: Pod> Symmetric<T> {
    /// This rank's part, valid for as long as the handle lives. Other ranks can write it at any time:
    /// whoever follows the pointer must rule that out, with flags or barriers.
    #[inline]
    pub fn as_mut_ptr(&self) -> *mut T {
        self.segment.part(self.segment.group.local_rank).cast()
    }

    /// Like [`as_mut_ptr`](Self::as_mut_ptr), for the part of `rank`. `None` unless that rank is on this node.
    pub fn as_mut_ptr_on(&self, rank: usize) -> Option<*mut T> {
        let group = &self.segment.group;
        let is_here = rank < group.size() && !group.is_remote(rank);
        is_here.then(|| self.segment.part(group.local_rank_of(rank)).cast())
    }
}
