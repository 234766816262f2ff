// Waits for flags of this rank, and tests of them. A group that finds a flag sees what its signal covered.

namespace unicomm {

// `count` flags of this rank, from `first` on. Each thread of a group keeps its own copy.
template <class T>
struct WaitSet {
    Remote<T> first;
    u64 count;
    // Null, or an element for each flag, which is true to leave that flag out.
    const bool* excluded = nullptr;
    // Where the search for any flag starts. It moves past each one that is found, so that all get their turn.
    u64 next = 0;
};

// Unlike a `Result`, this is true only if the comparison held. After a fault it is false.
struct Tested {
    Fault fault;
    bool is_met;
    UNICOMM_DEVICE explicit operator bool() const { return is_met; }
};

// If it is true, it has the flag's index in the set, and the value that was seen.
template <class T>
struct Found : Tested {
    u64 index;
    T value;
};

namespace detail {

// A comparison of each flag of a set with a value. It may be used only if it has no fault.
template <class T>
struct Condition {
    Fault fault;
    const Word<T>* flags;
    const bool* excluded;
    Cmp cmp;
    T value;
    Word<T> seen;

    UNICOMM_INLINE bool includes(u64 index) const { return !excluded || !excluded[index]; }

    UNICOMM_INLINE bool is_met_by(u64 index) {
        // Pairs with the `release` of a signal.
        seen = load_acquire(flags + index);
        return holds(bit_cast<T>(seen), cmp, value);
    }
};

template <class Group, class T>
UNICOMM_INLINE Condition<T> condition_on(Group group, const Team& team, const WaitSet<T>& set, Cmp cmp,
                                         T value) {
    Fetched<T*> flags = set.first.rank == team.rank && cmp <= Cmp::Ge
                            ? resolve(team, set.first, set.count)
                            : Fetched<T*>{{report(team, Fault::BadArgument, set.first.rank)}, nullptr};
    // One member may have just changed the elements for all.
    if (set.excluded) join(group);
    return {flags.fault, reinterpret_cast<const Word<T>*>(flags.value), set.excluded, cmp, value, 0};
}

// A loop of tests is a wait, so a test that finds nothing takes the host's orders as `spin` does.
UNICOMM_INLINE Fault after_miss(const Team& team) {
    u64 orders = load_word(&status(team)->orders);
    if (orders & ORDER_ABORT) return give_up(team, team.rank);
    if (orders & ORDER_SERVE) serve_alone(team.requests);
    return Fault::None;
}

template <class Group, class T>
UNICOMM_INLINE Found<T> find_any(Group group, const Team& team, WaitSet<T>& set, Cmp cmp, T value,
                                 bool waits) {
    Condition<T> condition = condition_on(group, team, set, cmp, value);
    if (condition.fault != Fault::None) return {{condition.fault, false}, 0, T()};
    Fault fault = Fault::None;
    u64 count = set.count, index = (set.next < count && set.next > 0 ? set.next : count) - 1;
    bool is_met = false;
    if (member(group) == 0) {
        bool is_empty = true;
        // One flag at a time, so that a wait on a long set hears from the host as soon as any other.
        auto look = [&] {
            index = index + 1 < count ? index + 1 : 0;
            if (!condition.includes(index)) return false;
            is_empty = false;
            return is_met = condition.is_met_by(index);
        };
        UNICOMM_ROLLED
        for (u64 looks = 0; looks < count && !is_met; looks++) look();
        if (!is_met && !is_empty) fault = waits ? spin(team, team.rank, look) : after_miss(team);
    }
    // No array is so long that an index needs the top bit.
    constexpr u64 MISSED = u64(1) << 63;
    index = share(group, is_met ? index : MISSED | u64(fault));
    if (index & MISSED) return {{Fault(u32(index)), false}, 0, T()};
    set.next = index + 1;
    return {{Fault::None, true}, index, bit_cast<T>(Word<T>(share(group, condition.seen)))};
}

}  // namespace detail

// Waits for a flag, and gives the value that it saw.
template <class Group, class T>
UNICOMM_INLINE Fetched<T> wait_until(Group group, const Team& team, const Remote<T>& flag, Cmp cmp,
                                     detail::Same<T> value) {
    detail::Condition<T> condition = detail::condition_on(group, team, WaitSet<T>{flag, 1}, cmp, value);
    if (condition.fault != Fault::None) return {{condition.fault}, T()};
    Fault fault = Fault::None;
    if (detail::member(group) == 0)
        fault = detail::spin(team, team.rank, [&] { return condition.is_met_by(0); });
    fault = Fault(detail::share(group, u64(fault)));
    return {{fault}, detail::bit_cast<T>(detail::Word<T>(detail::share(group, condition.seen)))};
}

// Waits for any flag of the set. If that has none, the result is false at once, and has no fault.
template <class Group, class T>
UNICOMM_INLINE Found<T> wait_until_any(Group group, const Team& team, WaitSet<T>& set, Cmp cmp,
                                       detail::Same<T> value) {
    return detail::find_any(group, team, set, cmp, value, true);
}

// Waits until it has seen each flag of the set meet the comparison, though not all at one moment.
template <class Group, class T>
UNICOMM_INLINE Result wait_until_all(Group group, const Team& team, const WaitSet<T>& set, Cmp cmp,
                                     detail::Same<T> value) {
    detail::Condition<T> condition = detail::condition_on(group, team, set, cmp, value);
    Fault fault = condition.fault;
    UNICOMM_ROLLED
    for (u64 index = detail::member(group); index < set.count && fault == Fault::None;
         index += detail::members(group)) {
        if (!condition.includes(index)) continue;
        fault = detail::spin(team, team.rank, [&] { return condition.is_met_by(index); });
    }
    return {detail::agree(group, fault)};
}

// Looks once at each flag of the set, until one meets the comparison.
template <class Group, class T>
UNICOMM_INLINE Found<T> test_any(Group group, const Team& team, WaitSet<T>& set, Cmp cmp,
                                 detail::Same<T> value) {
    return detail::find_any(group, team, set, cmp, value, false);
}

// Looks once at a flag.
template <class Group, class T>
UNICOMM_INLINE Found<T> test(Group group, const Team& team, const Remote<T>& flag, Cmp cmp,
                             detail::Same<T> value) {
    WaitSet<T> set = {flag, 1};
    return test_any(group, team, set, cmp, value);
}

// Whether every flag of the set meets the comparison.
template <class Group, class T>
UNICOMM_INLINE Tested test_all(Group group, const Team& team, const WaitSet<T>& set, Cmp cmp,
                               detail::Same<T> value) {
    detail::Condition<T> condition = detail::condition_on(group, team, set, cmp, value);
    if (condition.fault != Fault::None) return {condition.fault, false};
    Fault fault = Fault::None;
    bool is_met = true;
    if (detail::member(group) == 0) {
        UNICOMM_ROLLED
        for (u64 index = 0; index < set.count && is_met; index++) {
            is_met = !condition.includes(index) || condition.is_met_by(index);
        }
        if (!is_met) fault = detail::after_miss(team);
    }
    u64 both = detail::share(group, u64(fault) << 1 | is_met);
    return {Fault(both >> 1), (both & 1) != 0};
}

}  // namespace unicomm
