//! Names the calls that wait on the GPU, for reports and errors.

use std::collections::HashMap;
use std::panic::Location;
use std::sync::{LazyLock, Mutex};

use crate::tracker::lock;

/// A call of the program's that may wait for other ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Wait {
    pub(crate) operation: &'static str,
    pub(crate) line: Option<&'static Location<'static>>,
    pub(crate) on: Awaited,
}

/// Who can end a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Awaited {
    /// The ranks that the kernel names, or else any.
    Named,
    Rank(usize),
    /// The ranks that are not mapped here.
    Unmapped,
    /// Those that have not come to a collective of the host, which reports and times out by itself.
    HostCollective,
}

/// The calls that have been numbered.
#[derive(Default)]
struct Table {
    numbers: HashMap<Wait, u32>,
    waits: Vec<Wait>,
    labels: HashMap<Wait, &'static str>,
}

static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);

impl Wait {
    /// A wait in the device header, which has the number 0.
    const IN_KERNEL: Self = Self { operation: "a kernel", line: None, on: Awaited::Named };

    /// The host waits for a stream that is not known to be waiting for any rank.
    pub(super) const UNKNOWN: Self = Self { operation: "work on the GPU", ..Self::IN_KERNEL };

    #[track_caller]
    pub(crate) fn here(operation: &'static str, on: Awaited) -> Self {
        Self { operation, line: Some(Location::caller()), on }
    }

    /// What its kernels give as their `Team::call`.
    pub(super) fn number(self) -> u32 {
        let Table { numbers, waits, .. } = &mut *lock(&TABLE);
        *numbers.entry(self).or_insert_with(|| {
            waits.push(self);
            waits.len() as u32
        })
    }

    pub(super) fn numbered(number: u32) -> Self {
        lock(&TABLE).waits.get((number as usize).wrapping_sub(1)).copied().unwrap_or(Self::IN_KERNEL)
    }

    /// Its name and line. The text of each is kept for the life of the process.
    pub(crate) fn label(self) -> &'static str {
        let Some(line) = self.line else { return self.operation };
        let text = || &*format!("{} at {}:{}", self.operation, line.file(), line.line()).leak();
        lock(&TABLE).labels.entry(self).or_insert_with(text)
    }
}
