//! The calls that a scope can start.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use bytemuck::Pod;

use super::Scope;
use super::request::{Output, Pending, Request};
use crate::Result;
use crate::api::messages::{Status, element_size};
use crate::api::plan::Plan;
use crate::base::label::{Label, Lane};
use crate::base::reduce::{Op, Reduce};
use crate::base::statistics::Operation;
use crate::collective::Goal;
use crate::net::{LockedLink, Owner, Token};
use crate::rma::{Place, Remote, RemotePlace};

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
    const NOTHING: Self = Self { start: ptr::null_mut(), len: 0, make: |_, _, _| () };
}

impl<T> Output<&mut [T]> {
    /// `buffer` must come from a `&mut [T]` that lives as long as the output.
    fn whole(buffer: *mut [T]) -> Self {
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
    #[track_caller]
    pub fn send<T: Pod>(&'scope self, data: &'scope [T], to: usize, tag: u32) -> Result<Request<'scope, ()>> {
        let _call = self.team.caller().call("start send", Some(to));
        let (group, data) = (self.team.group(), bytemuck::must_cast_slice::<T, u8>(data));
        group.check_rank("send", "destination", to)?;
        self.team.caller().enter(Operation::Send, data.len())?;
        let mut endpoint = self.team.state.endpoint();
        let started = match endpoint.try_send(group, data, to, tag) {
            true => None,
            false => {
                let list = Some(self.list(&mut endpoint));
                // SAFETY: `data` is borrowed until the scope has finished or cancelled its transfers.
                unsafe { endpoint.start_send(group, data, to, (tag, Lane::User), list)? }
            }
        };
        Ok(self.request("send", started.map_or(Pending::Nothing, Pending::Transfer), Output::NOTHING))
    }

    /// Starts a [`recv`](crate::Team::recv). Receives that match the same messages get them in the
    /// order in which they were started.
    #[track_caller]
    pub fn recv<'a: 'scope, T: Pod>(
        &'scope self,
        into: &'a mut [T],
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Request<'scope, Received<'a, T>>> {
        let filter = self.team.filter("recv", from.into(), tag.into())?;
        let _call = self.team.caller().call("start recv", filter.from);
        self.team.caller().enter(Operation::Recv, 0)?;
        let (len, into) = (size_of_val(into), ptr::from_mut(into));
        let (mut endpoint, bytes) =
            (self.team.state.endpoint(), ptr::slice_from_raw_parts_mut(into.cast(), len));
        let list = Some(self.list(&mut endpoint));
        // SAFETY: `into` is borrowed until the scope has finished or cancelled its transfers.
        let id = unsafe { endpoint.start_recv(self.team.group(), bytes, element_size::<T>(), filter, list) };
        Ok(self.request("recv", Pending::Transfer(id), Output::message(into)))
    }

    /// Starts a [`put`](crate::Team::put). It is complete when `data` may be changed.
    #[track_caller]
    pub fn put<T: Pod>(
        &'scope self,
        to: Remote<'scope, T>,
        data: &'scope [T],
    ) -> Result<Request<'scope, ()>> {
        let _call = self.team.caller().call("start put", Some(to.place.rank));
        let Some(remote) = self.remote::<T>(to.place, ("put", Operation::Put), data.len())? else {
            return self.team.put(to, data).map(|()| self.request("put", Pending::Nothing, Output::NOTHING));
        };
        self.team.access().note_write(remote);
        // SAFETY: `data` fits, and is borrowed until the scope has finished or cancelled its transfers.
        let pending = self.reach(remote, |locked, owner| unsafe {
            remote.start_put(locked, bytemuck::must_cast_slice(data), owner)
        });
        Ok(self.request("put", pending, Output::NOTHING))
    }

    /// Starts a [`get`](crate::Team::get).
    #[track_caller]
    pub fn get<'a: 'scope, T: Pod>(
        &'scope self,
        from: Remote<'scope, T>,
        into: &'a mut [T],
    ) -> Result<Request<'scope, &'a mut [T]>> {
        let _call = self.team.caller().call("start get", Some(from.place.rank));
        let Some(remote) = self.remote::<T>(from.place, ("get", Operation::Get), into.len())? else {
            self.team.get(from, into)?;
            return Ok(self.request("get", Pending::Nothing, Output::whole(into)));
        };
        let (len, into) = (size_of_val(into), NonNull::from(into));
        let bytes = NonNull::slice_from_raw_parts(into.cast(), len);
        // SAFETY: as in `put`, and any bytes are a `T`.
        let pending = self.reach(remote, |locked, owner| unsafe { remote.start_get(locked, bytes, owner) });
        Ok(self.request("get", pending, Output::whole(into.as_ptr())))
    }

    /// Checks and counts an access to `len` elements, but only if they are on another node and in an array of this team.
    #[inline]
    fn remote<'a, T>(
        &self,
        place: Place<'a>,
        (name, operation): (&'static str, Operation),
        len: usize,
    ) -> Result<Option<RemotePlace<'a>>> {
        let (access, group) = (self.team.access(), &self.team.caller().group);
        if place.rank >= group.size()
            || !group.is_remote(place.rank)
            || !Arc::ptr_eq(group, &place.segment.group)
        {
            return Ok(None);
        }
        place.resolve::<T>(access, (name, Some(operation)), len, len * size_of::<T>())?;
        Ok(place.remote::<T>())
    }

    fn reach(
        &self,
        remote: RemotePlace<'_>,
        start: impl FnOnce(&mut LockedLink, Owner) -> Option<Token>,
    ) -> Pending {
        let mut endpoint = self.team.state.endpoint();
        let list = self.list(&mut endpoint);
        Pending::Transfer(endpoint.start_one_sided(remote.group, (remote.rank, list), start))
    }

    /// Starts a [`barrier`](crate::Team::barrier).
    ///
    /// Like all collectives of a team, blocking or not, it runs in the order in which they were called.
    #[track_caller]
    pub fn barrier(&'scope self) -> Result<Request<'scope, ()>> {
        let _call = self.team.caller().call("start barrier", None);
        self.start(self.team.plan_barrier()?, Output::NOTHING)
    }

    /// Starts a [`broadcast`](crate::Team::broadcast).
    #[track_caller]
    pub fn broadcast<'a: 'scope, T: Pod>(
        &'scope self,
        data: &'a mut [T],
        root: usize,
    ) -> Result<Request<'scope, &'a mut [T]>> {
        let _call = self.team.caller().call("start broadcast", Some(root));
        self.start_on(data, |data| self.team.plan_broadcast(data, root))
    }

    /// Starts a [`reduce`](crate::Team::reduce).
    #[track_caller]
    pub fn reduce<'a: 'scope, T: Reduce>(
        &'scope self,
        data: &'a mut [T],
        op: Op,
        root: usize,
    ) -> Result<Request<'scope, &'a mut [T]>> {
        let _call = self.team.caller().call("start reduce", Some(root));
        self.start_on(data, |data| self.team.plan_fold(Goal::Root(root), data, op))
    }

    /// Starts an [`all_reduce`](crate::Team::all_reduce).
    #[track_caller]
    pub fn all_reduce<'a: 'scope, T: Reduce>(
        &'scope self,
        data: &'a mut [T],
        op: Op,
    ) -> Result<Request<'scope, &'a mut [T]>> {
        let _call = self.team.caller().call("start all_reduce", None);
        self.start_on(data, |data| self.team.plan_fold(Goal::All, data, op))
    }

    /// Starts a [`reduce_scatter`](crate::Team::reduce_scatter).
    #[track_caller]
    pub fn reduce_scatter<'a: 'scope, T: Reduce>(
        &'scope self,
        all: &'scope [T],
        mine: &'a mut [T],
        op: Op,
    ) -> Result<Request<'scope, &'a mut [T]>> {
        let _call = self.team.caller().call("start reduce_scatter", None);
        self.start_on(mine, |mine| self.team.plan_reduce_scatter(all, mine, op))
    }

    /// Starts a [`scan`](crate::Team::scan).
    #[track_caller]
    pub fn scan<'a: 'scope, T: Reduce>(
        &'scope self,
        data: &'a mut [T],
        op: Op,
    ) -> Result<Request<'scope, &'a mut [T]>> {
        let _call = self.team.caller().call("start scan", None);
        self.start_on(data, |data| self.team.plan_fold(Goal::Scan, data, op))
    }

    /// Starts an [`exclusive_scan`](crate::Team::exclusive_scan).
    #[track_caller]
    pub fn exclusive_scan<'a: 'scope, T: Reduce>(
        &'scope self,
        data: &'a mut [T],
        op: Op,
    ) -> Result<Request<'scope, &'a mut [T]>> {
        let _call = self.team.caller().call("start exclusive_scan", None);
        self.start_on(data, |data| self.team.plan_fold(Goal::ExclusiveScan, data, op))
    }

    /// Starts a [`gather`](crate::Team::gather).
    #[track_caller]
    pub fn gather<'a: 'scope, T: Pod>(
        &'scope self,
        mine: &'scope [T],
        all: &'a mut [T],
        root: usize,
    ) -> Result<Request<'scope, &'a mut [T]>> {
        let _call = self.team.caller().call("start gather", Some(root));
        self.start_on(all, |all| self.team.plan_gather(mine, all, root))
    }

    /// Starts a [`scatter`](crate::Team::scatter).
    #[track_caller]
    pub fn scatter<'a: 'scope, T: Pod>(
        &'scope self,
        all: &'scope [T],
        mine: &'a mut [T],
        root: usize,
    ) -> Result<Request<'scope, &'a mut [T]>> {
        let _call = self.team.caller().call("start scatter", Some(root));
        self.start_on(mine, |mine| self.team.plan_scatter(all, mine, root))
    }

    /// Starts an [`all_gather`](crate::Team::all_gather).
    #[track_caller]
    pub fn all_gather<'a: 'scope, T: Pod>(
        &'scope self,
        mine: &'scope [T],
        all: &'a mut [T],
    ) -> Result<Request<'scope, &'a mut [T]>> {
        let _call = self.team.caller().call("start all_gather", None);
        self.start_on(all, |all| self.team.plan_all_gather(mine, all))
    }

    /// Starts an [`all_to_all`](crate::Team::all_to_all).
    #[track_caller]
    pub fn all_to_all<'a: 'scope, T: Pod>(
        &'scope self,
        outgoing: &'scope [T],
        incoming: &'a mut [T],
    ) -> Result<Request<'scope, &'a mut [T]>> {
        let _call = self.team.caller().call("start all_to_all", None);
        self.start_on(incoming, |incoming| self.team.plan_all_to_all(outgoing, incoming))
    }

    /// Starts a collective that hands `output` back.
    fn start_on<'a: 'scope, T: Pod>(
        &'scope self,
        output: &'a mut [T],
        plan: impl FnOnce(&'scope mut [T]) -> Result<Plan<'scope>>,
    ) -> Result<Request<'scope, &'a mut [T]>> {
        let output = ptr::from_mut(output);
        // SAFETY: it came from a reference, and is used again only when the collective is complete.
        self.start(plan(unsafe { &mut *output })?, Output::whole(output))
    }

    fn start<O>(&'scope self, plan: Plan<'scope>, output: Output<O>) -> Result<Request<'scope, O>> {
        let operation = plan.signature.name();
        // SAFETY: the buffers are borrowed until the scope has seen its last collective finish, or
        // has failed the team.
        let ticket = unsafe { plan.start(self.team)? };
        Ok(self.request(operation, Pending::Collective(ticket), output))
    }
}
