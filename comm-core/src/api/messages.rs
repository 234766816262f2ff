//! The blocking calls for messages.

use bytemuck::Pod;
use bytemuck::allocation::try_zeroed_vec;
use scopeguard::{ScopeGuard, guard};

use crate::api::team::Team;
use crate::base::label::{Label, Lane, TransferId};
use crate::base::statistics::Operation;
use crate::p2p::Filter;
use crate::progress::Step;
use crate::{Error, Result};

/// Describes a message that was received or probed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank that sent it.
    pub source: usize,
    /// Its tag.
    pub tag: u32,
    /// Its length in elements.
    pub len: usize,
    /// What the sender gave to `untyped::set_contents`.
    #[doc(hidden)]
    pub contents: u16,
}

/// Makes a [`Status`], for a back end with messages of its own.
pub fn status(source: usize, tag: u32, len: usize) -> Status {
    Status { source, tag, len, contents: 0 }
}

/// The unit in which a message is counted. Only an empty message fits a buffer of zero-sized elements.
pub(crate) const fn element_size<T>() -> usize {
    if size_of::<T>() == 0 { 1 } else { size_of::<T>() }
}

impl Label {
    #[inline]
    pub(crate) fn status<T>(self) -> Status {
        Status {
            source: self.from,
            tag: self.tag,
            len: self.bytes / element_size::<T>(),
            contents: self.contents,
        }
    }
}

impl Team {
    /// Sends `data` to rank `to`. When this returns, `data` may be changed.
    ///
    /// It may wait until the message is received, so two ranks that send to each other should use
    /// [`send_recv`](Self::send_recv) or a [`scope`](Self::scope). Messages from one rank to another
    /// keep their order. A rank can send to itself, which never waits.
    #[inline]
    #[track_caller]
    pub fn send<T: Pod>(&self, data: &[T], to: usize, tag: u32) -> Result<()> {
        self.send_slice(bytemuck::must_cast_slice(data), to, tag)
    }

    /// Receives the first message from rank `from` with this `tag`, which may be shorter than `into`.
    ///
    /// `None` matches *any* rank or tag; it does not mean "no neighbour". A message that is longer
    /// than `into` is used up and gives [`Error::Truncated`].
    ///
    /// ```
    /// # use comm_core::internal::facade as unicomm;
    /// unicomm::threads(2, |team| {
    ///     if team.rank() == 0 {
    ///         team.send(&[1.5, 2.5], 1, 7)?;
    ///     } else {
    ///         let mut buffer = [0.0; 8];
    ///         let status = team.recv(&mut buffer, None, 7)?;
    ///         assert_eq!((status.source, &buffer[..status.len]), (0, &[1.5, 2.5][..]));
    ///     }
    ///     team.finalize()
    /// })?;
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    #[inline]
    #[track_caller]
    pub fn recv<T: Pod>(
        &self,
        into: &mut [T],
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Status> {
        let filter = self.filter("recv", from.into(), tag.into())?;
        let (into, element) = (bytemuck::must_cast_slice_mut(into), element_size::<T>());
        let at_once = match self.group().gate() {
            0 => self.state.endpoint().try_recv(self.caller(), into, filter),
            _ => None,
        };
        match at_once {
            Some(label) => label.check(into.len(), element).map(|()| label.status::<T>()),
            None => self.recv_slowly(into, element, filter).map(Label::status::<T>),
        }
    }

    /// Receives a message of any length into a new vector.
    #[track_caller]
    pub fn recv_vec<T: Pod>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<(Vec<T>, Status)> {
        let (from, tag) = (from.into(), tag.into());
        let label = self.probe_label("recv_vec", from, tag)?;
        let detail =
            || format!("no memory for the message of {} bytes from rank {}", label.bytes, label.from);
        let data = try_zeroed_vec(label.bytes.div_ceil(element_size::<T>()));
        let mut data = data.map_err(|()| Error::out_of_memory(detail()))?;
        self.recv(&mut data, from, tag).map(|status| (data, status))
    }

    /// Sends `data` to rank `to` and receives from rank `from` at the same time, both with `tag`.
    /// Ranks in a ring can all call this without waiting for each other forever.
    ///
    /// ```
    /// # use comm_core::internal::facade as unicomm;
    /// unicomm::threads(3, |team| {
    ///     let (me, mut from_left) = (team.rank(), [0]);
    ///     team.send_recv(&[me], (me + 1) % 3, &mut from_left, (me + 2) % 3, 0)?;
    ///     assert_eq!(from_left, [(me + 2) % 3]);
    ///     team.finalize()
    /// })?;
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    #[track_caller]
    pub fn send_recv<T: Pod>(
        &self,
        data: &[T],
        to: usize,
        into: &mut [T],
        from: impl Into<Option<usize>>,
        tag: u32,
    ) -> Result<Status> {
        let _call = self.caller().call("send_recv", Some(to));
        let filter = self.filter("send_recv", from.into(), Some(tag))?;
        self.group().check_rank("send_recv", "destination", to)?;
        self.caller().enter(Operation::Recv, 0)?;
        let (into, element) = (bytemuck::must_cast_slice_mut::<T, u8>(into), element_size::<T>());
        // SAFETY: the transfer is finished or cancelled while `into` is borrowed.
        let id = unsafe { self.state.endpoint().start_recv(self.group(), into, element, filter, None) };
        let pending = self.pending(id);
        self.send(data, to, tag)?;
        self.complete("send_recv", pending).map(Label::status::<T>)
    }

    /// Waits for a message and describes it, in elements of `T`, without receiving it.
    #[track_caller]
    pub fn probe<T: Pod>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Status> {
        probed::<T>(self.probe_label("probe", from.into(), tag.into())?)
    }

    /// Like [`probe`](Self::probe), but returns `None` if no such message has arrived.
    #[track_caller]
    pub fn try_probe<T: Pod>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Option<Status>> {
        self.caller().note_caller();
        let filter = self.filter("try_probe", from.into(), tag.into())?;
        self.group().check()?;
        let look = || self.state.endpoint().probe(self.group(), filter);
        self.waiter("try_probe").glance(look, || filter.awaited())?.map(probed::<T>).transpose()
    }

    #[inline]
    pub(crate) fn filter(
        &self,
        operation: &'static str,
        from: Option<usize>,
        tag: Option<u32>,
    ) -> Result<Filter> {
        from.map_or(Ok(()), |from| self.group().check_rank(operation, "source", from))?;
        Ok(Filter { from, tag, lane: Lane::User })
    }

    #[track_caller]
    pub(crate) fn probe_label(
        &self,
        operation: &'static str,
        from: Option<usize>,
        tag: Option<u32>,
    ) -> Result<Label> {
        let _call = self.caller().call(operation, from);
        let filter = self.filter(operation, from, tag)?;
        self.group().check()?;
        self.waiter(operation)
            .drive_until(|| self.state.endpoint().probe(self.group(), filter).into(), || filter.awaited())
    }

    #[inline]
    #[track_caller]
    fn send_slice(&self, data: &[u8], to: usize, tag: u32) -> Result<()> {
        self.group().check_rank("send", "destination", to)?;
        let at_once = self.group().gate() == 0 && self.state.endpoint().try_send(self.group(), data, to, tag);
        if at_once { Ok(()) } else { self.send_slowly(data, to, tag) }
    }

    #[inline(never)]
    #[track_caller]
    fn send_slowly(&self, data: &[u8], to: usize, tag: u32) -> Result<()> {
        let _call = self.caller().call("send", Some(to));
        self.caller().enter(Operation::Send, data.len())?;
        // SAFETY: the transfer is finished or cancelled while `data` is borrowed.
        let started =
            unsafe { self.state.endpoint().start_send(self.group(), data, to, (tag, Lane::User), None)? };
        started.map_or(Ok(()), |id| self.complete("send", self.pending(id)).map(drop))
    }

    #[inline(never)]
    #[track_caller]
    fn recv_slowly(&self, into: &mut [u8], element: usize, filter: Filter) -> Result<Label> {
        let _call = self.caller().call("recv", filter.from);
        self.caller().enter(Operation::Recv, 0)?;
        self.recv_into("recv", into, element, filter)
    }

    /// Sends `len` bytes to another rank as one message, holding only a piece of it at a time.
    ///
    /// `fill` is given an offset and a part of `buffer` to fill. If it fails, so does the receive, and
    /// the team stays usable.
    pub(crate) fn send_in_pieces(
        &self,
        len: usize,
        to: usize,
        tag: (u32, Lane),
        buffer: &mut [u8],
        fill: &mut dyn FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        assert!(to < self.size() && to != self.rank() && !buffer.is_empty());
        self.group().check()?;
        let id = self.state.endpoint().start_send_in_pieces(self.group(), len, to, tag);
        let (pending, mut filled) = (self.pending(id), Ok(()));
        let wanted = || {
            let endpoint = self.state.endpoint();
            if endpoint.is_done(id) { Some(None) } else { endpoint.wanted_piece(id).map(Some) }
        };
        while let Some(offset) =
            self.waiter("send").drive_until(|| wanted().into(), || self.state.endpoint().awaited(id))?
        {
            let piece_len = buffer.len().min(len - offset);
            filled = fill(offset, &mut buffer[..piece_len]);
            let piece = &buffer[..if filled.is_ok() { piece_len } else { 0 }];
            // SAFETY: `buffer` is next written when the transfer wants a piece, and outlives `pending`.
            unsafe { self.state.endpoint().supply(self.group(), id, piece) };
        }
        self.complete("send", pending).and(filled)
    }

    #[inline]
    pub(crate) fn recv_into(
        &self,
        operation: &'static str,
        into: &mut [u8],
        element: usize,
        filter: Filter,
    ) -> Result<Label> {
        // SAFETY: the transfer is finished or cancelled while `into` is borrowed.
        let id = unsafe { self.state.endpoint().start_recv(self.group(), into, element, filter, None) };
        self.complete(operation, self.pending(id))
    }

    /// Cancels a transfer unless it is seen to finish, so that no way out of a call leaves it pending.
    #[inline]
    fn pending(&self, id: TransferId) -> ScopeGuard<TransferId, impl FnOnce(TransferId)> {
        guard(id, |id| self.state.endpoint().cancel(self.group(), id))
    }

    fn complete(
        &self,
        name: &'static str,
        id: ScopeGuard<TransferId, impl FnOnce(TransferId)>,
    ) -> Result<Label> {
        self.await_transfer(name, *id)?;
        self.finish_transfer(ScopeGuard::into_inner(id))
    }

    pub(crate) fn await_transfer(&self, operation: &'static str, id: TransferId) -> Result<()> {
        if self.state.endpoint().is_done(id) {
            self.group().job.end_burst();
            return Ok(());
        }
        if !self.spans_nodes()
            && self.group().gate() == 0
            && self.state.endpoint().spin_for(self.caller(), id)
        {
            return Ok(());
        }
        let mut seen = 0;
        let look = || match self.state.endpoint() {
            endpoint if endpoint.is_done(id) => Step::Done(()),
            endpoint if std::mem::replace(&mut seen, endpoint.bytes_moved(id)) != seen => Step::Moved,
            _ => Step::Idle,
        };
        self.waiter(operation).drive_until(look, || self.state.endpoint().awaited(id))
    }

    /// Returns the label of a receive's message.
    pub(crate) fn finish_transfer(&self, id: TransferId) -> Result<Label> {
        let received = self.state.endpoint().finish(id)?;
        if let Some(label) = received.filter(|label| label.lane == Lane::User) {
            self.caller().count_from(Operation::Recv, label.bytes, Some(label.from));
        }
        Ok(received.unwrap_or_default())
    }
}

fn probed<T>(label: Label) -> Result<Status> {
    label.check(usize::MAX, element_size::<T>()).map(|()| label.status::<T>())
}
