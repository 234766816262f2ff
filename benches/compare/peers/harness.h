/* The timing method of comm-cli/src/timing, for the peers' programs. Change the two together.
 *
 * usage: program start                  join the job and leave it
 *        program calls PAGE NAME:BYTES...   time these cases on any number of ranks; see calls.h
 *        program matching               time two ranks with many messages or receives waiting
 *        program cases PAGE BYTES...    time two ranks, which meet through the empty file PAGE
 *        program across PAGE BYTES...   the same on two nodes of one machine, for pingpong and allreduce
 *
 * Rank 0 prints "ranks N", and then a line per batch: operation, bytes, placement, microseconds;
 * or, where ranks are not pinned: operation, ranks, "unpinned", microseconds.
 * If COMPARE_ONE_PLACEMENT is set, every batch counts as near.
 * If COMPARE_UNALIGNED is set, private buffers begin 4 bytes after the start of their allocations.
 * If COMPARE_SENT_BYTES names a network card's counter, it also prints what one round adds to that. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { BATCHES = 5, WINDOW = 64, LINE = 64, BOUNCES = 500, FAR_NANOSECONDS = 140, PAGE = 4096, COUNTED_ROUNDS = 16 };
static const double SHORTEST_BATCH = 0.002, SHORTEST_UNPINNED_BATCH = 0.005;

/* Each program defines these for its library. */
static void prepare(size_t largest);
static void time_cases(int size_count, const int *sizes);
static void time_matching(void);
static void barrier(int unused);
static double slowest(double seconds);

typedef struct { _Alignas(128) atomic_long count; } Flag;
static struct { Flag arrived[2], ball[2]; double elapsed; int core[2]; } *control;
static int me, job_size, is_across;
/* Whether a batch ends in the library's barrier, since a peer's one-sided calls may need this rank's help. */
static int must_settle;

static void fail(const char *action) { perror(action), exit(2); }

/* The release in `post` pairs with the acquire in `await`. */
static inline void post(Flag *flag, long count) {
    atomic_store_explicit(&flag->count, count, memory_order_release);
}
static inline void await(Flag *flag, long count) {
    while (atomic_load_explicit(&flag->count, memory_order_acquire) < count) {}
}

static inline void produce(void *buffer, size_t bytes) {
    for (size_t at = 0; at < bytes; at += LINE) *(volatile float *)((char *)buffer + at) = 1.0f;
}
static inline void consume(const void *buffer, size_t bytes) {
    for (size_t at = 0; at < bytes; at += LINE) (void)*(const volatile float *)((const char *)buffer + at);
}

/* Heap memory with every page touched. Zeroing it would be compiled to calloc, which touches none. */
static float *touched(size_t bytes) {
    float *buffer = malloc(bytes += LINE);
    if (!buffer) fail("allocate a buffer");
    for (size_t i = 0; i < bytes / sizeof(float); i++) buffer[i] = 1.0f;
    return buffer + (getenv("COMPARE_UNALIGNED") != NULL);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void meet(void) {
    static long count;
    post(&control->arrived[me], ++count);
    await(&control->arrived[!me], count);
}

static void bounce(int unused) {
    static long count;
    (void)unused, count++;
    if (me == 0) post(&control->ball[1], count), await(&control->ball[0], count);
    else await(&control->ball[1], count), post(&control->ball[0], count);
}

static double batch(void (*operation)(int), int bytes, int rounds) {
    meet();
    double start = now();
    for (int i = 0; i < rounds; i++) operation(bytes);
    if (must_settle && operation != bounce) barrier(0);
    meet();
    if (me == 0) control->elapsed = now() - start;
    meet();
    return control->elapsed;
}

static int is_far(void) {
    return !getenv("COMPARE_ONE_PLACEMENT") && batch(bounce, 0, BOUNCES) / (2 * BOUNCES) > FAR_NANOSECONDS * 1e-9;
}

static long count_in(const char *path) {
    long count;
    FILE *file = fopen(path, "r");
    if (!file || fscanf(file, "%ld", &count) != 1) fail(path);
    fclose(file);
    return count;
}

static void report(const char *name, void (*operation)(int), int bytes, int per_round) {
    int rounds = 2;
    batch(operation, bytes, rounds);
    while (batch(operation, bytes, rounds) < SHORTEST_BATCH) rounds *= 2;
    for (int i = 0; i < BATCHES; i++) {
        int far = is_far();
        double each = batch(operation, bytes, rounds) / rounds / per_round;
        if (is_far() == far && me == 0) printf("%s %d %s %.4f\n", name, bytes, far ? "far" : "near", each * 1e6);
    }
    const char *counter = getenv("COMPARE_SENT_BYTES");
    if (!counter) return;
    long before = count_in(counter);
    batch(operation, bytes, COUNTED_ROUNDS);
    if (me == 0) printf("sent %s %d %ld\n", name, bytes, (count_in(counter) - before) / COUNTED_ROUNDS);
}

static double unpinned_batch(void (*operation)(int), int argument, int rounds) {
    barrier(0);
    double start = now();
    for (int i = 0; i < rounds; i++) operation(argument);
    return slowest(now() - start);
}

/* Each line has `number` and `label` between the name and the time. */
static void report_unpinned(const char *name, int number, const char *label, void (*operation)(int), int argument, int per_round) {
    int rounds = 1;
    operation(argument);
    for (int batches = 0; batches < BATCHES;) {
        for (int i = 0; i < rounds / 8; i++) operation(argument);
        double elapsed = unpinned_batch(operation, argument, rounds), factor = 1.5 * SHORTEST_UNPINNED_BATCH / elapsed;
        if (elapsed < SHORTEST_UNPINNED_BATCH) rounds = rounds * (factor < 64 ? factor : 64) + 1;
        else if (++batches && me == 0) printf("%s %d %s %.4f\n", name, number, label, elapsed / rounds / per_round * 1e6);
    }
}

static void share_page(const char *path) {
    int file = open(path, O_RDWR);
    if (file < 0 || ftruncate(file, PAGE)) fail(path);
    control = mmap(0, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (control == MAP_FAILED) fail(path);
    close(file);
}

/* Takes one of the allowed cores by rank, which also suits ranks that their launcher has bound. */
static void pin(void) {
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores)) fail("read the allowed cores");
    int core = 0;
    for (int skip = me % CPU_COUNT(&cores); !CPU_ISSET(core, &cores) || skip--;) core++;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    if (sched_setaffinity(0, sizeof cores, &cores)) fail("move to one core");
    control->core[me] = core;
    meet();
    if (control->core[!me] == core) fprintf(stderr, "both ranks are on core %d\n", core), exit(2);
}

static void run(int rank, int ranks, int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    me = rank, job_size = ranks, is_across = !strcmp(mode, "across");
    if (me == 0) printf("ranks %d\n", ranks);
    if (!strcmp(mode, "matching") && ranks == 2) {
        time_matching();
    } else if ((is_across || !strcmp(mode, "cases")) && argc > 3 && ranks == 2) {
        /* Buffers are never smaller than this, so that they lie alike whichever sizes are timed. */
        int size_count = argc - 3, sizes[size_count], largest = 16 << 20;
        for (int i = 0; i < size_count; i++) {
            sizes[i] = atoi(argv[3 + i]);
            if (sizes[i] > largest) largest = sizes[i];
        }
        share_page(argv[2]);
        pin();
        prepare(largest);
        time_cases(size_count, sizes);
    } else if (strcmp(mode, "start")) {
        fprintf(stderr, "cannot run `%s` on %d ranks; harness.h gives the usage\n", mode, ranks), exit(2);
    }
    fflush(stdout);
}
