// Makes every call of the device header, for a thread, a warp and a block. It runs on the CPU and on real
// GPUs.

#include "unicomm.h"

// The arrays start zeroed.
struct Trial {
    unicomm::Team team;
    unicomm::Array<unicomm::u32> data;   // RUN * (2 * size + 2) elements
    unicomm::Array<float> reals;         // 2 * RUN
    unicomm::Array<unicomm::u64> flags;  // FLAGS
    unicomm::u64 caller;                 // a `Caller`
};

namespace trial {

using namespace unicomm;

// Odd, so that runs start at every alignment.
constexpr u32 RUN = 301;

constexpr u32 MOST_RANKS = 64;

// The host reads the first two flags: a line at which a check failed, and whether the kernel got to its end.
enum Flag : u64 { FAILED_LINE, FINISHED, DELIVERED, COUNTED, BITS, TOGGLED, SWAPPED, LOCK, GUARDED, SET };

// The flags from `SET` on are for waits on several.
constexpr u32 IN_SET = 7, FLAGS = SET + IN_SET;

enum Caller : u64 { FIRST_THREAD, LAST_WARP, WHOLE_BLOCK };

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
UNICOMM_OUTLINED void transfers(Group group, const Trial& t) {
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
UNICOMM_OUTLINED void non_blocking(Group group, const Trial& t) {
    const Team& team = t.team;
    u32 me = team.rank, right = (me + 1) % team.size, left = (me + team.size - 1) % team.size;
    u32* mine = local_pointer(team, t.data);
    EACH (at, RUN) mine[RUN + at] = ~pattern(me, at);
    CHECK(start_put(group, team, t.data.at(right, 2 * RUN), mine + RUN, RUN));
    CHECK(start_get(group, team, t.data.at(right, 0), mine + 3 * RUN, RUN));
    CHECK(quiet(group, team));
    // Backwards, so that each element is in another thread's hands than during the copy.
    EACH (at, RUN) {
        CHECK(mine[4 * RUN - 1 - at] == pattern(right, RUN - 1 - at));
        mine[2 * RUN - 1 - at] = 0;
    }
    CHECK(meet<Group>(t));
    EACH (at, RUN) CHECK(mine[2 * RUN + at] == ~pattern(left, at));
    CHECK(meet<Group>(t));
}

// In bytes, so that the copy takes units of every width.
struct Shape {
    u64 start, stride, local_start, local_stride, count, run;
};

UNICOMM_INLINE u8 byte_of(u32 rank, u64 at) { return u8((rank * 31 + at) % 255 + 1); }

// What belongs at `at` once runs of `rank`'s bytes have come to zeroed memory.
UNICOMM_INLINE u8 landed(u32 rank, const Shape& shape, u64 at, u64 start, u64 stride) {
    u64 index = (at - start) / stride, within = (at - start) % stride;
    bool is_inside = at >= start && index < shape.count && within < shape.run;
    return is_inside ? byte_of(rank, shape.local_start + index * shape.local_stride + within) : 0;
}

// Puts runs to the next rank, and gets them back into a third part of the array.
template <class Group>
UNICOMM_OUTLINED void there_and_back(const Trial& t, Shape shape) {
    constexpr u32 PART = 1024;
    const Team& team = t.team;
    Group group;
    u32 me = team.rank, right = (me + 1) % team.size, left = (me + team.size - 1) % team.size;
    Array<u8> bytes = {t.data.bases, t.data.offset, 3 * PART};
    u8* mine = local_pointer(team, bytes);
    EACH (at, 3 * PART) mine[at] = at < PART ? byte_of(me, at) : 0;
    CHECK(meet<Group>(t));
    Remote<u8> there = bytes.at(right, PART + shape.start);
    u8* local = mine + shape.local_start;
    CHECK(put_strided(group, team, there, shape.stride, local, shape.local_stride, shape.count, shape.run));
    CHECK(meet<Group>(t));
    CHECK(get_strided(group, team, there, shape.stride, local + 2 * PART, shape.local_stride, shape.count,
                      shape.run));
    EACH (at, PART) {
        CHECK(mine[PART + at] == landed(left, shape, at, shape.start, shape.stride));
        CHECK(mine[2 * PART + at] == landed(me, shape, at, shape.local_start, shape.local_stride));
    }
    CHECK(meet<Group>(t));
}

template <class Group>
UNICOMM_OUTLINED void strides(Group group, const Trial& t) {
    // Runs that are shorter and longer than a group, and a single one whose strides are never used.
    there_and_back<Group>(t, {16, 64, 0, 48, 15, 48});
    there_and_back<Group>(t, {8, 16, 16, 32, 30, 16});
    there_and_back<Group>(t, {0, 12, 0, 8, 80, 8});
    there_and_back<Group>(t, {0, 8, 4, 12, 70, 6});
    there_and_back<Group>(t, {0, 340, 3, 304, 3, 300});
    there_and_back<Group>(t, {5, ~u64(0), 1, u64(1) << 63, 1, 9});
    there_and_back<Group>(t, {0, 4, 0, 4, 0, 4});

    // One column of this rank's matrix to another, which ends with the array.
    u32 me = t.team.rank, start = u32(t.data.len) - 5 * 40;
    u32* matrix = local_pointer(t.team, t.data) + start;
    EACH (at, 5 * 40) matrix[at] = at;
    CHECK(put_strided(group, t.team, t.data.at(me, start + 4), 5, matrix + 1, 5, 40));
    EACH (at, 5 * 40) CHECK(matrix[at] == (at % 5 == 4 ? at - 3 : at));
    CHECK(meet<Group>(t));
}

template <class Group>
UNICOMM_OUTLINED Found<u64> any_of(const Trial& t, WaitSet<u64>& set, Cmp cmp, u64 value) {
    return wait_until_any(Group{}, t.team, set, cmp, value);
}

template <class Group>
UNICOMM_OUTLINED Result set_flag(const Trial& t, u32 rank, u32 index, u64 value) {
    return signal(Group{}, t.team, t.flags.at(rank, SET + index), Signal::Set, value);
}

template <class Group>
UNICOMM_OUTLINED void conditions(Group group, const Trial& t) {
    const Team& team = t.team;
    u32 me = team.rank, right = (me + 1) % team.size;
    // Both halves of a value must reach every thread.
    constexpr u64 HIGH = u64(9) << 32;
    bool excluded[IN_SET] = {};
    WaitSet<u64> set = {t.flags.at(me, SET), IN_SET, excluded}, none = {t.flags.at(me, FLAGS), 0};
    Found<u64> found = test_any(group, team, set, Cmp::Ne, 0);
    CHECK(!found && found.fault == Fault::None);
    found = any_of<Group>(t, none, Cmp::Eq, 0);
    CHECK(!found && found.fault == Fault::None);
    CHECK(meet<Group>(t));

    CHECK(set_flag<Group>(t, right, 5, HIGH + 5));
    found = any_of<Group>(t, set, Cmp::Gt, HIGH);
    CHECK(found && found.index == 5 && found.value == HIGH + 5);
    UNICOMM_ROLLED
    for (u32 index = 4; index <= 5; index++) {
        found = test(group, team, t.flags.at(me, SET + index), Cmp::Ne, 0);
        CHECK(found.fault == Fault::None && (index == 5 ? found && found.value == HIGH + 5 : !found));
    }
    CHECK(meet<Group>(t));

    // Of flags that stay raised, each gets its turn.
    CHECK(set_flag<Group>(t, right, 1, HIGH + 1) && set_flag<Group>(t, right, 3, HIGH + 3));
    for (u32 index = 0; index < IN_SET; index++) excluded[index] = index % 2 == 0;
    CHECK(wait_until_all(group, team, set, Cmp::Gt, HIGH));
    UNICOMM_ROLLED
    for (u32 turn = 0; turn < 2; turn++) {
        // In the second turn the set has the last flag, which is not raised.
        Tested all = test_all(group, team, set, Cmp::Gt, HIGH);
        CHECK(all.fault == Fault::None && bool(all) == (turn == 0));
        excluded[IN_SET - 1] = false;
    }
    UNICOMM_ROLLED
    for (u32 turn = 0; turn < 6; turn++) {
        found = any_of<Group>(t, set, Cmp::Gt, HIGH);
        CHECK(found && found.index == 1 + turn % 3 * 2 && found.value == HIGH + found.index);
    }

    // Leaving out each flag that is found empties the set.
    excluded[IN_SET - 1] = true;
    u32 taken = 0;
    while (taken <= 3 && (found = any_of<Group>(t, set, Cmp::Gt, HIGH)))
        excluded[found.index] = true, taken++;
    CHECK(taken == 3 && found.fault == Fault::None);
}

template <class Group>
UNICOMM_OUTLINED void atomics(Group group, const Trial& t) {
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
UNICOMM_OUTLINED void collectives(Group group, const Trial& t) {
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
    // The average and the sum into another array, and then the sum in place.
    UNICOMM_ROLLED
    for (u32 turn = 0; turn < 3; turn++) {
        u32 start = turn < 2 ? RUN : 0;
        CHECK(all_reduce(group, team, t.reals, t.reals.from(start), RUN, turn == 0 ? Op::Avg : Op::Sum));
        EACH (at, RUN) {
            // Volatile, so that no compiler fuses the product with the sum.
            volatile float sums[MOST_RANKS];
            for (u32 rank = 0; rank < team.size; rank++) sums[rank] = term(rank, at);
            for (u32 width = 1; width < team.size; width *= 2) {
                for (u32 left = 0; left + width < team.size; left += 2 * width)
                    sums[left] = sums[left] + sums[left + width];
            }
            CHECK(reals[start + at] == (turn == 0 ? sums[0] / float(team.size) : sums[0]));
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
    non_blocking(group, t);
    atomics(group, t);
    strides(group, t);
    conditions(group, t);
    collectives(group, t);
    // No rank may free what another still reads.
    CHECK(meet<Group>(t));
    store(t.team, t.flags.at(t.team.rank, FINISHED), 1);
}

UNICOMM_OUTLINED Fault reduce(const Trial& t, u64 shift, u64 count, Op op) {
    return all_reduce(Thread{}, t.team, t.reals, t.reals.from(shift), count, op).fault;
}

UNICOMM_OUTLINED Fault put_runs(const Trial& t, u64 index, u64 stride, const u32* data, u64 data_stride,
                                u64 count, u64 run) {
    return put_strided(Block{}, t.team, t.data.at(t.team.rank, index), stride, data, data_stride, count, run)
        .fault;
}

template <class T>
UNICOMM_INLINE void average_as(const Trial& t) {
    Array<T> values = {t.data.bases, t.data.offset, t.data.len};
    all_reduce(Thread{}, t.team, values, values, values.len, Op::Avg);
}

template <class Group>
UNICOMM_INLINE void aborted_waits(Group group, const Trial& t) {
    Remote<u64> flag = t.flags.at(t.team.rank, DELIVERED);
    CHECK(wait_until(group, t.team, flag, Cmp::Gt, 0).fault == Fault::Aborted);
    // Only the last flag keeps this from ending, so all members must hear of one member's fault.
    bool excluded[] = {true, true, false};
    WaitSet<u64> set = {flag, 3, excluded};
    CHECK(wait_until_all(group, t.team, set, Cmp::Gt, 0).fault == Fault::Aborted);
    Found<u64> found = any_of<Group>(t, set, Cmp::Gt, 0);
    CHECK(!found && found.fault == Fault::Aborted);
    CHECK(test(group, t.team, flag, Cmp::Gt, 0).fault == Fault::Aborted);
    CHECK(test_all(group, t.team, set, Cmp::Gt, 0).fault == Fault::Aborted);
    CHECK(set_flag<Group>(t, t.team.rank, 0, 1).fault == Fault::Aborted);
    CHECK(load(t.team, t.flags.at(t.team.rank, SET)).value == 0);
    CHECK(meet<Group>(t).fault == Fault::Aborted);
}

}  // namespace trial

// Launch it with one block.
UNICOMM_KERNEL void header_calls(const Trial t) {
    using namespace trial;
    if (t.caller == WHOLE_BLOCK) {
        everything(Block{}, t);
    } else if (t.caller == LAST_WARP) {
        if (warp_in_block() == warps_in_block() - 1) everything(Warp{}, t);
    } else if (thread_in_block() == 0) {
        everything(Thread{}, t);
    }
}

// Launch it with one block of at most `IN_SET` warps. Each passes data to the next rank, on a context that
// they share. Neighbours use different calls, and each warp but the first starts only when the data for the
// one before it has come.
UNICOMM_KERNEL void header_warps(const Trial t) {
    using namespace trial;
    constexpr u32 PART = 75;
    const Team& team = t.team;
    Warp group;
    u32 me = team.rank, right = (me + 1) % team.size, left = (me + team.size - 1) % team.size;
    u32 warp = warp_in_block(), start = 2 * PART * warp;
    u32* mine = local_pointer(team, t.data) + start;
    Context context = create_context(Block{}, team).value;
    if (thread_in_warp() == 0) fetch_add(team, t.flags.at(me, COUNTED), threads_in_warp());

    EACH (at, PART) mine[at] = pattern(me, start + at);
    if (warp > 0) CHECK(wait_until(group, team, t.flags.at(me, SET + warp - 1), Cmp::Eq, warp).value == warp);
    Remote<u32> to = t.data.at(right, start + PART);
    if (warp % 2 == 0) {
        CHECK(
            put_signal(group, context, to, mine, PART, t.flags.at(right, SET + warp), Signal::Set, warp + 1));
        WaitSet<u64> set = {t.flags.at(me, SET + warp), 1};
        CHECK(any_of<Warp>(t, set, Cmp::Ne, 0).value == warp + 1);
    } else {
        CHECK(put_strided(group, context, to, 3, mine, 3, PART / 3, 3) && quiet(group, context));
        CHECK(set_flag<Warp>(t, right, warp, warp + 1));
        Found<u64> found = {};
        while (!found && found.fault == Fault::None) {
            found = test(group, team, t.flags.at(me, SET + warp), Cmp::Ne, 0);
            detail::pause();
        }
        CHECK(found.value == warp + 1);
    }
    EACH (at, PART) CHECK(mine[PART + at] == pattern(left, start + at));
    if (warp == 0) CHECK(meet<Warp>(t));

    CHECK(destroy_context(Block{}, context) && meet<Block>(t));
    CHECK(load(team, t.flags.at(me, COUNTED)).value == threads_in_block());
    store(team, t.flags.at(me, FINISHED), 1);
}

// Launch it with one block. Each call has a bad argument, and the first has a stride of 0.
UNICOMM_KERNEL void header_bad_arguments(const Trial t) {
    using namespace trial;
    constexpr u64 MOST = ~u64(0), HALF = u64(1) << 63;
    constexpr Fault BAD = Fault::BadArgument, FAR = Fault::OutOfRange;
    const Team& team = t.team;
    Block group;
    u32 me = team.rank;
    u64 len = t.data.len;
    u32* mine = local_pointer(team, t.data);
    EACH (at, len) mine[at] = at;

    CHECK(put_runs(t, 100, 0, mine, 1, 2, 1) == BAD && put_runs(t, 100, 1, mine, 0, 0, 0) == BAD);
    CHECK(put_runs(t, 100, 2, mine, 3, 2, 3) == BAD && put_runs(t, 100, 3, mine, 2, 2, 3) == BAD);
    CHECK(put_runs(t, len - 11, 5, mine, 2, 3, 2) == FAR && put_runs(t, len + 1, 1, mine, 1, 0, 1) == FAR);
    CHECK(put_runs(t, len, 1, nullptr, 1, 0, 1) == Fault::None &&
          put_runs(t, len, 1, mine, 1, MOST, 0) == Fault::None);
    // Each of these spans is small once it has wrapped, in elements or in bytes.
    CHECK(put_runs(t, 100, HALF, mine, 1, 3, 1) == FAR && put_runs(t, 100, MOST, mine, 2, 2, 2) == FAR);
    CHECK(put_runs(t, 100, 2, mine, 2, HALF + 1, 1) == FAR &&
          put_runs(t, 100, HALF / 2, mine, 1, 2, 1) == FAR);
    CHECK(put_runs(t, 100, 1, mine, HALF, 3, 1) == BAD && put_runs(t, 100, 1, mine, HALF / 2, 2, 1) == BAD);
    CHECK(put_runs(t, 100, 1, nullptr, 1, 1, 1) == BAD);
    // Only the last run of the target, and then only that of the source, meets the other side.
    CHECK(put_runs(t, 0, 10, mine + 41, 7, 5, 2) == BAD && put_runs(t, 41, 7, mine, 10, 5, 2) == BAD);
    CHECK(put_runs(t, 0, 3, mine, 2, 5, 1) == BAD && put_runs(t, 0, 3, mine, 3, 5, 2) == Fault::None);
    CHECK(get_strided(group, team, t.data.at(me, len - 10), 5, mine, 1, 3).fault == FAR);
    CHECK(get_strided(group, team, t.data.at(team.size, 0), 1, mine, 1, 1).fault == Fault::NoSuchRank);

    CHECK(start_put(group, team, t.data.at(me, len), mine, 1).fault == FAR);
    CHECK(start_put(group, team, t.data.at(me, 7), mine, 8).fault == BAD);
    CHECK(start_put(group, team, t.data.at(me, 0), mine, 8) && quiet(group, team));
    CHECK(start_get(group, team, t.data.at(me, 0), mine + 7, 8).fault == BAD);
    CHECK(start_get(group, team, t.data.at(me, 0), nullptr, 1).fault == BAD);
    CHECK(start_get(group, Context(team, Context::INVALID), t.data.at(me, 1), mine, 1).fault ==
          Fault::BadContext);
    Remote<u64> flag = t.flags.at(me, SET);
    CHECK(put_signal(group, team, t.data.at(me, 9), mine, 1, flag, Signal(2), 1).fault == BAD);
    CHECK(put_signal(group, team, t.data.at(me, 9), nullptr, 1, flag, Signal::Set, 1).fault == BAD);

    WaitSet<u64> set = {flag, IN_SET}, longer = {flag, IN_SET + 1}, other = {t.flags.at(me + 1, SET), 1};
    CHECK(any_of<Block>(t, longer, Cmp::Eq, 0).fault == FAR &&
          any_of<Block>(t, other, Cmp::Eq, 0).fault == BAD);
    CHECK(any_of<Block>(t, set, Cmp(6), 0).fault == BAD && !test_all(group, team, longer, Cmp::Eq, 0));
    CHECK(wait_until_all(group, team, other, Cmp::Eq, 0).fault == BAD);
    CHECK(all_reduce(group, team, t.data, t.data, 1, Op::Avg).fault == BAD);

    EACH (at, len) CHECK(mine[at] == at);
    CHECK(load(team, flag).value == 0);
    store(team, t.flags.at(me, FINISHED), 1);
}

// Launch it with one thread. It averages `data` as `f16`, `bf16`, `float` or `double`, for a `caller` of 0
// to 3.
UNICOMM_KERNEL void header_average(const Trial t) {
    using namespace trial;
    if (t.caller == 0) average_as<f16>(t);
    if (t.caller == 1) average_as<bf16>(t);
    if (t.caller == 2) average_as<float>(t);
    if (t.caller == 3) average_as<double>(t);
}

// Launch it with one thread, and only on the CPU, where the register that flushes a rank is a word of memory.
// A context flushes a rank that it wrote to even after another group's quiet, and forgets it when destroyed.
UNICOMM_KERNEL void header_flushes(const Trial t) {
    using namespace trial;
    u32* flush = reinterpret_cast<u32*>(detail::peer(t.team, 0).flush);
    UNICOMM_ROLLED
    for (u32 writes = 2; writes-- > 0;) {
        Context context = create_context(Thread{}, t.team).value;
        if (writes) CHECK(store(context, t.data.at(0, 0), 1) && quiet(Thread{}, context));
        *flush = 0;
        CHECK(destroy_context(Thread{}, context) && *flush == writes);
    }
    store(t.team, t.flags.at(0, FINISHED), 1);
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
    CHECK(reduce(t, 0, 1, Op(8)) == Fault::BadArgument);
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

// Launch it with one block. It waits for flags that nobody raises, until the host aborts.
UNICOMM_KERNEL void header_aborted(const Trial t) {
    using namespace trial;
    aborted_waits(Block{}, t);
    if (warp_in_block() == 0) aborted_waits(Warp{}, t);
    store(t.team, t.flags.at(t.team.rank, FINISHED), 1);
}

#undef CHECK
#undef EACH
