// Folds of 16 bytes at a time, whose type and operator are chosen at run time. All threads branch alike,
// and memory is the limit, so one kernel serves in place of one for each pair.

namespace unicomm::detail {

// `Bits` is the unsigned type of the size of `T`.
template <class T, class Bits, Op op>
UNICOMM_INLINE u64 combine_lanes(u64 left, u64 right) {
    u64 lanes = 0;
    for (u32 shift = 0; shift < 64; shift += sizeof(T) * 8) {
        T lane = combine(op, bit_cast<T>(Bits(left >> shift)), bit_cast<T>(Bits(right >> shift)));
        lanes |= u64(bit_cast<Bits>(lane)) << shift;
    }
    return lanes;
}

template <class T, class Bits>
UNICOMM_INLINE u64 combine_as(Op op, u64 left, u64 right) {
    switch (op) {
        case Op::Sum: return combine_lanes<T, Bits, Op::Sum>(left, right);
        case Op::Prod: return combine_lanes<T, Bits, Op::Prod>(left, right);
        case Op::Min: return combine_lanes<T, Bits, Op::Min>(left, right);
        default: return combine_lanes<T, Bits, Op::Max>(left, right);
    }
}

// Signed lanes sort as unsigned ones do once their sign bits are flipped.
template <class Bits>
UNICOMM_INLINE u64 combine_integers(bool is_signed, Op op, u64 left, u64 right) {
    constexpr u64 signs = ~u64(0) / Bits(~u64(0)) << (sizeof(Bits) * 8 - 1);
    u64 flip = is_signed && op >= Op::Min ? signs : 0;
    return combine_as<Bits, Bits>(op, left ^ flip, right ^ flip) ^ flip;
}

UNICOMM_OUTLINED u64 combine_words(Element element, Op op, u64 left, u64 right) {
    if (op >= Op::And) return op == Op::And ? left & right : op == Op::Or ? left | right : left ^ right;
    bool is_signed = u32(element) % 2 == 1;
    // Sums and products of the 16-bit floats do not come here, and need no code.
    Op extreme = op == Op::Min ? Op::Min : Op::Max;
    switch (element) {
        case Element::U8:
        case Element::I8: return combine_integers<u8>(is_signed, op, left, right);
        case Element::U16:
        case Element::I16: return combine_integers<u16>(is_signed, op, left, right);
        case Element::U32:
        case Element::I32: return combine_integers<u32>(is_signed, op, left, right);
        case Element::U64:
        case Element::I64: return combine_integers<u64>(is_signed, op, left, right);
        case Element::F16: return combine_as<f16, u16>(extreme, left, right);
        case Element::Bf16: return combine_as<bf16, u16>(extreme, left, right);
        case Element::F32: return combine_as<float, u32>(op, left, right);
        default: return combine_as<double, u64>(op, left, right);
    }
}

// A fold's arithmetic. It widens each `Unit` of its operands to a `Partial`, and narrows the result.
// This one's partial results are elements.
struct Direct {
    using Unit = u64;
    using Partial = u64;
    Element element;
    Op op;

    UNICOMM_INLINE u64 widened(u64 unit) const { return unit; }
    UNICOMM_INLINE u64 combined(u64 left, u64 right) const { return combine_words(element, op, left, right); }
    UNICOMM_INLINE u64 narrowed(u64 partial) const { return partial; }
};

// That of sums and products of 16-bit floats. A NaN stays one through every step, so only `narrow` looks.
struct Accumulating {
    using Unit = u32;
    struct Partial {
        float low, high;
    };
    bool is_f16, is_sum;

    UNICOMM_INLINE Accumulating(Element element, Op op)
        : is_f16(element == Element::F16), is_sum(op == Op::Sum) {}

    static UNICOMM_INLINE bool applies(Element element, Op op, u32 count) {
        return (element == Element::F16 || element == Element::Bf16) && accumulates(op, count);
    }

    UNICOMM_INLINE Partial widened(u32 unit) const {
        u16 low = u16(unit), high = u16(unit >> 16);
        if (is_f16) return {widen(f16{low}), widen(f16{high})};
        return {widen(bf16{low}), widen(bf16{high})};
    }
    UNICOMM_INLINE Partial combined(Partial left, Partial right) const {
        if (is_sum) return {left.low + right.low, left.high + right.high};
        return {left.low * right.low, left.high * right.high};
    }
    UNICOMM_INLINE u32 narrowed(Partial partial) const {
        if (is_f16) return narrow<f16>(partial.low).bits | u32(narrow<f16>(partial.high).bits) << 16;
        return narrow<bf16>(partial.low).bits | u32(narrow<bf16>(partial.high).bits) << 16;
    }
};

// An arithmetic on the first `BYTES` of a vector. It is also the function that combines partial results.
template <class Arithmetic, u32 BYTES>
struct Lanes {
    using Unit = typename Arithmetic::Unit;
    static constexpr u32 UNITS = BYTES / sizeof(Unit), BITS = sizeof(Unit) * 8;
    struct Partial {
        typename Arithmetic::Partial units[UNITS];
    };
    Arithmetic how;

    UNICOMM_INLINE Partial widened(Vector vector) const {
        Partial partial;
        for (u32 at = 0; at < UNITS; at++)
            partial.units[at] =
                how.widened(Unit((at * BITS < 64 ? vector.low : vector.high) >> at * BITS % 64));
        return partial;
    }
    UNICOMM_INLINE Partial operator()(Partial left, Partial right) const {
        for (u32 at = 0; at < UNITS; at++) left.units[at] = how.combined(left.units[at], right.units[at]);
        return left;
    }
    UNICOMM_INLINE Vector narrowed(Partial partial) const {
        Vector vector = {};
        for (u32 at = 0; at < UNITS; at++)
            (at * BITS < 64 ? vector.low : vector.high) |= u64(how.narrowed(partial.units[at]))
                                                           << at * BITS % 64;
        return vector;
    }
};

// Reads the first `bytes`, from 1 to 8, of a word with any alignment. The others are 0.
UNICOMM_OUTLINED u64 read_word(u64 address, u64 bytes) {
    const u32* halves = reinterpret_cast<const u32*>(address);
    if ((address | bytes) % 4 == 0) return halves[0] | (bytes == 8 ? u64(halves[1]) << 32 : 0);
    u64 word = 0;
    UNICOMM_ROLLED
    for (u32 at = 0; at < bytes; at++) word |= u64(reinterpret_cast<const u8*>(address)[at]) << at * 8;
    return word;
}

UNICOMM_OUTLINED void write_word(u64 address, u64 bytes, u64 word) {
    if ((address | bytes) % 4 == 0) {
        reinterpret_cast<u32*>(address)[0] = u32(word);
        if (bytes == 8) reinterpret_cast<u32*>(address)[1] = u32(word >> 32);
        return;
    }
    UNICOMM_ROLLED
    for (u32 at = 0; at < bytes; at++) reinterpret_cast<u8*>(address)[at] = u8(word >> at * 8);
}

// The operands of a fold, or its results: `address(i)` for each `i` below `count`.
template <class Address>
struct Buffers {
    u32 count;
    Address address;
};

template <class Address>
UNICOMM_INLINE Buffers<Address> buffers(u32 count, Address address) {
    return {count, address};
}

template <class Address>
UNICOMM_INLINE bool are_aligned(const Buffers<Address>& all) {
    u64 bits = 0;
    UNICOMM_ROLLED
    for (u32 index = 0; index < all.count; index++) bits |= all.address(index);
    return bits % sizeof(Vector) == 0;
}

// This many operands are loaded before the first is used, so that their latencies overlap.
constexpr u32 LOADS_IN_FLIGHT = 4;

// The registers hold whole vectors for this many levels above those operands.
constexpr u32 VECTOR_LEVELS = 3;

// The fold of the vectors at `at`.
template <class Arithmetic, class Input>
UNICOMM_INLINE Vector fold_vectors(Arithmetic how, const Buffers<Input>& inputs, u64 at) {
    Lanes<Arithmetic, 16> lanes = {how};
    using Partial = typename Lanes<Arithmetic, 16>::Partial;
    auto fold_loads = [&](u32 number) {
        u32 first = number * LOADS_IN_FLIGHT, count = inputs.count - first;
        Vector loaded[LOADS_IN_FLIGHT] = {};
        for (u32 next = 0; next < LOADS_IN_FLIGHT; next++) {
            if (next < count)
                loaded[next] = *reinterpret_cast<const Vector*>(inputs.address(first + next) + at);
        }
        Partial left = lanes.widened(loaded[0]);
        if (count > 1) left = lanes(left, lanes.widened(loaded[1]));
        if (count <= 2) return left;
        Partial right = lanes.widened(loaded[2]);
        if (count > 3) right = lanes(right, lanes.widened(loaded[3]));
        return lanes(left, right);
    };
    u32 count = (inputs.count + LOADS_IN_FLIGHT - 1) / LOADS_IN_FLIGHT;
    return lanes.narrowed(fold_pairwise<Partial, VECTOR_LEVELS>(count, fold_loads, lanes));
}

// The whole grid folds the bytes from `start`, a multiple of 16, to `stop`. A thread reads all operands
// of an element before it writes any result, so a result may be an operand too.
template <class Arithmetic, class Input, class Output>
UNICOMM_INLINE void fold_with(Arithmetic how, Buffers<Input> inputs, Buffers<Output> outputs, u64 start,
                              u64 stop) {
    u64 thread = block_in_grid() * threads_in_block() + thread_in_block();
    u64 threads = blocks_in_grid() * threads_in_block();
    bool takes_vectors =
        inputs.count <= LOADS_IN_FLIGHT << VECTOR_LEVELS && are_aligned(inputs) && are_aligned(outputs);
    u64 whole = takes_vectors && start < stop ? stop / 16 * 16 : start;

    for (u64 at = start + thread * 16; at < whole; at += threads * 16) {
        Vector total = fold_vectors(how, inputs, at);
        UNICOMM_ROLLED
        for (u32 index = 0; index < outputs.count; index++) {
            *reinterpret_cast<Vector*>(outputs.address(index) + at) = total;
        }
    }

    // The tail, or everything if vectors will not do.
    using Unit = typename Arithmetic::Unit;
    using Partial = typename Arithmetic::Partial;
    for (u64 at = whole + thread * sizeof(Unit); at < stop; at += threads * sizeof(Unit)) {
        u64 bytes = stop - at < sizeof(Unit) ? stop - at : sizeof(Unit);
        auto operand = [&](u32 index) {
            return how.widened(Unit(read_word(inputs.address(index) + at, bytes)));
        };
        auto step = [&](Partial left, Partial right) { return how.combined(left, right); };
        u64 total = how.narrowed(fold_pairwise<Partial>(inputs.count, operand, step));
        UNICOMM_ROLLED
        for (u32 index = 0; index < outputs.count; index++)
            write_word(outputs.address(index) + at, bytes, total);
    }
}

template <class Input, class Output>
UNICOMM_INLINE void fold(Element element, Op op, Buffers<Input> inputs, Buffers<Output> outputs, u64 start,
                         u64 stop) {
    if (Accumulating::applies(element, op, inputs.count)) {
        fold_with(Accumulating(element, op), inputs, outputs, start, stop);
    } else {
        fold_with(Direct{element, op}, inputs, outputs, start, stop);
    }
}

}  // namespace unicomm::detail
