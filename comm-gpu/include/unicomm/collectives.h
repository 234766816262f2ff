// The collectives of users' kernels. One group on each rank makes a call, and a rank makes one at a time.
//
// A call starts with a barrier at which the ranks compare signatures, so that none touches data unless
// all agree, and ends with one after which none touches it any more.

namespace unicomm {
namespace detail {

enum class Call : u64 { Barrier = 1, Broadcast, AllReduce, AllToAll };

// Each step is a bijection, so calls that differ in one argument always differ in their hash.
template <class... Words>
UNICOMM_INLINE u64 signature(Call call, Words... words) {
    u64 hash = u64(call);
    ((hash = (hash ^ hash >> 29) * 0x9e3779b97f4a7c15 + u64(words)), ...);
    return hash;
}

// The same on all ranks for one array, and different for another.
template <class T>
UNICOMM_INLINE u64 name_of(const Team& team, const Array<T>& array) {
    return base_of(array, team.size) + array.offset;
}

// Tells apart the element types of one size.
template <class T>
UNICOMM_INLINE u64 type_code() {
    if constexpr (Format<T>::IS_FLOAT) {
        return Format<T>::INFINITE;
    } else {
        return sizeof(T) * 2 + (T(-1) < T(1));
    }
}

// Whether two runs of `count` elements share any.
template <class T>
UNICOMM_INLINE bool overlap(const Team& team, const Array<T>& first, const Array<T>& second, u64 count) {
    return bytes_apart(part_of(first, team.rank), part_of(second, team.rank)) < count * sizeof(T);
}

// The count is in device memory, so that a kernel can be launched again with the same arguments.
template <class Group>
UNICOMM_INLINE u64 next_round(Group group, const Team& team) {
    return share(group, member(group) == 0 ? add_word(&own(team)->rounds, 1) + 1 : 0);
}

// The first barrier. `fault` is what this rank found wrong with its own arguments; it comes all the same,
// so that the others do not wait for ever. Two rows of signatures suffice, as no rank gets two rounds ahead.
template <class Group>
UNICOMM_INLINE Fault begin(Group group, const Team& team, u64 hash, Fault fault) {
    u32 unmapped = 0;
    while (unmapped < team.size && is_mapped(team, unmapped)) unmapped++;
    if (unmapped < team.size) fault = Fault::Unmapped;

    u64 round = next_round(group, team), row = SIGNATURE_ROW + round % 2;
    u64 sent = fault == Fault::None ? hash + (hash == 0) : 0;
    Fault met = arrive(group, team, USER_ROW, round,
                       [&](u64 work) { store_word(word_in(work, team.size, row, team.rank), sent); });
    if (unmapped < team.size) return report(team, fault, unmapped);
    met = await_all(group, team, USER_ROW, round, met);
    if (met != Fault::None) return met;
    if (fault != Fault::None) return report(team, fault, team.rank);

    for (u32 rank = member(group); rank < team.size; rank += members(group)) {
        if (load_word(word_in(team.work, team.size, row, rank)) != sent)
            met = report(team, Fault::Mismatch, rank);
    }
    return agree(group, met);
}

template <class Group>
UNICOMM_INLINE Fault end(Group group, const Team& team) {
    return sync_ranks(group, team, USER_ROW, next_round(group, team));
}

}  // namespace detail

// Waits for all ranks. Each then sees what the others' groups wrote before it.
template <class Group>
UNICOMM_INLINE Result barrier(Group group, const Team& team) {
    return {detail::begin(group, team, detail::signature(detail::Call::Barrier), Fault::None)};
}

// Copies the first `count` elements of the root's part to every other rank's.
template <class Group, class T>
UNICOMM_INLINE Result broadcast(Group group, const Team& team, const Array<T>& data, u64 count, u32 root) {
    Fault fault = root >= team.size ? Fault::NoSuchRank : count > data.len ? Fault::OutOfRange : Fault::None;
    u64 hash =
        detail::signature(detail::Call::Broadcast, detail::name_of(team, data), count, sizeof(T), root);
    fault = detail::begin(group, team, hash, fault);
    if (fault != Fault::None) return {fault};
    if (team.rank != root) {
        detail::copy(group, local_pointer(team, data), detail::part_of(data, root), count * sizeof(T));
    }
    return {detail::end(group, team)};
}

// Leaves in every rank's `output` the reduction of `count` elements of each rank's `input`, with the bits
// that the host's has. The two may be the same, and do not otherwise overlap.
template <class Group, class T>
UNICOMM_INLINE Result all_reduce(Group group, const Team& team, const Array<T>& input, const Array<T>& output,
                                 u64 count, Op op) {
    bool in_place = local_pointer(team, input) == local_pointer(team, output);
    bool is_bad = !detail::supports<T>(op) || (!in_place && detail::overlap(team, input, output, count));
    Fault fault = count > input.len || count > output.len ? Fault::OutOfRange
                  : is_bad                                ? Fault::BadArgument
                                                          : Fault::None;
    u64 hash = detail::signature(detail::Call::AllReduce, detail::name_of(team, input),
                                 detail::name_of(team, output), count, detail::type_code<T>(), op);
    fault = detail::begin(group, team, hash, fault);
    if (fault != Fault::None) return {fault};

    // Each rank folds a slice for all, so nobody else reads or writes those elements.
    u64 slice = (count + team.size - 1) / team.size, start = slice * team.rank;
    for (u64 at = start + detail::member(group); at < start + slice && at < count;
         at += detail::members(group)) {
        auto operand = [&](u32 rank) { return detail::part_of(input, rank)[at]; };
        T total = detail::reduce_elements<T>(op, team.size, operand);
        for (u32 rank = 0; rank < team.size; rank++) detail::part_of(output, rank)[at] = total;
    }
    return {detail::end(group, team)};
}

// Both arrays have `count` elements for each rank, and do not overlap. Run `j` of rank `i`'s `outgoing`
// becomes run `i` of rank `j`'s `incoming`.
template <class Group, class T>
UNICOMM_INLINE Result all_to_all(Group group, const Team& team, const Array<T>& outgoing,
                                 const Array<T>& incoming, u64 count) {
    Fault fault = count > outgoing.len / team.size || count > incoming.len / team.size ? Fault::OutOfRange
                  : detail::overlap(team, outgoing, incoming, count * team.size)       ? Fault::BadArgument
                                                                                       : Fault::None;
    u64 hash = detail::signature(detail::Call::AllToAll, detail::name_of(team, outgoing),
                                 detail::name_of(team, incoming), count, sizeof(T));
    fault = detail::begin(group, team, hash, fault);
    if (fault != Fault::None) return {fault};
    for (u32 step = 0; step < team.size; step++) {
        // Each rank starts elsewhere, which spreads the load over the links.
        u32 rank = (team.rank + step) % team.size;
        detail::copy(group, local_pointer(team, incoming) + rank * count,
                     detail::part_of(outgoing, rank) + team.rank * count, count * sizeof(T));
    }
    return {detail::end(group, team)};
}

}  // namespace unicomm
