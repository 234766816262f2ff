//! The structures and numbers that the host shares with device code.
//!
//! Each has a twin of the same name in `include/unicomm/state.h` or `kernels/arguments.h`, and the tests
//! have a C++ compiler compare the two. Device addresses are `u64`.

use bytemuck::{Pod, Zeroable};

/// Defines structures without padding, and lists their layouts for the comparison.
macro_rules! mirrored {
    ($($(#[$about:meta])* struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            $(#[$about])*
            #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $($(#[$doc])* pub $field: $type,)* }
        )*

        /// C++ conditions that hold if the twins are laid out as these are.
        pub fn layouts() -> Vec<String> {
            let mut all = Vec::new();
            $(
                let name = stringify!($name).replace("Array", "Array<char>");
                all.push(format!("sizeof({name}) == {}", size_of::<$name>()));
                all.push(format!("alignof({name}) == {}", align_of::<$name>()));
                $(
                    let (field, offset) = (stringify!($field), std::mem::offset_of!($name, $field));
                    all.push(format!("__builtin_offsetof({name}, {field}) == {offset}"));
                    all.push(format!("sizeof({name}::{field}) == {}", size_of::<$type>()));
                )*
            )*
            all
        }
    };
}

mirrored! {
    /// One rank's view of a team, passed by value to every kernel that communicates.
    struct Team {
        /// This rank.
        rank: u32,
        /// How many ranks there are.
        size: u32,
        /// This rank's number among the team's ranks on its node.
        local_rank: u32,
        /// How many those are.
        local_size: u32,
        /// This rank's work space: [`work_bytes`] of zeroed memory that peers can map.
        work: u64,
        /// A [`Peer`] for each rank, this one included, in device memory.
        peers: u64,
        /// The [`Status`], in pinned host memory that the device has mapped.
        status: u64,
        /// The device's [`Requests`], or 0.
        requests: u64,
        /// The number by which the host knows the call that launched the kernel, or 0 in a user's kernel.
        call: u64,
    }

    /// How to reach one rank.
    struct Peer {
        /// Its work space as mapped here, or 0 if it is not mapped.
        work: u64,
        /// The register that flushes its host data path cache, or 0 if it needs no flush.
        flush: u64,
        /// Its [`lock_row`] as mapped here if some rank maps it without atomics, and otherwise 0.
        lock: u64,
        /// 1 if this rank's atomics work in its memory.
        has_atomics: u64,
    }

    /// What the host and its kernels tell each other while they run.
    ///
    /// A word for each rank follows it. A long wait for that rank stores its milliseconds in the upper half, and its
    /// [`Team::call`] in the lower. This rank's own word stands for any rank.
    struct Status {
        /// [`ORDER_ABORT`] and [`ORDER_SERVE`], and in the upper half the host's clock in milliseconds.
        orders: u64,
        /// 0, or a kernel's report for [`Fault::decode`].
        fault: u64,
        /// 1 if a word for some rank has been written.
        has_long_waits: u64,
    }

    /// The head of a ring of [`REQUEST_SLOTS`] [`PutSignal`]s in pinned memory, which kernels carry out in order.
    struct Requests {
        /// How many the host has written.
        posted: u64,
        /// How many kernels have carried out.
        served: u64,
        /// Two zeroed words of device memory: the lock for serving one, and the count of kernels that only serve.
        lock: u64,
    }

    /// A symmetric array, passed by value.
    struct Array {
        /// For each rank of the team, the address here of its segment, or 0; and last, a number that
        /// names the segment on all ranks. The table is in device memory.
        bases: u64,
        /// The bytes from there to the first element.
        offset: u64,
        /// The elements that each rank has.
        len: u64,
    }

    /// The arguments of [`Kernel::OneShot`](super::Kernel::OneShot).
    struct OneShot {
        /// Every rank must be mapped, and [`ONE_SHOT_LEVELS`] limits their number.
        team: Team,
        /// Counts this team's one-shot calls from 1.
        epoch: u64,
        /// Any memory of this device, aligned for the element.
        input: u64,
        /// Likewise. It may equal `input`.
        output: u64,
        /// From one element to [`ONE_SHOT_BYTES`].
        bytes: u64,
        /// An [`Element`].
        element: u32,
        /// An [`operator`].
        op: u32,
    }

    /// The arguments of [`Kernel::TwoShot`](super::Kernel::TwoShot).
    struct TwoShot {
        /// Every rank must be mapped.
        team: Team,
        /// Counts this team's two-shot and barrier calls together, from 1.
        epoch: u64,
        /// Its `len` is not read.
        input: Array,
        /// Likewise. It may equal `input`.
        output: Array,
        /// The length of each.
        bytes: u64,
        /// An [`Element`].
        element: u32,
        /// An [`operator`].
        op: u32,
    }

    /// The arguments of [`Kernel::Barrier`](super::Kernel::Barrier).
    struct Barrier {
        /// Every rank must be mapped.
        team: Team,
        /// Counts this team's two-shot and barrier calls together, from 1.
        epoch: u64,
    }

    /// The arguments of [`Kernel::Fold`](super::Kernel::Fold).
    struct Fold {
        /// The operands in order, aligned for the element, if they fit here.
        inputs: [u64; FOLD_INPUTS],
        /// Otherwise they are the ranks' parts of this. Its `len` is not read.
        array: Array,
        /// How many operands there are, from 1 to 4,096.
        count: u64,
        /// It may equal one of the inputs.
        output: u64,
        /// The length of each.
        bytes: u64,
        /// An [`Element`].
        element: u32,
        /// An [`operator`].
        op: u32,
    }

    /// The arguments of [`Kernel::PutSignal`](super::Kernel::PutSignal).
    struct PutSignal {
        /// Its `peers` is not read.
        team: Team,
        /// Where the data goes, with any alignment.
        to: u64,
        /// Where it comes from.
        from: u64,
        /// Its length. With 0, the call is a signal alone.
        bytes: u64,
        /// The 64-bit flag, or 0 for none.
        flag: u64,
        /// What to store or add.
        value: u64,
        /// 1 to add, 0 to store.
        add: u64,
        /// The target's [`Peer::flush`].
        flush: u64,
        /// The target's [`Peer::lock`].
        lock: u64,
    }

    /// The arguments of [`Kernel::Wait`](super::Kernel::Wait).
    struct Wait {
        /// Its `peers` is not read.
        team: Team,
        /// A 64-bit flag of this rank, on its GPU or in pinned memory.
        flag: u64,
        /// The right side of the comparison, which is unsigned.
        value: u64,
        /// A [`comparison`].
        cmp: u64,
        /// 1 if only the flag may end the wait.
        ignores_abort: u64,
    }
}

impl PutSignal {
    /// The same, followed by a signal.
    pub fn with_signal(self, flag: u64, signal: comm_core::Signal) -> Self {
        match signal {
            comm_core::Signal::Add(value) => Self { flag, value, add: 1, ..self },
            comm_core::Signal::Set(value) => Self { flag, value, add: 0, ..self },
            _ => self,
        }
    }
}

/// Makes every spin give up.
pub const ORDER_ABORT: u64 = 1;

/// Makes every spin serve the device's [`Requests`], even in a single thread.
pub const ORDER_SERVE: u64 = 2;

/// How many [`Requests`] can be pending.
pub const REQUEST_SLOTS: usize = 64;

/// The longest vector of a one-shot all-reduce.
pub const ONE_SHOT_BYTES: usize = 64 << 10;

/// A one-shot all-reduce takes up to two to this power of ranks. Each level costs registers.
pub const ONE_SHOT_LEVELS: usize = 6;

/// The most blocks of a two-shot all-reduce, each of which has its own flags.
pub const MOST_BLOCKS: usize = 128;

/// The most threads in a block of any of the library's kernels.
pub const MOST_THREADS: usize = 512;

/// The most operands that a fold takes by their addresses.
pub const FOLD_INPUTS: usize = 8;

/// How many contexts a rank's kernels can have at once.
pub const CONTEXTS: usize = 256;

/// The bytes with which a work space begins, which only its owner touches.
const OWN_BYTES: usize = 4096;

/// Where in the work space of a team of `ranks` the lock is under which that rank's flags change.
pub const fn lock_row(ranks: usize) -> usize {
    OWN_BYTES + (MOST_BLOCKS + 3) * ranks * 8
}

/// The size of each rank's work space in a team of `ranks`: its own state, the flags and the packets.
pub const fn work_bytes(ranks: usize) -> usize {
    OWN_BYTES + ((MOST_BLOCKS + 4) * ranks * 8).next_multiple_of(128) + 2 * ranks * 2 * ONE_SHOT_BYTES
}

/// The types that kernels reduce.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[allow(missing_docs, reason = "each is named after its type")]
pub enum Element {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    Bf16,
    F32,
    F64,
}

/// The number of an operator in device code, if it has one.
pub fn operator(op: comm_core::Op) -> Option<u32> {
    use comm_core::Op::{And, Max, Min, Or, Prod, Sum, Xor};
    [Sum, Prod, Min, Max, And, Or, Xor].iter().position(|&known| known == op).map(|at| at as u32)
}

/// The number of a comparison in device code, if it has one.
pub fn comparison(cmp: comm_core::Cmp) -> Option<u64> {
    use comm_core::Cmp::{Eq, Ge, Gt, Le, Lt, Ne};
    [Eq, Ne, Lt, Le, Gt, Ge].iter().position(|&known| known == cmp).map(|at| at as u64)
}

/// Why a call in a kernel failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Fault {
    /// A spin gave up, because the host raised the abort flag or an earlier one had given up.
    Aborted = 1,
    /// A rank is not in the team.
    NoSuchRank,
    /// A rank's memory is not mapped here.
    Unmapped,
    /// An access goes past the end of an array.
    OutOfRange,
    /// A bad operator, stride or pointer, memory that overlaps, or a wait on another rank's flag.
    BadArgument,
    /// A context was used that had not been created, or was destroyed.
    BadContext,
    /// Another rank made a different collective call, or a bad one.
    Mismatch,
    /// Every context of the rank is in use.
    NoContext,
    /// An atomic was aimed at a rank whose link is not known to carry atomics.
    NoAtomics,
}

impl Fault {
    /// The fault in [`Status::fault`], and the rank that the call was aimed at or waited for.
    pub fn decode(word: u64) -> Option<(Self, usize)> {
        use Fault::*;
        let all = [
            Aborted,
            NoSuchRank,
            Unmapped,
            OutOfRange,
            BadArgument,
            BadContext,
            Mismatch,
            NoContext,
            NoAtomics,
        ];
        all.into_iter().find(|&fault| fault as u64 == word >> 32).map(|fault| (fault, word as u32 as usize))
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Aborted => "gave up a wait",
            Self::NoSuchRank => "named a rank that is not in the team",
            Self::Unmapped => "named a rank whose memory is not mapped",
            Self::OutOfRange => "went past the end of an array",
            Self::BadArgument => {
                "used a bad operator, stride or pointer, memory that overlaps, or another rank's flag in a wait"
            }
            Self::BadContext => "used a context that it had not created",
            Self::NoContext => return write!(f, "asked for a context while all {CONTEXTS} were in use"),
            Self::NoAtomics => {
                "used an atomic on a GPU to which there are no atomics, or which the rank cannot see (signals work there)"
            }
            Self::Mismatch => {
                "made a collective call that another rank made differently, or with a bad argument"
            }
        })
    }
}
