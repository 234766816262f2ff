// Who makes a call, how such a group copies, and how it releases what it has written.

namespace unicomm {

// The first argument of a call that one thread makes by itself.
struct Thread {};

// The first argument of a call that every thread of a warp makes, with the same arguments. It uses no shared
// memory and no barrier of the block, so other warps are free to make other calls.
struct Warp {};

// The first argument of a call that every thread of a block makes, with the same arguments.
struct Block {};

namespace detail {

UNICOMM_INLINE u32 member(Thread) { return 0; }
UNICOMM_INLINE u32 member(Warp) { return thread_in_warp(); }
UNICOMM_INLINE u32 member(Block) { return thread_in_block(); }
UNICOMM_INLINE u32 members(Thread) { return 1; }
UNICOMM_INLINE u32 members(Warp) { return threads_in_warp(); }
UNICOMM_INLINE u32 members(Block) { return threads_in_block(); }

// Even a lone thread stops the compiler here, since copies read memory as another type than it has.
UNICOMM_INLINE void join(Thread) { asm volatile("" ::: "memory"); }
UNICOMM_INLINE void join(Warp) { sync_warp(); }
UNICOMM_INLINE void join(Block) { sync_block(); }

// Lets a `release` by any member cover the stores of all.
UNICOMM_INLINE void join_stores(Thread) { join(Thread{}); }
UNICOMM_INLINE void join_stores(Warp) { sync_warp(); }
UNICOMM_INLINE void join_stores(Block) {
#if defined(UNICOMM_AMD)
    // A wavefront's fence waits only for its own stores, and the barrier need not wait for any.
    fence_system();
#endif
    sync_block();
}

// The first member's value, for all. It joins the group, so all see what that member has acquired.
UNICOMM_INLINE u64 share(Thread, u64 value) { return value; }
UNICOMM_INLINE u64 share(Warp, u64 value) {
    sync_warp();
    u32 low = read_lane(u32(value), 0), high = read_lane(u32(value >> 32), 0);
    return u64(high) << 32 | low;
}
UNICOMM_INLINE u64 share(Block, u64 value) {
    // The last use of the word may still have readers.
    sync_block();
    if (thread_in_block() == 0) *block_word() = value;
    sync_block();
    return *block_word();
}

// One of the members' faults, the same for all. It joins the group too.
UNICOMM_INLINE Fault agree(Thread, Fault fault) { return fault; }
UNICOMM_INLINE Fault agree(Warp, Fault fault) {
    sync_warp();
    u64 failed = ballot(fault != Fault::None);
    if (failed == 0) return Fault::None;
    u32 lane = 0;
    while (!(failed >> lane & 1)) lane++;
    return Fault(read_lane(u32(fault), lane));
}
UNICOMM_INLINE Fault agree(Block, Fault fault) {
    sync_block();
    if (thread_in_block() == 0) *block_word() = 0;
    sync_block();
    if (fault != Fault::None) store_word(block_word(), u64(fault));
    sync_block();
    return Fault(*block_word());
}

// Writes that reach some AMD GPUs over PCIe stay in a cache until this register is written.
UNICOMM_INLINE void flush_host_data_path(u64 flush) {
    if (HAS_HOST_DATA_PATH && flush != 0) {
        store_word(reinterpret_cast<u32*>(flush), 1);
        fence_system();
    }
}

// Orders earlier stores before a later one to a flag of the rank that has this register. Pairs with the
// `load_acquire` that sees the flag.
UNICOMM_INLINE void release(u64 flush) {
    fence_system();
    flush_host_data_path(flush);
}

// Gets a flag that was just written out of the same cache, since no later flush may come.
UNICOMM_INLINE void deliver(u64 flush) {
    if (HAS_HOST_DATA_PATH && flush != 0) release(flush);
}

struct alignas(16) Vector {
    u64 low, high;
};

template <class Unit>
UNICOMM_INLINE void copy_unit(Unit* to, const Unit* from) {
    *to = *from;
}

// One load and one store of 16 bytes. Clang makes two of each from an assignment of the whole structure.
UNICOMM_INLINE void copy_unit(Vector* to, const Vector* from) {
    u64 low = from->low, high = from->high;
    to->low = low;
    to->high = high;
}

// Copies the whole units, and gives the bytes in them.
template <class Unit, class Group>
UNICOMM_INLINE u64 copy_units(Group group, u64 to, u64 from, u64 bytes) {
    u64 units = bytes / sizeof(Unit);
    UNICOMM_ROLLED
    for (u64 unit = member(group); unit < units; unit += members(group)) {
        copy_unit(reinterpret_cast<Unit*>(to) + unit, reinterpret_cast<const Unit*>(from) + unit);
    }
    return units * sizeof(Unit);
}

// Copies in the widest units that the addresses allow. The caller joins the group before and after.
template <class Group>
UNICOMM_INLINE void copy(Group group, void* target, const void* source, u64 bytes) {
    u64 to = reinterpret_cast<u64>(target), from = reinterpret_cast<u64>(source), done = 0;
    if ((to | from) % 16 == 0) done = copy_units<Vector>(group, to, from, bytes);
    if ((to | from) % 8 == 0) done += copy_units<u64>(group, to + done, from + done, bytes - done);
    if ((to | from) % 4 == 0) done += copy_units<u32>(group, to + done, from + done, bytes - done);
    copy_units<u8>(group, to + done, from + done, bytes - done);
}

}  // namespace detail
}  // namespace unicomm
