//! The values that one rank knows, and the form in which they travel.
//!
//! A field is a 64-bit little-endian length and that many bytes. A rank's batch is a key field and a
//! value field for each put, and what a fence collects is one field per rank that holds its batch.

use std::collections::HashMap;

use comm_core::{Error, Result};

pub(crate) struct Values {
    rank: usize,
    size: usize,
    known: HashMap<(usize, String), Vec<u8>>,
    unsent: Vec<String>,
}

impl Values {
    pub(crate) fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, known: HashMap::new(), unsent: Vec::new() }
    }

    pub(crate) fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let entry = (self.rank, key.to_owned());
        if self.known.contains_key(&entry) {
            let detail = format!("rank {} has already put the key {key:?}; use a new key", self.rank);
            return Err(Error::invalid("put", detail));
        }
        self.known.insert(entry, value.to_vec());
        self.unsent.push(key.to_owned());
        Ok(())
    }

    pub(crate) fn get(&self, rank: usize, key: &str) -> Result<Vec<u8>> {
        if rank >= self.size {
            return Err(Error::invalid("get", format!("there is no rank {rank} in a job of {}", self.size)));
        }
        self.known.get(&(rank, key.to_owned())).cloned().ok_or_else(|| Error::key_not_found(rank, key))
    }

    /// The puts since the last batch.
    pub(super) fn take_batch(&mut self) -> Vec<u8> {
        let mut batch = Vec::new();
        for key in self.unsent.drain(..) {
            push_field(&mut batch, key.as_bytes());
            push_field(&mut batch, &self.known[&(self.rank, key)]);
        }
        batch
    }

    /// Learns what a fence collected. `None` if that is malformed.
    pub(super) fn absorb(&mut self, mut collected: &[u8]) -> Option<()> {
        for rank in 0..self.size {
            let mut batch = take_field(&mut collected)?;
            while rank != self.rank && !batch.is_empty() {
                let key = str::from_utf8(take_field(&mut batch)?).ok()?;
                self.known.insert((rank, key.to_owned()), take_field(&mut batch)?.to_vec());
            }
        }
        collected.is_empty().then_some(())
    }
}

pub(super) fn push_field(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend((bytes.len() as u64).to_le_bytes());
    out.extend(bytes);
}

fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = bytes.split_first_chunk()?;
    let field;
    (field, *bytes) = rest.split_at_checked(usize::try_from(u64::from_le_bytes(*len)).ok()?)?;
    Some(field)
}
