// The operators of a reduction, and its order. They give the bits that the host's give: integers wrap,
// every NaN that a step makes is the positive quiet one, and -0 is less than +0.

namespace unicomm {

enum class Op : u32 { Sum, Prod, Min, Max, And, Or, Xor, Avg };

// The 16-bit floats, laid out as the vendors' own types are.
struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};

namespace detail {

template <class To, class From>
UNICOMM_INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From), "the types differ in size");
    union {
        From from;
        To to;
    } both = {from};
    return both.to;
}

template <class T>
struct Format {
    static constexpr bool IS_FLOAT = false;
};

template <class Word, Word infinity, Word nan>
struct FloatFormat {
    using Bits = Word;
    static constexpr bool IS_FLOAT = true;
    static constexpr Word INFINITE = infinity, NOT_A_NUMBER = nan, SIGN = Word(1) << (sizeof(Word) * 8 - 1);
};

template <>
struct Format<f16> : FloatFormat<u16, 0x7c00, 0x7e00> {};
template <>
struct Format<bf16> : FloatFormat<u16, 0x7f80, 0x7fc0> {};
template <>
struct Format<float> : FloatFormat<u32, 0x7f800000, 0x7fc00000> {};
template <>
struct Format<double> : FloatFormat<u64, 0x7ff0000000000000, 0x7ff8000000000000> {};

UNICOMM_INLINE float widen(f16 value) { return widen_half(value.bits); }
UNICOMM_INLINE float widen(bf16 value) { return bit_cast<float>(u32(value.bits) << 16); }

// Rounds to the nearest `f16` or `bf16`, with ties to even.
template <class T>
UNICOMM_INLINE T narrow(float wide) {
    constexpr bool is_f16 = Format<T>::INFINITE == Format<f16>::INFINITE;
    u32 bits = bit_cast<u32>(wide);
    u16 rounded = is_f16 ? narrow_half(wide) : u16((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    return {wide != wide ? u16(Format<T>::NOT_A_NUMBER) : rounded};
}

// Whether a fold of `count` 16-bit floats accumulates in `float`. A single one stays as it is, even a NaN.
UNICOMM_INLINE bool accumulates(Op op, u32 count) { return (op <= Op::Prod || op == Op::Avg) && count > 1; }

// Of the 16-bit floats this gives only the least or the greatest. Their sums and products accumulate.
template <class T>
UNICOMM_INLINE T combine_floats(Op op, T left, T right) {
    using Bits = typename Format<T>::Bits;
    constexpr Bits sign = Format<T>::SIGN, infinite = Format<T>::INFINITE, nan = Format<T>::NOT_A_NUMBER;
    if constexpr (sizeof(T) > 2) {
        if (op <= Op::Prod) {
            T result = op == Op::Sum ? left + right : left * right;
            return result != result ? bit_cast<T>(nan) : result;
        }
    }
    Bits first = bit_cast<Bits>(left), second = bit_cast<Bits>(right);
    bool is_nan = Bits(first & ~sign) > infinite || Bits(second & ~sign) > infinite;
    // Numbers sort as their bits do, backwards once either has a minus sign.
    bool first_is_less = (first < second) != (((first | second) & sign) != 0);
    return bit_cast<T>(is_nan ? nan : first_is_less == (op == Op::Min) ? first : second);
}

template <class T>
UNICOMM_INLINE bool supports(Op op) {
    return Format<T>::IS_FLOAT ? op <= Op::Max || op == Op::Avg : op <= Op::Xor;
}

// The average of `count` operands, from their sum in `float` or `double`. A single one stays as it is.
template <class T>
UNICOMM_INLINE T average(T sum, u32 count) {
    if (count == 1) return sum;
    T quotient = sum / T(count);
    return quotient != quotient ? bit_cast<T>(Format<T>::NOT_A_NUMBER) : quotient;
}

// One step of a fold. `T` must support `op`. The steps of an average are those of `Op::Sum`.
template <class T>
UNICOMM_INLINE T combine(Op op, T left, T right) {
    if constexpr (Format<T>::IS_FLOAT) {
        return combine_floats(op, left, right);
    } else {
        switch (op) {
            case Op::Sum: return T(u64(left) + u64(right));
            case Op::Prod: return T(u64(left) * u64(right));
            case Op::Min: return left < right ? left : right;
            case Op::Max: return left < right ? right : left;
            case Op::And: return T(left & right);
            case Op::Or: return T(left | right);
            default: return T(left ^ right);
        }
    }
}

// A node has at most 4,096 ranks.
constexpr u32 LEVELS_OF_A_NODE = 12;

// Folds up to 2^LEVELS operands: neighbours, then pairs of neighbours, and so on. Each level holds a result
// until its right neighbour is complete. They are members and no array, so that they stay in registers.
template <class Partial, u32 LEVELS = LEVELS_OF_A_NODE>
struct Pairwise {
    Partial held = {};
    Pairwise<Partial, LEVELS - 1> above;

    // Takes the operands from 0 to `last` in turn. After the last, `value` is the fold of all.
    template <class Combine>
    UNICOMM_INLINE void add(u32 index, u32 last, Partial& value, Combine combine) {
        if (last == 0) return;
        Partial left = held;
        held = value;
        if (index % 2 == 1) value = combine(left, value);
        if (index % 2 == 1 || index == last) above.add(index / 2, last / 2, value, combine);
    }
};

template <class Partial>
struct Pairwise<Partial, 0> {
    template <class Combine>
    UNICOMM_INLINE void add(u32, u32, Partial&, Combine) {}
};

// The fold of `operand(index)` for each index below `count`, which is at least 1.
template <class Partial, u32 LEVELS = LEVELS_OF_A_NODE, class Operand, class Combine>
UNICOMM_INLINE Partial fold_pairwise(u32 count, Operand operand, Combine combine) {
    Pairwise<Partial, LEVELS> tree;
    Partial value = {};
    UNICOMM_ROLLED
    for (u32 index = 0; index < count; index++) {
        value = operand(index);
        tree.add(index, count - 1, value, combine);
    }
    return value;
}

// Reduces one element of each of `count` ranks.
template <class T, class Operand>
UNICOMM_INLINE T reduce_elements(Op op, u32 count, Operand operand) {
    if constexpr (Format<T>::IS_FLOAT && sizeof(T) == 2) {
        auto widened = [&](u32 rank) { return widen(operand(rank)); };
        if (accumulates(op, count)) return narrow<T>(reduce_elements<float>(op, count, widened));
    }
    Op step = op == Op::Avg ? Op::Sum : op;
    T total = fold_pairwise<T>(count, operand, [&](T left, T right) { return combine(step, left, right); });
    if constexpr (Format<T>::IS_FLOAT && sizeof(T) > 2) {
        if (op == Op::Avg) return average(total, count);
    }
    return total;
}

}  // namespace detail
}  // namespace unicomm
