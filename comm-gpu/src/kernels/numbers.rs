//! The constants, sizes and codes that the host shares with device code. The tests compare each with its twin.

use super::{Channel, Record};

/// Makes every spin give up.
pub const ORDER_ABORT: u64 = 1;

/// Makes every spin serve the device's [`Requests`](super::Requests), even in a single thread.
pub const ORDER_SERVE: u64 = 2;

/// How many [`Requests`](super::Requests) can be pending.
pub const REQUEST_SLOTS: usize = 64;

/// The widest unit in which kernels load and store.
pub const VECTOR: usize = 16;

/// The most ranks in a clique. Each level of their fold costs registers.
pub const MOST_MEMBERS: usize = 64;

/// In place of a root.
pub const EVERY_MEMBER: u32 = u32::MAX;

/// The most blocks of a collective, each of which has its own flags.
pub const MOST_BLOCKS: usize = 64;

/// The most lanes over which a message is spread. It gets another for each [`LANE_BYTES`].
pub const LANES: usize = 16;

/// See [`LANES`].
pub const LANE_BYTES: usize = 128 << 10;

/// The most messages in a kernel's arguments.
pub const INLINE_MESSAGES: usize = 32;

/// The most messages in a group.
pub const MOST_MESSAGES: usize = 4096;

/// The most threads in a block of any of the library's kernels.
pub const MOST_THREADS: usize = 512;

/// How many contexts a rank's kernels can have at once.
pub const CONTEXTS: usize = 256;

/// Where in the work space of a team of `ranks` the lock is under which that rank's flags change.
pub const fn lock_row(ranks: usize) -> usize {
    3 * ranks * 8
}

/// The size of each rank's work space in a team of `ranks`, which the device header uses.
pub const fn work_bytes(ranks: usize) -> usize {
    4 * ranks * 8
}

/// The bytes with which a member's flags begin. The first block's row of flags follows them.
pub const FINISHED_BYTES: usize = 128;

/// The size of each member's flags in a clique of `members`.
pub const fn flag_bytes(members: usize) -> usize {
    FINISHED_BYTES + members * (MOST_BLOCKS * (8 + 2 * size_of::<Record>()) + LANES * size_of::<Channel>())
}

/// The lanes that carry a message of this length.
pub fn lanes_for(bytes: usize) -> u32 {
    (bytes / LANE_BYTES + 1).min(LANES) as u32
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
    /// Two of a rank's collectives or groups of messages ran at once.
    Overlap,
}

impl Fault {
    /// The fault in [`Status::fault`](super::Status::fault), and the rank that the call was aimed at or waited for.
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
            Overlap,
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
            Self::Overlap => {
                "ran beside another collective or message of its team; order the replays of graphs with the team's other calls"
            }
            Self::Mismatch => {
                "made a collective call that another rank made differently, or with a bad argument"
            }
        })
    }
}
