//! Many small items for any rank, sent in batches and given to a handler.

mod batches;
mod encoding;
mod exchange;
mod waves;

use std::marker::PhantomData;
use std::{fmt, mem};

use bytemuck::Pod;
use comm_core::{Error, Result, Team};

use self::batches::Batches;
#[cfg(feature = "serde")]
pub use self::encoding::Serialized;
pub use self::encoding::{Encoding, Plain};
use self::exchange::Exchange;
use crate::agreement::compare;

const NEW: &str = "making a mailbox";
const SEND: &str = "sending to a mailbox";
/// Between nodes, each poll is a system call.
const BATCHES_PER_POLL: usize = 4;

/// Carries many small items to any ranks of a team, in [phases](Self::phase).
///
/// It sends them in batches, and holds back a rank that sends faster than others handle. Its messages never meet the
/// team's own. Dropping it waits for nobody.
pub struct Mailbox<T, E = Plain> {
    /// A phase takes them, and gives them back only if it finishes.
    batches: Batches,
    outbox: Option<Box<Outbox<T, E>>>,
}

/// One phase of a [`Mailbox`]. Dropping it unfinished ends the mailbox, and gives the other ranks `PeerLost`.
#[must_use = "items are sure to be handled only once `finish` has returned"]
pub struct Phase<'a, T, H, E = Plain> {
    mailbox: &'a mut Mailbox<T, E>,
    batches: Batches,
    /// `None` once the mailbox has ended. Then `batches` has no ranks, so that each `send` finds out.
    outbox: Option<Box<Outbox<T, E>>>,
    handler: H,
}

/// Lets the handler of a [`Phase`] send more items.
pub struct Outbox<T, E = Plain> {
    batches: Batches,
    exchange: Exchange,
    /// The level for what the running handler sends, and the highest one among `batches`.
    level: u64,
    highest_level: u64,
    /// Why a batch was lost, in case the handler ignores that.
    failure: Option<Error>,
    items: PhantomData<fn(T, E)>,
}

impl<T: Pod> Mailbox<T> {
    /// Makes a mailbox for items that are plain bytes. Collective.
    #[track_caller]
    pub fn new(team: &Team) -> Result<Self> {
        let checked = match size_of::<T>() {
            0 => Err(Error::invalid(NEW, "an item must have at least one byte")),
            _ => Ok(()),
        };
        let own = duplicate(team, &format!("items of {} bytes", size_of::<T>()), checked)?;
        // This compares the types themselves.
        own.broadcast::<T>(&mut [], 0)?;
        Ok(Self::on(own))
    }
}

#[cfg(feature = "serde")]
impl<T: serde::Serialize + serde::de::DeserializeOwned> Mailbox<T, Serialized> {
    /// Makes a mailbox for items of any serializable type. Collective.
    #[track_caller]
    pub fn serialized(team: &Team) -> Result<Self> {
        duplicate(team, "serialized items", Ok(())).map(Self::on)
    }
}

#[track_caller]
fn duplicate(team: &Team, items: &str, checked: Result<()>) -> Result<Team> {
    compare(team, NEW, &format!("makes a mailbox for {items}"), checked)?;
    team.duplicate()
}

impl<T, E: Encoding<T>> Mailbox<T, E> {
    fn on(team: Team) -> Self {
        let size = team.size();
        let (batches, exchange) = (Batches::new(size), Exchange::new(team));
        let outbox =
            Outbox { batches, exchange, level: 0, highest_level: 0, failure: None, items: PhantomData };
        Self { batches: Batches::new(size), outbox: Some(Box::new(outbox)) }
    }

    /// Begins a phase, which every rank of the team must do and then [`finish`](Phase::finish).
    ///
    /// `handler` gets each item that is sent to this rank in the phase, with its sender. It runs on this thread, inside
    /// [`send`](Phase::send) and `finish`. Until the phase is over, a rank must not wait for another in any other call.
    pub fn phase<H>(&mut self, handler: H) -> Phase<'_, T, H, E>
    where
        H: FnMut(T, usize, &mut Outbox<T, E>) -> Result<()>,
    {
        Phase { batches: mem::take(&mut self.batches), outbox: self.outbox.take(), mailbox: self, handler }
    }
}

#[cold]
fn ended() -> Error {
    Error::unusable("the mailbox has ended, since a phase failed or was dropped unfinished; make a new one")
}

impl<T, H, E: Encoding<T>> Phase<'_, T, H, E>
where
    H: FnMut(T, usize, &mut Outbox<T, E>) -> Result<()>,
{
    /// Sends `item` to rank `to`, which may be this one. The items of this call reach each rank in the order sent.
    ///
    /// It may run the handler, and wait until other ranks have handled earlier items. A wrong rank, or an item that cannot be
    /// serialized, only fails this call. Any other error ends the mailbox.
    #[inline]
    pub fn send(&mut self, item: T, to: usize) -> Result<()> {
        loop {
            match self.batches.with_room(to) {
                Some(batch) => return E::push(batch, item),
                None => self.make_room(to)?,
            }
        }
    }

    #[cold]
    fn make_room(&mut self, to: usize) -> Result<()> {
        if self.outbox.is_some() {
            self.batches.check_rank(to)?;
        }
        // They are taken out, so that an error or a panic leaves nothing to go on with.
        let (mut outbox, mut batches) = (self.outbox.take().ok_or_else(ended)?, mem::take(&mut self.batches));
        if batches.renew(to, E::SHORTEST, &mut outbox.exchange, 0)? {
            outbox.exchange.poll()?;
            outbox.handle_arrivals(&mut self.handler)?;
            while outbox.exchange.is_congested() {
                outbox.exchange.wait()?;
                outbox.handle_arrivals(&mut self.handler)?;
            }
        }
        (self.outbox, self.batches) = (Some(outbox), batches);
        Ok(())
    }

    /// Handles items until every rank has called this and all items have been handled, those from handlers too.
    ///
    /// If a rank's handler fails, that rank gets the handler's error, and the others `PeerLost`.
    pub fn finish(self) -> Result<()> {
        let Self { mailbox, mut batches, outbox, mut handler } = self;
        let mut outbox = outbox.ok_or_else(ended)?;
        batches.flush(&mut outbox.exchange, 0)?;
        outbox.exchange.vote(!outbox.batches.is_empty())?;
        loop {
            outbox.handle_arrivals(&mut handler)?;
            let Outbox { batches: of_handlers, exchange, highest_level, .. } = &mut *outbox;
            // While batches wait here, more items may join those that are not full.
            if !exchange.has_arrivals() {
                of_handlers.flush(exchange, *highest_level)?;
            }
            if exchange.conclude(!of_handlers.is_empty())? {
                (mailbox.batches, mailbox.outbox) = (batches, Some(outbox));
                return Ok(());
            }
        }
    }
}

impl<T, E: Encoding<T>> Outbox<T, E> {
    /// Sends `item` to rank `to`, which may be this one. It never waits, and such items arrive in any order.
    #[inline]
    pub fn send(&mut self, item: T, to: usize) -> Result<()> {
        loop {
            match self.batches.with_room(to) {
                Some(batch) => return E::push(batch, item),
                None => self.make_room(to)?,
            }
        }
    }

    #[cold]
    fn make_room(&mut self, to: usize) -> Result<()> {
        self.batches.check_rank(to)?;
        let renewed = self.batches.renew(to, E::SHORTEST, &mut self.exchange, self.level);
        renewed.map(drop).inspect_err(|error| self.failure = Some(error.clone()))
    }

    /// Handles the batches that have come, as far as flow control allows.
    fn handle_arrivals(&mut self, handler: &mut impl FnMut(T, usize, &mut Self) -> Result<()>) -> Result<()> {
        for handled in 1_usize.. {
            let Some(batch) = self.exchange.next_batch() else { break };
            self.level = batch.level + 1;
            self.highest_level =
                if self.batches.is_empty() { self.level } else { self.highest_level.max(self.level) };
            E::each(&batch.bytes, batch.from, |item| handler(item, batch.from, self))?;
            self.failure.take().map_or(Ok(()), Err)?;
            self.exchange.acknowledge(batch)?;
            if handled.is_multiple_of(BATCHES_PER_POLL) {
                self.exchange.poll()?;
            }
        }
        Ok(())
    }
}

impl<T, E> fmt::Debug for Mailbox<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mailbox").field("has_ended", &self.outbox.is_none()).finish_non_exhaustive()
    }
}

impl<T, H, E> fmt::Debug for Phase<'_, T, H, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Phase").field("has_ended", &self.outbox.is_none()).finish_non_exhaustive()
    }
}

impl<T, E> fmt::Debug for Outbox<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").finish_non_exhaustive()
    }
}
