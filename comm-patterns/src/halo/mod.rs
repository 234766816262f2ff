//! The halo exchange: the steps that run a plan.
//!
//! Each rank has an inbox in symmetric memory, with two buffers and a flag for each neighbour. In step `n` a rank
//! fills buffer `n % 2` at each neighbour and sets the flag there to `n`. It then waits for `n` in its own flags,
//! and unpacks. Neighbours signal each other even where cells go only one way. So a rank that begins step `n` has
//! seen `n - 1` from each, which that neighbour set after it had unpacked step `n - 2`: the buffer is free, and no
//! acknowledgement is needed.

mod cells;
mod connect;
mod plan;
mod regions;

use std::marker::PhantomData;
use std::ops::Range;
use std::{fmt, slice};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use comm_core::{Atomics, Cmp, Error, Result, Signal, Symmetric, Team};

use self::cells::{Cells, Pack, Unpack};
pub use self::plan::HaloPlan;

/// A halo exchange that has been planned, to be run at every step. Made by [`HaloPlan::build`].
///
/// All ranks run it the same number of times, on the team that built it. A rank waits only for its neighbours,
/// and gets [`Error::PeerLost`] if one is lost. No array stays borrowed between calls, and dropping it waits
/// for nobody.
///
/// ```
/// # use comm_core::internal::facade as unicomm;
/// # use comm_patterns::{Grid, HaloPlan};
/// unicomm::threads(3, |team| {
///     let ring = Grid::new(&team, &[6], &[true])?;
///     let mut halo = HaloPlan::faces(&ring, &[1]).build::<usize>(&team)?;
///     let first = ring.block().start()[0];
///     let mut cells = [0, first, first + 1, 0];
///     halo.exchange(&team, &mut [&mut cells])?;
///     assert_eq!(cells, [(first + 5) % 6, first, first + 1, (first + 2) % 6]);
///     team.finalize()
/// })?;
/// # Ok::<(), unicomm::Error>(())
/// ```
pub struct Halo<T> {
    me: usize,
    sizes: Sizes,
    /// Other nodes, this node, this rank. The slowest are sent to first and waited for last.
    stages: Vec<Stage>,
    inbox: Symmetric<u8>,
    flags: Atomics<u64>,
    /// The number of the last step that was started, from 1.
    step: u64,
    state: State,
    element: PhantomData<fn(T) -> T>,
}

#[derive(Clone, Copy, Debug)]
struct Sizes {
    fields: usize,
    /// The elements of a field.
    local_len: usize,
    /// The bytes of a cell.
    cell: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Idle,
    Started,
    /// A start failed, and some neighbours may have been sent to.
    Broken,
}

/// Neighbours whose cells are packed in one pass over the array, and unpacked in another.
#[derive(Default)]
struct Stage {
    channels: Vec<Channel>,
    /// Both are in the order of memory.
    sent: Vec<Piece>,
    received: Vec<Piece>,
}

/// Some cells, and the bytes that they take in one field's part of a channel's message.
struct Piece {
    channel: usize,
    bytes: Range<usize>,
    cells: Cells,
}

/// The traffic with one neighbour. A message has the cells of one field after another.
struct Channel {
    rank: usize,
    outbox: Outbox,
    /// The bytes of each field.
    sent: usize,
    received: usize,
    /// Places in the neighbour's inbox and flags, and in this rank's.
    their_buffers: [usize; 2],
    their_flag: usize,
    buffers: [usize; 2],
    flag: usize,
}

/// Where a message is packed.
enum Outbox {
    Remote(Vec<u8>),
    /// The neighbour's inbox.
    OnNode(*mut u8),
    /// The neighbour is this rank, and unpacks from here.
    Own(Vec<u8>),
}

// SAFETY: the pointer is into the halo's inbox, which any thread may use, and is followed only under `&mut Halo`.
unsafe impl Send for Outbox {}
// SAFETY: as above.
unsafe impl Sync for Outbox {}

impl<T: Pod> Halo<T> {
    /// The number of elements that each field must have, those of ghost cells included.
    pub fn local_len(&self) -> usize {
        self.sizes.local_len
    }

    /// Fills the ghost cells of `fields`: [`start`](Self::start), and then [`finish`](Self::finish).
    #[track_caller]
    pub fn exchange(&mut self, team: &Team, fields: &mut [&mut [T]]) -> Result<()> {
        self.check("Halo::exchange", team, State::Idle, fields)?;
        self.send(team, fields)?;
        self.receive(team, fields)
    }

    /// Sends the cells that the neighbours need, as they are now. It waits for no neighbour to call anything,
    /// and the arrays may be changed on return.
    #[track_caller]
    pub fn start(&mut self, team: &Team, fields: &[&[T]]) -> Result<()> {
        self.check("Halo::start", team, State::Idle, fields)?;
        self.send(team, fields)
    }

    /// Waits until the neighbours have started, and writes their cells into the ghost cells of `fields`.
    /// After an [`Error::Timeout`] it may be called again.
    #[track_caller]
    pub fn finish(&mut self, team: &Team, fields: &mut [&mut [T]]) -> Result<()> {
        self.check("Halo::finish", team, State::Started, fields)?;
        self.receive(team, fields)
    }

    fn check(
        &self,
        call: &'static str,
        team: &Team,
        wanted: State,
        fields: &[impl AsRef<[T]>],
    ) -> Result<()> {
        // A team that has failed, or a forked child, must not touch the inboxes.
        team.fence()?;
        let Sizes { fields: count, local_len, .. } = self.sizes;
        let lens = || fields.iter().map(|field| field.as_ref().len());
        let detail = match self.state {
            State::Broken => return Err(Error::unusable("an earlier start of this halo failed halfway")),
            State::Idle if wanted == State::Started => "no exchange has been started".into(),
            State::Started if wanted == State::Idle => "the last exchange has not been finished".into(),
            _ if fields.len() == count && lens().all(|len| len == local_len) => return Ok(()),
            _ => {
                let given = Vec::from_iter(lens());
                format!("the plan has {count} fields of {local_len} elements, and those given have {given:?}")
            }
        };
        Err(Error::invalid(call, detail))
    }

    #[track_caller]
    fn send(&mut self, team: &Team, fields: &[impl AsRef<[T]>]) -> Result<()> {
        (self.step, self.state) = (self.step + 1, State::Broken);
        let turn = (self.step % 2) as usize;
        for Stage { channels, sent, .. } in &mut self.stages {
            for (index, field) in fields.iter().enumerate() {
                let array = cast_slice(field.as_ref());
                for Piece { channel, bytes, cells } in &*sent {
                    let channel = &mut channels[*channel];
                    let message = match &mut channel.outbox {
                        Outbox::Remote(message) | Outbox::Own(message) => &mut message[..],
                        // SAFETY: `connect` has checked that the neighbour's buffer has this length, and `inbox`
                        // keeps it mapped. Only this rank writes it. The neighbour has read it for the last time,
                        // as the module's comment shows, and reads it next after the signal below.
                        Outbox::OnNode(inbox) => unsafe {
                            let buffer = inbox.add(channel.their_buffers[turn]);
                            slice::from_raw_parts_mut(buffer, channel.sent * fields.len())
                        },
                    };
                    let packed = &mut message[index * channel.sent..][bytes.clone()];
                    cells.copy(self.sizes.cell, Pack { array, packed });
                }
            }
            for Channel { rank, outbox, their_buffers, their_flag, .. } in &*channels {
                let message = match outbox {
                    Outbox::Remote(message) => &message[..],
                    Outbox::OnNode(_) => &[],
                    Outbox::Own(_) => continue,
                };
                // Orders the packing before the flag, and the last unpacking too. Pairs with the wait in `receive`.
                team.fence()?;
                let (buffer, flag) =
                    (self.inbox.at(*rank, their_buffers[turn]), self.flags.at(*rank, *their_flag));
                team.put_signal(buffer, message, flag, Signal::Set(self.step))?;
            }
        }
        self.state = State::Started;
        Ok(())
    }

    #[track_caller]
    fn receive(&mut self, team: &Team, fields: &mut [&mut [T]]) -> Result<()> {
        let (turn, count, inbox) = ((self.step % 2) as usize, fields.len(), self.inbox.as_mut_ptr());
        for Stage { channels, received, .. } in self.stages.iter().rev() {
            for &Channel { rank, flag, .. } in channels.iter().filter(|channel| channel.rank != self.me) {
                team.wait_until_from(self.flags.at(self.me, flag), Cmp::Ge, self.step, rank)?;
            }
            for (index, field) in fields.iter_mut().enumerate() {
                let array = cast_slice_mut(field);
                for Piece { channel, bytes, cells } in received {
                    let channel = &channels[*channel];
                    let message = match &channel.outbox {
                        Outbox::Own(message) => &message[..],
                        // SAFETY: the buffer lies in this rank's part of `inbox`. Its writer has signalled this
                        // step, and writes it again only after it has seen this rank start the next.
                        _ => unsafe {
                            slice::from_raw_parts(inbox.add(channel.buffers[turn]), channel.received * count)
                        },
                    };
                    let packed = &message[index * channel.received..][bytes.clone()];
                    cells.copy(self.sizes.cell, Unpack { array, packed });
                }
            }
        }
        self.state = State::Idle;
        Ok(())
    }
}

impl<T> fmt::Debug for Halo<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let neighbours =
            Vec::from_iter(self.stages.iter().flat_map(|stage| &stage.channels).map(|it| it.rank));
        let mut fields = f.debug_struct("Halo");
        fields.field("neighbours", &neighbours).field("step", &self.step).field("state", &self.state);
        fields.finish_non_exhaustive()
    }
}
