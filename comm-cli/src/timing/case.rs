//! Names what can be timed.

use std::fmt;

/// How many messages of a [`Operation::Stream`] go one way before one comes back.
pub(super) const WINDOW: usize = 64;

/// Something that ranks do, again and again. Reductions are sums of `f32`, in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operation {
    /// A barrier.
    Barrier,
    /// Many messages one way and one back, timed per message.
    Stream,
    /// A message and its answer, timed one way.
    PingPong,
    /// An all-reduce of private buffers.
    AllReduce,
    /// A broadcast from each rank in turn.
    Broadcast,
    /// An all-gather, with the case's bytes from each rank.
    AllGather,
    /// An all-to-all, with the case's bytes from each rank to each.
    AllToAll,
    /// A put with a signal and its answer, timed one way.
    PutSignal,
    /// An all-reduce of a symmetric array.
    AllReduceSymmetric,
    /// Both ranks put to each other, and neither looks at what it gets.
    Put,
    /// Both ranks get from each other data that does not change.
    Get,
    /// Both ranks add to one counter.
    FetchAdd,
}

impl Operation {
    /// Every operation.
    pub const ALL: [Self; 12] = [
        Self::Barrier,
        Self::Stream,
        Self::PingPong,
        Self::AllReduce,
        Self::Broadcast,
        Self::AllGather,
        Self::AllToAll,
        Self::PutSignal,
        Self::AllReduceSymmetric,
        Self::Put,
        Self::Get,
        Self::FetchAdd,
    ];

    /// Its name in results, and in the peers' programs.
    pub fn name(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::Stream => "stream",
            Self::PingPong => "pingpong",
            Self::AllReduce => "allreduce",
            Self::Broadcast => "broadcast",
            Self::AllGather => "allgather",
            Self::AllToAll => "alltoall",
            Self::PutSignal => "put_signal",
            Self::AllReduceSymmetric => "allreduce_sym",
            Self::Put => "put",
            Self::Get => "get",
            Self::FetchAdd => "fetch_add",
        }
    }

    /// The operation with this [`name`](Self::name).
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|operation| operation.name() == name)
    }

    /// Whether it works on symmetric memory, so that its peer is OpenSHMEM and not MPI.
    pub fn is_one_sided(self) -> bool {
        matches!(self, Self::PutSignal | Self::AllReduceSymmetric | Self::Put | Self::Get | Self::FetchAdd)
    }

    /// Whether it takes exactly two ranks. The rest are collectives, of any number.
    pub fn is_pairwise(self) -> bool {
        matches!(
            self,
            Self::Stream | Self::PingPong | Self::PutSignal | Self::Put | Self::Get | Self::FetchAdd
        )
    }

    /// The bytes of each of its elements.
    pub fn element_bytes(self) -> usize {
        if matches!(self, Self::AllReduce | Self::AllReduceSymmetric) { size_of::<f32>() } else { 1 }
    }

    /// How many blocks of a case's length the input and the output have, on `ranks` ranks.
    pub fn blocks(self, ranks: usize) -> (usize, usize) {
        match self {
            Self::AllGather => (1, ranks),
            Self::AllToAll => (ranks, ranks),
            _ => (1, 1),
        }
    }

    /// How many operations one round counts as.
    pub fn per_round(self) -> usize {
        match self {
            Self::Stream => WINDOW,
            Self::PingPong | Self::PutSignal => 2,
            _ => 1,
        }
    }

    /// This operation on `bytes` bytes.
    pub fn of(self, bytes: usize) -> Case {
        Case { operation: self, bytes }
    }
}

/// An operation at one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Case {
    /// What is done.
    pub operation: Operation,
    /// The length of one message, or of one rank's block. Reductions round it down to whole floats.
    pub bytes: usize,
}

impl Case {
    /// The sizes at which published figures are taken.
    pub const SIZES: [usize; 5] = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20];

    /// The cases that the peers' programs also run, in the order in which they run them.
    pub fn compared(sizes: &[usize]) -> Vec<Self> {
        use Operation::*;
        let sized = [PingPong, AllReduce, Broadcast, AllGather, AllToAll, PutSignal, AllReduceSymmetric];
        let by_size = sizes.iter().flat_map(|&bytes| sized.map(|operation| operation.of(bytes)));
        [Barrier.of(0), Stream.of(8)].into_iter().chain(by_size).collect()
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.operation.name();
        match self.bytes {
            0 => write!(f, "{name}"),
            bytes if bytes.is_multiple_of(1 << 20) => write!(f, "{name} {} MiB", bytes >> 20),
            bytes if bytes.is_multiple_of(1 << 10) => write!(f, "{name} {} KiB", bytes >> 10),
            bytes => write!(f, "{name} {bytes} B"),
        }
    }
}
