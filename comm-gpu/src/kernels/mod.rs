//! The library's kernels as the host sees them: their code, names, arguments and launch shapes.

mod abi;
mod numbers;

pub use abi::*;
pub use numbers::*;

/// The kernels, compiled for NVIDIA GPUs from sm_70 on.
pub const PTX: &str = include_str!("../../kernels/kernels.ptx");

/// The kernels' source, for a compiler that is given [`HEADER`] as `unicomm.h`.
pub const SOURCE: &str = concat!(
    "#include \"unicomm.h\"\n#define UNICOMM_ONE_FILE\n",
    include_str!("../../kernels/arguments.h"),
    include_str!("../../kernels/copy.h"),
    include_str!("../../kernels/fold.h"),
    include_str!("../../kernels/clique.h"),
    include_str!("../../kernels/collective.h"),
    include_str!("../../kernels/messages.h"),
    include_str!("../../kernels/kernels.cu"),
);

/// The device header `unicomm.h` as one text that includes nothing, for compilers that run in the program.
pub const HEADER: &str = concat!(
    "#ifndef UNICOMM_H\n#define UNICOMM_H\n",
    include_str!("../../include/unicomm/platform.h"),
    include_str!("../../include/unicomm/state.h"),
    include_str!("../../include/unicomm/arithmetic.h"),
    include_str!("../../include/unicomm/groups.h"),
    include_str!("../../include/unicomm/updates.h"),
    include_str!("../../include/unicomm/requests.h"),
    include_str!("../../include/unicomm/waiting.h"),
    include_str!("../../include/unicomm/one_sided.h"),
    include_str!("../../include/unicomm/transfers.h"),
    include_str!("../../include/unicomm/conditions.h"),
    include_str!("../../include/unicomm/collectives.h"),
    "#endif\n",
);

/// One of the library's kernels. Each has one parameter, the structure of the same name.
///
/// All are correct with any number of threads in a block, up to [`MOST_THREADS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// Any collective of a clique whose blocks have one length. It spins, and needs one grid on all members.
    Collective,
    /// A group of sends and receives in a clique. It spins.
    Messages,
    /// Stores those of a group's messages that do not fit its arguments, in one block.
    Spill,
    /// Copies blocks to or from the bounce space.
    Pack,
    /// The pairwise fold of some buffers.
    Fold,
    /// A copy, unless the team has ended.
    Copy,
    /// A copy and then a signal, in one block.
    PutSignal,
    /// A wait for a flag, in one block that serves the device's [`Requests`] meanwhile. It spins.
    Wait,
    /// Serves [`Requests`] until none is left, in one block. Its parameter is their address.
    Serve,
    /// Does nothing, to time a launch. Its parameter is a `u64`.
    Empty,
}

impl Kernel {
    /// Every kernel, each at the position that `kernel as usize` gives.
    pub const ALL: [Self; 10] = [
        Self::Collective,
        Self::Messages,
        Self::Spill,
        Self::Pack,
        Self::Fold,
        Self::Copy,
        Self::PutSignal,
        Self::Wait,
        Self::Serve,
        Self::Empty,
    ];

    /// The work for which a kernel with many blocks gets another: four vectors for each thread.
    pub const BYTES_PER_BLOCK: usize = MOST_THREADS * 4 * VECTOR;

    /// Its symbol.
    pub fn name(self) -> &'static std::ffi::CStr {
        match self {
            Self::Collective => c"unicomm_collective",
            Self::Messages => c"unicomm_messages",
            Self::Spill => c"unicomm_spill",
            Self::Pack => c"unicomm_pack",
            Self::Fold => c"unicomm_fold",
            Self::Copy => c"unicomm_copy",
            Self::PutSignal => c"unicomm_put_signal",
            Self::Wait => c"unicomm_wait",
            Self::Serve => c"unicomm_serve",
            Self::Empty => c"unicomm_empty",
        }
    }

    /// The most bytes to size a grid for whose blocks spin. They take at most half of the multiprocessors: all run
    /// at once, and leave room for a kernel that a peer needs first.
    pub fn resident_bytes(multiprocessors: usize) -> usize {
        (multiprocessors / 2).max(1) * Self::BYTES_PER_BLOCK
    }

    /// The blocks, and the threads in each, for so many bytes of work.
    pub fn shape(self, bytes: usize) -> (u32, u32) {
        let most_blocks = match self {
            Self::Collective | Self::Messages => MOST_BLOCKS,
            Self::Pack | Self::Fold | Self::Copy => 1024,
            Self::PutSignal => 1,
            Self::Spill | Self::Wait => return (1, 128),
            Self::Serve => return (1, MOST_THREADS as u32),
            Self::Empty => return (1, 1),
        };
        // Even a collective with no data has the members' records to write.
        let least_threads = if self == Self::Collective { 128 } else { 32 };
        let threads = bytes.div_ceil(VECTOR).clamp(least_threads, MOST_THREADS).next_multiple_of(32);
        (bytes.div_ceil(Self::BYTES_PER_BLOCK).clamp(1, most_blocks) as u32, threads as u32)
    }
}
