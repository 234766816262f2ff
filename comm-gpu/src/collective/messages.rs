//! Sends and receives, alone and in groups. `kernels/messages.h` has the kernel for those within a clique.

use std::fmt;
use std::mem::offset_of;

use bytemuck::{Pod, must_cast};
use comm_core::internal::agreement::{Call, Signature};
use comm_core::{Error, Operation, Result};

use super::Transfer;
use super::order::Turn;
use super::queue::{SHARED_QUEUE, UNMAPPED};
use crate::kernels::{INLINE_MESSAGES, Kernel, MOST_MESSAGES, Message, Messages, Spill, State, lanes_for};
use crate::team::waits::{Awaited, Wait};
use crate::{Gpu, Slice, Stream};

/// Sends and receives that go on together. Made by [`Gpu::group`].
pub struct Group<'a> {
    gpu: &'a Gpu,
    transfers: Vec<Transfer>,
}

impl<'a> Group<'a> {
    /// Adds a [`Gpu::send`].
    pub fn send<T: Pod>(&mut self, data: impl Into<Slice<'a, T>>, to: usize) -> Result<()> {
        self.add("send", data.into(), to, true)
    }

    /// Adds a [`Gpu::recv`].
    pub fn recv<T: Pod>(&mut self, into: impl Into<Slice<'a, T>>, from: usize) -> Result<()> {
        self.add("recv", into.into(), from, false)
    }

    fn add<T: Pod>(
        &mut self,
        operation: &'static str,
        view: Slice<'_, T>,
        peer: usize,
        is_send: bool,
    ) -> Result<()> {
        if self.transfers.len() == MOST_MESSAGES {
            let detail = format!("a group can have {MOST_MESSAGES} sends and receives; make several");
            return Err(Error::invalid(operation, detail));
        }
        Transfer::new(self.gpu, operation, view, peer, is_send).map(|transfer| self.transfers.push(transfer))
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.transfers).finish()
    }
}

impl Gpu {
    /// Queues a message to another rank. The stream may wait until that rank has received it, so ranks that send
    /// to each other must do so in a [`group`](Self::group).
    #[track_caller]
    pub fn send<'a, T: Pod>(&self, data: impl Into<Slice<'a, T>>, to: usize, stream: &Stream) -> Result<()> {
        self.start("send", vec![Transfer::new(self, "send", data.into(), to, true)?], stream)
    }

    /// Queues the receipt of the next message from a rank. A message of another type or length is a
    /// [`Mismatch`](Error::Mismatch).
    #[track_caller]
    pub fn recv<'a, T: Pod>(
        &self,
        into: impl Into<Slice<'a, T>>,
        from: usize,
        stream: &Stream,
    ) -> Result<()> {
        self.start("recv", vec![Transfer::new(self, "recv", into.into(), from, false)?], stream)
    }

    /// Queues the sends and receives that `body` adds. None of them waits for another, except that the messages
    /// from one rank to another are received in the order in which they were sent. If `body` fails, nothing is
    /// queued.
    ///
    /// A rank can send to itself, if the receive is in the same group. No view that is received into may overlap
    /// another of the group.
    #[track_caller]
    pub fn group<'a>(
        &'a self,
        stream: &Stream,
        body: impl FnOnce(&mut Group<'a>) -> Result<()>,
    ) -> Result<()> {
        let mut group = Group { gpu: self, transfers: Vec::new() };
        body(&mut group)?;
        if !std::ptr::eq(group.gpu, self) {
            return Err(Error::invalid("group", "it has been swapped for a group of another Gpu"));
        }
        self.start("group", group.transfers, stream)
    }

    #[track_caller]
    fn start(&self, operation: &'static str, transfers: Vec<Transfer>, stream: &Stream) -> Result<()> {
        self.health.check()?;
        check_group(&transfers, self.rank()).map_err(|detail| Error::invalid(operation, detail))?;
        let offered = transfers.into_iter().map(|transfer| transfer.offered(self, operation));
        let transfers = offered.collect::<Result<Vec<_>>>()?;
        let is_local = transfers.iter().all(|transfer| self.is_for_kernel(transfer));
        let obstacle = (!is_local).then_some(if self.peers.share_a_queue { SHARED_QUEUE } else { UNMAPPED });
        let call = self.attach(operation, stream)?.refuse_capture(obstacle)?;
        for transfer in &transfers {
            self.health.enter(
                if transfer.is_send { Operation::Send } else { Operation::Recv },
                transfer.span.bytes,
            )?;
        }
        let call = call.waiting(Wait::here(operation, Awaited::Named));
        self.in_turn(call, Signature::new(Call::Message), 0, |turn| turn.messages(transfers, false))
    }

    /// Whether our kernel carries a message. It runs beside the host's thread, but could not beside NCCL.
    fn is_for_kernel(&self, transfer: &Transfer) -> bool {
        transfer.peer == self.rank()
            || self.nccl.is_none() && !self.peers.share_a_queue && self.clique.member(transfer.peer).is_some()
    }
}

/// Finds what would make a group's results depend on timing, or keep it from ever ending.
fn check_group(transfers: &[Transfer], me: usize) -> Result<(), &'static str> {
    let own = |is_send| {
        transfers.iter().filter(move |it| it.peer == me && it.is_send == is_send).map(|it| it.signature)
    };
    if !own(true).eq(own(false)) {
        return Err(
            "each message from a rank to itself needs a receive of its type and length in the same group",
        );
    }
    let mut sorted = Vec::from_iter(transfers.iter().filter(|transfer| transfer.span.bytes > 0));
    sorted.sort_unstable_by_key(|transfer| transfer.span.start);
    let (mut written_to, mut used_to) = (0, 0);
    for &Transfer { span, is_send, .. } in sorted {
        if span.start < if is_send { written_to } else { used_to } {
            return Err("a view that is received into overlaps another of the group");
        }
        used_to = used_to.max(span.end());
        written_to = if is_send { written_to } else { span.end() };
    }
    Ok(())
}

impl Turn<'_> {
    /// Queues messages to and from any ranks. `are_agreed` says that their lengths are known to match.
    pub(super) fn messages(&self, transfers: Vec<Transfer>, are_agreed: bool) -> Result<()> {
        let (near, far): (Vec<_>, Vec<_>) = transfers.into_iter().partition(|it| self.gpu.is_for_kernel(it));
        let is_last = far.is_empty();
        self.exchange(far, are_agreed, || match near.is_empty() {
            true => Ok(()),
            false => self.launch_messages(near, false, is_last),
        })
    }

    /// Queues messages to and from members. If they are a collective, the kernel compares the ranks' calls too.
    pub(super) fn launch_messages(
        &self,
        mut transfers: Vec<Transfer>,
        is_collective: bool,
        is_last: bool,
    ) -> Result<()> {
        let gpu = self.gpu;
        transfers.sort_by_key(|transfer| (transfer.peer, transfer.is_send));
        let (mut messages, mut items) = (Vec::with_capacity(transfers.len()), 0);
        for same in transfers.chunk_by(|one, next| (one.peer, one.is_send) == (next.peer, next.is_send)) {
            let lanes = same.iter().map(|transfer| lanes_for(transfer.span.bytes)).fold(1, u32::max);
            messages.extend(same.iter().map(|transfer| Message {
                address: transfer.span.start,
                bytes: transfer.span.bytes as u64,
                offer: transfer.offer,
                signature: must_cast(transfer.signature),
                member: gpu.clique.member(transfer.peer).expect("the peers are members"),
                is_send: transfer.is_send.into(),
                first_item: items,
                items: lanes,
            }));
            items += lanes;
        }
        let (spilled, last) = messages.as_chunks::<INLINE_MESSAGES>();
        let table = gpu.clique.arguments.state + offset_of!(State, messages) as u64;
        for (index, &messages) in spilled.iter().enumerate() {
            let spill =
                Spill { team: self.team, to: table + (index * size_of_val(&messages)) as u64, messages };
            // SAFETY: the table has room for a whole group, and is this call's.
            unsafe { gpu.kernels.run(Kernel::Spill, 0, &spill, self.stream) }?;
        }
        let mut call = Messages {
            turn: self.arguments(is_last),
            count: messages.len() as u32,
            spilled: (messages.len() - last.len()) as u32,
            items,
            is_collective: is_collective.into(),
            ..Messages::default()
        };
        call.last[..last.len()].copy_from_slice(last);
        let bytes = (items as usize * Kernel::BYTES_PER_BLOCK).min(gpu.peers.resident_bytes);
        // SAFETY: the buffers have been checked. A receiver takes nothing from a send of another length.
        unsafe { gpu.kernels.run(Kernel::Messages, bytes, &call, self.stream) }
    }
}
