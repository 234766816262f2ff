//! Messages, collectives and one-sided access for parallel jobs.
//!
//! ```
//! use unicomm::{Op, Result};
//!
//! fn main() -> Result<()> {
//!     let world = unicomm::init()?;
//!     let mut total = [world.rank() as u64 + 1];
//!     world.all_reduce(&mut total, Op::Sum)?;
//!     println!("rank {} of {}: the sum is {}", world.rank(), world.size(), total[0]);
//!     world.finalize()
//! }
//! ```
//!
//! One build of that program runs in all of these ways:
//!
//! | Command | Ranks |
//! |---|---|
//! | `./app` | one |
//! | `UNICOMM_RANKS=4 ./app` | four on this machine, which [`init`] starts |
//! | `unicomm run -n 4 ./app` | four on this machine |
//! | `mpirun -n 4 ./app`, `srun ./app`, `torchrun --no-python ./app` | those that the launcher starts |
//!
//! [`Team`] has the operations, and [`Config`] the settings. [`threads`] runs ranks as threads of one
//! process, and [`processes`] runs them as processes from inside an ordinary `#[test]`.
//!
//! | For | See |
//! |---|---|
//! | Messages | [`Team::send`], [`Team::recv`], [`Team::send_recv`] |
//! | Collectives | [`Team::all_reduce`], [`Team::broadcast`], [`Team::all_to_all`] and their neighbours |
//! | Non-blocking calls | [`Pending`], which is a future too; [`Team::scope`]; [`wait_any`] |
//! | One-sided access | [`Symmetric`], [`Atomics`], [`Team::put_signal`], [`Team::with_local`] |
//! | Grids, halos, mailboxes and array files | [`patterns`] |
//! | Smaller teams, and threads | [`Team::split`], [`Context`] |
//! | Failures | [`Error`] |
//!
//! The module `gpu` needs the feature `cuda` or `hip`, and `blas` the feature of that name. The manual is in the
//! package's folder `docs`.

mod config;
mod grow;
mod link;
#[cfg(feature = "mpi")]
pub mod mpi;
mod processes;
mod session;

/// What the other crates of the workspace build on. Not covered by any promise of stability.
#[doc(hidden)]
pub mod internal {
    pub use crate::session::Session;
}

// Each item is named, here and below, so that nothing becomes public by being added to another crate.
pub use comm_core::{
    Atom, Atomics, BackendErrorKind, BlasChoice, BootstrapChoice, Choice, Cmp, Complex, Context, Error,
    GpuChoice, Indexed, IntegerAtom, LinkChoice, Lock, Op, Operand, Operation, Ordered, Pending, Received,
    Reduce, Remote, RemoteAtomic, Request, Result, Scope, Signal, Simd, Statistics, Status, Symmetric, Team,
    Topology, Waitable, bf16, f16, wait_any, wait_some,
};
pub use comm_pmi::UniqueId;

pub use self::config::Config;

/// Aligned, file-backed, shared and pooled buffers.
pub mod bytes {
    pub use comm_bytes::{Backing, Bytes, Chunks, Error, Pool, SharedMemory, Storage};
}

/// Grids, halo exchanges, mailboxes and array files.
pub mod patterns {
    pub use comm_patterns::{Block, Encoding, Grid, Halo, HaloPlan, Mailbox, Outbox, Phase, Plain};
    #[cfg(feature = "serde")]
    pub use comm_patterns::{Serialized, broadcast_value, gather_value, recv_value, send_value};

    /// A distributed array in one `.npy` file, which numpy and any number of ranks can read.
    ///
    /// Every call is collective. If it fails on one rank it fails on all, and the team stays usable unless a rank was lost.
    pub mod npy {
        pub use comm_patterns::npy::{Dtype, Element, Reader, read, write, write_bytes};
    }
}

/// BLAS on the host or a GPU, with whichever library is installed, and products across a team.
///
/// ```
/// use unicomm::blas::{Context, Matrix, MatrixMut, Order::RowMajor};
///
/// let world = unicomm::init()?;
/// let context = Context::new(&world)?;
/// let (a, mut c) = ([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [0.0; 4]);
/// let a = Matrix::new(&a, 2, 3, RowMajor)?;
/// context.gemm(1.0, a, a.transpose(), 0.0, MatrixMut::new(&mut c, 2, 2, RowMajor)?)?;
/// assert_eq!(c, [14.0, 32.0, 32.0, 77.0]);
/// world.finalize()?;
/// # Ok::<(), unicomm::Error>(())
/// ```
///
/// Across a team, each rank holds one block of each matrix:
///
/// ```
/// use unicomm::blas::{Context, Grid, Matrix, MatrixMut, Order::RowMajor};
///
/// unicomm::threads(4, |team| {
///     let (context, grid) = (Context::new(&team)?, Grid::new(&team)?);
///     let (rows, columns) = grid.block_of(6, 6);
///     let (m, n) = (rows.len(), columns.len());
///     let (ones, mut c) = (vec![1.0; m * n], vec![0.0; m * n]);
///     let a = Matrix::new(&ones, m, n, RowMajor)?;
///     context.summa(&grid, 1.0, a, a, 0.0, MatrixMut::new(&mut c, m, n, RowMajor)?)?;
///     assert_eq!(c, [6.0; 9]);
///     grid.finalize()
/// })?;
/// # Ok::<(), unicomm::Error>(())
/// ```
#[cfg(feature = "blas")]
pub mod blas {
    pub use comm_blas::{
        AtomicsMode, Backend, Context, Download, Element, Grid, Library, LiveHandle, MathMode, Matrix,
        MatrixMut, Number, Order, Place, PointerMode, Scalar, Vector, VectorMut, live_handles, shutdown,
    };
}

/// Symmetric arrays in GPU memory, and the verbs of a team on them, in the order of streams.
///
/// ```no_run
/// use unicomm::{Cmp, Op, Signal, gpu::Gpu};
///
/// let world = unicomm::init()?;
/// let gpu = Gpu::new(&world)?;
/// let (stream, data) = (gpu.device().stream()?, gpu.alloc::<f32>(1024)?);
/// stream.upload(&data, &[world.rank() as f32; 1024])?;
/// gpu.all_reduce(&data, Op::Sum, &stream)?;
///
/// // Hand the sums to the next rank, and wait for those of the previous one.
/// let (me, right) = (world.rank(), (world.rank() + 1) % world.size());
/// let (inbox, ready) = (gpu.alloc::<f32>(1024)?, gpu.alloc_flags(1)?);
/// gpu.put_signal(inbox.at(right, 0), &data, ready.at(right, 0), Signal::Set(1), &stream)?;
/// gpu.wait_until(ready.at(me, 0), Cmp::Eq, 1, &stream)?;
/// let mut sums = [0.0; 1024];
/// stream.download(&inbox, &mut sums)?;
/// gpu.finalize()?;
/// world.finalize()?;
/// # Ok::<(), unicomm::Error>(())
/// ```
#[cfg(any(feature = "cuda", feature = "hip"))]
pub mod gpu {
    pub use comm_gpu::{
        Array, Device, DeviceInfo, Flags, Gpu, Group, HEADER, KernelArray, KernelTeam, LiveHandle, Module,
        Number, Registration, Remote, RemoteFlag, Slice, Stream, Symmetric, Vendor, devices, live_handles,
    };
}

/// Joins the job that this process belongs to, and returns the team of all its ranks.
///
/// Every rank calls it once; a second call is an error. With no launcher the job has one rank, unless
/// `UNICOMM_RANKS` asks for more. Then this call never returns: the process starts that many copies of the
/// program, with the same arguments, and exits with their status. What comes before the call runs in each
/// copy as well, so call it early, before reading input or changing directory.
#[track_caller]
pub fn init() -> Result<Team> {
    Config::new().init()
}

/// Runs `body` on `ranks` threads of this process as one job, and returns the results in rank order.
///
/// If ranks fail, the error is the one that caused the others, and a rank's panic is raised again here.
/// It needs no [`init`], and any number of such jobs may run at once.
///
/// ```
/// let sums = unicomm::threads(3, |team| {
///     let mut sum = [team.rank()];
///     team.all_reduce(&mut sum, unicomm::Op::Sum)?;
///     Ok(sum[0])
/// })?;
/// assert_eq!(sums, [3, 3, 3]);
/// # Ok::<(), unicomm::Error>(())
/// ```
pub fn threads<R: Send>(ranks: usize, body: impl Fn(Team) -> Result<R> + Sync) -> Result<Vec<R>> {
    Config::new().threads(ranks, body)
}

/// Runs `body` in `ranks` processes as one job, from inside an ordinary `#[test]`, with no launcher.
///
/// ```
/// # /*
/// #[test]
/// # */
/// fn ranks_add_up() -> unicomm::Result<()> {
///     unicomm::processes(3, |team| {
///         let mut sum = [team.rank()];
///         team.all_reduce(&mut sum, unicomm::Op::Sum)?;
///         assert_eq!(sum, [3]);
///         team.finalize()
///     })
/// }
/// # ranks_add_up().unwrap();
/// ```
///
/// Each rank is the test binary, started again for this test alone. It runs the test from its beginning
/// up to this call, then `body`, and exits. So the code before the call runs in every rank and must take
/// the same path each time. Earlier calls of `processes` are not run again: they give what they gave.
/// Call it on the test's own thread, whose name says which test it is. On a program's main thread, the
/// ranks are that program with the same arguments.
///
/// The ranks' output, each line with its rank, is part of the test's output. They get no input, and are
/// bound to cores only if the setting `bind` is given.
///
/// # Errors
///
/// The error of the first rank to fail; [`Error::PeerLost`] if that rank was killed, aborted or exited
/// with a failing status; [`Error::Timeout`] after `UNICOMM_TEST_TIMEOUT`, by default two minutes; and
/// [`Error::Startup`] if a rank never came to this call.
///
/// # Panics
///
/// If a rank panics, with that rank's message.
#[track_caller]
pub fn processes(ranks: usize, body: impl FnOnce(Team) -> Result<()>) -> Result<()> {
    Config::new().processes(ranks, body)
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct ReadmeRuns;

#[cfg(doctest)]
#[doc = include_str!("../docs/getting-started.md")]
struct GettingStartedRuns;

#[cfg(doctest)]
#[doc = include_str!("../docs/failures.md")]
struct Failures;

#[cfg(doctest)]
#[doc = include_str!("../docs/patterns.md")]
struct PatternsRun;

#[cfg(doctest)]
#[doc = include_str!("../docs/requests.md")]
struct RequestsRun;

#[cfg(doctest)]
#[doc = include_str!("../tests/compile_fail.md")]
struct MisuseDoesNotCompile;
