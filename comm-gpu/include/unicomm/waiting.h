// Who makes a call, and the two things that all synchronisation is built on: a release and a spin.

namespace unicomm {

// The first argument of a call that one thread makes by itself.
struct Thread {};

// The first argument of a call that every thread of a block makes, with the same arguments.
struct Block {};

// How a flag is compared with a value: the flag is on the left.
enum class Cmp : u32 { Eq, Ne, Lt, Le, Gt, Ge };

namespace detail {

UNICOMM_INLINE u32 member(Thread) { return 0; }
UNICOMM_INLINE u32 member(Block) { return thread_in_block(); }
UNICOMM_INLINE u32 members(Thread) { return 1; }
UNICOMM_INLINE u32 members(Block) { return threads_in_block(); }

// Even a lone thread stops the compiler here, since copies read memory as another type than it has.
UNICOMM_INLINE void join(Thread) { asm volatile("" ::: "memory"); }
UNICOMM_INLINE void join(Block) { sync_block(); }

// Lets a `release` by any member cover the stores of all.
UNICOMM_INLINE void join_stores(Thread) { join(Thread{}); }
UNICOMM_INLINE void join_stores(Block) {
#if defined(UNICOMM_AMD)
    // A wavefront's fence waits only for its own stores, and the barrier need not wait for any.
    fence_system();
#endif
    sync_block();
}

// The first member's value, for all.
UNICOMM_INLINE u64 share(Thread, u64 value) { return value; }
UNICOMM_INLINE u64 share(Block, u64 value) {
    // The last use of the word may still have readers.
    sync_block();
    if (thread_in_block() == 0) *block_word() = value;
    sync_block();
    return *block_word();
}

// One of the members' faults, the same for all.
UNICOMM_INLINE Fault agree(Thread, Fault fault) { return fault; }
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

// The abort flag is in host memory, so reading it costs as much as many looks at a flag.
constexpr u32 LOOKS_PER_ABORT_CHECK = 256;

// Every wait is this loop. `rank` is whom it waits for.
template <class Done>
UNICOMM_INLINE Fault spin(const Team& team, u32 rank, Done is_done) {
    for (u32 looks = 1; !is_done(); looks++) {
        if (looks % LOOKS_PER_ABORT_CHECK == 0 && load_word(&reinterpret_cast<Status*>(team.status)->abort)) {
            store_word(&own(team)->failed, 1);
            return report(team, Fault::Aborted, rank);
        }
        pause();
    }
    return Fault::None;
}

template <class T>
UNICOMM_INLINE bool holds(T flag, Cmp cmp, T value) {
    switch (cmp) {
        case Cmp::Eq: return flag == value;
        case Cmp::Ne: return flag != value;
        case Cmp::Lt: return flag < value;
        case Cmp::Le: return flag <= value;
        case Cmp::Gt: return flag > value;
        default: return flag >= value;
    }
}

// Raises this rank's flag in a row of every mapped rank. `before` writes what the flag should cover.
template <class Group, class Before>
UNICOMM_INLINE Fault arrive(Group group, const Team& team, u64 row, u64 round, Before before) {
    join_stores(group);
    if (member(group) >= team.size) return Fault::None;
    if (has_failed(team)) return report(team, Fault::Aborted, team.rank);
    for (u32 rank = member(group); rank < team.size; rank += members(group)) {
        Peer target = peer(team, rank);
        if (target.work == 0) continue;
        before(target.work);
        release(target.flush);
        store_word(word_in(target.work, team.size, row, team.rank), round);
        deliver(target.flush);
    }
    return Fault::None;
}

// Waits for every rank's flag in a row. Flags only grow, and a rank may be a round ahead.
template <class Group>
UNICOMM_INLINE Fault await_all(Group group, const Team& team, u64 row, u64 round, Fault fault) {
    for (u32 rank = member(group); rank < team.size && fault == Fault::None; rank += members(group)) {
        const u64* flag = word_in(team.work, team.size, row, rank);
        fault = spin(team, rank, [&] { return load_acquire(flag) >= round; });
    }
    return agree(group, fault);
}

// A barrier among the groups, one on each rank, that use this row.
template <class Group>
UNICOMM_INLINE Fault meet(Group group, const Team& team, u64 row, u64 round) {
    return await_all(group, team, row, round, arrive(group, team, row, round, [](u64) {}));
}

}  // namespace detail
}  // namespace unicomm
