//! Names the calls that wait on the GPU, for reports and errors.

use std::collections::HashMap;
use std::panic::Location;
use std::sync::{LazyLock, Mutex};

use comm_core::internal::agreement::{Site, SiteText};

use crate::tracker::lock;

/// A call of the program's that may wait for other ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Wait {
    pub(crate) operation: &'static str,
    pub(crate) site: Site,
    pub(crate) on: Awaited,
}

/// Who can end a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Awaited {
    /// The ranks that the kernel or a thread of the host names, or else any.
    Named,
    Rank(usize),
    /// The ranks that are not mapped here.
    Unmapped,
    /// Like `Named`, but the call begins with a collective of the host, which reports and times out by itself.
    Host,
}

/// The calls that have been numbered.
#[derive(Default)]
struct Table {
    entries: HashMap<Wait, (u32, SiteText)>,
    waits: Vec<Wait>,
}

static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);

impl Wait {
    /// A wait in the device header, which has the number 0.
    const IN_KERNEL: Self = Self { operation: "a kernel", site: Site::Unknown, on: Awaited::Named };

    /// The host waits for a stream that is not known to be waiting for any rank.
    pub(super) const UNKNOWN: Self = Self { operation: "work on the GPU", ..Self::IN_KERNEL };

    #[track_caller]
    pub(crate) fn here(operation: &'static str, on: Awaited) -> Self {
        Self { operation, site: Site::of(Some(Location::caller())), on }
    }

    /// What its kernels give as their `Team::call`, and its site as other ranks get it.
    pub(super) fn entry(self) -> (u32, SiteText) {
        let Table { entries, waits } = &mut *lock(&TABLE);
        *entries.entry(self).or_insert_with(|| {
            waits.push(self);
            (waits.len() as u32, SiteText::new(self.site))
        })
    }

    pub(crate) fn number(self) -> u32 {
        self.entry().0
    }

    pub(super) fn numbered(number: u32) -> Self {
        lock(&TABLE).waits.get((number as usize).wrapping_sub(1)).copied().unwrap_or(Self::IN_KERNEL)
    }
}
