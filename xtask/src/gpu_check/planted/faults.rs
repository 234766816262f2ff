//! The faults that `--planted` puts in its copy. None may stop a check before that has come to its own.

pub(super) struct Fault {
    /// The checks that must find it.
    pub(super) checks: &'static [&'static str],
    pub(super) what: &'static str,
    pub(super) file: &'static str,
    /// Some text of the file, and what takes its place.
    pub(super) change: [&'static str; 2],
    /// What the failure must say.
    pub(super) words: &'static str,
}

pub(super) const FAULTS: &[Fault] = &[
    Fault {
        checks: &["ptx"],
        what: "a kernel has changed and its PTX has not",
        file: "comm-gpu/kernels/kernels.cu",
        change: ["LOOKS_PER_REQUEST = 32", "LOOKS_PER_REQUEST = 33"],
        words: "kernels.cu is stale",
    },
    Fault {
        checks: &["clang", "hiprtc"],
        what: "the header calls a built-in that AMD lacks",
        file: "comm-gpu/include/unicomm/platform.h",
        change: ["__builtin_amdgcn_s_sleep(1)", "__builtin_amdgcn_s_doze(1)"],
        words: "__builtin_amdgcn_s_doze",
    },
    Fault {
        checks: &["cpu"],
        what: "a broadcast of the header mistakes a bad root",
        file: "comm-gpu/include/unicomm/collectives.h",
        change: ["root >= team.size ? Fault::NoSuchRank", "root >= team.size ? Fault::OutOfRange"],
        words: "\"header_faults\" failed at line",
    },
    Fault {
        checks: &["hip-5.2", "later-hip"],
        what: "a constant of HIP is wrong",
        file: "comm-gpu/src/driver/hip/raw.rs",
        change: ["hipErrorNotSupported = 801", "hipErrorNotSupported = 802"],
        words: "hipErrorNotSupported == 802",
    },
    Fault {
        checks: &["stand-in"],
        what: "a copy may overlap its source",
        file: "comm-gpu/src/team/one_sided.rs",
        change: ["remote.address != 0 && local.overlaps", "remote.address == 1 && local.overlaps"],
        words: "forbids a copy between ranges that overlap",
    },
    Fault {
        checks: &["hip-stand-in"],
        what: "HIP opens handles with the flag of another version",
        file: "comm-gpu/src/driver/hip/mod.rs",
        change: ["self.version.open_flags", "self.version.open_flags ^ 1"],
        words: "HIP requires",
    },
    Fault {
        checks: &["blas", "host-blas"],
        what: "a CBLAS is told to transpose where it should conjugate too",
        file: "comm-blas/src/backend/cblas/mod.rs",
        change: ["Op::Adjoint => 113", "Op::Adjoint => 112"],
        words: "on_library ... FAILED",
    },
    Fault {
        checks: &["clippy"],
        what: "a GPU back end has dead code",
        file: "comm-gpu/src/driver/cuda/load.rs",
        change: ["fn no_device(", "fn planted() {}\n\nfn no_device("],
        words: "`planted` is never used",
    },
    Fault {
        checks: &["ptxas"],
        what: "the PTX has an instruction that does not exist",
        file: "examples/gpu_heat/relax.ptx",
        change: ["ret;", "retreat;"],
        words: "retreat",
    },
    Fault {
        checks: &["nvcc", "nvrtc"],
        what: "a kernel calls a function of the host",
        file: "comm-gpu/tests/kernels/header.cu",
        change: ["UNICOMM_INLINE u32 pattern(", "inline u32 pattern("],
        words: "pattern",
    },
    Fault {
        checks: &["cuda"],
        what: "the toolkit's stub is not recognised",
        file: "comm-gpu/src/driver/cuda/load.rs",
        change: [
            "status.is(CUresult::CUDA_ERROR_STUB_LIBRARY)",
            "status.is(CUresult::CUDA_ERROR_NOT_PERMITTED)",
        ],
        words: "cuInit failed with status 34",
    },
    Fault {
        checks: &["link-hip"],
        what: "a linked build refuses its own runtime",
        file: "comm-gpu/src/driver/hip/load.rs",
        change: ["settings.libhip.is_some()", "settings.libhip.is_none()"],
        words: "this program is linked to its HIP",
    },
    Fault {
        checks: &["cublas"],
        what: "a constant of cuBLAS is wrong",
        file: "comm-blas/src/backend/gpu/raw.rs",
        change: ["(2, \"CUBLAS_OP_C\")", "(3, \"CUBLAS_OP_C\")"],
        words: "CUBLAS_OP_C == 3",
    },
    Fault {
        checks: &["hipblas"],
        what: "a constant of hipBLAS is wrong",
        file: "comm-blas/src/backend/gpu/raw.rs",
        change: ["(113, \"HIPBLAS_OP_C\")", "(114, \"HIPBLAS_OP_C\")"],
        words: "HIPBLAS_OP_C == 114",
    },
    Fault {
        checks: &["nccl", "rehearsal"],
        what: "the benchmark asks NCCL for the wrong operator",
        file: "comm-gpu/src/nccl/raw.rs",
        change: ["ncclMax = 2", "ncclMax = 3"],
        words: "ncclMax",
    },
];
