//! A collective whose arguments have been checked, the ways to run it, and the checks that several share.

use std::ptr;
use std::rc::Rc;

use crate::api::requests::{Key, Output};
use crate::collective::{Attachment, Call, Signature, Task};
use crate::{Error, Request, Result, Scope, Team};

/// A collective's input and output, which are the same or apart.
#[derive(Clone, Copy)]
pub(super) struct Buffers<T> {
    pub(super) input: *const [T],
    pub(super) output: *mut [T],
}

impl<T> Buffers<T> {
    #[inline(always)]
    pub(super) fn in_place(data: &mut [T]) -> Self {
        let output = ptr::from_mut(data);
        Self { input: output, output }
    }

    #[inline(always)]
    pub(super) fn reading(self, input: &[T]) -> Self {
        Self { input, ..self }
    }
}

/// A collective that has been checked and counted, and is ready to start.
pub(super) struct Plan<A = ()> {
    pub(super) signature: Signature,
    pub(super) task: Task,
    pub(super) attachment: Option<A>,
}

impl<A: Attachment> Plan<A> {
    /// # Safety
    /// The buffers that it was made for are still borrowed.
    #[inline(always)]
    pub(super) unsafe fn run(self, team: &Team) -> Result<()> {
        let Self { signature, mut task, attachment } = self;
        attachment.as_ref().inspect(|attachment| attachment.attach(&mut task));
        if let Some(attachment) = attachment.as_ref().filter(|attachment| attachment.must_begin()) {
            team.collectives().await_started(signature.name())?;
            attachment.begin();
        }
        // SAFETY: the caller's promise, and the task is over or has failed the team before its attachment goes.
        unsafe { team.collectives().run(signature.shape(team.caller().shape.get()), task) }?;
        attachment.as_ref().inspect(|attachment| attachment.finish());
        Ok(())
    }

    /// # Safety
    /// The buffers, and what a function in it borrows, last until the ticket is finished or the team has failed. That
    /// function is `Send`, and `Copy` since it may be dropped later.
    #[inline(always)]
    pub(super) unsafe fn start(self, team: &Team) -> Result<Key> {
        let Self { signature, mut task, attachment } = self;
        let attachment = attachment.map(|attachment| Rc::new(attachment) as Rc<dyn Attachment>);
        attachment.as_ref().inspect(|attachment| attachment.attach(&mut task));
        // SAFETY: the caller's promise, and an attachment is not used once the team has failed.
        unsafe {
            let attachment: Option<Rc<dyn Attachment + 'static>> = std::mem::transmute(attachment);
            let signature = signature.shape(team.caller().shape.get());
            team.collectives().start(signature, (task, attachment)).map(Key::Collective)
        }
    }
}

impl<'scope> Scope<'scope, '_> {
    /// # Safety
    /// As for [`Plan::start`].
    #[inline(always)]
    pub(super) unsafe fn start<O>(
        &'scope self,
        plan: Plan<impl Attachment>,
        output: Output<O>,
    ) -> Result<Request<'scope, O>> {
        let operation = plan.signature.name();
        // SAFETY: the caller's promise.
        Ok(self.request(operation, unsafe { plan.start(self.team)? }, output))
    }
}

impl Team {
    /// Refuses a collective unless its arguments are valid.
    #[inline(always)]
    pub(in crate::api) fn require(
        &self,
        is_valid: bool,
        call: Call,
        detail: impl FnOnce() -> String,
    ) -> Result<()> {
        #[cold]
        #[inline(never)]
        fn refuse(team: &Team, call: Call, detail: impl FnOnce() -> String) -> Error {
            team.collectives().refuse(call, detail())
        }
        if is_valid { Ok(()) } else { Err(refuse(self, call, detail)) }
    }

    #[inline]
    pub(in crate::api) fn check_root(&self, call: Call, root: usize) -> Result<()> {
        let detail =
            move || format!("the root is rank {root}, but the team's ranks are 0 to {}", self.size() - 1);
        self.require(root < self.size(), call, detail)
    }

    /// Checks that the buffer called `name` has a block of `block` elements for each rank.
    #[inline]
    pub(super) fn check_blocks(&self, call: Call, name: &str, len: usize, block: usize) -> Result<()> {
        self.require(block.checked_mul(self.size()) == Some(len), call, move || {
            let (size, needed) = (self.size(), self.size() as u128 * block as u128);
            format!("`{name}` has {len} elements, but {size} ranks with {block} each need {needed}")
        })
    }

    #[inline]
    pub(super) fn check_all_and_mine(
        &self,
        call: Call,
        counts: &[usize],
        all: usize,
        mine: usize,
    ) -> Result<()> {
        self.check_counts(call, ("counts", counts), ("all", all))?;
        self.check_own_count(call, ["counts", "`mine` has"], [counts[self.rank()], mine])
    }

    /// A rank that contradicts itself has made a bad call, which need not cost the team as a mismatch does.
    #[inline]
    pub(super) fn check_own_count(
        &self,
        call: Call,
        [name, other]: [&str; 2],
        [count, len]: [usize; 2],
    ) -> Result<()> {
        self.require(count == len, call, || {
            format!(
                "`{name}` gives this rank, {}, {count} elements, but {other} {len}; make them equal",
                self.rank()
            )
        })
    }

    #[inline]
    pub(super) fn check_counts(
        &self,
        call: Call,
        (name, counts): (&str, &[usize]),
        (buffer, len): (&str, usize),
    ) -> Result<()> {
        self.check_entries(call, name, counts.len())?;
        let total = counts.iter().map(|&count| count as u128).sum::<u128>();
        let detail = || format!("`{name}` adds up to {total}, but `{buffer}` has {len} elements");
        self.require(total == len as u128, call, detail)
    }

    #[inline]
    pub(in crate::api) fn check_entries(&self, call: Call, name: &str, len: usize) -> Result<()> {
        let detail =
            || format!("`{name}` has {len} entries, but needs one for each of {} ranks", self.size());
        self.require(len == self.size(), call, detail)
    }
}
