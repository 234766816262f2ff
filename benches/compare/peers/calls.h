/* The cases that run on any layout, as comm-cli/src/timing/case.rs describes them. It is a part of mpi.c.
 * Two ranks are pinned, and their batches labelled near or far. With more, every batch counts as near. */
enum { OVERLAPPED = 4 };
static int left, right, *counts, *starts;
static MPI_Win window, counters;
static MPI_Status *volatile ignored = MPI_STATUSES_IGNORE;
#define IN ((char *)input)
#define OUT ((char *)output)

static int next_root(void) {
    static int root;
    return root = (root + 1) % job_size;
}

/* Every other block is half as long. Returns the bytes of all. */
static int lay_out(int bytes, int shift) {
    int total = 0;
    for (int rank = 0; rank < job_size; rank++) starts[rank] = total, total += counts[rank] = bytes >> (rank + shift) % 2;
    return total;
}

static void duplicate(int unused) {
    MPI_Comm copy;
    (void)unused, MPI_Comm_dup(WORLD, &copy), MPI_Barrier(copy), MPI_Comm_free(&copy);
}

static void exchange(int bytes, int count, int is_halo) {
    MPI_Request pending[2 * WINDOW];
    produce(input, (size_t)count * bytes);
    for (size_t i = 0; i < (size_t)count; i++)
        MPI_Irecv(OUT + i * bytes, bytes, MPI_BYTE, is_halo && i ? right : left, i, WORLD, pending + i);
    for (size_t i = 0; i < (size_t)count; i++)
        MPI_Isend(IN + i * bytes, bytes, MPI_BYTE, is_halo && i ? left : right, i, WORLD, pending + count + i);
    MPI_Waitall(2 * count, pending, ignored), consume(output, (size_t)count * bytes);
}
static void neighbours(int bytes) { exchange(bytes, 2, 1); }
static void burst(int bytes) { exchange(bytes, WINDOW, 0); }

static void iallreduce(int bytes) {
    MPI_Request pending[OVERLAPPED];
    produce(output, (size_t)OVERLAPPED * bytes);
    for (size_t i = 0; i < OVERLAPPED; i++)
        MPI_Iallreduce(MPI_IN_PLACE, OUT + i * bytes, bytes / 4, MPI_FLOAT, MPI_SUM, WORLD, pending + i);
    MPI_Waitall(OVERLAPPED, pending, ignored), consume(output, (size_t)OVERLAPPED * bytes);
}

static void reduce(int bytes) {
    int root = next_root();
    produce(input, bytes), MPI_Reduce(input, output, bytes / 4, MPI_FLOAT, MPI_SUM, root, WORLD);
    if (me == root) consume(output, bytes);
}

static void reduce_scatter(int bytes) {
    produce(input, (size_t)job_size * bytes);
    MPI_Reduce_scatter_block(input, output, bytes / 4, MPI_FLOAT, MPI_SUM, WORLD), consume(output, bytes);
}

static void scan(int bytes) {
    produce(output, bytes), MPI_Scan(MPI_IN_PLACE, output, bytes / 4, MPI_FLOAT, MPI_SUM, WORLD), consume(output, bytes);
}

static void gather(int bytes) {
    int root = next_root();
    produce(input, bytes), MPI_Gather(input, bytes, MPI_BYTE, output, bytes, MPI_BYTE, root, WORLD);
    if (me == root) consume(output, (size_t)job_size * bytes);
}

static void scatter(int bytes) {
    int root = next_root();
    if (me == root) produce(input, (size_t)job_size * bytes);
    MPI_Scatter(input, bytes, MPI_BYTE, output, bytes, MPI_BYTE, root, WORLD), consume(output, bytes);
}

static void allgatherv(int bytes) {
    int total = lay_out(bytes, 0);
    produce(input, counts[me]);
    MPI_Allgatherv(input, counts[me], MPI_BYTE, output, counts, starts, MPI_BYTE, WORLD), consume(output, total);
}

static void alltoallv(int bytes) {
    int total = lay_out(bytes, me);
    produce(input, total);
    MPI_Alltoallv(input, counts, starts, MPI_BYTE, output, counts, starts, MPI_BYTE, WORLD), consume(output, total);
}

static void ring_get(int bytes) {
    MPI_Get(output, bytes, MPI_BYTE, right, 0, bytes, MPI_BYTE, window), MPI_Win_flush(right, window);
    consume(output, bytes);
}

static void put_quiet(int bytes) {
    produce(input, bytes);
    MPI_Put(input, bytes, MPI_BYTE, right, 0, bytes, MPI_BYTE, window), MPI_Win_flush(right, window);
}

static void put_burst(int bytes) {
    for (int i = 0; i < WINDOW; i++) MPI_Put(input, bytes, MPI_BYTE, right, i * LINE, bytes, MPI_BYTE, window);
    MPI_Win_flush(right, window);
}

static void get_burst(int bytes) {
    for (int i = 0; i < WINDOW; i++) MPI_Get(OUT + i * bytes, bytes, MPI_BYTE, right, i * LINE, bytes, MPI_BYTE, window);
    MPI_Win_flush(right, window);
}

static const unsigned long long ONE = 1;

static void ring_fetch_add(int unused) {
    (void)unused, MPI_Fetch_and_op(&ONE, output, MPI_UINT64_T, right, 0, MPI_SUM, counters), MPI_Win_flush(right, counters);
}

static void add_burst(int unused) {
    for (int i = 0; i < WINDOW; i++) MPI_Accumulate(&ONE, 1, MPI_UINT64_T, right, i * LINE, 1, MPI_UINT64_T, MPI_SUM, counters);
    (void)unused, MPI_Win_flush(right, counters);
}

#define CALL(name, per_round, is_one_sided) {#name, name, per_round, is_one_sided}
static const struct Call { const char *name; void (*round)(int); int per_round, is_one_sided; } CALLS[] = {
    CALL(barrier, 1, 0), CALL(duplicate, 1, 0), {"halo", neighbours, 1, 0}, CALL(burst, WINDOW, 0), CALL(allreduce, 1, 0),
    CALL(iallreduce, OVERLAPPED, 0), CALL(reduce, 1, 0), CALL(reduce_scatter, 1, 0), CALL(scan, 1, 0),
    CALL(broadcast, 1, 0), CALL(gather, 1, 0), CALL(scatter, 1, 0), CALL(allgather, 1, 0), CALL(allgatherv, 1, 0),
    CALL(alltoall, 1, 0), CALL(alltoallv, 1, 0), CALL(ring_get, 1, 1), CALL(ring_fetch_add, 1, 1), CALL(put_quiet, 1, 1),
    CALL(put_burst, WINDOW, 1), CALL(get_burst, WINDOW, 1), CALL(add_burst, WINDOW, 1),
};

/* Splits NAME:BYTES. */
static const struct Call *call_in(const char *word, int *bytes) {
    size_t len = strcspn(word, ":");
    for (const struct Call *call = CALLS; call < CALLS + sizeof CALLS / sizeof *CALLS; call++)
        if (word[len] && strlen(call->name) == len && !strncmp(call->name, word, len)) return *bytes = atoi(word + len + 1), call;
    fprintf(stderr, "`%s` is no case\n", word), exit(2);
}

static void run_calls(int rank, int ranks, int argc, char **argv) {
    me = rank, job_size = ranks, left = (me + ranks - 1) % ranks, right = (me + 1) % ranks;
    if (me == 0) printf("ranks %d\n", ranks);
    size_t largest = 0, room = WINDOW * LINE;
    int bytes, has_windows = 0;
    for (int i = 3; i < argc; i++) {
        size_t blocks = call_in(argv[i], &bytes)->round == burst ? WINDOW : ranks > OVERLAPPED ? ranks : OVERLAPPED;
        if (blocks * bytes > room) room = blocks * bytes;
        if ((size_t)bytes > largest) largest = bytes;
    }
    if (ranks == 2) must_settle = 1, barrier(0), share_page(argv[2]), pin();
    unsetenv("COMPARE_SENT_BYTES");
    input = touched(room), output = touched(room);
    counts = malloc(2 * ranks * sizeof(int)), starts = counts + ranks;
    for (int i = 3; i < argc; i++) {
        const struct Call *call = call_in(argv[i], &bytes);
        if (call->is_one_sided && !has_windows++) {
            void *base;
            MPI_Win_allocate(largest + WINDOW * LINE, 1, MPI_INFO_NULL, WORLD, &base, &window);
            MPI_Win_allocate(WINDOW * LINE, 1, MPI_INFO_NULL, WORLD, &base, &counters);
            MPI_Win_lock_all(MPI_MODE_NOCHECK, window), MPI_Win_lock_all(MPI_MODE_NOCHECK, counters);
        }
        if (ranks == 2) report(call->name, call->round, bytes, call->per_round);
        else report_unpinned(call->name, bytes, "near", call->round, bytes, call->per_round);
    }
    if (has_windows) {
        MPI_Win_unlock_all(window), MPI_Win_unlock_all(counters);
        MPI_Win_free(&window), MPI_Win_free(&counters);
    }
    fflush(stdout);
}
