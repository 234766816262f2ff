/* The barrier and the one-sided cases on an OpenSHMEM library, through calls of version 1.4. */
#include "harness.h"
#include <shmem.h>

static float *input, *symmetric, *work;
static double *times;
static long *signal_word, *sync_words;

static void *allocate(size_t bytes) {
    void *array = shmem_calloc(bytes, 1);
    if (!array) fprintf(stderr, "no room for %zu bytes; raise SHMEM_SYMMETRIC_SIZE\n", bytes), exit(2);
    return array;
}

static void prepare(size_t largest) {
    input = touched(largest);
    symmetric = allocate(largest), work = allocate(largest);
    signal_word = allocate(128), times = allocate(128);
    sync_words = allocate(2 * SHMEM_REDUCE_SYNC_SIZE * sizeof(long));
    for (int i = 0; i < 2 * SHMEM_REDUCE_SYNC_SIZE; i++) sync_words[i] = SHMEM_SYNC_VALUE;
    shmem_barrier_all();
}

/* A reduction may not use the words of the one before it, which a peer may not have left. */
static long *next_sync_words(void) {
    static int turn;
    turn = !turn;
    return sync_words + turn * SHMEM_REDUCE_SYNC_SIZE;
}

static double slowest(double seconds) {
    *times = seconds;
    shmem_barrier_all();
    shmem_double_max_to_all(times, times, 1, 0, 0, shmem_n_pes(), (double *)work, next_sync_words());
    return *times;
}

static void barrier(int unused) { (void)unused, shmem_barrier_all(); }

static void put_signal(int bytes) {
    static long count;
    count++;
    if (me == 1) shmem_long_wait_until(signal_word, SHMEM_CMP_GE, count), consume(symmetric, bytes);
    produce(input, bytes);
    shmem_putmem(symmetric, input, bytes, !me), shmem_fence(), shmem_long_p(signal_word, count, !me);
    if (me == 0) shmem_long_wait_until(signal_word, SHMEM_CMP_GE, count), consume(symmetric, bytes);
}

static void allreduce(int bytes) {
    produce(symmetric, bytes);
    shmem_float_sum_to_all(symmetric, symmetric, bytes / 4, 0, 0, shmem_n_pes(), work, next_sync_words());
    consume(symmetric, bytes);
}

static void time_cases(int size_count, const int *sizes) {
    report("barrier", barrier, 0, 1);
    for (int i = 0; i < size_count; i++) {
        report("put_signal", put_signal, sizes[i], 2);
        report("allreduce_sym", allreduce, sizes[i], 1);
    }
}

/* OpenSHMEM has no messages. */
static void time_matching(void) {}

int main(int argc, char **argv) {
    shmem_init();
    run(shmem_my_pe(), shmem_n_pes(), argc, argv);
    shmem_finalize();
}
