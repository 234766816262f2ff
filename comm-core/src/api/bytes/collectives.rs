//! Broadcast and scatter of `Bytes`, which give each rank memory of its own.

use comm_bytes::Bytes;
use comm_bytes::internal::check_headroom;

use super::allocate;
use super::relay::Relay;
use crate::api::team::Team;
use crate::base::statistics::Operation;
use crate::collective::{Call, Signature};
use crate::{Error, Result};

/// What the root will send. Only it knows the lengths, so on other ranks this is empty.
#[derive(Default)]
struct Delivery<'a> {
    /// The stream, in order.
    parts: Vec<&'a Bytes>,
    /// Each rank's offset and length in the stream.
    extents: Vec<[usize; 2]>,
    /// The root's own result, where that is in memory already and need not travel.
    kept: Option<&'a Bytes>,
    /// In a scatter, the parts for other nodes, with their ranks. They are not in the stream.
    remote: Vec<(usize, &'a Bytes)>,
}

impl Team {
    /// Gives every rank, the root too, the root's `data` in memory. Other ranks' `data` is not used.
    ///
    /// A window that is not loaded is read once, a piece at a time, while the ranks take in the pieces
    /// before. If the root cannot read it, or any rank lacks the memory, every rank gets an error and
    /// the team is still usable. [`broadcast_shared`](Self::broadcast_shared) needs the memory only once.
    ///
    /// ```
    /// # use comm_core::internal::facade as unicomm;
    /// use unicomm::bytes::Bytes;
    ///
    /// unicomm::threads(3, |team| {
    ///     let data = if team.rank() == 0 { Bytes::from_static(b"mesh") } else { Bytes::new() };
    ///     assert_eq!(team.broadcast_bytes(&data, 0)?.read()?, b"mesh");
    ///     team.finalize()
    /// })?;
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    #[track_caller]
    pub fn broadcast_bytes(&self, data: &Bytes, root: usize) -> Result<Bytes> {
        let _call = self.caller().call("broadcast_bytes", Some(root));
        self.check_root(Call::BroadcastBytes, root)?;
        let mut delivery = Delivery::default();
        if self.rank() == root {
            delivery.extents = vec![[0, data.len()]; self.size()];
            if data.is_loaded() {
                (delivery.kept, delivery.extents[root]) = (Some(data), [0, 0]);
            }
            delivery.parts.extend((self.size() > 1 || !data.is_loaded()).then_some(data));
        }
        self.deliver(Call::BroadcastBytes, Operation::Broadcast, delivery, root)
    }

    /// Gives rank `r` the root's `parts[r]` in memory. The parts may differ in length and in backing;
    /// [`Bytes::shard`] cuts even ones. Other ranks' `parts` is not used and may be empty.
    ///
    /// Windows are read and errors are shared as in [`broadcast_bytes`](Self::broadcast_bytes). No rank
    /// holds more than its own part.
    #[track_caller]
    pub fn scatter_bytes(&self, parts: &[Bytes], root: usize) -> Result<Bytes> {
        let _call = self.caller().call("scatter_bytes", Some(root));
        let call = Call::ScatterBytes;
        self.check_root(call, root)?;
        let mut delivery = Delivery::default();
        if self.rank() == root {
            self.check_entries(call, "parts", parts.len())?;
            let mut offset = 0usize;
            for (rank, part) in parts.iter().enumerate() {
                if rank == root && part.is_loaded() {
                    delivery.kept = Some(part);
                    delivery.extents.push([0, 0]);
                } else if self.group().is_remote(rank) {
                    delivery.remote.push((rank, part));
                    delivery.extents.push([0, part.len()]);
                } else {
                    delivery.parts.push(part);
                    delivery.extents.push([offset, part.len()]);
                    // A stream that saturates is refused for lack of memory before any of it moves.
                    offset = offset.saturating_add(part.len());
                }
            }
        }
        self.deliver(call, Operation::Scatter, delivery, root)
    }

    fn deliver(
        &self,
        call: Call,
        operation: Operation,
        delivery: Delivery<'_>,
        root: usize,
    ) -> Result<Bytes> {
        self.caller().enter(operation, 0)?;
        let (signature, Delivery { parts, extents, kept, remote }) =
            (Signature::new(call).root(root), delivery);
        let stream_len = parts.iter().fold(0, |len: usize, part| len.saturating_add(part.len()));
        let notices = Vec::from_iter(extents.iter().map(|&[offset, len]| [offset, len, stream_len]));
        let [offset, len, stream_len] = self.collectives().deal(signature, &notices, root)?;
        let lengths = match self.spans_nodes() {
            true => {
                let all = self.collectives().tell_all(signature, len)?;
                Vec::from_iter(self.topology().neighbours().iter().map(|&rank| all[rank]))
            }
            false => extents.iter().map(|&[_, len]| len).collect(),
        };
        let mut mine =
            self.collectives().agree(signature, check_together(&lengths).and_then(|()| allocate(len)))?;

        let (into, mut outcome) = (mine.modify()?, Ok(()));
        if !self.spans_nodes() || call == Call::ScatterBytes {
            let group = self.group();
            // The root's node takes its parts from a stream, and every other rank gets its own in a message.
            if !group.is_remote(root) {
                let stream = (group.local_rank_of(root), stream_len);
                let relay = Relay::new(group, stream, &parts, (offset, into), &mut outcome);
                self.collectives().run_on_node(signature, relay)?;
            }
            outcome = outcome.and(self.scatter_across(root, &remote, into)?);
        } else {
            outcome = self.broadcast_across(signature, (root, stream_len), parts.first().copied(), into)?;
        }
        self.collectives().agree(signature, outcome)?;

        let mine = kept.cloned().unwrap_or(mine);
        self.caller().count_bytes(operation, mine.len());
        Ok(mine)
    }
}

/// The ranks share a node's memory. Each alone might be granted what all together cannot touch.
fn check_together(lengths: &[usize]) -> Result<()> {
    let total = lengths.iter().fold(0, |total: usize, &len| total.saturating_add(len));
    check_headroom(total).map_err(|error| Error::OutOfMemory {
        detail: format!("for {} ranks together, {error}", lengths.len()),
    })
}
