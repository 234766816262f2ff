// A platform for unicomm.h on which each GPU thread is a thread of this process. It runs the kernels'
// logic, and shows nothing about a GPU's memory model or scheduling.

#include <pthread.h>
#include <time.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#define UNICOMM_OWN_PLATFORM
#define UNICOMM_DEVICE
#define UNICOMM_KERNEL extern "C"
#define UNICOMM_OUTLINED inline

// The stand-in driver sets this if its devices have no atomics between them.
extern "C" {
bool (*unicomm_cpu_is_over_pcie)(const void*);
}

namespace cpu {

inline bool is_over_pcie(const void* at) { return unicomm_cpu_is_over_pcie && unicomm_cpu_is_over_pcie(at); }

template <class Word>
Word* for_update(Word* at) {
    if (!is_over_pcie(at)) return at;
    std::fputs("the stand-in driver forbids an atomic update over PCIe\n", stderr);
    std::abort();
}

// The delay gives a race between a load and a store time to show.
template <class Word>
Word* for_store(Word* at) {
    timespec moment = {0, 100000};
    if (is_over_pcie(at)) nanosleep(&moment, nullptr);
    return at;
}

// Small, so that a few threads make several warps.
constexpr unsigned WARP_SHIFT = 2, WARP_WIDTH = 1 << WARP_SHIFT;

struct Warp {
    pthread_barrier_t barrier;
    unsigned lanes[WARP_WIDTH];
};

struct Block {
    pthread_barrier_t barrier;
    unsigned long long word;
    std::vector<Warp> warps;
};

struct Place {
    unsigned thread, threads, block, blocks;
    Block* shared;
};

static thread_local Place place;

inline Warp& own_warp() { return place.shared->warps[place.thread / WARP_WIDTH]; }

// Gives `read` the values of all threads of the warp. Those that it lacks are 0.
template <class Read>
auto exchange(unsigned value, Read read) {
    Warp& warp = own_warp();
    warp.lanes[place.thread % WARP_WIDTH] = value;
    pthread_barrier_wait(&warp.barrier);
    auto result = read(warp.lanes);
    pthread_barrier_wait(&warp.barrier);
    return result;
}

// Runs all blocks at once, and waits for them.
template <class Parameter>
void launch(void (*kernel)(Parameter), unsigned blocks, unsigned threads, const void* argument) {
    Parameter parameter;
    std::memcpy(static_cast<void*>(&parameter), argument, sizeof parameter);
    std::vector<Block> grid(blocks);
    std::vector<std::thread> running;
    for (unsigned block = 0; block < blocks; block++) {
        pthread_barrier_init(&grid[block].barrier, nullptr, threads);
        grid[block].warps.resize((threads + WARP_WIDTH - 1) / WARP_WIDTH);
        for (unsigned first = 0; first < threads; first += WARP_WIDTH) {
            Warp& warp = grid[block].warps[first / WARP_WIDTH];
            pthread_barrier_init(&warp.barrier, nullptr, std::min(WARP_WIDTH, threads - first));
        }
        for (unsigned thread = 0; thread < threads; thread++) {
            running.emplace_back([&, block, thread] {
                place = {thread, threads, block, blocks, &grid[block]};
                kernel(parameter);
            });
        }
    }
    for (std::thread& thread : running) thread.join();
    for (Block& block : grid) {
        pthread_barrier_destroy(&block.barrier);
        for (Warp& warp : block.warps) pthread_barrier_destroy(&warp.barrier);
    }
}

}  // namespace cpu

#define __atomic_fetch_add(at, ...) __atomic_fetch_add(cpu::for_update(at), __VA_ARGS__)
#define __atomic_fetch_and(at, ...) __atomic_fetch_and(cpu::for_update(at), __VA_ARGS__)
#define __atomic_fetch_or(at, ...) __atomic_fetch_or(cpu::for_update(at), __VA_ARGS__)
#define __atomic_fetch_xor(at, ...) __atomic_fetch_xor(cpu::for_update(at), __VA_ARGS__)
#define __atomic_exchange_n(at, ...) __atomic_exchange_n(cpu::for_update(at), __VA_ARGS__)
#define __atomic_compare_exchange_n(at, ...) __atomic_compare_exchange_n(cpu::for_update(at), __VA_ARGS__)
#define __atomic_store_n(at, ...) __atomic_store_n(cpu::for_store(at), __VA_ARGS__)

namespace unicomm {

inline unsigned thread_in_block() { return cpu::place.thread; }
inline unsigned threads_in_block() { return cpu::place.threads; }
inline unsigned long long block_in_grid() { return cpu::place.block; }
inline unsigned long long blocks_in_grid() { return cpu::place.blocks; }
inline void sync_block() { pthread_barrier_wait(&cpu::place.shared->barrier); }
inline void sync_warp() { pthread_barrier_wait(&cpu::own_warp().barrier); }

namespace detail {

#if defined(__aarch64__)
using Half = __fp16;
#else
using Half = _Float16;
#endif

inline unsigned long long* block_word() { return &cpu::place.shared->word; }
inline float widen_half(unsigned short bits) { return __builtin_bit_cast(Half, bits); }
inline unsigned short narrow_half(float wide) { return __builtin_bit_cast(unsigned short, Half(wide)); }

inline unsigned warp_shift() { return cpu::WARP_SHIFT; }

inline unsigned read_lane(unsigned value, unsigned lane) {
    return cpu::exchange(value, [&](const unsigned* lanes) { return lanes[lane]; });
}

inline unsigned long long ballot(bool yes) {
    return cpu::exchange(yes, [](const unsigned* lanes) {
        unsigned long long all = 0;
        for (unsigned lane = 0; lane < cpu::WARP_WIDTH; lane++) all |= lanes[lane] << lane;
        return all;
    });
}

// Threads far outnumber cores.
inline void pause() {
    timespec moment = {0, 20000};
    nanosleep(&moment, nullptr);
}

}  // namespace detail
}  // namespace unicomm
