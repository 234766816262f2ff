// The operators of a reduction. They give the bits that the host's give: integers wrap, each step rounds
// to the element's type, every NaN that a step makes is the positive quiet one, and -0 is less than +0.

namespace unicomm {

enum class Op : u32 { Sum, Prod, Min, Max, And, Or, Xor };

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

// The 16-bit floats are computed in `float`, which has more than twice their precision, so rounding twice
// gives what rounding once would.
UNICOMM_INLINE float widen(f16 value) { return widen_half(value.bits); }
UNICOMM_INLINE float widen(bf16 value) { return bit_cast<float>(u32(value.bits) << 16); }
UNICOMM_INLINE float widen(float value) { return value; }
UNICOMM_INLINE double widen(double value) { return value; }

// The bits of a number, rounded to nearest with ties to even. The first argument only picks the type.
UNICOMM_INLINE u16 narrow(f16, float wide) { return narrow_half(wide); }
UNICOMM_INLINE u16 narrow(bf16, float wide) {
    u32 bits = bit_cast<u32>(wide);
    return u16((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
UNICOMM_INLINE u32 narrow(float, float wide) { return bit_cast<u32>(wide); }
UNICOMM_INLINE u64 narrow(double, double wide) { return bit_cast<u64>(wide); }

template <class T>
UNICOMM_INLINE T combine_floats(Op op, T left, T right) {
    using Bits = typename Format<T>::Bits;
    constexpr Bits sign = Format<T>::SIGN, infinite = Format<T>::INFINITE, nan = Format<T>::NOT_A_NUMBER;
    if (op == Op::Sum || op == Op::Prod) {
        auto wide = op == Op::Sum ? widen(left) + widen(right) : widen(left) * widen(right);
        return bit_cast<T>(wide != wide ? nan : narrow(left, wide));
    }
    Bits first = bit_cast<Bits>(left), second = bit_cast<Bits>(right);
    bool is_nan = Bits(first & ~sign) > infinite || Bits(second & ~sign) > infinite;
    // Numbers sort as their bits do, backwards once either has a minus sign.
    bool first_is_less = (first < second) != (((first | second) & sign) != 0);
    return bit_cast<T>(is_nan ? nan : first_is_less == (op == Op::Min) ? first : second);
}

template <class T>
UNICOMM_INLINE bool supports(Op op) {
    return op <= (Format<T>::IS_FLOAT ? Op::Max : Op::Xor);
}

// One step of a fold. `T` must support `op`.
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

}  // namespace detail
}  // namespace unicomm
