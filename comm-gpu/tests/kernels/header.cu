// Makes every call of the device header, for a thread and for a block. It runs on the CPU and on real GPUs.

#include "unicomm.h"

// The arrays start zeroed.
struct Trial {
    unicomm::Team team;
    unicomm::Array<unicomm::u32> data;   // RUN * (2 * size + 2) elements
    unicomm::Array<float> reals;         // 2 * RUN
    unicomm::Array<unicomm::u64> flags;  // FLAGS
    unicomm::u64 by_block;
};

namespace trial {

using namespace unicomm;

// Odd, so that runs start at every alignment.
constexpr u32 RUN = 301;

constexpr u32 MOST_RANKS = 64;

// The host reads the first two flags: a line at which a check failed, and whether the kernel got to its end.
enum Flag : u64 { FAILED_LINE, FINISHED, DELIVERED, COUNTED, BITS, TOGGLED, SWAPPED, LOCK, GUARDED, FLAGS };

#define CHECK(condition) note(t, bool(condition), __LINE__)

UNICOMM_OUTLINED void note(const Trial& t, bool holds, u32 line) {
    if (!holds) compare_exchange(t.team, t.flags.at(t.team.rank, FAILED_LINE), 0, line);
}

UNICOMM_INLINE u32 pattern(u32 rank, u32 at) { return rank * 1000003 + at * 7 + 1; }

// Rounding makes the sum of these depend on its order.
UNICOMM_INLINE float term(u32 rank, u32 at) {
    return float(pattern(rank, at) % 1000 + 1) * (rank % 2 ? 4096.5f : 0.1f);
}

template <class Group>
UNICOMM_OUTLINED Result meet(const Trial& t) {
    return barrier(Group{}, t.team);
}

#define EACH(at, count) \
    UNICOMM_ROLLED      \
    for (u32 at = detail::member(group); at < count; at += detail::members(group))

template <class Group>
UNICOMM_INLINE void transfers(Group group, const Trial& t) {
    const Team& team = t.team;
    u32 me = team.rank, right = (me + 1) % team.size, left = (me + team.size - 1) % team.size;
    u32* mine = local_pointer(team, t.data);
    CHECK(is_mapped(team, right) && !is_mapped(team, team.size));
    CHECK(peer_pointer(team, t.data, me) == mine && !peer_pointer(team, t.data, team.size));

    EACH (at, RUN) mine[at] = pattern(me, at);
    CHECK(put_signal(group, team, t.data.at(right, RUN), mine, RUN, t.flags.at(right, DELIVERED), Signal::Set,
                     5));
    Fetched<u64> seen = wait_until(group, team, t.flags.at(me, DELIVERED), Cmp::Ne, 0);
    CHECK(seen && seen.value == 5);
    EACH (at, RUN)
        CHECK(mine[RUN + at] == pattern(left, at) &&
              peer_pointer(team, t.data, left)[at] == pattern(left, at));
    CHECK(meet<Group>(t));

    Fetched<Context> made = create_context(group, team);
    CHECK(made);
    CHECK(get(group, made.value, t.data.at(right, 0), mine + 2 * RUN, RUN));
    CHECK(put(group, made.value, t.data.at(left, 3 * RUN), mine + 2 * RUN, RUN));
    CHECK(fence(group, made.value));
    CHECK(signal(group, made.value, t.flags.at(left, DELIVERED), Signal::Add, 2));
    CHECK(destroy_context(group, made.value));
    CHECK(wait_until(group, team, t.flags.at(me, DELIVERED), Cmp::Eq, 7));
    EACH (at, RUN) CHECK(mine[3 * RUN + at] == pattern((me + 2) % team.size, at));
    CHECK(quiet(group, team));
    CHECK(meet<Group>(t));
}

template <class Group>
UNICOMM_INLINE void atomics(Group group, const Trial& t) {
    const Team& team = t.team;
    u64 everyone = u64(team.size) * detail::members(group), bit = u64(1) << team.rank;
    CHECK(fetch_add(team, t.flags.at(0, COUNTED), 3).value < 3 * everyone);
    if (detail::member(group) == 0) {
        CHECK(!(fetch_or(team, t.flags.at(0, BITS), bit | bit << 32).value & bit));
        CHECK(fetch_and(team, t.flags.at(0, BITS), ~bit).value & bit);
        CHECK(!(fetch_xor(team, t.flags.at(0, TOGGLED), bit).value & bit));
        CHECK(fetch_xor(team, t.flags.at(0, TOGGLED), bit).value & bit);
        CHECK(store(team, t.flags.at(team.rank, SWAPPED), 11));
        CHECK(swap(team, t.flags.at(team.rank, SWAPPED), 12).value == 11);
        CHECK(compare_exchange(team, t.flags.at(team.rank, SWAPPED), 11, 13).value == 12);
        CHECK(load(team, t.flags.at(team.rank, SWAPPED)).value == 12);
        CHECK(store(team, t.reals.at(team.rank, 0), 1.5f) &&
              swap(team, t.reals.at(team.rank, 0), 2.5f).value == 1.5f);
        CHECK(fetch_add(team, t.data.at(team.rank, 0), 1).value == pattern(team.rank, 0));

        // A plain update under a lock.
        while (compare_exchange(team, t.flags.at(0, LOCK), 0, 1).value != 0) detail::pause();
        CHECK(fence(Thread{}, team));
        peer_pointer(team, t.flags, 0)[GUARDED] += 1;
        CHECK(fence(Thread{}, team) && store(team, t.flags.at(0, LOCK), 0));
    }
    CHECK(meet<Group>(t));
    CHECK(load(team, t.flags.at(0, COUNTED)).value == 3 * everyone);
    CHECK(load(team, t.flags.at(0, BITS)).value == ((u64(1) << team.size) - 1) << 32);
    CHECK(load(team, t.flags.at(0, TOGGLED)).value == 0 &&
          load(team, t.flags.at(0, GUARDED)).value == team.size);
}

template <class Group>
UNICOMM_INLINE void collectives(Group group, const Trial& t) {
    const Team& team = t.team;
    u32 me = team.rank, all = RUN * team.size, last = team.size - 1;
    u32* mine = local_pointer(team, t.data);

    EACH (at, all) mine[at] = pattern(me, at);
    CHECK(all_to_all(group, team, t.data, t.data.from(all), RUN));
    EACH (at, all) CHECK(mine[all + at] == pattern(at / RUN, me * RUN + at % RUN));

    CHECK(broadcast(group, team, t.data.from(1), RUN - 1, last));
    EACH (at, RUN) CHECK(mine[at] == pattern(at == 0 ? me : last, at));

    float* reals = local_pointer(team, t.reals);
    EACH (at, RUN) reals[at] = term(me, at);
    // Into another array, and then in place.
    UNICOMM_ROLLED
    for (u32 turn = 0; turn < 2; turn++) {
        u32 start = turn == 0 ? RUN : 0;
        CHECK(all_reduce(group, team, t.reals, t.reals.from(start), RUN, Op::Sum));
        EACH (at, RUN) {
            // Volatile, so that no compiler fuses the product with the sum.
            volatile float sums[MOST_RANKS];
            for (u32 rank = 0; rank < team.size; rank++) sums[rank] = term(rank, at);
            for (u32 width = 1; width < team.size; width *= 2) {
                for (u32 left = 0; left + width < team.size; left += 2 * width)
                    sums[left] = sums[left] + sums[left + width];
            }
            CHECK(reals[start + at] == sums[0]);
        }
    }

    // A rounding after each step would lose the ones, which are half of the last place of 256.
    CHECK(meet<Group>(t));
    Array<bf16> halves = {t.reals.bases, t.reals.offset, 1};
    bf16* half = local_pointer(team, halves);
    EACH (at, 1) half[at] = {u16(me == 0 ? 0x4380 : me <= 2 ? 0x3f80 : 0)};
    CHECK(all_reduce(group, team, halves, halves, 1, Op::Sum));
    CHECK(half->bits == (team.size > 2 ? 0x4381 : 0x4380));
}

template <class Group>
UNICOMM_INLINE void everything(Group group, const Trial& t) {
    transfers(group, t);
    atomics(group, t);
    collectives(group, t);
    // No rank may free what another still reads.
    CHECK(meet<Group>(t));
    store(t.team, t.flags.at(t.team.rank, FINISHED), 1);
}

UNICOMM_OUTLINED Fault reduce(const Trial& t, u64 shift, u64 count, Op op) {
    return all_reduce(Thread{}, t.team, t.reals, t.reals.from(shift), count, op).fault;
}

}  // namespace trial

// Launch it with one block.
UNICOMM_KERNEL void header_calls(const Trial t) {
    if (t.by_block) {
        trial::everything(unicomm::Block{}, t);
    } else if (unicomm::thread_in_block() == 0) {
        trial::everything(unicomm::Thread{}, t);
    }
}

// Launch it with one thread. The host is told of the first fault: an access past the end.
UNICOMM_KERNEL void header_faults(const Trial t) {
    using namespace trial;
    const Team& team = t.team;
    Thread alone;
    u32 me = team.rank, right = (me + 1) % team.size, word = 9;
    CHECK(put(alone, team, t.data.at(right, t.data.len), &word, 1).fault == Fault::OutOfRange);
    CHECK(put(alone, team, t.data.at(right, t.data.len), &word, 0));
    CHECK(get(alone, team, t.data.at(right, 2), &word, ~u64(0)).fault == Fault::OutOfRange);
    CHECK(fetch_add(team, t.flags.at(team.size, 0), 1).fault == Fault::NoSuchRank);
    CHECK(load(team, t.flags.from(FLAGS + 1).at(me, 0)).fault == Fault::OutOfRange);
    CHECK(!put_signal(alone, team, t.data.at(me, 0), &word, 1, t.flags.at(me, FLAGS), Signal::Set, 1));
    CHECK(local_pointer(team, t.data)[0] == 0);
    CHECK(wait_until(alone, team, t.flags.at(me + 1, 0), Cmp::Eq, 1).fault == Fault::BadArgument);

    // The pool runs dry, and refills.
    UNICOMM_ROLLED
    for (u32 turn = 0; turn < 2; turn++) {
        u32 made = 0;
        while (made <= detail::CONTEXTS && create_context(alone, team)) made++;
        Fetched<Context> extra = create_context(alone, team);
        CHECK(made == detail::CONTEXTS && extra.fault == Fault::NoContext);
        CHECK(load(extra.value, t.flags.at(me, 0)).fault == Fault::BadContext);
        UNICOMM_ROLLED
        for (u32 slot = 0; slot <= made; slot++) {
            // The last of these destroys the first again.
            Context context(team, slot % made);
            CHECK(destroy_context(alone, context).fault == (slot < made ? Fault::None : Fault::BadContext));
            CHECK(quiet(alone, context).fault == Fault::BadContext);
        }
    }

    CHECK(reduce(t, 0, 1, Op::Xor) == Fault::BadArgument);
    CHECK(reduce(t, 1, 2, Op::Sum) == Fault::BadArgument);
    CHECK(reduce(t, 0, t.reals.len + 1, Op::Sum) == Fault::OutOfRange);
    CHECK(broadcast(alone, team, t.data, 1, team.size).fault == Fault::NoSuchRank);
    CHECK(all_to_all(alone, team, t.data, t.data, 1).fault == Fault::BadArgument);
    CHECK(meet<Thread>(t));
    store(team, t.flags.at(me, FINISHED), 1);
}

// Launch it with one block. It takes contexts until there is none, and gives them back.
UNICOMM_KERNEL void header_exhausted(const Trial t) {
    using namespace trial;
    u32 made = 0;
    while (made <= detail::CONTEXTS && create_context(Block{}, t.team)) made++;
    CHECK(made == detail::CONTEXTS);
    UNICOMM_ROLLED
    for (u32 slot = 0; slot < made; slot++) {
        Context context(t.team, slot);
        CHECK(destroy_context(Block{}, context));
    }
    store(t.team, t.flags.at(t.team.rank, FINISHED), 1);
}

// Launch it with one thread. It is only a barrier.
UNICOMM_KERNEL void header_barrier(const unicomm::Team team) { barrier(unicomm::Thread{}, team); }

// Launch it with one thread. It waits until the first flag is not zero.
UNICOMM_KERNEL void header_wait(const Trial t) {
    wait_until(unicomm::Thread{}, t.team, t.flags.at(t.team.rank, 0), unicomm::Cmp::Ne, 0);
}

// Each thread adds 1 to the first flag of rank 0, eight times. Those of rank 0 do half of that with atomics.
UNICOMM_KERNEL void header_adds(const Trial t) {
    using namespace unicomm;
    UNICOMM_ROLLED
    for (u32 turn = 0; turn < 8; turn++) {
        if (t.team.rank == 0 && turn % 2) {
            fetch_add(t.team, t.flags.at(0, 0), 1);
        } else {
            signal(Thread{}, t.team, t.flags.at(0, 0), Signal::Add, 1);
        }
    }
}

// Launch it with one thread. It adds 1 to the first flag of the next rank, with an atomic.
UNICOMM_KERNEL void header_atomic(const Trial t) {
    fetch_add(t.team, t.flags.at((t.team.rank + 1) % t.team.size, 0), 1);
}

// Given an address that is not valid, it ends its context. The stand-in driver knows it by its name.
UNICOMM_KERNEL void header_bad_store(unicomm::u64* const nowhere) { *nowhere = 1; }

// Launch it with one thread, on several ranks. The host is told of a mismatch, even after a lesser fault.
UNICOMM_KERNEL void header_mismatches(const Trial t) {
    using namespace trial;
    bool is_first = t.team.rank == 0;
    Fault expected = is_first ? Fault::OutOfRange : Fault::Mismatch;
    CHECK(reduce(t, 0, is_first ? t.reals.len + 1 : 1, Op::Sum) == expected);
    CHECK(reduce(t, 0, 1, is_first ? Op::Min : Op::Max) == Fault::Mismatch);
    CHECK((is_first ? meet<Thread>(t).fault : reduce(t, 0, 1, Op::Sum)) == Fault::Mismatch);
    Array<u32> other = {t.reals.bases, t.data.offset, 1};
    CHECK(broadcast(Thread{}, t.team, is_first ? t.data : other, 1, 0).fault == Fault::Mismatch);
    CHECK(meet<Thread>(t));
    store(t.team, t.flags.at(t.team.rank, FINISHED), 1);
}

// Launch it with one block, on a team in which the next rank is not mapped.
UNICOMM_KERNEL void header_unmapped(const Trial t) {
    using namespace trial;
    u32 next = (t.team.rank + 1) % t.team.size;
    CHECK(!is_mapped(t.team, next) && !peer_pointer(t.team, t.data, next));
    CHECK(load(t.team, t.flags.at(next, 0)).fault == Fault::Unmapped);
    CHECK(meet<Block>(t).fault == Fault::Unmapped);
    store(t.team, t.flags.at(t.team.rank, FINISHED), 1);
}

// Launch it with one block. It waits for a flag that nobody raises, until the host aborts.
UNICOMM_KERNEL void header_aborted(const Trial t) {
    using namespace trial;
    Remote<u64> flag = t.flags.at(t.team.rank, DELIVERED);
    CHECK(wait_until(Block{}, t.team, flag, Cmp::Gt, 0).fault == Fault::Aborted);
    CHECK(signal(Block{}, t.team, flag, Signal::Set, 1).fault == Fault::Aborted &&
          load(t.team, flag).value == 0);
    CHECK(meet<Block>(t).fault == Fault::Aborted);
    store(t.team, t.flags.at(t.team.rank, FINISHED), 1);
}

#undef CHECK
#undef EACH
