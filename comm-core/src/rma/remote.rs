//! One-sided calls on parts that lie on other nodes, and the flush that completes them.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;

use scopeguard::{ScopeGuard, guard};

use super::Access;
use super::segment::Place;
use crate::base::exit_state::ExitState;
use crate::base::update::{Action, Update};
use crate::group::Group;
use crate::net::{Frame, LockedLink, Network, Owner, Token, WindowId};
use crate::progress::{Awaited, Caller, Step, Waiter};
use crate::{Error, Result};

/// A place on another node, which has been checked.
#[derive(Clone, Copy)]
pub(crate) struct RemotePlace<'a> {
    pub(crate) group: &'a Arc<Group>,
    network: &'a Network,
    /// The place's rank in the array's team, and in the job.
    pub(crate) rank: usize,
    pub(crate) peer: usize,
    window: WindowId,
    /// In bytes, from the start of the window.
    offset: usize,
}

/// The teams whose arrays a context has written to since its last quiet, by their address and the rank written to.
pub(crate) type Unflushed = BTreeMap<(usize, usize), Arc<Group>>;

impl<'a> Place<'a> {
    /// The place as one on another node, if it is. It has been checked, and `T` is its element type.
    pub(crate) fn remote<T>(self) -> Option<RemotePlace<'a>> {
        let (group, rank) = (&self.segment.group, self.rank);
        let network = &group.span.as_ref().filter(|_| group.is_remote(rank))?.network;
        let (window, start) = self.segment.window();
        let offset = start + self.index * size_of::<T>();
        Some(RemotePlace { group, network, rank, peer: group.members[rank], window, offset })
    }
}

impl RemotePlace<'_> {
    pub(crate) fn skip(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }

    /// The window and the offset, as a frame has them.
    pub(super) fn address(self) -> (WindowId, u64) {
        (self.window, self.offset as u64)
    }

    /// Makes the frame of an atomic from its request, which is 0 unless it fetches.
    fn atomic(self, update: Update, [value, expected]: [u64; 2]) -> impl Fn(Token) -> Frame {
        let ((window, offset), update) = (self.address(), update.code());
        move |request| Frame::Atomic { request, window, offset, update, value, expected }
    }

    /// A put and an update of a flag on the same rank, in one frame.
    ///
    /// # Safety
    /// As for [`start_put`](Self::start_put).
    pub(crate) unsafe fn start_put_signal(
        self,
        locked: &mut LockedLink,
        data: &[u8],
        flag: RemotePlace<'_>,
        (action, value): (Action, u64),
    ) -> Option<Token> {
        let (update, window) = (Update::of::<u64>(action).code(), self.window);
        let (flag_window, flag_offset) = (flag.window, flag.offset as u64);
        let frame = |at, is_last| match (self.offset + at) as u64 {
            offset if is_last => Frame::PutSignal { update, window, offset, flag_window, flag_offset, value },
            offset => Frame::Put { window, offset },
        };
        // SAFETY: the caller's promise.
        unsafe { locked.write(self.peer, data.into(), Owner::Caller, frame) }
    }

    /// # Safety
    /// `data` fits at this place, and stays readable until the request is finished or withdrawn.
    pub(crate) unsafe fn start_put(
        self,
        locked: &mut LockedLink,
        data: &[u8],
        owner: Owner,
    ) -> Option<Token> {
        // SAFETY: the caller's promise.
        unsafe {
            let native = locked.put_natively(self.peer, (self.window, self.offset), data.into(), owner);
            native.or_else(|| locked.write(self.peer, data.into(), owner, |at, _| self.skip(at).put_frame()))
        }
    }

    /// # Safety
    /// `into` fits at this place, and stays writable and unused until the request is finished or withdrawn.
    pub(crate) unsafe fn start_get(
        self,
        locked: &mut LockedLink,
        into: NonNull<[u8]>,
        owner: Owner,
    ) -> Option<Token> {
        // SAFETY: the caller's promise.
        (!into.is_empty()).then(|| unsafe { locked.get(self.peer, (self.window, self.offset), into, owner) })
    }

    /// Starts a get that may outlive the array's borrow, or with an `update` a fetching atomic, whose answer has 8 bytes.
    ///
    /// # Safety
    /// As for [`start_get`](Self::start_get).
    pub(crate) unsafe fn start_fetch(
        self,
        locked: &mut LockedLink,
        into: NonNull<[u8]>,
        update: Option<(Update, [u64; 2])>,
        owner: Owner,
    ) -> Option<Token> {
        let (window, offset) = (self.window, self.offset as u64);
        let frame = |request| match update {
            Some((update, operands)) => self.atomic(update, operands)(request),
            None => Frame::Get { request, window, offset, len: into.len() as u64 },
        };
        // SAFETY: the caller's promise.
        (!into.is_empty()).then(|| unsafe { locked.ask_before_flush(self.peer, into, owner, frame) })
    }

    /// Asks to be told when the lock in this word serves `ticket`.
    pub(super) fn await_turn(self, shift: u32, ticket: u32) {
        let (window, offset, shift, ticket) = (self.window, self.offset as u64, shift.into(), ticket.into());
        self.network.lock().tell(self.peer, Frame::AwaitTurn { window, offset, shift, ticket });
    }

    fn put_frame(self) -> Frame {
        Frame::Put { window: self.window, offset: self.offset as u64 }
    }
}

impl Caller {
    /// Runs the request that `start` starts, if it starts one. Its memory is free again on return.
    fn run_request(
        &self,
        operation: &'static str,
        remote: RemotePlace<'_>,
        start: impl FnOnce(&mut LockedLink) -> Option<Token>,
    ) -> Result<()> {
        let Some(token) = start(&mut remote.network.lock()) else { return Ok(()) };
        // No way out of the call may leave its memory lent.
        let lent = guard(token, |token| remote.network.lock().withdraw(token));
        let mut seen = None;
        let look = || {
            remote.network.lock_to_look(&mut seen).and_then(|mut it| it.collect(token).then_some(())).into()
        };
        Waiter { group: remote.group, ..self.waiter(operation) }
            .drive_until(look, || Awaited::Ranks(vec![remote.rank]))?;
        ScopeGuard::into_inner(lent);
        Ok(())
    }

    pub(super) fn ask_remote(
        &self,
        operation: &'static str,
        at: RemotePlace<'_>,
        into: &mut [u8],
        request: impl FnOnce(Token) -> Frame,
    ) -> Result<()> {
        self.run_request(operation, at, |locked| {
            // SAFETY: `into` is borrowed for as long as the request runs, and no caller passes an empty one.
            Some(unsafe { locked.ask(at.peer, into.into(), Owner::Caller, request) })
        })
    }

    /// Waits until the rank of a place has counted to `count` in the first word of the place's window.
    pub(super) fn await_settled(
        &self,
        operation: &'static str,
        at: RemotePlace<'_>,
        count: u64,
    ) -> Result<()> {
        let load = RemotePlace { offset: 0, ..at }.atomic(Update::of::<u64>(Action::Load), [0; 2]);
        let look = || {
            let mut seen = [0; 8];
            match self.ask_remote(operation, at, &mut seen, &load) {
                Ok(()) if u64::from_ne_bytes(seen) < count => Step::Idle,
                outcome => Step::Done(outcome),
            }
        };
        Waiter { group: at.group, ..self.waiter(operation) }.until(look, || Awaited::Ranks(vec![at.rank]))?
    }
}

impl Access {
    /// Remembers that the next quiet must hear from the place's rank.
    pub(crate) fn note_write(&self, to: RemotePlace<'_>) {
        self.unflushed
            .borrow_mut()
            .entry((Arc::as_ptr(to.group).addr(), to.rank))
            .or_insert_with(|| to.group.clone());
    }

    pub(super) fn write_remote(
        &self,
        operation: &'static str,
        to: RemotePlace<'_>,
        data: &[u8],
        frame: impl Fn(usize, bool) -> Frame,
    ) -> Result<()> {
        self.note_write(to);
        // SAFETY: `data` is borrowed for as long as the request runs.
        self.run_request(operation, to, |locked| unsafe {
            locked.write(to.peer, data.into(), Owner::Caller, frame)
        })
    }

    /// `data` fits at the place, as in all that follow.
    pub(crate) fn put_remote(&self, operation: &'static str, to: RemotePlace<'_>, data: &[u8]) -> Result<()> {
        self.note_write(to);
        // SAFETY: `data` fits, and is borrowed for as long as the request runs.
        self.run_request(operation, to, |locked| unsafe { to.start_put(locked, data, Owner::Caller) })
    }

    pub(crate) fn get_remote(
        &self,
        operation: &'static str,
        from: RemotePlace<'_>,
        into: &mut [u8],
    ) -> Result<()> {
        // SAFETY: `into` fits, and is borrowed for as long as the request runs.
        self.run_request(operation, from, |locked| unsafe {
            from.start_get(locked, into.into(), Owner::Caller)
        })
    }

    pub(crate) fn put_signal_remote(
        &self,
        to: RemotePlace<'_>,
        data: &[u8],
        flag: RemotePlace<'_>,
        signal: (Action, u64),
    ) -> Result<()> {
        self.note_write(to);
        // SAFETY: `data` fits, and is borrowed for as long as the request runs.
        self.run_request("put_signal", to, |locked| unsafe {
            to.start_put_signal(locked, data, flag, signal)
        })
    }

    /// Has the word's node carry out an update. Returns the old value if it `fetches`, and otherwise 0.
    pub(crate) fn update_remote(
        &self,
        operation: &'static str,
        at: RemotePlace<'_>,
        update: Update,
        operands: [u64; 2],
        fetches: bool,
    ) -> Result<u64> {
        let (frame, mut old) = (at.atomic(update, operands), [0; 8]);
        match fetches {
            true => self.ask_remote(operation, at, &mut old, frame)?,
            false => self.write_remote(operation, at, &[], |_, _| frame(0))?,
        }
        Ok(u64::from_ne_bytes(old))
    }

    /// Has the words' node update each with its value in `data`.
    pub(crate) fn update_each_remote(
        &self,
        operation: &'static str,
        at: RemotePlace<'_>,
        update: Update,
        data: &[u8],
    ) -> Result<()> {
        let (update, window) = (update.code(), at.window);
        let frame = |skip, _| Frame::AtomicEach { update, window, offset: (at.offset + skip) as u64 };
        self.write_remote(operation, at, data, frame)
    }

    /// Makes this context's writes to other nodes land before its later ones.
    #[inline]
    pub(crate) fn fence_remote(&self) {
        // An OpenSHMEM context can be shared, so its earlier puts may have gone through another thread's.
        if self.group.span.is_some() || !self.unflushed.borrow().is_empty() {
            crate::net::fence();
        }
    }

    /// Waits until this context's writes to other nodes have landed.
    #[inline]
    pub(crate) fn flush(&self, operation: &'static str) -> Result<()> {
        #[cold]
        fn flush(access: &Access, operation: &'static str) -> Result<()> {
            let unflushed = access.unflushed.borrow().clone();
            let flushed =
                access.flush_ranks(operation, unflushed.iter().map(|(&(_, rank), group)| (&**group, rank)));
            // A failed team's error is given once. After any other, the writes to the teams that work are still to confirm.
            access.unflushed.borrow_mut().retain(|_, group| flushed.is_err() && group.check().is_ok());
            flushed
        }
        if self.unflushed.borrow().is_empty() { Ok(()) } else { flush(self, operation) }
    }

    #[inline]
    #[track_caller]
    pub(crate) fn flush_for_quiet(&self) -> Result<()> {
        #[cold]
        #[track_caller]
        fn flush(access: &Access) -> Result<()> {
            let _call = access.call("quiet", None);
            access.flush("quiet")
        }
        if self.unflushed.borrow().is_empty() { Ok(()) } else { flush(self) }
    }

    /// The flush of a barrier, which cannot be given up without leaving the ranks a barrier apart.
    #[inline]
    pub(crate) fn flush_for_barrier(&self) -> Result<()> {
        self.flush("barrier").inspect_err(|_| drop(self.group.abandon("barrier")))
    }

    /// [`flush_ranks`](Self::flush_ranks) for all of this context's team.
    #[inline]
    pub(crate) fn flush_team(&self, operation: &'static str) -> Result<()> {
        let group = &*self.group;
        let remote = (0..group.size()).filter(|&rank| group.is_remote(rank)).map(|rank| (group, rank));
        if group.span.is_some() { self.flush_ranks(operation, remote) } else { Ok(()) }
    }

    /// Waits until all that any context of this rank has written to these members of teams has landed.
    pub(crate) fn flush_ranks<'g>(
        &self,
        operation: &'static str,
        ranks: impl Iterator<Item = (&'g Group, usize)>,
    ) -> Result<()> {
        let ask = |(group, rank): (&'g Group, usize)| {
            let span = group.span.as_ref()?;
            Some((group, span, rank, span.network.lock().flush(group.members[rank])?))
        };
        for (group, span, rank, writes) in Vec::from_iter(ranks.filter_map(ask)) {
            // A rank that has left has no use for them, and may have left because they landed.
            let is_over = |locked: &LockedLink| {
                let departure = locked.departure_of(span.id, rank);
                locked.has_landed(group.members[rank], writes)
                    || departure.is_some_and(|departure| departure.exit_state == ExitState::Left)
            };
            let waiter = Waiter { group, ..self.waiter(operation) };
            match group.departure_at(group.local_rank).map(|why| why.is_failure_of(group.rank)) {
                None => {
                    let mut seen = None;
                    let look =
                        || span.network.lock_to_look(&mut seen).filter(|it| is_over(it)).map(drop).into();
                    waiter.drive_until(look, || Awaited::Ranks(vec![rank]))?;
                }
                // Only `quiet` vouches for a team that has failed. The calls of other teams go on without it.
                Some(true) if operation != "quiet" => {}
                Some(true) => return Err(group.failure()),
                // This rank has dropped the team, but the other may be using its array still.
                Some(false) => {
                    let look = || match span.network.lock() {
                        locked if is_over(&locked) => Step::Done(true),
                        locked => locked.exit_state_of(group.members[rank]).map(|_| false).into(),
                    };
                    if !waiter.despite_failure(look, || vec![rank])? {
                        let detail =
                            format!("{operation} cannot confirm the writes to rank {rank}, which is lost");
                        return Err(Error::peer_lost(rank, detail));
                    }
                }
            }
        }
        Ok(())
    }
}
