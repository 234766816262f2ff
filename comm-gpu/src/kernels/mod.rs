//! The library's kernels as the host sees them: their code, names, arguments and launch shapes.

mod abi;

pub use abi::*;

/// The kernels, compiled for NVIDIA GPUs from sm_70 on.
pub const PTX: &str = include_str!("../../kernels/kernels.ptx");

/// The kernels' source, for a compiler that is given [`HEADER`] as `unicomm.h`.
pub const SOURCE: &str = concat!(
    "#include \"unicomm.h\"\n#define UNICOMM_ONE_FILE\n",
    include_str!("../../kernels/arguments.h"),
    include_str!("../../kernels/vector.h"),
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

const TWO_SHOT_BYTES_PER_THREAD: usize = 64;

/// One of the library's kernels. Each has one parameter, the structure of the same name.
///
/// All are correct with any number of threads in a block, up to [`MOST_THREADS`]. A team's one-shot,
/// two-shot and barrier kernels must run one after another on each rank, in the same order on all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// An all-reduce in which each rank sends its vector to all, with flags inside the data. It spins.
    OneShot,
    /// An all-reduce in which each rank folds a slice for all. It spins, and needs one grid on all ranks.
    TwoShot,
    /// A barrier, in one block. It spins.
    Barrier,
    /// The pairwise fold of some buffers.
    Fold,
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
    pub const ALL: [Self; 8] = [
        Self::OneShot,
        Self::TwoShot,
        Self::Barrier,
        Self::Fold,
        Self::PutSignal,
        Self::Wait,
        Self::Serve,
        Self::Empty,
    ];

    /// Its symbol.
    pub fn name(self) -> &'static std::ffi::CStr {
        match self {
            Self::OneShot => c"unicomm_one_shot",
            Self::TwoShot => c"unicomm_two_shot",
            Self::Barrier => c"unicomm_barrier",
            Self::Fold => c"unicomm_fold",
            Self::PutSignal => c"unicomm_put_signal",
            Self::Wait => c"unicomm_wait",
            Self::Serve => c"unicomm_serve",
            Self::Empty => c"unicomm_empty",
        }
    }

    /// The most bytes to size a two-shot grid for. Its blocks spin, so they take at most half of the
    /// multiprocessors: all run at once, and leave room for a kernel that a peer needs first.
    pub fn two_shot_bytes(multiprocessors: usize) -> usize {
        (multiprocessors / 2).max(1) * MOST_THREADS * TWO_SHOT_BYTES_PER_THREAD
    }

    /// The blocks, and the threads in each, for a call with these `bytes` in its arguments.
    pub fn shape(self, bytes: usize) -> (u32, u32) {
        let (bytes_per_thread, most_blocks) = match self {
            Self::OneShot => (8, 16),
            Self::TwoShot => (TWO_SHOT_BYTES_PER_THREAD, MOST_BLOCKS),
            Self::Fold => (16, 2048),
            Self::PutSignal => (16, 1),
            Self::Barrier => return (1, 64),
            Self::Wait => return (1, 128),
            Self::Serve => return (1, MOST_THREADS as u32),
            Self::Empty => return (1, 1),
        };
        let wanted = bytes.div_ceil(bytes_per_thread).max(1);
        let threads = wanted.min(MOST_THREADS).next_multiple_of(32);
        (wanted.div_ceil(threads).min(most_blocks) as u32, threads as u32)
    }
}
