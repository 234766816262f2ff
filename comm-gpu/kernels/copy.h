// Copies by many threads, with several loads in flight in each.

namespace unicomm::detail {

// Threads that share some work, and the caller's number among them.
struct Threads {
    u32 own, count;
};

UNICOMM_INLINE u32 member(Threads threads) { return threads.own; }
UNICOMM_INLINE u32 members(Threads threads) { return threads.count; }

UNICOMM_INLINE Threads whole_block() { return {thread_in_block(), threads_in_block()}; }
UNICOMM_INLINE Threads whole_grid() {
    return {u32(block_in_grid()) * threads_in_block() + thread_in_block(),
            u32(blocks_in_grid()) * threads_in_block()};
}

UNICOMM_INLINE u64 least(u64 one, u64 other) { return one < other ? one : other; }

// How many of `width` bytes from position `at` lie before `end`.
UNICOMM_INLINE u64 clipped(u64 at, u64 width, u64 end) { return at < end ? least(width, end - at) : 0; }

// This many vectors are loaded before the first is used, so that their latencies overlap.
constexpr u32 LOADS_IN_FLIGHT = 4;

// It goes by its halves, since a copy of the structure would leave the registers.
UNICOMM_INLINE Vector load_vector(u64 address) {
    const Vector* vector = reinterpret_cast<const Vector*>(address);
    return {vector->low, vector->high};
}

UNICOMM_OUTLINED void copy_run(u32 thread, u32 threads, u64 to, u64 from, u64 bytes) {
    if (to == from) return;
    u64 row = u64(threads) * sizeof(Vector), batch = LOADS_IN_FLIGHT * row, own = thread * sizeof(Vector);
    UNICOMM_ROLLED
    for (; (to | from) % sizeof(Vector) == 0 && bytes >= batch; to += batch, from += batch, bytes -= batch) {
        Vector loaded[LOADS_IN_FLIGHT];
        for (u32 at = 0; at < LOADS_IN_FLIGHT; at++) loaded[at] = load_vector(from + at * row + own);
        for (u32 at = 0; at < LOADS_IN_FLIGHT; at++) {
            Vector* target = reinterpret_cast<Vector*>(to + at * row + own);
            target->low = loaded[at].low, target->high = loaded[at].high;
        }
    }
    copy(Threads{thread, threads}, reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), bytes);
}

UNICOMM_INLINE void copy_run(Threads threads, u64 to, u64 from, u64 bytes) {
    copy_run(threads.own, threads.count, to, from, bytes);
}

struct Run {
    u64 to, from, bytes;
};

// Copies `run(i)` for each `i` below `count`, side by side. Each gets whole warps, so that its accesses
// coalesce.
template <class Runs>
UNICOMM_INLINE void copy_runs(Threads threads, u32 count, Runs run) {
    u32 share = threads.count / count / 32 * 32;
    u32 each = share != 0 ? share : u32(least(threads.count, 32)), at_once = threads.count / each;
    if (threads.own / each >= at_once) return;
    UNICOMM_ROLLED
    for (u32 index = threads.own / each; index < count; index += at_once) {
        Run mine = run(index);
        if (mine.bytes != 0) copy_run(threads.own % each, each, mine.to, mine.from, mine.bytes);
    }
}

}  // namespace unicomm::detail
