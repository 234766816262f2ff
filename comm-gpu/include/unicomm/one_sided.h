// Contexts, signals and atomics.

namespace unicomm {

// Whether a signal replaces the flag or adds to it.
enum class Signal : u32 { Set, Add };

// A stream of one-sided calls with its own fence and quiet. A `Team` converts to its default context.
// Any number of groups may share one. The fields may change.
struct Context {
    static constexpr u32 DEFAULT = ~0u, INVALID = ~1u;

    UNICOMM_DEVICE Context(const Team& team, u32 slot = DEFAULT) : team(team), slot(slot) {}

    Team team;
    u32 slot;
};

namespace detail {

template <class T>
UNICOMM_INLINE Fetched<T*> resolve_in(const Context& context, const Remote<T>& at, u64 count) {
    if (context.slot == Context::INVALID)
        return {{report(context.team, Fault::BadContext, at.rank)}, nullptr};
    return resolve(context.team, at, count);
}

// Notes that the context's fences must flush this rank. The note stays until the context is destroyed, since
// one group's fence does not cover another's stores.
UNICOMM_INLINE void touch(const Context& context, u32 rank) {
    if (HAS_HOST_DATA_PATH && context.slot < CONTEXTS && peer(context.team, rank).flush != 0) {
        or_word(&own(context.team)->touched[context.slot], u64(1) << rank % 64);
    }
}

// The address of the flag that a signal changes.
UNICOMM_INLINE Fetched<u64*> resolve_signal(const Context& context, const Remote<u64>& flag, Signal how) {
    if (how > Signal::Add) return {{report(context.team, Fault::BadArgument, flag.rank)}, nullptr};
    return resolve_in(context, flag, 1);
}

// Raises a flag of `rank` after the caller's earlier stores, unless a wait that gave up may have spoilt them.
UNICOMM_INLINE Fault raise(const Team& team, bool failed, u32 rank, u64 lock, u64 flush, u64* flag, bool adds,
                           u64 value) {
    if (failed) return report(team, Fault::Aborted, rank);
    return spin(team, rank, [&] { return try_raise(team, lock, flush, flag, adds, value); });
}

template <int bytes>
struct Unsigned;
template <>
struct Unsigned<4> {
    using Type = u32;
};
template <>
struct Unsigned<8> {
    using Type = u64;
};
template <class T>
using Word = typename Unsigned<sizeof(T)>::Type;

// Applies an atomic operation to the bits of an element. `natively` is the hardware's, and the rest says the
// same for a word that signals change under a lock. Only a plain store can do without atomics on the link.
template <class T, class Operation>
UNICOMM_INLINE Fetched<T> update(const Context& context, const Remote<T>& at, bool is_store, Update how,
                                 Word<T> value, Word<T> expected, Operation natively) {
    const Team& team = context.team;
    Fetched<T*> place = resolve_in(context, at, 1);
    if (!place) return {{place.fault}, T()};
    Peer target = peer(team, at.rank);
    if (!is_store && !target.has_atomics) return {{report(team, Fault::NoAtomics, at.rank)}, T()};
    touch(context, at.rank);
    if (sizeof(T) != 8 || target.lock == 0) {
        return {{Fault::None}, bit_cast<T>(natively(reinterpret_cast<Word<T>*>(place.value)))};
    }
    Attempt attempt = {};
    Fault fault = spin(team, at.rank, [&] {
        attempt = try_update(own(team), team.local_rank, team.local_size, target.lock, target.flush,
                             reinterpret_cast<u64*>(place.value), how, value, expected);
        return attempt.is_done;
    });
    return {{fault}, bit_cast<T>(Word<T>(attempt.old))};
}

}  // namespace detail

// Takes a context from this rank's free list. It lasts until it is destroyed, even in a later kernel.
template <class Group>
UNICOMM_INLINE Fetched<Context> create_context(Group group, const Team& team) {
    u32 slot = Context::INVALID;
    if (detail::member(group) == 0) {
        // Blocks start at different places, so that they seldom race for a bit.
        for (u64 tried = 0; tried < detail::CONTEXTS && slot == Context::INVALID; tried++) {
            u32 candidate = u32((block_in_grid() + thread_in_block() + tried) % detail::CONTEXTS);
            u64 *word = &detail::own(team)->taken[candidate / 64], bit = u64(1) << candidate % 64;
            if (!(detail::load_word(word) & bit) && !(detail::or_word(word, bit) & bit)) slot = candidate;
        }
        // Pairs with the fence of the last owner's `destroy_context`.
        detail::fence_system();
    }
    slot = u32(detail::share(group, slot));
    Fault fault = slot == Context::INVALID ? detail::report(team, Fault::NoContext, team.rank) : Fault::None;
    return {{fault}, Context(team, slot)};
}

// The group's earlier puts, gets, atomics and plain stores are complete when this returns. Only the default
// context covers plain stores through a peer pointer.
template <class Group>
UNICOMM_INLINE Result quiet(Group group, const Context& context) {
    const Team& team = context.team;
    if (context.slot == Context::INVALID) return {detail::report(team, Fault::BadContext, team.rank)};
    detail::join_stores(group);
    if (detail::member(group) == 0) {
        detail::fence_system();
        if (detail::HAS_HOST_DATA_PATH) {
            bool is_default = context.slot == Context::DEFAULT;
            u64 touched = is_default ? ~u64(0) : detail::load_word(&detail::own(team)->touched[context.slot]);
            for (u32 rank = 0; rank < team.size; rank++) {
                if (touched >> rank % 64 & 1) detail::flush_host_data_path(detail::peer(team, rank).flush);
            }
        }
    }
    detail::join(group);
    return {Fault::None};
}

// Orders the group's earlier puts and atomics before its later ones. With mapped peers that is a `quiet`.
template <class Group>
UNICOMM_INLINE Result fence(Group group, const Context& context) {
    return quiet(group, context);
}

// Completes a created context's calls and gives it back.
template <class Group>
UNICOMM_INLINE Result destroy_context(Group group, Context& context) {
    const Team& team = context.team;
    if (context.slot >= detail::CONTEXTS) return {detail::report(team, Fault::BadContext, team.rank)};
    quiet(group, context);
    Fault fault = Fault::None;
    if (detail::member(group) == 0) {
        u64 *word = &detail::own(team)->taken[context.slot / 64], bit = u64(1) << context.slot % 64;
        detail::store_word(&detail::own(team)->touched[context.slot], 0);
        detail::fence_system();
        if (!(detail::and_word(word, ~bit) & bit)) fault = detail::report(team, Fault::BadContext, team.rank);
    }
    fault = detail::agree(group, fault);
    context.slot = Context::INVALID;
    return {fault};
}

// Changes a flag once, after all that the group has written to the flag's rank.
template <class Group>
UNICOMM_INLINE Result signal(Group group, const Context& context, const Remote<u64>& flag, Signal how,
                             u64 value) {
    const Team& team = context.team;
    Fetched<u64*> target = detail::resolve_signal(context, flag, how);
    if (!target) return {target.fault};
    detail::join_stores(group);
    Fault fault = Fault::None;
    if (detail::member(group) == 0) {
        detail::Peer to = detail::peer(team, flag.rank);
        fault = detail::raise(team, detail::has_failed(team), flag.rank, to.lock, to.flush, target.value,
                              how == Signal::Add, value);
    }
    return {Fault(detail::share(group, u64(fault)))};
}

// The atomics are calls of one thread on elements of 32 or 64 bits. They give the old value, and order
// nothing else: use `fence` for that. All but `load` and `store` need a link that carries atomics.

#define UNICOMM_ATOMIC(name, how, primitive, takes_floats)                                               \
    template <class T>                                                                                   \
    UNICOMM_INLINE Fetched<T> name(const Context& context, const Remote<T>& at, detail::Same<T> value) { \
        static_assert(takes_floats || !detail::Format<T>::IS_FLOAT, #name " is for integers");           \
        using Word = detail::Word<T>;                                                                    \
        Word bits = detail::bit_cast<Word>(value);                                                       \
        return detail::update(context, at, false, detail::Update::how, bits, 0,                          \
                              [&](Word* word) { return detail::primitive(word, bits); });                \
    }
UNICOMM_ATOMIC(fetch_add, Add, add_word, false)
UNICOMM_ATOMIC(fetch_and, And, and_word, false)
UNICOMM_ATOMIC(fetch_or, Or, or_word, false)
UNICOMM_ATOMIC(fetch_xor, Xor, xor_word, false)
UNICOMM_ATOMIC(swap, Swap, swap_word, true)
#undef UNICOMM_ATOMIC

// Stores `value` if the element has the bits of `expected`.
template <class T>
UNICOMM_INLINE Fetched<T> compare_exchange(const Context& context, const Remote<T>& at,
                                           detail::Same<T> expected, detail::Same<T> value) {
    using Word = detail::Word<T>;
    Word old = detail::bit_cast<Word>(expected), bits = detail::bit_cast<Word>(value);
    return detail::update(context, at, false, detail::Update::CompareSwap, bits, old,
                          [&](Word* word) { return detail::compare_swap_word(word, old, bits); });
}

template <class T>
UNICOMM_INLINE Fetched<T> load(const Context& context, const Remote<T>& at) {
    Fetched<T*> place = detail::resolve_in(context, at, 1);
    if (!place) return {{place.fault}, T()};
    return {{Fault::None},
            detail::bit_cast<T>(detail::load_word(reinterpret_cast<detail::Word<T>*>(place.value)))};
}

template <class T>
UNICOMM_INLINE Result store(const Context& context, const Remote<T>& at, detail::Same<T> value) {
    auto bits = detail::bit_cast<detail::Word<T>>(value);
    return detail::update(context, at, true, detail::Update::Swap, bits, 0, [&](detail::Word<T>* word) {
        detail::store_word(word, bits);
        return bits;
    });
}

}  // namespace unicomm
