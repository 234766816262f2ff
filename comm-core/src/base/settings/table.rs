//! The one table that defines every setting.

/// Hands the table to the macro `$callback`, so that the struct of settings, its reader and the facade's `Config`
/// are made from the same rows. A row is its help, field, type, variable, default and syntax.
#[doc(hidden)]
#[macro_export]
macro_rules! with_settings_table {
    ($callback:ident) => {
        $callback! {
            /// With no launcher present, start this many ranks on this machine.
            ranks: Option<usize>, "UNICOMM_RANKS", None, RANKS;
            /// Whether the local launcher gives each rank cores of its own, when the ranks fit.
            bind: bool, "UNICOMM_BIND", true, SWITCH;
            /// Whether the local launcher starts each line of output with its rank.
            prefix_output: bool, "UNICOMM_PREFIX_OUTPUT", false, SWITCH;
            /// How long the local launcher lets ranks report and leave, after a failure or Ctrl-C.
            grace: Duration, "UNICOMM_GRACE", Duration::from_secs(5), TIME;
            /// Whether the program handles lost ranks, so that its launcher should leave the survivors alone.
            keep_going: bool, "UNICOMM_KEEP_GOING", false, SWITCH;
            /// How ranks find each other; `local` ignores the variables of outside launchers.
            bootstrap: BootstrapChoice, "UNICOMM_BOOTSTRAP", BootstrapChoice::Auto, BOOTSTRAP;
            /// What carries data between nodes; `auto` takes MPI in a job that starts through it, else UCX where that has a fast device, else TCP.
            link: LinkChoice, "UNICOMM_LINK", LinkChoice::Auto, LINK;
            /// The network interfaces on which the TCP link listens, best first; those from a `^` on are excluded.
            interface: Option<String>, "UNICOMM_INTERFACE", None, INTERFACES;
            /// How long the network to another node may be silent before its ranks count as lost; also that between `unicomm run` and a host.
            link_timeout: Option<Duration>, "UNICOMM_LINK_TIMEOUT", Some(Duration::from_secs(60)), SILENCE;
            /// The PMIx client library to load.
            libpmix: Option<PathBuf>, "UNICOMM_LIBPMIX", None, LIBRARY;
            /// The MPI library to load.
            libmpi: Option<PathBuf>, "UNICOMM_LIBMPI", None, LIBRARY;
            /// The UCX library to load.
            libucp: Option<PathBuf>, "UNICOMM_LIBUCP", None, LIBRARY;
            /// The longest wait for an outside launcher, or for the ranks of a TCP rendezvous, to answer.
            startup_timeout: Duration, "UNICOMM_STARTUP_TIMEOUT", Duration::from_secs(120), POSITIVE_TIME;
            /// The name or address of the node on which the ranks of a TCP rendezvous meet.
            rendezvous_host: Option<String>, "UNICOMM_RENDEZVOUS_HOST", None, HOST;
            /// The port on which the host of a TCP rendezvous listens.
            rendezvous_port: Option<u16>, "UNICOMM_RENDEZVOUS_PORT", None, PORT;
            /// What a rank must prove that it knows to join a TCP rendezvous; `none` admits only the job's user, and `off` anybody.
            secret: Option<String>, "UNICOMM_SECRET", None, SECRET;
            /// The longest wait in any operation of a team.
            timeout: Option<Duration>, "UNICOMM_TIMEOUT", None, TIME_LIMIT;
            /// How long a wait lasts before it is reported on stderr.
            warn_after: Option<Duration>, "UNICOMM_WARN_AFTER", Some(Duration::from_secs(30)), TIME_LIMIT;
            /// Whether waits spin before they sleep; `auto` spins only when each rank has a core.
            spin: Choice, "UNICOMM_SPIN", Choice::Auto, CHOICE;
            /// Whether large transfers read the peer's memory directly, with `process_vm_readv`.
            single_copy: Choice, "UNICOMM_SINGLE_COPY", Choice::Auto, CHOICE;
            /// Whether large copies use stores that bypass the cache.
            non_temporal: Choice, "UNICOMM_NON_TEMPORAL", Choice::Auto, CHOICE;
            /// The bytes in each of a rank's rings, rounded up to a power of two; `auto` suits the L2 cache.
            ring_size: Option<usize>, "UNICOMM_RING_SIZE", None, RING_SIZE;
            /// The vector instructions that reductions use; `auto` takes the best that the CPU has.
            simd: Option<Simd>, "UNICOMM_SIMD", None, SIMD;
            /// Whose GPUs to use.
            gpu: GpuChoice, "UNICOMM_GPU", GpuChoice::Auto, GPU;
            /// This rank's GPU; `auto` deals the visible ones out to the ranks of a node in turn.
            gpu_device: Option<usize>, "UNICOMM_GPU_DEVICE", None, DEVICE;
            /// Whether ranks of a node map each other's GPU memory; `auto` does wherever the driver allows, and `on` makes a refusal an error.
            gpu_map: Choice, "UNICOMM_GPU_MAP", Choice::Auto, CHOICE;
            /// Whether GPUs wait for each other in kernels; `auto` does unless ranks of the job share a GPU.
            gpu_spin: Choice, "UNICOMM_GPU_SPIN", Choice::Auto, CHOICE;
            /// Whether GPU data goes between nodes through NCCL or RCCL; `auto` does if every rank can start it, and `on` makes anything else an error.
            gpu_nccl: Choice, "UNICOMM_GPU_NCCL", Choice::Auto, CHOICE;
            /// Whether a process that ends well lists the GPU memory and handles that it never freed.
            gpu_report_leaks: bool, "UNICOMM_GPU_REPORT_LEAKS", true, SWITCH;
            /// The CUDA driver library to load.
            libcuda: Option<PathBuf>, "UNICOMM_LIBCUDA", None, LIBRARY;
            /// The NVRTC library that compiles users' kernels which come without PTX.
            libnvrtc: Option<PathBuf>, "UNICOMM_LIBNVRTC", None, LIBRARY;
            /// The NCCL library, or on AMD the RCCL library, that carries GPU data between nodes.
            libnccl: Option<PathBuf>, "UNICOMM_LIBNCCL", None, LIBRARY;
            /// The HIP runtime library to load.
            libhip: Option<PathBuf>, "UNICOMM_LIBHIP", None, LIBRARY;
            /// Whose BLAS multiplies on the host; `auto` takes an installed library, else the built-in one.
            blas: BlasChoice, "UNICOMM_BLAS", BlasChoice::Auto, BLAS;
            /// The threads of each rank's host BLAS; `auto` shares a node's cores out among its ranks.
            blas_threads: Option<usize>, "UNICOMM_BLAS_THREADS", None, THREADS;
            /// Whether making and destroying each BLAS context is reported on stderr.
            blas_log: bool, "UNICOMM_BLAS_LOG", false, SWITCH;
            /// The host CBLAS library to load.
            libblas: Option<PathBuf>, "UNICOMM_LIBBLAS", None, LIBRARY;
            /// The cuBLAS library to load.
            libcublas: Option<PathBuf>, "UNICOMM_LIBCUBLAS", None, LIBRARY;
            /// The hipBLAS library to load.
            libhipblas: Option<PathBuf>, "UNICOMM_LIBHIPBLAS", None, LIBRARY;
            /// Whether each rank counts its calls, bytes and time spent waiting.
            statistics: bool, "UNICOMM_STATISTICS", false, SWITCH;
            /// The file to which a timeline of all ranks' calls is written, for Perfetto.
            trace: Option<PathBuf>, "UNICOMM_TRACE", None, FILE;
            /// The most calls of each rank that the timeline holds.
            trace_limit: u64, "UNICOMM_TRACE_LIMIT", 100_000, COUNT;
            /// The longest that the ranks of one call of `processes` may run.
            test_timeout: Option<Duration>, "UNICOMM_TEST_TIMEOUT", Some(Duration::from_secs(120)), TIME_LIMIT;
        }
    };
}
