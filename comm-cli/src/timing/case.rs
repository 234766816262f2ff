//! Names what can be timed.

use std::fmt;

/// How many calls make up a [`Operation::Stream`], or a burst.
pub(super) const WINDOW: usize = 64;

/// How many reductions of an [`Operation::AllReduceOverlapped`] are under way together.
pub(super) const OVERLAPPED: usize = 4;

macro_rules! operations {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Something that ranks do, again and again. Reductions are sums of `f32`, in place where the call allows it.
        /// Roots take turns. A rank's neighbours are those before and after it, in a ring.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Operation { $($(#[$doc])* $variant,)* }

        impl Operation {
            /// Every operation.
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            /// Its name in results, and in the peers' programs.
            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }
        }
    };
}

operations! {
    /// A barrier.
    Barrier = "barrier",
    /// Making a copy of the team, a barrier in that, and ending it.
    Duplicate = "duplicate",
    /// Many messages one way and one back, timed per message.
    Stream = "stream",
    /// A message and its answer, timed one way.
    PingPong = "pingpong",
    /// A message to each neighbour and from each, all under way together.
    Halo = "halo",
    /// Many messages to the next rank and from the one before, all under way together, timed per message.
    Burst = "burst",
    /// An all-reduce of private buffers.
    AllReduce = "allreduce",
    /// Several non-blocking ones, timed per all-reduce.
    AllReduceOverlapped = "iallreduce",
    /// A reduction to a root.
    Reduce = "reduce",
    /// A reduction of which each rank gets a block of the case's bytes.
    ReduceScatter = "reduce_scatter",
    /// An inclusive scan.
    Scan = "scan",
    /// A broadcast.
    Broadcast = "broadcast",
    /// A gather, with the case's bytes from each rank.
    Gather = "gather",
    /// A scatter, with the case's bytes for each rank.
    Scatter = "scatter",
    /// An all-gather, with the case's bytes from each rank.
    AllGather = "allgather",
    /// The same, with every other block half as long.
    AllGatherVarying = "allgatherv",
    /// An all-to-all, with the case's bytes from each rank to each.
    AllToAll = "alltoall",
    /// The same, with every other block half as long.
    AllToAllVarying = "alltoallv",
    /// A put with a signal and its answer, timed one way.
    PutSignal = "put_signal",
    /// An all-reduce of a symmetric array.
    AllReduceSymmetric = "allreduce_sym",
    /// Both ranks put to each other, and neither looks at what it gets.
    Put = "put",
    /// Both ranks get from each other data that does not change.
    Get = "get",
    /// Both ranks add to one counter.
    FetchAdd = "fetch_add",
    /// Each rank gets from the next.
    RingGet = "ring_get",
    /// Each rank adds to a counter of the next, and fetches its old value.
    RingFetchAdd = "ring_fetch_add",
    /// Each rank puts to the next, and waits until that has landed.
    PutQuiet = "put_quiet",
    /// The same with many puts of a word, timed per put.
    PutBurst = "put_burst",
    /// Many non-blocking gets of a word from the next rank, timed per get.
    GetBurst = "get_burst",
    /// Many additions to counters of the next rank and a wait for them, timed per addition.
    AddBurst = "add_burst",
}

impl Operation {
    /// The operation with this [`name`](Self::name).
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|operation| operation.name() == name)
    }

    /// Whether it works on symmetric memory.
    pub fn is_one_sided(self) -> bool {
        self >= Self::PutSignal
    }

    /// Whether it takes exactly two ranks. The rest take any number.
    pub fn is_pairwise(self) -> bool {
        matches!(
            self,
            Self::Stream | Self::PingPong | Self::PutSignal | Self::Put | Self::Get | Self::FetchAdd
        )
    }

    /// The bytes of each of its elements.
    pub fn element_bytes(self) -> usize {
        let sums = (Self::AllReduce..=Self::Scan).contains(&self) || self == Self::AllReduceSymmetric;
        if sums { size_of::<f32>() } else { 1 }
    }

    /// Its bytes, if it has no other sizes.
    pub fn fixed_bytes(self) -> Option<usize> {
        match self {
            Self::Barrier | Self::Duplicate => Some(0),
            Self::FetchAdd | Self::RingFetchAdd | Self::PutBurst | Self::GetBurst | Self::AddBurst => {
                Some(size_of::<u64>())
            }
            _ => None,
        }
    }

    /// How many blocks of a case's length the input and the output have, on `ranks` ranks.
    pub fn blocks(self, ranks: usize) -> (usize, usize) {
        match self {
            Self::Gather | Self::AllGather | Self::AllGatherVarying => (1, ranks),
            Self::Scatter | Self::ReduceScatter => (ranks, 1),
            Self::AllToAll | Self::AllToAllVarying => (ranks, ranks),
            Self::Halo => (2, 2),
            Self::Burst => (WINDOW, WINDOW),
            Self::AllReduceOverlapped => (1, OVERLAPPED),
            _ => (1, 1),
        }
    }

    /// How many operations one round counts as.
    pub fn per_round(self) -> usize {
        match self {
            Self::Stream | Self::Burst | Self::PutBurst | Self::GetBurst | Self::AddBurst => WINDOW,
            Self::AllReduceOverlapped => OVERLAPPED,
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

    /// The bytes of its input or its output on `ranks` ranks, whichever is longer.
    pub fn buffer_bytes(self, ranks: usize) -> usize {
        let (input, output) = self.operation.blocks(ranks);
        self.bytes.saturating_mul(input.max(output))
    }

    /// The cases that are compared on any layout of ranks. Bursts of long messages are left out.
    pub fn on_layouts(sizes: &[usize]) -> Vec<Self> {
        let is_compared = |it: &Operation| !it.is_pairwise() && *it != Operation::AllReduceSymmetric;
        let sized = |operation: Operation| {
            let sizes = operation.fixed_bytes().map_or(sizes.to_vec(), |bytes| vec![bytes]);
            sizes
                .into_iter()
                .map(move |bytes| operation.of(bytes.next_multiple_of(operation.element_bytes())))
        };
        let cases = Operation::ALL.into_iter().filter(is_compared).flat_map(sized);
        cases.filter(|case| case.operation != Operation::Burst || case.bytes <= 64 << 10).collect()
    }

    /// The cases that are compared on two ranks, in the order in which the peers run them.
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
