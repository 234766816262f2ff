//! Puts, gets and fetching atomics that have no handle, and keep their memory until they are completed together.
//!
//! On a node each is the blocking call. Between nodes it is a request of the link's, which is listed here.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::Result;
use crate::api::context::Context;
use crate::base::atom::{Atom, Signal};
use crate::base::statistics::Operation;
use crate::base::system::lock;
use crate::base::update::{Action, Update, widen};
use crate::net::{LockedLink, Owner, Token};
use crate::progress::{Awaited, Step};
use crate::rma::{Place, Remote, RemoteAtomic, RemotePlace};

/// A call that finds this many listed first waits for the older half, so that the link still has the rest to do.
const MOST_LISTED: usize = 4096;

/// A rank's calls that have been started and not completed. Any thread may complete them.
///
/// # Safety
/// All its contexts and arrays are of one team. The private memory of a call stays valid, and is not otherwise
/// used, until [`complete`](Self::complete) has covered the call. After an error it stays so for good.
#[derive(Debug, Default)]
pub struct NonBlocking {
    /// The oldest first. A thread that needs the link's lock too takes that first.
    listed: Mutex<VecDeque<Listed>>,
    has_any: AtomicBool,
    /// How many have ever been listed. It changes under the list's lock.
    count: AtomicU64,
}

#[derive(Debug)]
struct Listed {
    number: u64,
    token: Token,
    rank: usize,
    fetch: Option<Fetch>,
}

/// The box that an atomic's answer arrives in, and the place for as many of its bytes as the word has.
type Fetch = (NonNull<[u8; 8]>, NonNull<[u8]>);

// SAFETY: the memory is lent to whichever thread completes the call.
unsafe impl Send for Listed {}

impl NonBlocking {
    /// Starts a [`Context::put`].
    ///
    /// # Safety
    /// That of the type, here and below. The rank is in the team.
    #[inline(always)]
    pub unsafe fn put(&self, context: &Context, to: Remote<'_, u8>, data: &[u8]) -> Result<()> {
        if !context.access.group.is_remote(to.place.rank) {
            return context.put(to, data);
        }
        self.start::<u8>(context, ("put", Operation::Put), to.place, data.len(), None, move |to, locked| {
            context.access.note_write(to);
            // SAFETY: the caller's promise, and the data fits.
            unsafe { to.start_put(locked, data, Owner::Caller) }
        })
    }

    /// Starts a [`Context::put_signal`], whose flag is on the same rank as its data.
    ///
    /// # Safety
    /// As for [`put`](Self::put).
    #[inline(always)]
    pub unsafe fn put_signal(
        &self,
        context: &Context,
        (to, data): (Remote<'_, u8>, &[u8]),
        flag: RemoteAtomic<'_, u64>,
        signal: Signal,
    ) -> Result<()> {
        if !context.access.group.is_remote(to.place.rank) {
            return context.put_signal(to, data, flag, signal);
        }
        let flag = remote::<u64>(context, ("put_signal", None), flag.place, 1)?;
        self.start::<u8>(
            context,
            ("put_signal", Operation::Put),
            to.place,
            data.len(),
            None,
            move |to, locked| {
                context.access.note_write(to);
                // SAFETY: the caller's promise, and the data fits.
                unsafe { to.start_put_signal(locked, data, flag, signal.as_update()) }
            },
        )
    }

    /// Starts a [`Context::get`].
    ///
    /// # Safety
    /// As for [`put`](Self::put).
    #[inline(always)]
    pub unsafe fn get(&self, context: &Context, from: Remote<'_, u8>, mut into: NonNull<[u8]>) -> Result<()> {
        if !context.access.group.is_remote(from.place.rank) {
            // SAFETY: the caller's promise.
            return context.get(from, unsafe { into.as_mut() });
        }
        // SAFETY: the caller's promise, and the range fits.
        self.start::<u8>(
            context,
            ("get", Operation::Get),
            from.place,
            into.len(),
            None,
            move |from, locked| unsafe { from.start_get(locked, into, Owner::Caller) },
        )
    }

    /// Starts an atomic, whose operands are the value and the one expected. The old value goes to `into`.
    ///
    /// # Safety
    /// As for [`put`](Self::put). `into` need not be aligned.
    #[inline(always)]
    pub unsafe fn fetch<T: Atom>(
        &self,
        context: &Context,
        at: RemoteAtomic<'_, T>,
        (action, operands): (Action, [T; 2]),
        into: NonNull<T>,
    ) -> Result<()> {
        if !context.access.group.is_remote(at.place.rank) {
            let old = context.access.update(("atomic", action, true), at, operands)?;
            // SAFETY: the caller's promise.
            unsafe { into.write_unaligned(old) };
            return Ok(());
        }
        let update = Some((Update::of::<T>(action), operands.map(widen)));
        let answer = NonNull::from(Box::leak(Box::new([0; 8])));
        let fetch = Some((answer, NonNull::slice_from_raw_parts(into.cast(), size_of::<T>())));
        self.start::<T>(context, ("atomic", Operation::Atomic), at.place, 1, fetch, move |at, locked| {
            // SAFETY: the box is freed only when the request has finished.
            unsafe { at.start_fetch(locked, answer, update, Owner::Caller) }
        })
    }

    #[inline(never)]
    fn start<T>(
        &self,
        context: &Context,
        (name, operation): (&'static str, Operation),
        place: Place<'_>,
        count: usize,
        fetch: Option<Fetch>,
        start: impl FnOnce(RemotePlace<'_>, &mut LockedLink) -> Option<Token>,
    ) -> Result<()> {
        let _call = context.access.call(name, Some(place.rank));
        let at = remote::<T>(context, (name, Some(operation)), place, count)?;
        let Some(span) = &at.group.span else { unreachable!("a rank is on another node") };
        let half = {
            let mut locked = span.network.lock();
            let Some(token) = start(at, &mut locked) else { return Ok(()) };
            let mut listed = lock(&self.listed);
            let number = self.count.load(Relaxed) + 1;
            self.count.store(number, Relaxed);
            listed.push_back(Listed { number, token, rank: place.rank, fetch });
            self.has_any.store(true, Release);
            (listed.len() >= MOST_LISTED).then(|| listed[MOST_LISTED / 2].number)
        };
        half.map_or(Ok(()), |last| self.await_all(context, name, last, &|_| true))
    }

    /// Whether there is nothing to complete.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        // Pairs with the release in `await_all`: what another thread has completed is visible to this one.
        !self.has_any.load(Acquire)
    }

    /// Waits until the calls so far, to the ranks that are `chosen`, are done with their private memory. It takes a
    /// quiet as well to know that puts have landed.
    #[inline]
    pub fn complete(&self, context: &Context, chosen: &dyn Fn(usize) -> bool) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        self.await_all(context, "quiet", self.count.load(Relaxed), chosen)
    }

    #[cold]
    fn await_all(
        &self,
        context: &Context,
        operation: &'static str,
        last: u64,
        chosen: &dyn Fn(usize) -> bool,
    ) -> Result<()> {
        let Some(span) = &context.access.group.span else { return Ok(()) };
        let is_due = |listed: &Listed| listed.number <= last && chosen(listed.rank);
        let look = || {
            let (mut locked, mut listed) = (span.network.lock(), lock(&self.listed));
            let (before, mut index) = (listed.len(), 0);
            // Those that are not chosen move to the front, so that the finished ones can be taken out in one piece.
            let mut end = 0;
            while let Some(next) = listed.get(end).filter(|next| next.number <= last) {
                if !chosen(next.rank) {
                    listed.swap(index, end);
                    index += 1;
                } else if !locked.collect(next.token) {
                    break;
                }
                end += 1;
            }
            for (answer, into) in listed.drain(index..end).filter_map(|finished| finished.fetch) {
                // SAFETY: the link has filled the box and let go of it, and the caller has lent the place.
                unsafe {
                    into.cast::<u8>().as_ptr().copy_from(Box::from_raw(answer.as_ptr()).as_ptr(), into.len())
                };
            }
            self.has_any.store(!listed.is_empty(), Release);
            match listed.get(index).is_some_and(is_due) {
                false => Step::Done(()),
                true if listed.len() < before => Step::Moved,
                true => Step::Idle,
            }
        };
        let awaited = || {
            Awaited::Ranks(Vec::from_iter(lock(&self.listed).iter().find(|it| is_due(it)).map(|it| it.rank)))
        };
        context.waiter(operation).drive_until(look, awaited)
    }
}

/// Checks `count` elements from a place on another node.
fn remote<'a, T>(
    context: &Context,
    call: (&'static str, Option<Operation>),
    place: Place<'a>,
    count: usize,
) -> Result<RemotePlace<'a>> {
    place.resolve::<T>(&context.access, call, count, count * size_of::<T>())?;
    Ok(place.remote::<T>().expect("the rank is on another node"))
}
