//! Atomics with the size of the standard ones, whose values are in their shadows.

use std::rc::Rc;
use std::sync::atomic::Ordering;

use super::{weakening, with_execution};

macro_rules! updates {
    ($type:ty: $($name:ident),*) => {$(
        #[track_caller]
        pub fn $name(&self, value: $type, order: Ordering) -> $type {
            let order = weakening::apply(concat!(stringify!($type), " ", stringify!($name)), order);
            Self::narrow(self.shadow().$name(Self::widen(value), order))
        }
    )*};
}

macro_rules! atomics {
    ($($name:ident = $type:ident),*) => {$(
        #[derive(Debug)]
        #[repr(transparent)]
        pub struct $name(std::sync::atomic::$name);

        impl $name {
            fn shadow(&self) -> Rc<loom::sync::atomic::AtomicU64> {
                with_execution(|execution| execution.words.at(std::ptr::from_ref(self).addr()))
            }

            /// Into the shadow's top bits, where sums wrap as they should.
            fn widen(value: $type) -> u64 {
                (value as u64) << (64 - $type::BITS)
            }

            fn narrow(bits: u64) -> $type {
                (bits >> (64 - $type::BITS)) as $type
            }

            #[track_caller]
            pub fn load(&self, order: Ordering) -> $type {
                Self::narrow(self.shadow().load(weakening::apply(concat!(stringify!($type), " load"), order)))
            }

            #[track_caller]
            pub fn store(&self, value: $type, order: Ordering) {
                self.shadow().store(Self::widen(value), weakening::apply(concat!(stringify!($type), " store"), order));
            }

            updates!($type: swap, fetch_add, fetch_sub, fetch_and, fetch_or, fetch_xor);

            #[track_caller]
            pub fn compare_exchange(&self, old: $type, new: $type, order: Ordering, failure: Ordering) -> Result<$type, $type> {
                let order = weakening::apply(concat!(stringify!($type), " compare_exchange"), order);
                let failure = weakening::apply(concat!(stringify!($type), " failed compare_exchange"), failure);
                let outcome = self.shadow().compare_exchange(Self::widen(old), Self::widen(new), order, failure);
                outcome.map(Self::narrow).map_err(Self::narrow)
            }

            #[track_caller]
            pub fn compare_exchange_weak(&self, old: $type, new: $type, order: Ordering, failure: Ordering) -> Result<$type, $type> {
                self.compare_exchange(old, new, order, failure)
            }

            #[track_caller]
            pub fn fetch_update(
                &self,
                order: Ordering,
                failure: Ordering,
                change: impl FnMut($type) -> Option<$type>,
            ) -> Result<$type, $type> {
                let failure = weakening::apply(concat!(stringify!($type), " failed fetch_update"), failure);
                self.update(concat!(stringify!($type), " fetch_update"), order, failure, change)
            }

            #[track_caller]
            pub fn fetch_min(&self, value: $type, order: Ordering) -> $type {
                let name = concat!(stringify!($type), " fetch_min");
                self.update(name, order, Ordering::Relaxed, |old| Some(old.min(value))).unwrap()
            }

            #[track_caller]
            pub fn fetch_max(&self, value: $type, order: Ordering) -> $type {
                let name = concat!(stringify!($type), " fetch_max");
                self.update(name, order, Ordering::Relaxed, |old| Some(old.max(value))).unwrap()
            }

            #[track_caller]
            fn update(
                &self,
                name: &'static str,
                order: Ordering,
                failure: Ordering,
                mut change: impl FnMut($type) -> Option<$type>,
            ) -> Result<$type, $type> {
                let change = |bits| change(Self::narrow(bits)).map(Self::widen);
                let outcome = self.shadow().fetch_update(weakening::apply(name, order), failure, change);
                outcome.map(Self::narrow).map_err(Self::narrow)
            }
        }
    )*};
}

atomics!(
    AtomicU32 = u32,
    AtomicI32 = i32,
    AtomicU64 = u64,
    AtomicI64 = i64,
    AtomicUsize = usize,
    AtomicIsize = isize
);
