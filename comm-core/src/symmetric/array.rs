//! Typed handles to symmetric memory, and places in it.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::Atom;
use super::segment::{Place, Segment};

/// An array with a part on every rank of a team. Made by [`Team::alloc`](crate::Team::alloc).
///
/// Other ranks can write it at any time, so it lends no references. Use `put` and `get`, or
/// [`with_local`](crate::Team::with_local). Dropping it waits for nobody; the contents stay until
/// every rank has dropped its handle.
pub struct Symmetric<T> {
    pub(super) segment: Segment,
    element: PhantomData<fn(T) -> T>,
}

/// Like [`Symmetric`], for words that are accessed atomically. Made by
/// [`Team::alloc_atomic`](crate::Team::alloc_atomic).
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
    pub(super) place: Place<'a>,
    element: PhantomData<fn(T) -> T>,
}

macro_rules! handle {
    ($array:ident, $remote:ident, $bound:ident) => {
        impl<T: $bound> $array<T> {
            /// The segment's elements must be `T`s.
            pub(super) fn new(segment: Segment) -> Self {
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
                f.debug_struct(stringify!($remote))
                    .field("array", &segment.number)
                    .field("rank", rank)
                    .field("index", index)
                    .finish()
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
        self.segment.part(self.segment.group.seat).cast()
    }
}
