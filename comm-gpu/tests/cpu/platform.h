// A platform for unicomm.h on which each GPU thread is a thread of this process. It runs the kernels'
// logic, and shows nothing about a GPU's memory model or scheduling.

#include <pthread.h>
#include <time.h>

#include <cstring>
#include <thread>
#include <vector>

#define UNICOMM_OWN_PLATFORM
#define UNICOMM_DEVICE
#define UNICOMM_KERNEL extern "C"
#define UNICOMM_OUTLINED inline

namespace cpu {

struct Block {
    pthread_barrier_t barrier;
    unsigned long long word;
};

struct Place {
    unsigned thread, threads, block, blocks;
    Block* shared;
};

static thread_local Place place;

// Runs all blocks at once, and waits for them.
template <class Parameter>
void launch(void (*kernel)(Parameter), unsigned blocks, unsigned threads, const void* argument) {
    Parameter parameter;
    std::memcpy(static_cast<void*>(&parameter), argument, sizeof parameter);
    std::vector<Block> grid(blocks);
    std::vector<std::thread> running;
    for (unsigned block = 0; block < blocks; block++) {
        pthread_barrier_init(&grid[block].barrier, nullptr, threads);
        for (unsigned thread = 0; thread < threads; thread++) {
            running.emplace_back([&, block, thread] {
                place = {thread, threads, block, blocks, &grid[block]};
                kernel(parameter);
            });
        }
    }
    for (std::thread& thread : running) thread.join();
    for (Block& block : grid) pthread_barrier_destroy(&block.barrier);
}

}  // namespace cpu

namespace unicomm {

inline unsigned thread_in_block() { return cpu::place.thread; }
inline unsigned threads_in_block() { return cpu::place.threads; }
inline unsigned long long block_in_grid() { return cpu::place.block; }
inline unsigned long long blocks_in_grid() { return cpu::place.blocks; }
inline void sync_block() { pthread_barrier_wait(&cpu::place.shared->barrier); }

namespace detail {

#if defined(__aarch64__)
using Half = __fp16;
#else
using Half = _Float16;
#endif

inline unsigned long long* block_word() { return &cpu::place.shared->word; }
inline float widen_half(unsigned short bits) { return __builtin_bit_cast(Half, bits); }
inline unsigned short narrow_half(float wide) { return __builtin_bit_cast(unsigned short, Half(wide)); }

// Threads far outnumber cores.
inline void pause() {
    timespec moment = {0, 20000};
    nanosleep(&moment, nullptr);
}

}  // namespace detail
}  // namespace unicomm
