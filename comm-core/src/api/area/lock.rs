//! A fair lock in one word of an area, taken and released by separate calls.
//!
//! The word is rank 0's and starts as zero. Its high half is the ticket being served, and its low half
//! counts those who hold the lock or wait for it. So no carry ever crosses from one half to the other.

use super::Area;
use crate::api::context::Context;
use crate::rma::await_ticket;
use crate::{Error, Result};

fn halves(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}

impl Area {
    /// Waits for the lock in word `index`. It is granted in the order of asking.
    pub fn lock(&self, context: &Context, index: usize) -> Result<()> {
        let word = self.wide.at(0, index);
        let (serving, ahead) = halves(context.fetch_add(word, 1)?);
        if ahead == 0 {
            return Ok(());
        }
        let ticket = serving.wrapping_add(ahead);
        await_ticket(context.waiter("lock"), (word.place, 32), ticket, || context.load(word))
    }

    /// Takes the lock if nobody holds it, and says whether it did.
    pub fn try_lock(&self, context: &Context, index: usize) -> Result<bool> {
        let word = self.wide.at(0, index);
        let seen = context.load(word)?;
        let is_taken = halves(seen).1 == 0 && context.compare_exchange(word, seen, seen + 1)? == seen;
        // Callers try again and again, which is a wait that must not keep the holder from its core.
        if !is_taken {
            crate::api::untyped::test(context, "try_lock", || None::<()>)?;
        }
        Ok(is_taken)
    }

    /// Passes the lock on. The holder completes its writes first.
    pub fn unlock(&self, context: &Context, index: usize) -> Result<()> {
        // Pairs with the loads above: the next holder sees all of this one's writes.
        if halves(context.fetch_add(self.wide.at(0, index), (1 << 32) - 1)?).1 == 0 {
            return Err(Error::invalid("unlock", "nobody holds the lock"));
        }
        context.access.group.segment.wake_all();
        Ok(())
    }
}
