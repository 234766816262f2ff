// Folds of 16 bytes at a time, whose type and operator are chosen at run time. All threads branch alike,
// and memory is the limit, so one copy of the code serves in place of a kernel for each pair.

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
    switch (element) {
        case Element::U8:
        case Element::I8: return combine_integers<u8>(is_signed, op, left, right);
        case Element::U16:
        case Element::I16: return combine_integers<u16>(is_signed, op, left, right);
        case Element::U32:
        case Element::I32: return combine_integers<u32>(is_signed, op, left, right);
        case Element::U64:
        case Element::I64: return combine_integers<u64>(is_signed, op, left, right);
        case Element::F16: return combine_as<f16, u16>(op, left, right);
        case Element::Bf16: return combine_as<bf16, u16>(op, left, right);
        case Element::F32: return combine_as<float, u32>(op, left, right);
        default: return combine_as<double, u64>(op, left, right);
    }
}

// Reads the first `bytes`, at most 8, of a word with any alignment. The others are 0.
UNICOMM_OUTLINED u64 read_word(u64 address, u64 bytes) {
    const u32* halves = reinterpret_cast<const u32*>(address);
    if (bytes >= 8 && address % 4 == 0) return halves[0] | u64(halves[1]) << 32;
    u64 word = 0;
    UNICOMM_ROLLED
    for (u32 at = 0; at < 8 && at < bytes; at++)
        word |= u64(reinterpret_cast<const u8*>(address)[at]) << at * 8;
    return word;
}

UNICOMM_OUTLINED void write_word(u64 address, u64 bytes, u64 word) {
    if (bytes >= 8 && address % 4 == 0) {
        reinterpret_cast<u32*>(address)[0] = u32(word);
        reinterpret_cast<u32*>(address)[1] = u32(word >> 32);
        return;
    }
    UNICOMM_ROLLED
    for (u32 at = 0; at < 8 && at < bytes; at++) reinterpret_cast<u8*>(address)[at] = u8(word >> at * 8);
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

// The whole grid folds the bytes from `start`, a multiple of 16, to `stop`. A thread reads all operands
// of an element before it writes any result, so a result may be an operand too.
template <class Input, class Output>
UNICOMM_INLINE void fold(Element element, Op op, Buffers<Input> inputs, Buffers<Output> outputs, u64 start,
                         u64 stop) {
    u64 thread = block_in_grid() * threads_in_block() + thread_in_block();
    u64 threads = blocks_in_grid() * threads_in_block();
    u64 whole = are_aligned(inputs) && are_aligned(outputs) && start < stop ? stop / 16 * 16 : start;

    for (u64 at = start + thread * 16; at < whole; at += threads * 16) {
        Vector total = {};
        UNICOMM_ROLLED
        for (u32 first = 0; first < inputs.count; first += LOADS_IN_FLIGHT) {
            Vector loaded[LOADS_IN_FLIGHT] = {};
            for (u32 next = 0; next < LOADS_IN_FLIGHT; next++) {
                if (first + next >= inputs.count) continue;
                loaded[next] = *reinterpret_cast<const Vector*>(inputs.address(first + next) + at);
            }
            for (u32 next = 0; next < LOADS_IN_FLIGHT; next++) {
                if (first + next == 0) {
                    total = loaded[next];
                } else if (first + next < inputs.count) {
                    total.low = combine_words(element, op, total.low, loaded[next].low);
                    total.high = combine_words(element, op, total.high, loaded[next].high);
                }
            }
        }
        UNICOMM_ROLLED
        for (u32 index = 0; index < outputs.count; index++) {
            *reinterpret_cast<Vector*>(outputs.address(index) + at) = total;
        }
    }

    // The tail, or everything if a buffer is not aligned.
    for (u64 at = whole + thread * 8; at < stop; at += threads * 8) {
        u64 total = 0;
        UNICOMM_ROLLED
        for (u32 index = 0; index < inputs.count; index++) {
            u64 word = read_word(inputs.address(index) + at, stop - at);
            total = index == 0 ? word : combine_words(element, op, total, word);
        }
        UNICOMM_ROLLED
        for (u32 index = 0; index < outputs.count; index++)
            write_word(outputs.address(index) + at, stop - at, total);
    }
}

}  // namespace unicomm::detail
