// The fold of several buffers. Each type and operator has a loop of its own, which is chosen once for each
// call.

namespace unicomm::detail {

// The levels of the pairwise order that fit the registers. They limit a clique.
constexpr u32 LEVELS_OF_A_CLIQUE = 6;
static_assert(1 << LEVELS_OF_A_CLIQUE == MOST_MEMBERS, "a fold must take an operand from every member");

template <class T>
struct BitsOf {
    using Type = T;
};
template <>
struct BitsOf<f16> : BitsOf<u16> {};
template <>
struct BitsOf<bf16> : BitsOf<u16> {};
template <>
struct BitsOf<float> : BitsOf<u32> {};
template <>
struct BitsOf<double> : BitsOf<u64> {};

template <class T>
UNICOMM_INLINE T lane_of(Vector vector, u32 lane) {
    u32 shift = lane * sizeof(T) * 8;
    return bit_cast<T>(typename BitsOf<T>::Type((shift < 64 ? vector.low : vector.high) >> shift % 64));
}

// The vector whose first `COUNT` lanes are `lane(i)`.
template <class T, u32 COUNT = sizeof(Vector) / sizeof(T), class Lane>
UNICOMM_INLINE Vector vector_of(Lane lane) {
    Vector vector = {};
    for (u32 at = 0; at < COUNT; at++) {
        u32 shift = at * sizeof(T) * 8;
        u64 bits = u64(bit_cast<typename BitsOf<T>::Type>(T(lane(at)))) & ~u64(0) >> (64 - sizeof(T) * 8);
        (shift < 64 ? vector.low : vector.high) |= bits << shift % 64;
    }
    return vector;
}

UNICOMM_OUTLINED void store_bytes(u64 address, u64 bytes, u64 low, u64 high) {
    bool takes_words = (address | bytes) % 4 == 0;
    UNICOMM_ROLLED
    for (u32 at = 0; at < bytes; at += takes_words ? 4 : 1) {
        u64 bits = (at < 8 ? low : high) >> at % 8 * 8;
        if (takes_words) {
            *reinterpret_cast<u32*>(address + at) = u32(bits);
        } else {
            *reinterpret_cast<u8*>(address + at) = u8(bits);
        }
    }
}

// Stores the first `bytes`, at most 16, with any alignment.
UNICOMM_INLINE void store_vector(u64 address, u64 bytes, Vector vector) {
    if (bytes == sizeof(Vector) && address % sizeof(Vector) == 0) {
        *reinterpret_cast<Vector*>(address) = vector;
    } else {
        store_bytes(address, bytes, vector.low, vector.high);
    }
}

// An operator whose results do not depend on the order of the operands.
template <class T, Op op>
struct Unordered {
    Vector total = {};

    UNICOMM_INLINE void add(u32 index, u32, Vector operand) {
        auto lane = [&](u32 at) { return combine(op, lane_of<T>(total, at), lane_of<T>(operand, at)); };
        total = index == 0 ? operand : vector_of<T>(lane);
    }
    UNICOMM_INLINE void store(Arithmetic, u64 output, u64 at, u64 bytes) const {
        store_vector(output + at, bytes, total);
    }
};

// A sum or a product of floats, which accumulates in `Wide`. A NaN stays one through every step, so only
// `store` looks for those.
template <class T, class Wide, Op op>
struct Ordered {
    static constexpr u32 COUNT = sizeof(Vector) / sizeof(T);
    // The fold so far, and for each level the result that waits for its right neighbour.
    Wide total[COUNT] = {}, held[LEVELS_OF_A_CLIQUE][COUNT] = {};

    UNICOMM_INLINE void add(u32 index, u32 last, Vector operand) {
        for (u32 at = 0; at < COUNT; at++) {
            if constexpr (sizeof(T) == sizeof(Wide)) {
                total[at] = lane_of<T>(operand, at);
            } else {
                total[at] = widen(lane_of<T>(operand, at));
            }
        }
        bool is_held = false;
        UNICOMM_UNROLLED
        for (u32 level = 0; level < LEVELS_OF_A_CLIQUE; level++) {
            if (!is_held && index >> level & 1) {
                for (u32 at = 0; at < COUNT; at++)
                    total[at] = op == Op::Sum ? held[level][at] + total[at] : held[level][at] * total[at];
            } else if (!is_held && index != last) {
                for (u32 at = 0; at < COUNT; at++) held[level][at] = total[at];
                is_held = true;
            }
        }
    }

    template <class Half>
    UNICOMM_INLINE Vector narrowed() const {
        return vector_of<Half, COUNT>([&](u32 at) { return narrow<Half>(float(total[at])); });
    }

    UNICOMM_INLINE Vector canonical(u32 first) const {
        Wide nan = bit_cast<Wide>(typename BitsOf<Wide>::Type(Format<Wide>::NOT_A_NUMBER));
        return vector_of<Wide>([&](u32 at) {
            Wide lane = total[first + at];
            return lane != lane ? nan : lane;
        });
    }

    // `at` and `bytes` count bytes of the operands. The result's elements may be twice or half as long.
    UNICOMM_INLINE void store(Arithmetic how, u64 output, u64 at, u64 bytes) {
        if (op == Op::Sum && how.divisor > 1) {
            for (u32 lane = 0; lane < COUNT; lane++) total[lane] /= Wide(how.divisor);
        }
        if constexpr (sizeof(T) == 2) {
            if (how.result != Element::F32) return store_vector(output + at, bytes, narrowed<T>());
            store_vector(output + 2 * at, least(2 * bytes, 16), canonical(0));
            store_vector(output + 2 * at + 16, clipped(16, 16, 2 * bytes), canonical(4));
        } else if (sizeof(T) == 8 || how.result == Element::F32) {
            store_vector(output + at, bytes, canonical(0));
        } else if constexpr (sizeof(T) == 4) {
            Vector halves = how.result == Element::F16 ? narrowed<f16>() : narrowed<bf16>();
            store_bytes(output + at / 2, bytes / 2, halves.low, 0);
        }
    }
};

// The operands are at `offset` from each of `count` addresses in `sources`. They are aligned to 16 bytes, and
// are read in whole vectors. A thread reads all operands of a vector before it writes, so the output may be
// one of them.
struct Operands {
    const u64* sources;
    u64 offset, bytes;
    u32 count;
};

template <class Folder>
UNICOMM_INLINE void fold_with(Threads threads, Arithmetic how, Operands operands, u64 output) {
    UNICOMM_ROLLED
    for (u64 at = threads.own * sizeof(Vector); at < operands.bytes; at += threads.count * sizeof(Vector)) {
        Folder folder;
        Vector loaded[LOADS_IN_FLIGHT] = {};
        UNICOMM_ROLLED
        for (u32 index = 0; index < operands.count; index++) {
            if (index % LOADS_IN_FLIGHT == 0) {
                for (u32 next = 0; next < LOADS_IN_FLIGHT; next++) {
                    if (index + next >= operands.count) continue;
                    loaded[next] = load_vector(operands.sources[index + next] + operands.offset + at);
                }
            }
            folder.add(index, operands.count - 1, loaded[0]);
            for (u32 next = 1; next < LOADS_IN_FLIGHT; next++) loaded[next - 1] = loaded[next];
        }
        folder.store(how, output, at, least(sizeof(Vector), operands.bytes - at));
    }
}

// `Sums` and `Products` are the folders for those two operators.
template <class T, class Sums, class Products>
UNICOMM_INLINE void fold_numbers(Threads threads, Arithmetic how, Operands operands, u64 output) {
    switch (how.op) {
        case Op::Sum: return fold_with<Sums>(threads, how, operands, output);
        case Op::Prod: return fold_with<Products>(threads, how, operands, output);
        case Op::Min: return fold_with<Unordered<T, Op::Min>>(threads, how, operands, output);
        default: return fold_with<Unordered<T, Op::Max>>(threads, how, operands, output);
    }
}

// The sign matters only to `Min` and `Max`.
template <class Unsigned, class Signed>
UNICOMM_INLINE void fold_integers(Threads threads, Arithmetic how, Operands operands, u64 output) {
    bool is_signed = u32(how.operand) % 2 == 1;
    if (is_signed && how.op == Op::Min)
        return fold_with<Unordered<Signed, Op::Min>>(threads, how, operands, output);
    if (is_signed && how.op == Op::Max)
        return fold_with<Unordered<Signed, Op::Max>>(threads, how, operands, output);
    using Sums = Unordered<Unsigned, Op::Sum>;
    fold_numbers<Unsigned, Sums, Unordered<Unsigned, Op::Prod>>(threads, how, operands, output);
}

template <class T, class Wide>
UNICOMM_INLINE void fold_floats(Threads threads, Arithmetic how, Operands operands, u64 output) {
    fold_numbers<T, Ordered<T, Wide, Op::Sum>, Ordered<T, Wide, Op::Prod>>(threads, how, operands, output);
}

// An average is a sum with a divisor.
UNICOMM_OUTLINED void fold(u32 thread, u32 threads, Element operand, Element result, Op op, u32 divisor,
                           const u64* sources, u64 offset, u32 count, u64 output, u64 bytes) {
    Threads all = {thread, threads};
    Arithmetic how = {operand, result, op, divisor};
    Operands operands = {sources, offset, bytes, count};
    if (op == Op::And) return fold_with<Unordered<u64, Op::And>>(all, how, operands, output);
    if (op == Op::Or) return fold_with<Unordered<u64, Op::Or>>(all, how, operands, output);
    if (op == Op::Xor) return fold_with<Unordered<u64, Op::Xor>>(all, how, operands, output);
    switch (operand) {
        case Element::U8:
        case Element::I8: return fold_integers<u8, signed char>(all, how, operands, output);
        case Element::U16:
        case Element::I16: return fold_integers<u16, short>(all, how, operands, output);
        case Element::U32:
        case Element::I32: return fold_integers<u32, int>(all, how, operands, output);
        case Element::U64:
        case Element::I64: return fold_integers<u64, long long>(all, how, operands, output);
        case Element::F16: return fold_floats<f16, float>(all, how, operands, output);
        case Element::Bf16: return fold_floats<bf16, float>(all, how, operands, output);
        case Element::F32: return fold_floats<float, float>(all, how, operands, output);
        default: return fold_floats<double, double>(all, how, operands, output);
    }
}

UNICOMM_INLINE void fold(Threads threads, Arithmetic how, Operands operands, u64 output) {
    fold(threads.own, threads.count, how.operand, how.result, how.op, how.divisor, operands.sources,
         operands.offset, operands.count, output, operands.bytes);
}

}  // namespace unicomm::detail
