//! Notes the orderings that the protocols ask for, and withholds one, to see that a model then fails.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::panic::Location;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release};

/// Where an operation is, what it is, and the ordering, or half of one, that it asks for.
type Use = (&'static Location<'static>, &'static str, &'static str);

thread_local! {
    static USED: RefCell<BTreeSet<Use>> = const { RefCell::new(BTreeSet::new()) };
    static WITHHELD: RefCell<Option<String>> = const { RefCell::new(None) };
}

fn describe((place, operation, ordering): Use) -> String {
    format!("{ordering} in {operation} at {place}")
}

/// The ordering that the caller's `operation` gets.
#[track_caller]
pub(super) fn apply(operation: &'static str, order: Ordering) -> Ordering {
    let place = Location::caller();
    let is_granted = |ordering| {
        USED.with_borrow_mut(|used| used.insert((place, operation, ordering)));
        WITHHELD.with_borrow(|withheld| {
            withheld.as_ref().is_none_or(|it| *it != describe((place, operation, ordering)))
        })
    };
    match order {
        Relaxed => Relaxed,
        Release if is_granted("Release") => Release,
        Acquire if is_granted("Acquire") => Acquire,
        Release | Acquire => Relaxed,
        AcqRel if !is_granted("Release") => Acquire,
        AcqRel if !is_granted("Acquire") => Release,
        AcqRel => AcqRel,
        _ if is_granted("SeqCst") => order,
        _ => Relaxed,
    }
}

/// The orderings that this thread's models have asked for since the last call.
pub fn take_used() -> Vec<String> {
    USED.take().into_iter().map(describe).collect()
}

/// Withholds one of those from now on.
pub fn weaken(ordering: String) {
    WITHHELD.set(Some(ordering));
}
