//! What a thread needs for one-sided calls.

use std::cell::{OnceCell, RefCell};
use std::ops::Deref;

use super::remote::Unflushed;
use crate::base::copy::{Copier, Writer};
use crate::progress::Caller;

const MOST_WRITERS: usize = 256;

/// The inside of a `Context`.
pub(crate) struct Access {
    caller: Caller,
    pub(crate) copier: Copier,
    pub(super) unflushed: RefCell<Unflushed>,
    /// For long puts, one for each rank of the job up to a limit; beyond it, ranks share them.
    writers: OnceCell<Box<[Writer]>>,
}

impl Access {
    pub(crate) fn new(caller: Caller) -> Self {
        Self {
            copier: caller.group.job.copier,
            caller,
            unflushed: RefCell::default(),
            writers: OnceCell::new(),
        }
    }

    pub(super) fn writer_for(&self, rank_in_job: usize) -> &Writer {
        let writers =
            self.writers.get_or_init(|| (0..MOST_WRITERS).map(|_| self.group.job.writer()).collect());
        &writers[rank_in_job % MOST_WRITERS]
    }
}

impl Deref for Access {
    type Target = Caller;

    #[inline(always)]
    fn deref(&self) -> &Caller {
        &self.caller
    }
}
