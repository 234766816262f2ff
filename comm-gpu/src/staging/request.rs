//! What one rank's proxy thread asks of another's.

use bytemuck::{Pod, Zeroable};
use comm_core::Signal;

use crate::heap::Location;

/// The tags of a request, of the data that follows a put's, and of the answer to any other.
pub(super) const REQUEST: u32 = 0;
pub(super) const DATA: u32 = 1;
pub(super) const ANSWER: u32 = 2;

const PUT: u64 = 0;
const PUT_AND_SET: u64 = 1;
const PUT_AND_ADD: u64 = 2;
const GET: u64 = 3;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Request {
    kind: u64,
    pub(super) location: Location,
    pub(super) bytes: usize,
    flag: Location,
    value: u64,
}

impl Request {
    pub(super) fn put(location: Location, bytes: usize, signal: Option<(Location, Signal)>) -> Self {
        let (kind, flag, value) = match signal {
            Some((flag, Signal::Set(value))) => (PUT_AND_SET, flag, value),
            Some((flag, Signal::Add(value))) => (PUT_AND_ADD, flag, value),
            _ => (PUT, 0, 0),
        };
        Self { kind, location, bytes, flag, value }
    }

    /// It is answered after the earlier puts have landed, so a get of nothing confirms them.
    pub(super) fn get(location: Location, bytes: usize) -> Self {
        Self { kind: GET, location, bytes, flag: 0, value: 0 }
    }

    pub(super) fn is_get(&self) -> bool {
        self.kind == GET
    }

    pub(super) fn signal(&self) -> Option<(Location, Signal)> {
        match self.kind {
            PUT_AND_SET => Some((self.flag, Signal::Set(self.value))),
            PUT_AND_ADD => Some((self.flag, Signal::Add(self.value))),
            _ => None,
        }
    }
}
