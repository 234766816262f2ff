// All that differs between the vendors and their compilers: thread numbers, barriers, warps, atomics and
// `f16`.

#if defined(UNICOMM_OWN_PLATFORM)
// The includer has defined what the two branches below do.
#elif defined(__HIP__)
#define UNICOMM_AMD 1
#elif defined(__CUDA__) || defined(__CUDACC__) || defined(__CUDACC_RTC__)
#define UNICOMM_NVIDIA 1
#else
#error "unicomm.h is for device code: compile it as CUDA or HIP"
#endif

// Clang has no `__device__` without the vendor's headers, and NVRTC has no attribute for it.
#if defined(__HIP__) || defined(__CUDA__)
#define UNICOMM_DEVICE __attribute__((device))
#define UNICOMM_KERNEL extern "C" __attribute__((global))
#define UNICOMM_SHARED __attribute__((shared))
#define UNICOMM_OUTLINED __attribute__((device, noinline)) inline
#elif defined(UNICOMM_NVIDIA)
#define UNICOMM_DEVICE __device__
#define UNICOMM_KERNEL extern "C" __global__
#define UNICOMM_SHARED __shared__
#define UNICOMM_OUTLINED static __device__ __noinline__
#endif
#define UNICOMM_INLINE UNICOMM_DEVICE inline

// Goes before a loop that unrolling would only make longer.
#if defined(UNICOMM_OWN_PLATFORM)
#define UNICOMM_ROLLED
#else
#define UNICOMM_ROLLED _Pragma("unroll 1")
#endif

namespace unicomm {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#if defined(UNICOMM_NVIDIA)

#if defined(__CUDA__)
#define UNICOMM_READ(builtin, special, axis) u32(__nvvm_read_ptx_sreg_##special##_##axis())
#else
#define UNICOMM_READ(builtin, special, axis) builtin.axis
#endif
#define UNICOMM_THREAD(axis) UNICOMM_READ(threadIdx, tid, axis)
#define UNICOMM_THREADS(axis) UNICOMM_READ(blockDim, ntid, axis)
#define UNICOMM_BLOCK(axis) UNICOMM_READ(blockIdx, ctaid, axis)
#define UNICOMM_BLOCKS(axis) UNICOMM_READ(gridDim, nctaid, axis)

UNICOMM_INLINE void sync_block() { __syncthreads(); }

namespace detail {

UNICOMM_INLINE u32 warp_shift() { return 5; }
UNICOMM_INLINE void pause() {}

UNICOMM_INLINE float widen_half(u16 bits) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
    return wide;
}

UNICOMM_INLINE u16 narrow_half(float wide) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(wide));
    return bits;
}

}  // namespace detail

#elif defined(UNICOMM_AMD)

#define UNICOMM_THREAD(axis) __builtin_amdgcn_workitem_id_##axis()
#define UNICOMM_THREADS(axis) u32(__builtin_amdgcn_workgroup_size_##axis())
#define UNICOMM_BLOCK(axis) __builtin_amdgcn_workgroup_id_##axis()
#define UNICOMM_BLOCKS(axis) (__builtin_amdgcn_grid_size_##axis() / UNICOMM_THREADS(axis))

UNICOMM_INLINE void sync_block() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

namespace detail {

// Older compilers have only the macro, and later ones only the built-in.
#if defined(__AMDGCN_WAVEFRONT_SIZE) && !__has_builtin(__builtin_amdgcn_wavefrontsize)
UNICOMM_INLINE u32 warp_shift() { return __AMDGCN_WAVEFRONT_SIZE == 64 ? 6 : 5; }
#else
UNICOMM_INLINE u32 warp_shift() { return __builtin_amdgcn_wavefrontsize() == 64 ? 6 : 5; }
#endif

UNICOMM_INLINE void pause() { __builtin_amdgcn_s_sleep(1); }
UNICOMM_INLINE float widen_half(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
UNICOMM_INLINE u16 narrow_half(float wide) { return __builtin_bit_cast(u16, _Float16(wide)); }

}  // namespace detail

#endif

#if !defined(UNICOMM_OWN_PLATFORM)

// Threads and blocks are numbered through all three dimensions.
UNICOMM_INLINE u32 thread_in_block() {
    return UNICOMM_THREAD(x) +
           UNICOMM_THREADS(x) * (UNICOMM_THREAD(y) + UNICOMM_THREADS(y) * UNICOMM_THREAD(z));
}
UNICOMM_INLINE u32 threads_in_block() { return UNICOMM_THREADS(x) * UNICOMM_THREADS(y) * UNICOMM_THREADS(z); }
UNICOMM_INLINE u64 block_in_grid() {
    return UNICOMM_BLOCK(x) +
           u64(UNICOMM_BLOCKS(x)) * (UNICOMM_BLOCK(y) + UNICOMM_BLOCKS(y) * UNICOMM_BLOCK(z));
}
UNICOMM_INLINE u64 blocks_in_grid() { return u64(UNICOMM_BLOCKS(x)) * UNICOMM_BLOCKS(y) * UNICOMM_BLOCKS(z); }

namespace detail {

// One word that the threads of a block share.
UNICOMM_INLINE u64* block_word() {
    static UNICOMM_SHARED u64 word;
    return &word;
}

}  // namespace detail

#endif

#undef UNICOMM_READ
#undef UNICOMM_THREAD
#undef UNICOMM_THREADS
#undef UNICOMM_BLOCK
#undef UNICOMM_BLOCKS

// A warp, or wavefront, is a run of `1 << warp_shift()` threads of a block. The last one may have fewer.
// These shift, because clang learns AMD's width too late to simplify a division by it.
UNICOMM_INLINE u32 warp_in_block() { return thread_in_block() >> detail::warp_shift(); }
UNICOMM_INLINE u32 warps_in_block() { return ((threads_in_block() - 1) >> detail::warp_shift()) + 1; }
UNICOMM_INLINE u32 thread_in_warp() { return thread_in_block() & ((1u << detail::warp_shift()) - 1); }
UNICOMM_INLINE u32 threads_in_warp() {
    u32 width = 1u << detail::warp_shift(), rest = threads_in_block() - warp_in_block() * width;
    return rest < width ? rest : width;
}

// All threads of a warp call each of these. `read_lane` gives the value of the thread that they all name, and
// `ballot` a bit for each thread that says yes. Only `sync_warp` orders accesses to memory.
#if defined(UNICOMM_NVIDIA)

namespace detail {

// Not the active threads, which may be only some of those that are on their way to the call.
UNICOMM_INLINE u32 warp_mask() { return ~0u >> (32 - threads_in_warp()); }

UNICOMM_INLINE u32 read_lane(u32 value, u32 lane) {
    u32 read;
    asm volatile("shfl.sync.idx.b32 %0, %1, %2, 31, %3;"
                 : "=r"(read)
                 : "r"(value), "r"(lane), "r"(warp_mask()));
    return read;
}

UNICOMM_INLINE u64 ballot(bool yes) {
    u32 lanes;
    asm volatile("{ .reg .pred yes; setp.ne.u32 yes, %1, 0; vote.sync.ballot.b32 %0, yes, %2; }"
                 : "=r"(lanes)
                 : "r"(u32(yes)), "r"(warp_mask()));
    return lanes;
}

}  // namespace detail

UNICOMM_INLINE void sync_warp() { asm volatile("bar.warp.sync %0;" ::"r"(detail::warp_mask()) : "memory"); }

#elif defined(UNICOMM_AMD)

namespace detail {

UNICOMM_INLINE u32 read_lane(u32 value, u32 lane) { return u32(__builtin_amdgcn_readlane(value, lane)); }

// Unlike the built-ins that are named for it, this comparison serves both widths and old compilers.
UNICOMM_INLINE u64 ballot(bool yes) {
    constexpr int NOT_EQUAL = 33;
    return __builtin_amdgcn_uicmp(u32(yes), 0, NOT_EQUAL);
}

}  // namespace detail

// The threads of a wavefront run in step, so this only has to stop the compiler.
UNICOMM_INLINE void sync_warp() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

#endif

// Atomic accesses to words of 32 and 64 bits. All have the scope of the whole system, since peers are
// other devices, and all but `load_acquire` are relaxed.
namespace detail {

#if defined(UNICOMM_NVIDIA)

constexpr bool HAS_HOST_DATA_PATH = false;

UNICOMM_INLINE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
// Also keeps a later load from passing an earlier store.
UNICOMM_INLINE void fence_total() { asm volatile("fence.sc.sys;" ::: "memory"); }

#define UNICOMM_LOAD(name, Word, instruction, reg)                                   \
    UNICOMM_INLINE Word name(const Word* at) {                                       \
        Word seen;                                                                   \
        asm volatile(instruction " %0, [%1];" : "=" reg(seen) : "l"(at) : "memory"); \
        return seen;                                                                 \
    }
#define UNICOMM_UPDATE(name, Word, instruction, reg)                  \
    UNICOMM_INLINE Word name(Word* at, Word value) {                  \
        Word old;                                                     \
        asm volatile("atom.relaxed.sys." instruction " %0, [%1], %2;" \
                     : "=" reg(old)                                   \
                     : "l"(at), reg(value)                            \
                     : "memory");                                     \
        return old;                                                   \
    }
#define UNICOMM_ATOMICS(Word, bits, reg)                                                     \
    UNICOMM_LOAD(load_word, Word, "ld.relaxed.sys.u" bits, reg)                              \
    UNICOMM_LOAD(load_acquire, Word, "ld.acquire.sys.u" bits, reg)                           \
    UNICOMM_UPDATE(add_word, Word, "add.u" bits, reg)                                        \
    UNICOMM_UPDATE(and_word, Word, "and.b" bits, reg)                                        \
    UNICOMM_UPDATE(or_word, Word, "or.b" bits, reg)                                          \
    UNICOMM_UPDATE(xor_word, Word, "xor.b" bits, reg)                                        \
    UNICOMM_UPDATE(swap_word, Word, "exch.b" bits, reg)                                      \
    UNICOMM_INLINE void store_word(Word* at, Word value) {                                   \
        asm volatile("st.relaxed.sys.u" bits " [%0], %1;" ::"l"(at), reg(value) : "memory"); \
    }                                                                                        \
    UNICOMM_INLINE Word compare_swap_word(Word* at, Word expected, Word value) {             \
        Word old;                                                                            \
        asm volatile("atom.relaxed.sys.cas.b" bits " %0, [%1], %2, %3;"                      \
                     : "=" reg(old)                                                          \
                     : "l"(at), reg(expected), reg(value)                                    \
                     : "memory");                                                            \
        return old;                                                                          \
    }

#else

constexpr bool HAS_HOST_DATA_PATH = true;

UNICOMM_INLINE void fence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
UNICOMM_INLINE void fence_total() { fence_system(); }

#define UNICOMM_LOAD(name, Word, order) \
    UNICOMM_INLINE Word name(const Word* at) { return __atomic_load_n(at, order); }
#define UNICOMM_UPDATE(name, Word, builtin) \
    UNICOMM_INLINE Word name(Word* at, Word value) { return builtin(at, value, __ATOMIC_RELAXED); }
#define UNICOMM_ATOMICS(Word, bits, reg)                                                                    \
    UNICOMM_LOAD(load_word, Word, __ATOMIC_RELAXED)                                                         \
    UNICOMM_LOAD(load_acquire, Word, __ATOMIC_ACQUIRE)                                                      \
    UNICOMM_UPDATE(add_word, Word, __atomic_fetch_add)                                                      \
    UNICOMM_UPDATE(and_word, Word, __atomic_fetch_and)                                                      \
    UNICOMM_UPDATE(or_word, Word, __atomic_fetch_or)                                                        \
    UNICOMM_UPDATE(xor_word, Word, __atomic_fetch_xor)                                                      \
    UNICOMM_UPDATE(swap_word, Word, __atomic_exchange_n)                                                    \
    UNICOMM_INLINE void store_word(Word* at, Word value) { __atomic_store_n(at, value, __ATOMIC_RELAXED); } \
    UNICOMM_INLINE Word compare_swap_word(Word* at, Word expected, Word value) {                            \
        __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);       \
        return expected;                                                                                    \
    }

#endif

UNICOMM_ATOMICS(u32, "32", "r")
UNICOMM_ATOMICS(u64, "64", "l")

#undef UNICOMM_LOAD
#undef UNICOMM_UPDATE
#undef UNICOMM_ATOMICS

}  // namespace detail
}  // namespace unicomm
