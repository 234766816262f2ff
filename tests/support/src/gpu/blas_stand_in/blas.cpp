// A stand-in for cuBLAS, or for hipBLAS 3, that aborts the process on whatever the vendors forbid. It computes
// with plain loops once the handle's stream is idle, and proves nothing about real hardware.

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

using Word = uintptr_t;
using C = std::complex<float>;
using Z = std::complex<double>;

extern "C" {
int cuCtxGetCurrent(Word*);
int cuCtxSynchronize();
int cuStreamSynchronize(Word);
int cuPointerGetAttributes(unsigned, const unsigned*, void* const*, Word);
}

#if HIP
#define NAME(name) hipblas##name
#define NAME_V2(name) hipblas##name
enum { PLAIN = 111, NOT_SUPPORTED = 7, SUMS = 2, ALGORITHM = 160 };
#else
#define NAME(name) cublas##name
#define NAME_V2(name) cublas##name##_v2
enum { PLAIN = 0, NOT_SUPPORTED = 15, SUMS = 68, ALGORITHM = -1 };
#endif

static void require(bool holds, const char* otherwise) {
    if (!holds) {
        fprintf(stderr, "the stand-in BLAS forbids %s\n", otherwise);
        abort();
    }
}

struct State {
    Word context = 0, stream = 0;
    int Pointer = 0, Atomics = HIP, Math = 0;  // The modes, as the calls spell them.
    bool is_in_use = false;
};

// By handles that are never used twice.
static auto& states = *new std::map<Word, State>;
static std::mutex guard;

static Word current() {
    Word context;
    cuCtxGetCurrent(&context);
    return context;
}

// One call on a handle.
struct Call {
    State* state;

    explicit Call(Word handle, bool computes = true) {
        std::unique_lock lock(guard);
        require(states.count(handle), "a handle that is not alive");
        state = &states[handle];
        require(!state->is_in_use, "two threads on one handle");
        require(state->context == current(), "a handle of a device that is not current");
        state->is_in_use = true;
        lock.unlock();
        if (computes) cuStreamSynchronize(state->stream);
    }

    ~Call() {
        std::lock_guard lock(guard);
        state->is_in_use = false;
    }

    template <class T> T& scalar(T* at) const {
        require(is_on_device(at, 1) == state->Pointer, "a scalar that conflicts with the pointer mode");
        return *at;
    }

    template <class T> static bool is_on_device(T* at, size_t len) {
        const unsigned attributes[] = {2, 11, 12};
        Word kind = 0, base = 0, bytes = 0;
        void* answers[] = {&kind, &base, &bytes};
        cuPointerGetAttributes(3, attributes, answers, Word(at));
        require(Word(at) % sizeof(T) == 0, "an address that is not aligned");
        return kind == 2 && Word(at + len) <= base + bytes;
    }
};

// A matrix in column order, seen through an operation. A vector is one row.
template <class T> struct View {
    T* start;
    long leading;
    int op;

    View(T* start, int leading, long rows, long columns, int op = PLAIN) : start(start), leading(leading), op(op - PLAIN) {
        require(this->op >= 0 && this->op <= 2, "an unknown operation");
        if (this->op) std::swap(rows, columns);
        require(rows >= 0 && columns >= 0 && leading >= std::max(1L, rows), "a bad size or leading dimension");
        require(!rows || !columns || Call::is_on_device(start, (columns - 1) * leading + rows), "a matrix outside device memory");
    }

    T& at(long row, long column) const { return start[op ? row * leading + column : column * leading + row]; }
    Z operator()(long row, long column) const { return op == 2 ? std::conj(Z(at(row, column))) : Z(at(row, column)); }
    Z operator[](long index) const { return (*this)(0, index); }
};

// A float of 16 bits with this many in its mantissa. The tests need no subnormal or infinite one.
template <int BITS> struct Half {
    static constexpr int BIAS = (1 << (14 - BITS)) - 1;
    uint16_t bits;

    Half(double value) {
        int exponent;
        long mantissa = std::lrint(std::ldexp(std::frexp(std::abs(value), &exponent), BITS + 1));
        bits = std::isnan(value) ? 0x7fff : value == 0 ? 0 : (value < 0) << 15 | (((exponent + BIAS - 2) << BITS) + mantissa);
    }

    operator double() const {
        int exponent = (bits & 0x7fff) >> BITS;
        double size = std::ldexp((bits & ((1 << BITS) - 1)) | 1 << BITS, exponent - BIAS - BITS);
        return exponent == 0 ? 0 : exponent == 2 * BIAS + 1 ? NAN : bits >> 15 ? -size : size;
    }
};

template <class T> static int store(T& to, Z value) {
    if constexpr (std::is_same_v<T, C> || std::is_same_v<T, Z>) to = T(value);
    else to = T(value.real());
    return 0;
}

static double size_of(Z value) { return std::abs(value.real()) + std::abs(value.imag()); }

template <class T, class S>
static int gemm(Word handle, int op_a, int op_b, int m, int n, int k, const S* alpha, const T* a, int lda, long step_a,
                const T* b, int ldb, long step_b, const S* beta, T* c, int ldc, long step_c, int count) {
    Call call(handle);
    Z factor = call.scalar(alpha), kept = call.scalar(beta);
    for (long at = 0; at < count; at++) {
        View left(a + at * step_a, lda, m, k, op_a), right(b + at * step_b, ldb, k, n, op_b);
        View output(c + at * step_c, ldc, m, n);
        for (long cell = 0; cell < long(m) * n; cell++) {
            long row = cell % m, column = cell / m;
            Z sum;
            for (long term = 0; term < k; term++) sum += left(row, term) * right(term, column);
            store(output.at(row, column), factor * sum + (kept == 0.0 ? 0.0 : kept * output(row, column)));
        }
    }
    return 0;
}

#define EACH(x, start, stride) Call call(handle); View x(start, stride, 1, n); for (long at = 0; at < n; at++)
#define SECOND View(y, incy, 1, n)

#define DOT(name, T, term) \
    int NAME_V2(name)(Word handle, int n, const T* x, int incx, const T* y, int incy, T* result) { \
        Z sum; \
        EACH(xs, x, incx) sum += term(xs[at]) * SECOND[at]; \
        return store(call.scalar(result), sum); \
    }

#define ROUTINES(X, X_NORM, IX, T, R) \
    int NAME_V2(X##copy)(Word handle, int n, const T* x, int incx, T* y, int incy) { \
        EACH(xs, x, incx) store(SECOND.at(0, at), xs[at]); \
        return 0; \
    } \
    int NAME_V2(X##scal)(Word handle, int n, const T* alpha, T* x, int incx) { \
        if (n == FAILING_LENGTH) return NOT_SUPPORTED; \
        EACH(xs, x, incx) xs.at(0, at) *= call.scalar(alpha); \
        return 0; \
    } \
    int NAME_V2(X##axpy)(Word handle, int n, const T* alpha, const T* x, int incx, T* y, int incy) { \
        EACH(xs, x, incx) SECOND.at(0, at) += call.scalar(alpha) * xs.at(0, at); \
        return 0; \
    } \
    int NAME_V2(X_NORM##nrm2)(Word handle, int n, const T* x, int incx, R* result) { \
        double norm = 0; \
        EACH(xs, x, incx) norm = std::hypot(norm, std::abs(xs[at])); \
        return store(call.scalar(result), norm); \
    } \
    int NAME_V2(X_NORM##asum)(Word handle, int n, const T* x, int incx, R* result) { \
        double sum = 0; \
        EACH(xs, x, incx) sum += size_of(xs[at]); \
        return store(call.scalar(result), sum); \
    } \
    int NAME_V2(IX##amax)(Word handle, int n, const T* x, int incx, int* result) { \
        long best = 0; \
        EACH(xs, x, incx) best = size_of(xs[at]) > size_of(xs[best]) ? at : best; \
        return store(call.scalar(result), double(best + 1)); \
    } \
    int NAME_V2(X##gemv)(Word handle, int op, int m, int n, const T* alpha, const T* a, int lda, const T* x, int incx, \
                         const T* beta, T* y, int incy) { \
        if (m == 0 || n == 0) return 0; \
        if (op != PLAIN) std::swap(m, n); \
        Call call(handle); \
        View matrix(a, lda, m, n, op), xs(x, incx, 1, n); \
        View ys(y, incy, 1, m); \
        for (long row = 0; row < m; row++) { \
            Z sum, kept = call.scalar(beta); \
            for (long term = 0; term < n; term++) sum += matrix(row, term) * xs[term]; \
            store(ys.at(0, row), Z(call.scalar(alpha)) * sum + (kept == 0.0 ? 0.0 : kept * ys[row])); \
        } \
        return 0; \
    } \
    int NAME(X##geam)(Word handle, int op, int, int m, int n, const T* alpha, const T* a, int lda, const T* beta, \
                      const T*, int, T* c, int ldc) { \
        Call call(handle); \
        View from(a, lda, m, n, op); \
        View to(c, ldc, m, n); \
        for (long at = 0; at < long(m) * n; at++) store(to.at(at % m, at / m), Z(call.scalar(alpha)) * from(at % m, at / m)); \
        return call.scalar(beta) == T(0) ? 0 : NOT_SUPPORTED; \
    } \
    int NAME_V2(X##gemm)(Word handle, int op_a, int op_b, int m, int n, int k, const T* alpha, const T* a, int lda, \
                         const T* b, int ldb, const T* beta, T* c, int ldc) { \
        return gemm(handle, op_a, op_b, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1); \
    } \
    int NAME(X##gemmStridedBatched)(Word handle, int op_a, int op_b, int m, int n, int k, const T* alpha, const T* a, \
                                    int lda, long step_a, const T* b, int ldb, long step_b, const T* beta, T* c, \
                                    int ldc, long step_c, int count) { \
        return gemm(handle, op_a, op_b, m, n, k, alpha, a, lda, step_a, b, ldb, step_b, beta, c, ldc, step_c, count); \
    }

#define MODE(name, field) \
    int name(Set##field##Mode)(Word handle, int mode) { return Call(handle, false).state->field = mode, 0; } \
    int name(Get##field##Mode)(Word handle, int* mode) { return *mode = Call(handle, false).state->field, 0; }

extern "C" {
ROUTINES(S, S, Is, float, float)
ROUTINES(D, D, Id, double, double)
ROUTINES(C, Sc, Ic, C, float)
ROUTINES(Z, Dz, Iz, Z, double)
DOT(Sdot, float, Z)
DOT(Ddot, double, Z)
DOT(Cdotu, C, Z)
DOT(Zdotu, Z, Z)
DOT(Cdotc, C, std::conj)
DOT(Zdotc, Z, std::conj)
MODE(NAME_V2, Pointer)
MODE(NAME, Atomics)
MODE(NAME, Math)

int NAME(GemmStridedBatchedEx)(Word handle, int op_a, int op_b, int m, int n, int k, const float* alpha, const void* a,
                               int type, int lda, long step_a, const void* b, int b_type, int ldb, long step_b,
                               const float* beta, void* c, int c_type, int ldc, long step_c, int count, int sums,
                               int algorithm) {
    if ((type != 2 && type != 14) || b_type != type || c_type != type || sums != SUMS || algorithm != ALGORITHM) return NOT_SUPPORTED;
    auto of = [&](auto* c) {
        using T = std::remove_pointer_t<decltype(c)>;
        return gemm(handle, op_a, op_b, m, n, k, alpha, (const T*)a, lda, step_a, (const T*)b, ldb, step_b, beta, c, ldc, step_c, count);
    };
    return type == 2 ? of((Half<10>*)c) : of((Half<7>*)c);
}

int NAME(GetProperty)(int part, int* value) { return *value = part == 0 ? 12 : 0, 0; }
int NAME_V2(SetStream)(Word handle, Word stream) { return Call(handle, false).state->stream = stream, 0; }

int NAME_V2(Create)(Word* handle) {
    static Word next = 0;
    require(current(), "a handle with no device current");
    std::lock_guard lock(guard);
    states[*handle = ++next].context = current();
    return 0;
}

// Like the real call, it first waits for the whole device. The stream must still be alive.
int NAME_V2(Destroy)(Word handle) {
    cuCtxSynchronize();
    Call{handle};
    std::lock_guard lock(guard);
    require(states.erase(handle), "destroying a handle twice");
    return 0;
}
}
