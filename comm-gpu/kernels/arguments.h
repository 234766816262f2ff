// The parameters of the library's kernels, and the memory that those share. src/kernels/abi.rs has their
// twins, and says what the fields mean.

// A call that is not inlined passes its structures through memory, so from here on the compiler has no
// choice. It is also told the largest block, so that it keeps to the registers which that leaves a thread.
#if !defined(UNICOMM_OWN_PLATFORM)
#undef UNICOMM_INLINE
#undef UNICOMM_KERNEL
#endif
#if defined(UNICOMM_AMD)
#define UNICOMM_INLINE __attribute__((device, always_inline)) inline
#define UNICOMM_KERNEL extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, 512)))
#elif defined(__CUDA__)
#define UNICOMM_INLINE __attribute__((device, always_inline)) inline
#define UNICOMM_KERNEL extern "C" __attribute__((global, launch_bounds(512, 1)))
#elif defined(UNICOMM_NVIDIA)
#define UNICOMM_INLINE __device__ __forceinline__
#define UNICOMM_KERNEL extern "C" __global__ __launch_bounds__(512, 1)
#endif

// Goes before a loop over an array that must stay in registers.
#if defined(UNICOMM_OWN_PLATFORM)
#define UNICOMM_UNROLLED
#else
#define UNICOMM_UNROLLED _Pragma("unroll")
#endif

namespace unicomm::detail {

constexpr u32 MOST_MEMBERS = 64, MOST_BLOCKS = 64, LANES = 16, LANE_BYTES = 128 << 10;
constexpr u32 INLINE_MESSAGES = 32, MOST_MESSAGES = 4096, EVERY_MEMBER = ~0u;

enum class Element : u32 { U8, I8, U16, I16, U32, I32, U64, I64, F16, Bf16, F32, F64 };

struct Arithmetic {
    Element operand, result;
    Op op;
    u32 divisor;
};

struct Record {
    u64 signature[3], sequence, rank, input, site[20];
};

struct Evidence {
    u64 count, is_message;
    Record records[MOST_MEMBERS];
};

struct Member {
    u64 flags, bounce, flush, rank;
};

struct Clique {
    u64 members, state, evidence, half_bytes, slot_bytes;
    u32 index, size;
};

struct Turn {
    Team team;
    Clique clique;
    u64 number, publishes;
    Record record;
};

struct Offer {
    u64 bases, offset;
};

struct Collective {
    Turn turn;
    u64 input, output;
    Offer offer;
    u64 total, block, stride;
    u32 first_step, last_step, barriers, root, splits, relays, folds, unused;
    Arithmetic how;
};

struct Message {
    u64 address, bytes;
    Offer offer;
    u64 signature[3];
    u32 member, is_send, first_item, items;
};

struct Messages {
    Turn turn;
    u32 count, spilled, items, is_collective;
    Message last[INLINE_MESSAGES];
};

struct Spill {
    Team team;
    u64 to;
    Message messages[INLINE_MESSAGES];
};

struct Place {
    u32 position, member;
};

struct Pack {
    u64 vector, total, pitch, width, places, count, members, offset, stride;
    u32 member, unpacks;
};

struct Fold {
    u64 sources, offset, count, output, bytes;
    Arithmetic how;
};

struct Copy {
    Team team;
    u64 to, from, bytes;
};

struct Wait {
    Team team;
    u64 flag, value, cmp, ignores_abort;
};

struct Channel {
    u64 posted_by_peer, taken_by_peer, posted, taken;
    Record header, refusal;
};

struct Cursor {
    u32 message, chunk;
};

struct State {
    u64 rounds, owner, tickets, has_evidence;
    u64 sources[MOST_BLOCKS][MOST_MEMBERS];
    Cursor cursors[2 * MOST_MEMBERS * LANES];
    Message messages[MOST_MESSAGES];
};

}  // namespace unicomm::detail
