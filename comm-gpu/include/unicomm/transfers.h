// Puts and gets: blocking, non-blocking and strided.

namespace unicomm {
namespace detail {

// The distance between two addresses.
UNICOMM_INLINE u64 bytes_apart(const void* first, const void* second) {
    u64 one = reinterpret_cast<u64>(first), other = reinterpret_cast<u64>(second);
    return one < other ? other - one : one - other;
}

// The address of the remote side of a put or get, if that may go ahead. A copy onto itself does no harm.
template <class T>
UNICOMM_INLINE Fetched<T*> resolve_transfer(const Context& context, const Remote<T>& at, const T* local,
                                            u64 count) {
    Fetched<T*> remote = resolve_in(context, at, count);
    if (!remote || count == 0) return remote;
    bool overlaps = remote.value != local && bytes_apart(remote.value, local) < count * sizeof(T);
    if (!local || overlaps) remote.fault = report(context.team, Fault::BadArgument, at.rank);
    return remote;
}

// The elements from the start of the first run to the end of the last. If that overflows, more than any
// array has.
UNICOMM_INLINE u64 strided_span(u64 stride, u64 count, u64 run) {
    if (count == 0 || run == 0) return 0;
    return count > 1 && stride > (~u64(0) - run) / (count - 1) ? ~u64(0) : (count - 1) * stride + run;
}

// A copy of `count` runs, at least one. All else is in bytes, and no stride is less than `run` or is 0.
struct StridedCopy {
    u64 to, to_stride, from, from_stride, count, run;

    // Whether it would change what it reads. Runs may lie between each other, as two columns of a matrix do.
    template <class Group>
    UNICOMM_INLINE bool overlaps(Group group) const {
        u64 to_end = to + (count - 1) * to_stride + run, from_end = from + (count - 1) * from_stride + run;
        if (to_end <= from || from_end <= to || (to == from && to_stride == from_stride)) return false;
        Fault fault = Fault::None;
        UNICOMM_ROLLED
        for (u64 index = member(group); index < count; index += members(group)) {
            u64 start = to + index * to_stride;
            // The first run of the source that ends after this one starts.
            u64 first = start < from + run ? 0 : (start - from - run) / from_stride + 1;
            if (first < count && from + first * from_stride < start + run) fault = Fault::BadArgument;
        }
        return agree(group, fault) != Fault::None;
    }

    // Neighbouring members take neighbouring units, however long the runs are. The loop has no division.
    template <class Unit, class Group>
    UNICOMM_INLINE void copy_in(Group group) const {
        u64 units = run / sizeof(Unit);
        // All divisors above the number of members give the same, and a division of 32 bits is far shorter.
        u32 divisor = units > members(group) ? members(group) + 1 : u32(units);
        u32 runs_a_step = members(group) / divisor, units_a_step = members(group) % divisor;
        u64 index = member(group) / divisor, unit = member(group) % divisor;
        UNICOMM_ROLLED
        while (index < count) {
            copy_unit(reinterpret_cast<Unit*>(to + index * to_stride) + unit,
                      reinterpret_cast<const Unit*>(from + index * from_stride) + unit);
            index += runs_a_step;
            unit += units_a_step;
            if (unit >= units) unit -= units, index++;
        }
    }

    // Copies in the widest units that the addresses, the strides and the run allow.
    template <class Group>
    UNICOMM_INLINE void copy_all(Group group) const {
        u64 all = to | to_stride | from | from_stride | run;
        if (all % 16 == 0) return copy_in<Vector>(group);
        if (all % 8 == 0) return copy_in<u64>(group);
        if (all % 4 == 0) return copy_in<u32>(group);
        if (all % 2 == 0) return copy_in<u16>(group);
        copy_in<u8>(group);
    }
};

template <class Group, class T>
UNICOMM_INLINE Fault transfer_strided(Group group, const Context& context, bool is_put, const Remote<T>& at,
                                      u64 stride, const T* local, u64 local_stride, u64 count, u64 run) {
    const Team& team = context.team;
    u64 least = stride < local_stride ? stride : local_stride;
    if (least == 0 || least < run) return report(team, Fault::BadArgument, at.rank);
    Fetched<T*> remote = resolve_in(context, at, strided_span(stride, count, run));
    if (!remote || count == 0 || run == 0) return remote.fault;
    u64 here = reinterpret_cast<u64>(local), there = reinterpret_cast<u64>(remote.value);
    // The length of the caller's memory is not known, but it ends where addresses do.
    if (!local || strided_span(local_stride, count, run) >= ~here / sizeof(T)) {
        return report(team, Fault::BadArgument, at.rank);
    }
    // The strides of a single run may be anything, so their bytes could overflow.
    if (count == 1) stride = local_stride = run;
    u64 here_stride = local_stride * sizeof(T), there_stride = stride * sizeof(T), bytes = run * sizeof(T);
    StridedCopy runs = is_put ? StridedCopy{there, there_stride, here, here_stride, count, bytes}
                              : StridedCopy{here, here_stride, there, there_stride, count, bytes};
    if (runs.overlaps(group)) return report(team, Fault::BadArgument, at.rank);
    join(group);
    runs.copy_all(group);
    if (is_put && member(group) == 0) touch(context, at.rank);
    join(group);
    return Fault::None;
}

}  // namespace detail

// A put that does not wait for the group's other threads to finish. `data` is reusable after `quiet`.
template <class Group, class T>
UNICOMM_INLINE Result start_put(Group group, const Context& context, const Remote<T>& to,
                                const detail::Same<T>* data, u64 count) {
    Fetched<T*> target = detail::resolve_transfer(context, to, data, count);
    if (!target) return {target.fault};
    detail::join(group);
    detail::copy(group, target.value, data, count * sizeof(T));
    if (detail::member(group) == 0) detail::touch(context, to.rank);
    return {Fault::None};
}

// A get that does not wait for the group's other threads to finish. `into` is filled after `quiet`.
template <class Group, class T>
UNICOMM_INLINE Result start_get(Group group, const Context& context, const Remote<T>& from,
                                detail::Same<T>* into, u64 count) {
    Fetched<T*> source = detail::resolve_transfer(context, from, into, count);
    if (!source) return {source.fault};
    detail::join(group);
    detail::copy(group, into, source.value, count * sizeof(T));
    return {Fault::None};
}

// Copies `count` elements to a rank. `data` may be in any memory, and is reusable on return.
template <class Group, class T>
UNICOMM_INLINE Result put(Group group, const Context& context, const Remote<T>& to,
                          const detail::Same<T>* data, u64 count) {
    Result result = start_put(group, context, to, data, count);
    detail::join(group);
    return result;
}

// Copies `count` elements from a rank.
template <class Group, class T>
UNICOMM_INLINE Result get(Group group, const Context& context, const Remote<T>& from, detail::Same<T>* into,
                          u64 count) {
    Result result = start_get(group, context, from, into, count);
    detail::join(group);
    return result;
}

// Puts `count` runs of `run` elements: one at every `data_stride`th of `data`, to every `stride`th from `to`.
template <class Group, class T>
UNICOMM_INLINE Result put_strided(Group group, const Context& context, const Remote<T>& to, u64 stride,
                                  const detail::Same<T>* data, u64 data_stride, u64 count, u64 run = 1) {
    return {detail::transfer_strided(group, context, true, to, stride, data, data_stride, count, run)};
}

// Gets `count` runs of `run` elements: one at every `stride`th from `from`, to every `into_stride`th of
// `into`.
template <class Group, class T>
UNICOMM_INLINE Result get_strided(Group group, const Context& context, const Remote<T>& from, u64 stride,
                                  detail::Same<T>* into, u64 into_stride, u64 count, u64 run = 1) {
    return {detail::transfer_strided(group, context, false, from, stride, into, into_stride, count, run)};
}

// A put, and then a signal that never overtakes it. After a bad argument neither happens.
template <class Group, class T>
UNICOMM_INLINE Result put_signal(Group group, const Context& context, const Remote<T>& to,
                                 const detail::Same<T>* data, u64 count, const Remote<u64>& flag, Signal how,
                                 u64 value) {
    Result result = detail::resolve_signal(context, flag, how);
    // The signal joins the group.
    if (result) result = start_put(group, context, to, data, count);
    if (result && to.rank != flag.rank) result = quiet(group, context);
    return result ? signal(group, context, flag, how, value) : result;
}

}  // namespace unicomm
