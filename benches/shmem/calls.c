/* Times OpenSHMEM calls on two PEs, with any library. `compare` beside this file builds and runs it.
 *
 * A case runs in batches that are doubled until one lasts 20 ms. PE 0 then prints the median of three batches, as
 * "name<TAB>microseconds a call". Each batch ends with a barrier, which completes it. Wrong results end the job. */
#define _GNU_SOURCE
#include <sched.h>
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { WORDS = 1 << 17, LONGEST = 1 << 20, ROW = 4096, STRIDED = 512 };

static int me, other;
static uint64_t *table, *indices, *landed;
static char *inbox, *data;
static float *input, *output, *work;
static long *flag, *lock, *sync_words;
static double *times;

static void require(int holds, const char *what) {
    if (!holds) fprintf(stderr, "wrong result in %s on PE %d\n", what, me), shmem_global_exit(1);
}

static uint64_t draw(uint64_t *state) {
    return *state ^= *state << 13, *state ^= *state >> 7, *state ^= *state << 17;
}

/* A collective may not use the words of the one before it, which a peer may not have left. */
static long *next_sync_words(void) {
    static int turn;
    return sync_words + (turn ^= 1) * SHMEM_SYNC_SIZE;
}

/* Both PEs make every update twice, which leaves the table as it was. */
static void random_updates(long count, size_t unused) {
    for (int pass = 0; pass < 2; pass++) {
        uint64_t state = 88172645463325252 + me;
        for (long i = 0; i < count / 2; i++) draw(&state), shmem_uint64_atomic_xor(table + state % WORDS, state, other);
    }
}

static void gather(long count, size_t blocks) {
    for (long done = 0; done < count; done += ROW) {
        long row = count - done < ROW ? count - done : ROW, first = done % WORDS;
        for (long i = 0; i < row; i++) {
            if (blocks) landed[i] = shmem_uint64_g(table + indices[first + i], other);
            else shmem_uint64_get_nbi(landed + i, table + indices[first + i], 1, other);
        }
        shmem_quiet();
        for (long i = 0; i < row; i++) require(landed[i] == 2 * indices[first + i] + other, "a gather");
    }
}

static void fetch_add(long count, size_t unused) {
    while (count--) shmem_long_atomic_fetch_add(flag + 16, 1, other);
}

static void scatter(long count, size_t unused) {
    for (long i = 0; i < count; i++) shmem_uint64_p((uint64_t *)inbox + indices[i % WORDS], i, other);
}

static void put_nbi(long count, size_t bytes) {
    while (count--) shmem_putmem_nbi(inbox, data, bytes, other);
}

static void put_and_quiet(long count, size_t bytes) {
    while (count--) shmem_putmem(inbox, data, bytes, other), shmem_quiet();
}

static void get(long count, size_t bytes) {
    while (count--) shmem_getmem(data, inbox, bytes, other);
}

static void iput(long count, size_t unused) {
    while (count--) shmem_long_iput((long *)inbox, (long *)data, 4, 1, STRIDED, other);
}

/* The PEs take turns, so each call is one way. */
static void ping_pong(long count, size_t bytes) {
    static long turn;
    while (count--) {
        if (++turn % 2 == me) shmem_putmem(inbox, data, bytes, other), shmem_fence(), shmem_long_p(flag, turn, other);
        else shmem_long_wait_until(flag, SHMEM_CMP_GE, turn);
    }
}

static void locking(long count, size_t unused) {
    while (count--) shmem_set_lock(lock), shmem_clear_lock(lock);
}

static void barrier(long count, size_t unused) {
    while (count--) shmem_barrier_all();
}

static void sum(long count, size_t bytes) {
    while (count--) shmem_float_sum_to_all(output, input, bytes / 4, 0, 0, 2, work, next_sync_words());
    require(output[bytes / 4 - 1] == 3, "a sum");
}

static void broadcast(long count, size_t bytes) {
    while (count--) shmem_broadcast64(output, input, bytes / 8, count % 2, 0, 0, 2, next_sync_words());
}

static void fcollect(long count, size_t bytes) {
    while (count--) shmem_fcollect64(output, input, bytes / 8, 0, 0, 2, next_sync_words());
    require(output[0] == 1 && output[bytes / 4] == 2, "a collect");
}

static void alltoall(long count, size_t bytes) {
    while (count--) shmem_alltoall64(output, input, bytes / 8, 0, 0, 2, next_sync_words());
    require(output[0] == 1 && output[bytes / 4] == 2, "an all-to-all");
}

static void allocate(long count, size_t bytes) {
    static uint64_t state = 1;
    while (count--) shmem_free(shmem_malloc(1 + draw(&state) % bytes));
}

static const struct {
    const char *name;
    void (*run)(long count, size_t argument);
    size_t argument;
} CASES[] = {
    {"Random `atomic_xor` (GUPS)", random_updates, 0},
    {"Gather by `get_nbi`, 8 B", gather, 0},
    {"Gather by `g`, 8 B", gather, 1},
    {"Scatter by `p`, 8 B", scatter, 0},
    {"`atomic_fetch_add`", fetch_add, 0},
    {"`putmem_nbi`, 1 KiB", put_nbi, 1024},
    {"`putmem_nbi`, 1 MiB", put_nbi, LONGEST},
    {"`putmem` and `quiet`, 8 B", put_and_quiet, 8},
    {"`getmem`, 1 MiB", get, LONGEST},
    {"`iput`, 512 words", iput, 0},
    {"Put, fence and flag, 8 B", ping_pong, 8},
    {"Put, fence and flag, 64 KiB", ping_pong, 65536},
    {"`set_lock` and `clear_lock`", locking, 0},
    {"`barrier_all`", barrier, 0},
    {"`sum_to_all`, 8 B", sum, 8},
    {"`sum_to_all`, 1 MiB", sum, LONGEST},
    {"`broadcast64`, 64 KiB", broadcast, 65536},
    {"`fcollect64`, 1 KiB", fcollect, 1024},
    {"`alltoall64`, 64 KiB", alltoall, 65536},
    {"`malloc` and `free`, random up to 64 KiB", allocate, 65536},
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* The slower PE's seconds. */
static double batch(int index, long count) {
    shmem_barrier_all();
    double start = now();
    CASES[index].run(count, CASES[index].argument);
    shmem_barrier_all();
    *times = now() - start;
    shmem_double_max_to_all(times, times, 1, 0, 0, 2, (double *)work, next_sync_words());
    return *times;
}

static int ascending(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

/* Takes one of the allowed cores by PE. */
static void pin(void) {
    cpu_set_t cores;
    int core = 0;
    if (sched_getaffinity(0, sizeof cores, &cores)) perror("read the allowed cores"), exit(2);
    for (int skip = me % CPU_COUNT(&cores); !CPU_ISSET(core, &cores) || skip--;) core++;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    if (sched_setaffinity(0, sizeof cores, &cores)) perror("move to one core"), exit(2);
}

/* With an argument, only the cases whose names contain it. */
int main(int argc, char **argv) {
    shmem_init();
    me = shmem_my_pe(), other = !me;
    if (shmem_n_pes() != 2) fprintf(stderr, "this needs 2 PEs\n"), shmem_global_exit(2);
    pin();
    table = shmem_malloc(WORDS * 8), inbox = shmem_calloc(LONGEST, 1);
    input = shmem_malloc(LONGEST), output = shmem_calloc(LONGEST, 1), work = shmem_calloc(LONGEST, 1);
    flag = shmem_calloc(32, 8), lock = shmem_calloc(16, 8), times = shmem_calloc(16, 8);
    sync_words = shmem_malloc(2 * SHMEM_SYNC_SIZE * sizeof(long));
    indices = malloc(WORDS * 8), landed = malloc(ROW * 8), data = memset(malloc(LONGEST), 1, LONGEST);
    uint64_t state = 2463534242 + me;
    for (int i = 0; i < WORDS; i++) table[i] = 2 * i + me, indices[i] = draw(&state) % WORDS;
    for (int i = 0; i < LONGEST / 4; i++) input[i] = 1 + me;
    for (int i = 0; i < 2 * SHMEM_SYNC_SIZE; i++) sync_words[i] = SHMEM_SYNC_VALUE;

    for (size_t index = 0; index < sizeof CASES / sizeof *CASES; index++) {
        if (argc > 1 && !strstr(CASES[index].name, argv[1])) continue;
        long count = 2;
        double seconds[3];
        batch(index, count);
        while (batch(index, count) < 0.02) count *= 2;
        for (int i = 0; i < 3; i++) seconds[i] = batch(index, count);
        qsort(seconds, 3, sizeof *seconds, ascending);
        if (me == 0) printf("%s\t%g\n", CASES[index].name, seconds[1] / count * 1e6), fflush(stdout);
    }
    for (int i = 0; i < WORDS; i++) require(table[i] == 2 * (uint64_t)i + me, "the random updates");
    shmem_finalize();
}
