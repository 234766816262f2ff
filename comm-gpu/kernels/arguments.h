// The parameter of each of the library's kernels. src/kernels/abi.rs has their twins, and says what the
// fields mean.

namespace unicomm::detail {

constexpr u32 FOLD_INPUTS = 8, ONE_SHOT_LEVELS = 6;

enum class Element : u32 { U8, I8, U16, I16, U32, I32, U64, I64, F16, Bf16, F32, F64 };

struct OneShot {
    Team team;
    u64 epoch, input, output, bytes;
    Element element;
    Op op;
};

struct TwoShot {
    Team team;
    u64 epoch;
    Array<char> input, output;
    u64 bytes;
    Element element;
    Op op;
};

struct Barrier {
    Team team;
    u64 epoch;
};

struct Fold {
    u64 inputs[FOLD_INPUTS];
    Array<char> array;
    u64 count, output, bytes;
    Element element;
    Op op;
};

struct Wait {
    Team team;
    u64 flag, value, cmp, ignores_abort;
};

}  // namespace unicomm::detail
