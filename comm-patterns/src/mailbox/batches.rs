//! The batches that a rank is filling, one for each destination.

use std::mem;

use comm_core::{Error, Result};

use super::SEND;
use super::exchange::{Exchange, TRAILER};

#[derive(Default)]
pub(super) struct Batches {
    by_rank: Vec<Filling>,
    /// The ranks whose batches are open.
    open: Vec<usize>,
}

#[derive(Default)]
struct Filling {
    bytes: Vec<u8>,
    /// The length at which it takes no more items, or 0 if it is not open.
    limit: usize,
}

impl Batches {
    pub(super) fn new(ranks: usize) -> Self {
        Self { by_rank: (0..ranks).map(|_| Filling::default()).collect(), open: Vec::new() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// The batch for `to`, if that is a rank and the batch takes another item.
    #[inline]
    pub(super) fn with_room(&mut self, to: usize) -> Option<&mut Vec<u8>> {
        self.by_rank.get_mut(to).filter(|batch| batch.bytes.len() < batch.limit).map(|batch| &mut batch.bytes)
    }

    pub(super) fn check_rank(&self, to: usize) -> Result<()> {
        match self.by_rank.len() {
            size if to < size => Ok(()),
            size => Err(Error::invalid(SEND, format!("there is no rank {to} in a team of {size}"))),
        }
    }

    /// Opens a batch for items of at least `item_len` bytes. Returns whether there was a full one, which it sends.
    pub(super) fn renew(
        &mut self,
        to: usize,
        item_len: usize,
        exchange: &mut Exchange,
        level: u64,
    ) -> Result<bool> {
        let len = exchange.batch_len(to).max(item_len + TRAILER);
        let new = Filling { bytes: exchange.buffer(len), limit: len - item_len - TRAILER + 1 };
        let old = mem::replace(&mut self.by_rank[to], new);
        match old.limit {
            0 => self.open.push(to),
            _ => exchange.send(old.bytes, to, level, false)?,
        }
        Ok(old.limit > 0)
    }

    /// Sends the open batches. Those of handlers go on filling while their rank is congested.
    pub(super) fn flush(&mut self, exchange: &mut Exchange, level: u64) -> Result<()> {
        let mut kept = 0;
        for index in 0..self.open.len() {
            let to = self.open[index];
            if level == 0 || exchange.has_room_at(to) {
                exchange.send(mem::take(&mut self.by_rank[to]).bytes, to, level, true)?;
            } else {
                (self.open[kept], kept) = (to, kept + 1);
            }
        }
        self.open.truncate(kept);
        Ok(())
    }
}
