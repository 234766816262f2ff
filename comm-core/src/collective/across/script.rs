//! The steps of a long collective, written down a chapter at a time and then carried out.

use std::collections::VecDeque;

use super::traffic::Traffic;
use crate::api::team::Team;
use crate::collective::folding::Combine;
use crate::{Error, Result};

enum Act {
    Send(usize, *const [u8]),
    Recv(usize, *mut [u8]),
    /// Until all sends and receives so far are complete.
    Wait,
    Copy {
        to: *mut u8,
        from: *const [u8],
    },
    Fold {
        out: *mut [u8],
        left: *const u8,
        right: *const u8,
    },
}

/// Whoever writes an act sees to it that its memory is valid, and not in use by a send or receive
/// that has not been waited for, until the chapter is over.
#[derive(Default)]
pub(super) struct Script {
    acts: VecDeque<Act>,
    scratch: Vec<u8>,
}

impl Script {
    /// Private memory for this chapter. A second call takes back what the first gave.
    pub(super) fn scratch(&mut self, len: usize) -> Result<*mut u8> {
        if self.scratch.len() < len {
            self.scratch = bytemuck::allocation::try_zeroed_vec(len).map_err(|()| Error::OutOfMemory {
                detail: format!("no memory for {len} bytes of a collective's partial results"),
            })?;
        }
        Ok(self.scratch.as_mut_ptr())
    }

    /// An empty send or receive is left out, which both ends know.
    pub(super) fn send(&mut self, to: usize, data: *const [u8]) {
        self.acts.extend((!data.is_empty()).then_some(Act::Send(to, data)));
    }

    pub(super) fn recv(&mut self, from: usize, into: *mut [u8]) {
        self.acts.extend((!into.is_empty()).then_some(Act::Recv(from, into)));
    }

    pub(super) fn wait(&mut self) {
        self.acts.push_back(Act::Wait);
    }

    /// The two are the same memory or do not overlap.
    pub(super) fn copy(&mut self, to: *mut u8, from: *const [u8]) {
        self.acts
            .extend((to.cast_const() != from.cast() && !from.is_empty()).then_some(Act::Copy { to, from }));
    }

    pub(super) fn fold(&mut self, out: *mut [u8], left: *const u8, right: *const u8) {
        self.acts.push_back(Act::Fold { out, left, right });
    }

    /// Goes on as far as it can, counting the acts in `steps`, and says whether the chapter is over.
    pub(super) fn advance(
        &mut self,
        team: &Team,
        traffic: &mut Traffic,
        op: Option<&dyn Combine>,
        steps: &mut u64,
    ) -> Result<bool> {
        while let Some(act) = self.acts.front() {
            // SAFETY: the promise of whoever wrote the act.
            unsafe {
                match *act {
                    Act::Send(to, data) => traffic.send(team, to, data)?,
                    Act::Recv(from, into) => traffic.recv(team, from, into, true),
                    Act::Wait if traffic.is_over(team)? => {}
                    Act::Wait => return Ok(false),
                    Act::Copy { to, from } => team.context.copier.copy(to, from.cast(), from.len()),
                    Act::Fold { out, left, right } => {
                        op.iter().for_each(|op| op.combine(out.cast(), left, right, out.len()))
                    }
                }
            }
            self.acts.pop_front();
            *steps += 1;
        }
        traffic.is_over(team)
    }
}
