//! The halo exchange: the steps that run a plan.
//!
//! In step `n` a rank packs one message for each neighbour, and sets its flag at that neighbour to `n`. It then
//! waits for `n` in its own flags, and unpacks. Neighbours signal each other even where cells go only one way, so
//! no buffer needs an acknowledgement:
//!
//! - On a node, a pair of ranks shares two buffers and swaps them at each step. A rank packs into the one that it
//!   has just unpacked, whose cache lines it holds already.
//! - Between nodes, a rank has two buffers that its neighbour puts into by turns. A neighbour that begins step `n`
//!   has seen `n - 1`, which this rank sent after it had unpacked step `n - 2` from the same buffer.

mod cells;
mod connect;
mod pass;
mod plan;
mod regions;

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
use comm_core::{Atomics, Cmp, Error, Result, Signal, Symmetric, Team};

use self::pass::Pass;
pub use self::plan::HaloPlan;

const FINISH: &str = "Halo::finish";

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
    /// The copies within the array that `exchange` makes in place of the last stage.
    shortcut: Pass<usize>,
    buffers: Symmetric<u8>,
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

#[derive(Clone, Copy, Debug)]
enum State {
    Idle,
    /// This many stages have been sent.
    Started(usize),
    /// A start failed, and some neighbours may have been sent to.
    Broken,
}

/// Neighbours whose cells are packed in one pass over the array, and unpacked in another.
struct Stage {
    channels: Vec<Channel>,
    sent: Pass<Packed>,
    received: Pass<Packed>,
}

/// Where some cells begin in one field's part of a channel's message.
#[derive(Clone, Copy)]
struct Packed {
    channel: usize,
    at: usize,
}

/// The traffic with one neighbour. A message has the cells of one field after another.
struct Channel {
    rank: usize,
    path: Path,
    /// The bytes of each field.
    sent: usize,
    received: usize,
    /// Where the message is packed, and where it is unpacked from, in even steps and in odd ones.
    outgoing: [*mut u8; 2],
    incoming: [*mut u8; 2],
    /// The neighbour's flag here, and this rank's there.
    flag: usize,
    their_flag: usize,
}

enum Path {
    /// The message is packed in `private`, and put at one of the `targets` in the neighbour's buffers.
    Remote {
        private: Vec<u8>,
        targets: [usize; 2],
    },
    OnNode,
    Own,
}

// SAFETY: the pointers are into memory that the halo owns, and are followed only under `&mut Halo`.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

impl<T: Pod> Halo<T> {
    /// The number of elements that each field must have, those of ghost cells included.
    pub fn local_len(&self) -> usize {
        self.sizes.local_len
    }

    /// Fills the ghost cells of `fields`: [`start`](Self::start), and then [`finish`](Self::finish).
    #[track_caller]
    pub fn exchange(&mut self, team: &Team, fields: &mut [&mut [T]]) -> Result<()> {
        self.check("Halo::exchange", team, fields)?;
        let stages = self.stages.len() - usize::from(!self.shortcut.is_empty());
        self.send(team, stages, fields)?;
        for field in &mut *fields {
            // SAFETY: the sources are cells of the block, and the targets are ghost cells of the same shape.
            // `connect` has checked that both lie in a field, whose length has been checked too.
            unsafe { self.shortcut.copy_within(field.as_mut_ptr().cast()) };
        }
        self.receive(team, fields)
    }

    /// Sends the cells that the neighbours need, as they are now. It waits for no neighbour to call anything,
    /// and the arrays may be changed on return.
    #[track_caller]
    pub fn start(&mut self, team: &Team, fields: &[&[T]]) -> Result<()> {
        self.check("Halo::start", team, fields)?;
        self.send(team, self.stages.len(), fields)
    }

    /// Waits until the neighbours have started, and writes their cells into the ghost cells of `fields`.
    /// After an [`Error::Timeout`] here or in `exchange`, it may be called with the same arrays to wait on.
    #[track_caller]
    pub fn finish(&mut self, team: &Team, fields: &mut [&mut [T]]) -> Result<()> {
        self.check(FINISH, team, fields)?;
        self.receive(team, fields)
    }

    fn check(&self, call: &'static str, team: &Team, fields: &[impl AsRef<[T]>]) -> Result<()> {
        // A team that has failed, or a forked child, must not touch the buffers.
        team.fence()?;
        let Sizes { fields: count, local_len, .. } = self.sizes;
        let lens = || fields.iter().map(|field| field.as_ref().len());
        let detail = match self.state {
            State::Broken => return Err(Error::unusable("an earlier start of this halo failed halfway")),
            State::Started(_) if call != FINISH => "the last exchange has not been finished".into(),
            _ if fields.len() == count && lens().all(|len| len == local_len) => return Ok(()),
            _ => {
                let given = Vec::from_iter(lens());
                format!("the plan has {count} fields of {local_len} elements, and those given have {given:?}")
            }
        };
        Err(Error::invalid(call, detail))
    }

    #[track_caller]
    fn send(&mut self, team: &Team, stages: usize, fields: &[impl AsRef<[T]>]) -> Result<()> {
        (self.step, self.state) = (self.step + 1, State::Broken);
        let turn = (self.step % 2) as usize;
        for Stage { channels, sent, .. } in &self.stages[..stages] {
            for (index, field) in fields.iter().enumerate() {
                let place = |Packed { channel, at }| {
                    let channel = &channels[channel];
                    channel.outgoing[turn].wrapping_add(index * channel.sent + at)
                };
                // SAFETY: the cells lie in the field, and `connect` has made room for them in the buffers. No
                // other rank uses those before the signal below, as the module's comment shows.
                unsafe { sent.pack(field.as_ref().as_ptr().cast(), place) };
            }
            for channel in channels {
                let flag = self.flags.at(channel.rank, channel.their_flag);
                match channel.path {
                    Path::Remote { ref private, targets } => {
                        let target = self.buffers.at(channel.rank, targets[turn]);
                        team.put_signal(target, private, flag, Signal::Set(self.step))?;
                    }
                    Path::OnNode => {
                        // Orders the packing before the flag. Pairs with the wait in `receive`.
                        team.fence()?;
                        team.store(flag, self.step)?;
                    }
                    Path::Own => {}
                }
            }
        }
        self.state = State::Started(stages);
        Ok(())
    }

    #[track_caller]
    fn receive(&mut self, team: &Team, fields: &mut [&mut [T]]) -> Result<()> {
        let State::Started(stages) = self.state else {
            return Err(Error::invalid(FINISH, "no exchange has been started"));
        };
        let turn = (self.step % 2) as usize;
        for Stage { channels, received, .. } in self.stages[..stages].iter().rev() {
            for channel in channels.iter().filter(|channel| channel.rank != self.me) {
                team.wait_until_from(self.flags.at(self.me, channel.flag), Cmp::Ge, self.step, channel.rank)?;
            }
            for (index, field) in fields.iter_mut().enumerate().rev() {
                let place = |Packed { channel, at }| {
                    let channel = &channels[channel];
                    channel.incoming[turn].wrapping_add(index * channel.received + at).cast_const()
                };
                // SAFETY: the cells lie in the field, and their bytes in the buffers. The writers of those have
                // signalled this step, and nobody writes them before this rank starts the next.
                unsafe { received.unpack(field.as_mut_ptr().cast(), place) };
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
