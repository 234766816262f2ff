// Changes to a word of 64 bits on a rank that some GPU reaches without atomics.
//
// Everybody who changes such a word holds that rank's lock. The lock is Burns and Lamport's, which needs only
// loads and stores: each rank of the node has a flag in it, and yields to the ranks below itself.

namespace unicomm::detail {

enum class Update : u32 { Add, And, Or, Xor, Swap, CompareSwap };

struct Attempt {
    bool is_done;
    u64 old;
};

UNICOMM_INLINE bool is_any_raised(const u64* flags, u32 from, u32 to) {
    u64 any = 0;
    UNICOMM_ROLLED
    for (u32 rank = from; rank < to; rank++) any |= load_word(flags + rank);
    return any != 0;
}

// One attempt, which the caller repeats. It never waits and stays out of line, since on AMD a thread that
// held the lock across a loop would wait for the rest of its wavefront.
UNICOMM_OUTLINED Attempt try_update(Own* own, u32 local_rank, u32 local_size, u64 lock, u64 flush, u64* word,
                                    Update how, u64 value, u64 expected) {
    if (swap_word(&own->updating, 1) != 0) return {};
    // Pairs with the last holder's fence at the end.
    fence_system();
    u64* flags = reinterpret_cast<u64*>(lock);
    Attempt attempt = {};
    bool yields = is_any_raised(flags, 0, local_rank);
    if (!yields) {
        store_word(flags + local_rank, 1);
        deliver(flush);
        // Pairs with another rank's: of two ranks that raise their flags, at least one sees the other's.
        fence_total();
        yields = is_any_raised(flags, 0, local_rank);
    }
    // The flag stays up while higher ranks finish or yield.
    if (!yields && !is_any_raised(flags, local_rank + 1, local_size)) {
        // Pairs with the `release` before the last holder lowered its flag.
        fence_system();
        u64 old = load_word(word);
        store_word(word, how == Update::Add                       ? old + value
                         : how == Update::And                     ? old & value
                         : how == Update::Or                      ? old | value
                         : how == Update::Xor                     ? old ^ value
                         : how == Update::Swap || old == expected ? value
                                                                  : old);
        release(flush);
        attempt = {true, old};
    }
    if (yields || attempt.is_done) {
        store_word(flags + local_rank, 0);
        deliver(flush);
    }
    fence_system();
    store_word(&own->updating, 0);
    return attempt;
}

// Changes a flag after the caller's earlier stores. Gives false if the caller must try again.
UNICOMM_INLINE bool try_raise(const Team& team, u64 lock, u64 flush, u64* flag, bool adds, u64 value) {
    release(flush);
    if (lock != 0) {
        Update how = adds ? Update::Add : Update::Swap;
        return try_update(own(team), team.local_rank, team.local_size, lock, flush, flag, how, value, 0)
            .is_done;
    }
    if (adds) {
        add_word(flag, value);
    } else {
        store_word(flag, value);
    }
    deliver(flush);
    return true;
}

}  // namespace unicomm::detail
