//! The messages and one-sided calls that can be started, in a scope or with owned buffers.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use bytemuck::{Pod, bytes_of_mut, must_cast_slice, must_cast_slice_mut};

use super::request::{Output, Request};
use super::{Key, List, Pending, Scope};
use crate::api::messages::{Status, element_size};
use crate::api::team::Team;
use crate::base::atom::{Atom, IntegerAtom};
use crate::base::label::{Label, Lane};
use crate::base::statistics::Operation;
use crate::base::update::{Action, Update, narrow, widen};
use crate::net::{LockedLink, Owner, Token};
use crate::p2p::{Allocate, Filter};
use crate::rma::{Place, Remote, RemoteAtomic, RemotePlace, Segment};
use crate::{Error, Result};

/// A message that a non-blocking receive has taken.
#[derive(Debug)]
#[non_exhaustive]
pub struct Received<'a, T> {
    /// The part of the buffer that the message filled.
    pub data: &'a mut [T],
    /// The rank that sent it.
    pub source: usize,
    /// Its tag.
    pub tag: u32,
}

/// The message that `status` describes, at the start of `buffer`.
pub fn received<T>(buffer: &mut [T], status: Status) -> Received<'_, T> {
    Received { data: &mut buffer[..status.len], source: status.source, tag: status.tag }
}

impl Output<()> {
    pub(in crate::api) const NOTHING: Self = Self { start: ptr::null_mut(), len: 0, make: |_, _, _| () };
}

impl<T> Output<&mut [T]> {
    /// `buffer` must come from a `&mut [T]` that lives as long as the output.
    pub(in crate::api) fn whole(buffer: *mut [T]) -> Self {
        // SAFETY: the buffer is borrowed for that long, and the call that used it is complete.
        let make = |start: *mut (), len, _| unsafe { std::slice::from_raw_parts_mut(start.cast(), len) };
        Self { start: buffer.cast(), len: buffer.len(), make }
    }
}

impl<T> Output<Received<'_, T>> {
    /// `buffer` must come from a `&mut [T]` that lives as long as the output.
    fn message(buffer: *mut [T]) -> Self {
        let make = |start: *mut (), _, label: Label| {
            let status = label.status::<T>();
            // SAFETY: as in `whole`, and a message that does not fit is an error before this.
            received(unsafe { std::slice::from_raw_parts_mut(start.cast(), status.len) }, status)
        };
        Self { start: buffer.cast(), len: buffer.len(), make }
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Starts a [`send`](crate::Team::send).
    #[inline]
    #[track_caller]
    pub fn send<T: Pod>(&'scope self, data: &'scope [T], to: usize, tag: u32) -> Result<Request<'scope, ()>> {
        let _call = self.team.caller().call("start send", Some(to));
        let key = match self.team.send_at_once(data, to, tag)? {
            true => Key::Nothing,
            // SAFETY: `data` is borrowed until the scope has finished or cancelled its transfers.
            false => unsafe { self.team.begin_send(data, (to, tag), &self.list)? },
        };
        Ok(self.request("send", key, Output::NOTHING))
    }

    /// Starts a [`recv`](crate::Team::recv). Receives that match the same messages get them in the
    /// order in which they were started.
    #[inline]
    #[track_caller]
    pub fn recv<'a: 'scope, T: Pod>(
        &'scope self,
        into: &'a mut [T],
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Request<'scope, Received<'a, T>>> {
        let filter = self.team.filter("recv", from.into(), tag.into())?;
        let _call = self.team.caller().call("start recv", filter.from);
        let into = ptr::from_mut(into);
        // SAFETY: `into` is borrowed until the scope has finished or cancelled its transfers.
        let key = unsafe { self.team.begin_recv((into, None), filter, &self.list)? };
        Ok(self.request("recv", key, Output::message(into)))
    }

    /// Starts a [`put`](crate::Team::put). It is complete when `data` may be changed.
    #[inline(always)]
    #[track_caller]
    pub fn put<T: Pod>(
        &'scope self,
        to: Remote<'scope, T>,
        data: &'scope [T],
    ) -> Result<Request<'scope, ()>> {
        let Place { segment, rank, index } = to.place;
        let key = match self.team.access().try_put(to.place, data) {
            true => Key::Nothing,
            false => self.put_slowly(segment, rank, index, data)?,
        };
        Ok(self.request("put", key, Output::NOTHING))
    }

    #[cold]
    #[track_caller]
    fn put_slowly<T: Pod>(
        &self,
        segment: &Segment,
        rank: usize,
        index: usize,
        data: &'scope [T],
    ) -> Result<Key> {
        let (_call, place) =
            (self.team.caller().call("start put", Some(rank)), Place { segment, rank, index });
        let Some(remote) = self.team.remote::<T>(place, ("put", Operation::Put), data.len())? else {
            return self.team.access().put_slowly(segment, rank, index, data).map(|()| Key::Nothing);
        };
        self.team.access().note_write(remote);
        // SAFETY: `data` fits, and is borrowed until the scope has finished or cancelled its transfers.
        Ok(self.team.reach(remote, &self.list, |locked, owner| unsafe {
            remote.start_put(locked, must_cast_slice(data), owner)
        }))
    }

    /// Starts a [`get`](crate::Team::get).
    #[inline(always)]
    #[track_caller]
    pub fn get<'a: 'scope, T: Pod>(
        &'scope self,
        from: Remote<'scope, T>,
        into: &'a mut [T],
    ) -> Result<Request<'scope, &'a mut [T]>> {
        let (Place { segment, rank, index }, into) = (from.place, ptr::from_mut(into));
        // SAFETY: `into` is borrowed until the scope has finished or cancelled its transfers.
        let key = unsafe {
            match self.team.access().try_get(from.place, &mut *into) {
                true => Key::Nothing,
                false => self.get_slowly(segment, rank, index, &mut *into)?,
            }
        };
        Ok(self.request("get", key, Output::whole(into)))
    }

    #[cold]
    #[track_caller]
    fn get_slowly<T: Pod>(
        &self,
        segment: &Segment,
        rank: usize,
        index: usize,
        into: &'scope mut [T],
    ) -> Result<Key> {
        let (_call, place) =
            (self.team.caller().call("start get", Some(rank)), Place { segment, rank, index });
        let Some(remote) = self.team.remote::<T>(place, ("get", Operation::Get), into.len())? else {
            return self.team.access().get_slowly(segment, rank, index, into).map(|()| Key::Nothing);
        };
        let bytes = NonNull::from(bytemuck::must_cast_slice_mut(into));
        // SAFETY: as in `put_slowly`, and any bytes are a `T`.
        Ok(self
            .team
            .reach(remote, &self.list, |locked, owner| unsafe { remote.start_get(locked, bytes, owner) }))
    }
}

macro_rules! fetching {
    ($($name:ident, $blocking:ident = $action:ident: $bound:ident;)*) => {$(
        #[doc = concat!("Starts a [`", stringify!($blocking), "`](Self::", stringify!($blocking), ").")]
        #[track_caller]
        pub fn $name<T: $bound>(&self, at: RemoteAtomic<'_, T>, value: T) -> Result<Pending<T>> {
            self.start_update((stringify!($name), stringify!($blocking)), Action::$action, at, [value; 2])
        }
    )*};
}

impl Team {
    /// Starts a [`send`](Self::send) of a buffer such as a `Vec<T>` or an `Arc<[T]>`, and gives that back.
    #[track_caller]
    pub fn start_send<T: Pod, B>(&self, data: B, to: usize, tag: u32) -> Result<Pending<B>>
    where
        B: AsRef<[T]> + Send + 'static,
    {
        let _call = self.caller().call("start_send", Some(to));
        if self.send_at_once(data.as_ref(), to, tag)? {
            return Ok(Pending::ready(data));
        }
        // SAFETY: the request keeps the buffer until the transfer is finished or the team has ended.
        let start = |data: &mut B| unsafe { self.begin_send(B::as_ref(data), (to, tag), &self.owned.list) };
        self.start_owned("send", data, |data, _| data, start)
    }

    /// Starts a [`recv_vec`](Self::recv_vec): a receive of any length into a new vector.
    ///
    /// Receives that match the same messages get them in the order in which they were started.
    #[track_caller]
    pub fn start_recv<T: Pod + Send>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Pending<(Vec<T>, Status)>> {
        /// # Safety
        /// `data` points to a `Vec<T>` that nothing else uses.
        unsafe fn allocate<T>(data: *mut u8, bytes: usize) -> *mut [u8] {
            // SAFETY: the caller's promise.
            let data = unsafe { &mut *data.cast::<Vec<T>>() };
            let _ = data.try_reserve_exact(bytes.div_ceil(element_size::<T>()));
            ptr::slice_from_raw_parts_mut(data.as_mut_ptr().cast(), data.capacity() * size_of::<T>())
        }
        let filter = self.filter("recv", from.into(), tag.into())?;
        let _call = self.caller().call("start_recv", filter.from);
        let output = |mut data: Vec<T>, label: Label| {
            // SAFETY: the message has filled so many elements, and any bytes are a `T`.
            unsafe { data.set_len(label.status::<T>().len) };
            (data, label.status::<T>())
        };
        let pending = self.start_owned("recv", Vec::new(), output, |data| {
            let into = ptr::slice_from_raw_parts_mut(ptr::from_mut(data).cast::<T>(), 0);
            // SAFETY: as in `start_send`.
            unsafe { self.begin_recv((into, Some(allocate::<T>)), filter, &self.owned.list) }
        })?;
        Ok(pending.explaining(|error| match error {
            Error::Truncated { from, message_bytes, .. } if size_of::<T>() > 0 => Error::out_of_memory(
                format!("no memory for the message of {message_bytes} bytes from rank {from}"),
            ),
            error => error,
        }))
    }

    /// Starts a [`recv`](Self::recv) into a buffer, and gives that back at its full length.
    #[track_caller]
    pub fn start_recv_into<T: Pod, B>(
        &self,
        into: B,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Pending<(B, Status)>>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        let filter = self.filter("recv", from.into(), tag.into())?;
        let _call = self.caller().call("start_recv_into", filter.from);
        // SAFETY: as in `start_send`.
        let start =
            |into: &mut B| unsafe { self.begin_recv((into.as_mut(), None), filter, &self.owned.list) };
        self.start_owned("recv", into, |into, label| (into, label.status::<T>()), start)
    }

    /// Starts a [`get`](Self::get) into a buffer, and gives that back.
    ///
    /// The request does not borrow the array. The team's next [`quiet`](Self::quiet) or barrier waits until it has been read.
    #[inline]
    #[track_caller]
    pub fn start_get<T: Pod, B>(&self, from: Remote<'_, T>, mut into: B) -> Result<Pending<B>>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        let _call = self.caller().call("start_get", Some(from.place.rank));
        if !self.is_on_another_node(from.place) {
            return self.get(from, into.as_mut()).map(|()| Pending::ready(into));
        }
        let start = |into: &mut B| {
            let into = into.as_mut();
            match self.remote::<T>(from.place, ("get", Operation::Get), into.len())? {
                // SAFETY: it fits, and otherwise as in `start_send`.
                Some(remote) => Ok(unsafe { self.begin_fetch(remote, must_cast_slice_mut(into), None) }),
                None => self.get(from, into).map(|()| Key::Nothing),
            }
        };
        self.start_owned("get", into, |into, _| into, start)
    }

    /// Starts a [`load`](Self::load).
    #[track_caller]
    pub fn start_load<T: Atom>(&self, at: RemoteAtomic<'_, T>) -> Result<Pending<T>> {
        self.start_update(("start_load", "load"), Action::Load, at, [T::zeroed(); 2])
    }

    /// Starts a [`compare_exchange`](Self::compare_exchange).
    #[track_caller]
    pub fn start_compare_exchange<T: IntegerAtom>(
        &self,
        at: RemoteAtomic<'_, T>,
        expected: T,
        new: T,
    ) -> Result<Pending<T>> {
        let names = ("start_compare_exchange", "compare_exchange");
        self.start_update(names, Action::CompareExchange, at, [new, expected])
    }

    fetching! {
        start_swap, swap = Swap: Atom;
        start_fetch_add, fetch_add = Add: Atom;
        start_fetch_and, fetch_and = And: IntegerAtom;
        start_fetch_or, fetch_or = Or: IntegerAtom;
        start_fetch_xor, fetch_xor = Xor: IntegerAtom;
        start_fetch_min, fetch_min = Min: IntegerAtom;
        start_fetch_max, fetch_max = Max: IntegerAtom;
    }

    #[inline]
    #[track_caller]
    fn start_update<T: Atom>(
        &self,
        (call, name): (&'static str, &'static str),
        action: Action,
        at: RemoteAtomic<'_, T>,
        operands: [T; 2],
    ) -> Result<Pending<T>> {
        let _call = self.caller().call(call, Some(at.place.rank));
        let Some(remote) = self.remote::<T>(at.place, (name, Operation::Atomic), 1)? else {
            return self.access().update((name, action, true), at, operands).map(Pending::ready);
        };
        let update = Some((Update::of::<T>(action), operands.map(widen)));
        // SAFETY: as in `start_send`.
        let start = |old: &mut u64| Ok(unsafe { self.begin_fetch(remote, bytes_of_mut(old), update) });
        self.start_owned(name, 0, |old, _| narrow(old), start)
    }

    /// Checks and counts a send, and makes it if that needs no transfer.
    #[inline]
    fn send_at_once<T: Pod>(&self, data: &[T], to: usize, tag: u32) -> Result<bool> {
        self.group().check_rank("send", "destination", to)?;
        self.caller().enter(Operation::Send, size_of_val(data))?;
        Ok(self.state.endpoint().try_send(self.group(), must_cast_slice(data), to, tag))
    }

    /// # Safety
    /// `data` stays valid and unchanged until the transfer is finished or cancelled, or the team has ended.
    #[inline]
    unsafe fn begin_send<T: Pod>(&self, data: &[T], (to, tag): (usize, u32), list: &List) -> Result<Key> {
        let (mut endpoint, data) = (self.state.endpoint(), must_cast_slice(data));
        let list = Some(list.open(&mut endpoint));
        // SAFETY: the caller's promise.
        Ok(unsafe { endpoint.start_send(self.group(), data, to, (tag, Lane::User), list)? }
            .map_or(Key::Nothing, Key::Transfer))
    }

    /// # Safety
    /// As for `Endpoint::start_recv_with`, or until the team has ended.
    #[inline]
    unsafe fn begin_recv<T: Pod>(
        &self,
        (into, allocate): (*mut [T], Option<Allocate>),
        filter: Filter,
        list: &List,
    ) -> Result<Key> {
        self.caller().enter(Operation::Recv, 0)?;
        let (mut endpoint, bytes) = (self.state.endpoint(), into.len() * size_of::<T>());
        let (list, into) =
            (Some(list.open(&mut endpoint)), (ptr::slice_from_raw_parts_mut(into.cast(), bytes), allocate));
        // SAFETY: the caller's promise.
        Ok(Key::Transfer(unsafe {
            endpoint.start_recv_with(self.group(), into, element_size::<T>(), filter, list)
        }))
    }

    /// # Safety
    /// As for [`RemotePlace::start_fetch`].
    unsafe fn begin_fetch(
        &self,
        from: RemotePlace<'_>,
        into: &mut [u8],
        update: Option<(Update, [u64; 2])>,
    ) -> Key {
        self.access().note_write(from);
        // SAFETY: the caller's promise.
        self.reach(from, &self.owned.list, |locked, owner| unsafe {
            from.start_fetch(locked, into.into(), update, owner)
        })
    }

    /// It must also be in an array of this team, since only those can be transfers of its endpoint.
    #[inline]
    fn is_on_another_node(&self, place: Place<'_>) -> bool {
        let group = &self.caller().group;
        place.rank < group.size() && group.is_remote(place.rank) && Arc::ptr_eq(group, &place.segment.group)
    }

    /// Checks and counts an access to `len` elements, but only if they are on another node.
    #[inline]
    fn remote<'a, T>(
        &self,
        place: Place<'a>,
        (name, operation): (&'static str, Operation),
        len: usize,
    ) -> Result<Option<RemotePlace<'a>>> {
        if !self.is_on_another_node(place) {
            return Ok(None);
        }
        place.resolve::<T>(self.access(), (name, Some(operation)), len, len * size_of::<T>())?;
        Ok(place.remote::<T>())
    }

    fn reach(
        &self,
        remote: RemotePlace<'_>,
        list: &List,
        start: impl FnOnce(&mut LockedLink, Owner) -> Option<Token>,
    ) -> Key {
        let mut endpoint = self.state.endpoint();
        let list = list.open(&mut endpoint);
        Key::Transfer(endpoint.start_one_sided(remote.group, (remote.rank, list), start))
    }
}
