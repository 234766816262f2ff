//! Collectives, on teams and on active sets. Those that return a status give 1 for `SHMEM_TEAM_INVALID`.

use std::borrow::Cow;
use std::ffi::c_int;
use std::{ptr, slice};

use bytemuck::Pod;
use comm_core::internal::untyped::{self, Area};
use unicomm::{Complex, Op, Result, Team};

use crate::failure::Call;
use crate::globals;
use crate::rma::{Layout, copy_spaced};
use crate::teams::{self, Members, TeamHandle};
use crate::thread_state::{Place, ThreadState};

/// Whether all members give the same words. Collective.
pub(crate) fn all_have<const N: usize>(team: &Team, words: [u64; N]) -> Result<bool> {
    let mine = [words, words.map(|word| !word)];
    let mut largest = mine;
    team.all_reduce(largest.as_flattened_mut(), Op::Max).map(|()| largest == mine)
}

/// Threads may be in collectives of one active set at once if each has its own `pSync`. They share the set's
/// team here, so calls that reach it in a different order would be taken for each other.
#[inline(never)]
fn check_same_call(call: Call, thread: &ThreadState, team: &Team, sync_words: usize) {
    let name = thread.library.directory.read(|directory| directory.name_of(sync_words));
    if !call.check(all_have(team, name)) {
        call.fail("the PEs name different pSync arrays; threads must call the collectives of one active set in the same order on all PEs, or use a team each");
    }
}

#[inline(always)]
fn run(call: Call, members: Members, body: impl FnOnce(&ThreadState, &Team) -> Result<()>) -> c_int {
    let (thread, _call) = (ThreadState::get(call), call.enter());
    let checked_body = |team: &Team| {
        if let (Members::Set(_, sync_words), false) = (members, thread.is_common()) {
            check_same_call(call, thread, team, sync_words);
        }
        body(thread, team)
    };
    let outcome = teams::with_members(call, members, |state| state.with(checked_body));
    outcome.map(|outcome| call.check(outcome)).is_none().into()
}

#[inline(never)]
pub(crate) fn sync(call: Call, members: Members) -> c_int {
    run(call, members, |_, team| team.barrier())
}

#[inline(never)]
pub(crate) fn barrier(call: Call, members: Members) {
    run(call, members, |thread, team| {
        // A barrier completes the blocking writes that went through its own team.
        if !ptr::eq(thread.context(), untyped::context_of(team)) || !thread.library.non_blocking.is_empty() {
            thread.quiet(call);
        }
        team.barrier()
    });
}

/// The `len` bytes of `dest`, which the collective alone may touch.
unsafe fn output<'a>(call: Call, thread: &ThreadState, dest: *mut u8, len: usize) -> &'a mut [u8] {
    if len == 0 {
        return &mut [];
    }
    thread.place(call, "dest", dest, len);
    // SAFETY: just checked, and the caller's promise.
    unsafe { slice::from_raw_parts_mut(dest, len) }
}

/// The `len` bytes of `source`, or a copy if they overlap the `dest_len` bytes of `dest`.
unsafe fn input<'a>(
    call: Call,
    thread: &ThreadState,
    (source, len): (*const u8, usize),
    (dest, dest_len): (*const u8, usize),
) -> Cow<'a, [u8]> {
    if len == 0 {
        return Cow::Borrowed(&[]);
    } else if thread.find(source, len).is_none() && !globals::is_constant(source, len) {
        thread.not_symmetric(call, "source", source, len);
    }
    // SAFETY: just checked, and the caller's promise.
    let bytes = unsafe { slice::from_raw_parts(source, len) };
    let overlaps = source < dest.wrapping_add(dest_len) && dest < source.wrapping_add(len);
    if overlaps { Cow::Owned(bytes.into()) } else { Cow::Borrowed(bytes) }
}

#[inline(never)]
pub(crate) unsafe fn broadcast(
    call: Call,
    members: Members,
    dest: *mut u8,
    source: *const u8,
    len: usize,
    root: c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    run(call, members, |thread, team| unsafe {
        if root as usize >= team.size() {
            call.fail(format_args!(
                "PE_root {root} is out of range: the members are 0 to {}",
                team.size() - 1
            ));
        }
        if team.rank() != root as usize {
            return team.broadcast(output(call, thread, dest, len), root as usize);
        }
        match thread.find(source, len) {
            Some(_) => team.broadcast(slice::from_raw_parts_mut(source.cast_mut(), len), root as usize)?,
            None => team.broadcast(input(call, thread, (source, len), (dest, 0)).to_mut(), root as usize)?,
        }
        // On an active set the root's `dest` stays as it is.
        if matches!(members, Members::Team(_)) && len > 0 && dest.cast_const() != source {
            thread.place(call, "dest", dest, len);
            ptr::copy(source, dest, len);
        }
        Ok(())
    })
}

#[inline(never)]
pub(crate) unsafe fn fcollect(
    call: Call,
    members: Members,
    dest: *mut u8,
    source: *const u8,
    len: usize,
) -> c_int {
    // SAFETY: the caller's promise.
    run(call, members, |thread, team| unsafe {
        let total = len.saturating_mul(team.size());
        team.all_gather(&input(call, thread, (source, len), (dest, total)), output(call, thread, dest, total))
    })
}

#[inline(never)]
pub(crate) unsafe fn collect(
    call: Call,
    members: Members,
    dest: *mut u8,
    source: *const u8,
    len: usize,
) -> c_int {
    // SAFETY: the caller's promise.
    run(call, members, |thread, team| unsafe {
        let mut lens = vec![0; team.size()];
        team.all_gather(&[len], &mut lens)?;
        let total = lens.iter().fold(0usize, |total, &len| total.saturating_add(len));
        let mine = input(call, thread, (source, len), (dest, total));
        team.all_gather_varying(&mine, output(call, thread, dest, total), &lens)
    })
}

/// `count` elements of `element` bytes go to each member. The strides are those of `dest` and `source`.
#[inline(never)]
pub(crate) unsafe fn alltoall(
    call: Call,
    members: Members,
    dest: *mut u8,
    source: *const u8,
    strides: [isize; 2],
    count: usize,
    element: usize,
) -> c_int {
    // SAFETY: the caller's promise, and both spans are checked.
    run(call, members, |thread, team| unsafe {
        let count = count.saturating_mul(team.size());
        let layout = Layout::new(call, element, strides, 1, count);
        let (to, from) = (layout.to_dest(), layout.to_source());
        let mut outgoing = input(call, thread, (source, from.span()), (dest, to.span()));
        if from.remote != element {
            outgoing = outgoing.chunks(from.remote).flat_map(|chunk| &chunk[..element]).copied().collect();
        }
        if to.remote == element {
            return team.all_to_all(&outgoing, output(call, thread, dest, to.span()));
        }
        thread.place(call, "dest", dest, to.span());
        let mut incoming = vec![0u8; outgoing.len()];
        team.all_to_all(&outgoing, &mut incoming)?;
        copy_spaced((dest, to.remote), (incoming.as_ptr(), element), element, count);
        Ok(())
    })
}

/// Whether a PE's sum includes its own operand.
#[derive(Clone, Copy)]
pub(crate) enum Scan {
    Inclusive,
    Exclusive,
}

/// A type that the standard reduces.
pub(crate) trait Operand: Pod {
    fn reduce(team: &Team, data: &mut [Self], op: Op) -> Result<()>;

    fn scan(team: &Team, data: &mut [Self], scan: Scan) -> Result<()>;

    /// The same between two symmetric ranges, which are the same or apart, if the type has a quicker way.
    unsafe fn reduce_between(_: &Team, _: [Place<'_>; 2], _count: usize, _: Op) -> Option<Result<()>> {
        None
    }
}

macro_rules! built_in {
    ($($type:ty),*) => {$(
        impl Operand for $type {
            #[inline(never)]
            fn reduce(team: &Team, data: &mut [Self], op: Op) -> Result<()> {
                team.all_reduce(data, op)
            }

            fn scan(team: &Team, data: &mut [Self], scan: Scan) -> Result<()> {
                match scan {
                    Scan::Inclusive => team.scan(data, Op::Sum),
                    Scan::Exclusive => team.exclusive_scan(data, Op::Sum),
                }
            }

            #[inline]
            unsafe fn reduce_between(team: &Team, places: [Place<'_>; 2], count: usize, op: Op) -> Option<Result<()>> {
                let [from, to] = places.map(|place| (place.area, place.offset));
                // SAFETY: the caller's promise, and the world allocates all symmetric memory.
                unsafe { Area::all_reduce::<Self>(team, from, to, count, op) }
            }
        }
    )*};
}

built_in!(i8, i16, i32, i64, u8, u16, u32, u64, f32, f64, Complex<f32>, Complex<f64>);

#[inline(never)]
pub(crate) unsafe fn reduce<T: Operand>(
    call: Call,
    members: Members,
    dest: *mut T,
    source: *const T,
    count: usize,
    op: Op,
) -> c_int {
    // SAFETY: the caller's promise, and both ranges are checked.
    run(call, members, |thread, team| unsafe {
        if count == 0 {
            return T::reduce(team, &mut [], op);
        }
        if let Some(places) = check_operands(call, thread, dest, source, count)
            && let Some(outcome) = T::reduce_between(team, places, count, op)
        {
            return outcome;
        }
        T::reduce(team, in_place(dest, source, count), op)
    })
}

#[inline(never)]
pub(crate) unsafe fn scan<T: Operand>(
    call: Call,
    team: TeamHandle,
    dest: *mut T,
    source: *const T,
    count: usize,
    scan: Scan,
) -> c_int {
    run(call, Members::Team(team), |thread, team| {
        if count == 0 {
            return T::scan(team, &mut [], scan);
        }
        check_operands(call, thread, dest, source, count);
        // SAFETY: the caller's promise, and both ranges are checked.
        T::scan(team, unsafe { in_place(dest, source, count) }, scan)
    })
}

/// Requires two symmetric ranges that are the same or apart. Gives the places of `source` and `dest`, unless
/// `source` is a constant.
#[inline(always)]
fn check_operands<'a, T>(
    call: Call,
    thread: &'a ThreadState,
    dest: *mut T,
    source: *const T,
    count: usize,
) -> Option<[Place<'a>; 2]> {
    let (to, len) = (thread.words(call, "dest", dest, count), count * size_of::<T>());
    match thread.find(source.cast(), len) {
        Some(_) if (1..len).contains(&dest.addr().abs_diff(source.addr())) => {
            call.fail("source and dest overlap, and are not the same")
        }
        Some(from) => Some([from, to]),
        None if globals::is_constant(source.cast(), len) => None,
        None => thread.not_symmetric(call, "source", source.cast(), len),
    }
}

/// `dest`, holding the operands. Both ranges have been checked.
#[inline(always)]
unsafe fn in_place<'a, T>(dest: *mut T, source: *const T, count: usize) -> &'a mut [T] {
    // SAFETY: the caller's promise.
    unsafe {
        if dest.cast_const() != source {
            ptr::copy_nonoverlapping(source.cast::<u8>(), dest.cast(), count * size_of::<T>());
        }
        slice::from_raw_parts_mut(dest, count)
    }
}
