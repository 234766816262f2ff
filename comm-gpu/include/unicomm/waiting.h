// The spin that all synchronisation is built on, and the barrier among ranks.

namespace unicomm {

// How a flag is compared with a value: the flag is on the left.
enum class Cmp : u32 { Eq, Ne, Lt, Le, Gt, Ge };

namespace detail {

// The host's orders are in its own memory, so reading them costs as much as many looks at a flag.
constexpr u32 LOOKS_PER_CHECK = 256;

// Measures a wait by the host's clock. It starts at the first tick that it sees, so it never overstates.
struct Timer {
    u32 ticks = 0, last = 0, start = 0;

    // The milliseconds so far if the clock has moved, and otherwise 0.
    UNICOMM_DEVICE u32 advance(u32 now) {
        if (ticks != 0 && now == last) return 0;
        if (ticks < 2) ticks++, start = now;
        last = now;
        return now - start;
    }
};

// Tells the host that a call has long been waiting for a rank. Of several such waits, the oldest shows.
UNICOMM_OUTLINED void note_long_wait(Status* status, u32 rank, u64 wait_status) {
    u64* word = reinterpret_cast<u64*>(status + 1) + rank;
    if (load_word(word) >= wait_status) return;
    store_word(word, wait_status);
    // The host looks again and again, so it does no harm if this store arrives first.
    store_word(&status->has_long_waits, 1);
}

// Notes a long wait for each rank that it is called with. NVRTC takes no generic lambda, so it has a name.
struct Namer {
    Status* status;
    u64 wait_status;

    UNICOMM_DEVICE void operator()(u32 rank) const { note_long_wait(status, rank, wait_status); }
};

// Reads the host's orders, and tells it of a long wait. `name_missing` calls a `Namer` with each awaited
// rank.
template <class NameMissing>
UNICOMM_INLINE u64 check_in(const Team& team, Timer& timer, NameMissing name_missing) {
    u64 orders = load_word(&status(team)->orders);
    if (u64 waited = timer.advance(u32(orders >> 32))) {
        name_missing(Namer{status(team), waited << 32 | team.call});
    }
    return orders;
}

UNICOMM_INLINE Fault give_up(const Team& team, u32 rank) {
    store_word(&own(team)->failed, 1);
    return report(team, Fault::Aborted, rank);
}

// Every wait in a kernel that does more than wait is this loop. `rank` is whom it waits for first.
template <class Done, class NameMissing>
UNICOMM_INLINE Fault spin(const Team& team, u32 rank, Done is_done, NameMissing name_missing) {
    Timer timer;
    UNICOMM_ROLLED
    for (u32 looks = 1; !is_done(); looks++) {
        if (looks % LOOKS_PER_CHECK == 0) {
            u64 orders = check_in(team, timer, name_missing);
            if (orders & ORDER_ABORT) return give_up(team, rank);
            if (orders & ORDER_SERVE) serve_alone(team.requests);
        }
        pause();
    }
    return Fault::None;
}

// The same for one rank. This rank's own number stands for any.
template <class Done>
UNICOMM_INLINE Fault spin(const Team& team, u32 rank, Done is_done) {
    return spin(team, rank, is_done, [&](Namer name) { name(rank); });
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
        auto has_arrived = [&](u32 other) {
            return load_acquire(word_in(team.work, team.size, row, other)) >= round;
        };
        auto name_missing = [&](Namer name) {
            UNICOMM_ROLLED
            for (u32 other = rank; other < team.size; other += members(group)) {
                if (!has_arrived(other)) name(other);
            }
        };
        fault = spin(team, rank, [&] { return has_arrived(rank); }, name_missing);
    }
    return agree(group, fault);
}

// A barrier among the groups, one on each rank, that use this row.
template <class Group>
UNICOMM_INLINE Fault sync_ranks(Group group, const Team& team, u64 row, u64 round) {
    return await_all(group, team, row, round, arrive(group, team, row, round, [](u64) {}));
}

}  // namespace detail
}  // namespace unicomm
