/* The _nbi calls return while their target is stopped, are completed by each call that must, and take bounded memory. */
#include <malloc.h>
#include <signal.h>
#include <unistd.h>

#include "check.h"

enum { LONG = 24 << 20, MANY = 40000 };

static int is_stopped(long process) {
    char path[64], state = 0;
    sprintf(path, "/proc/%ld/stat", process);
    FILE *file = fopen(path, "r");
    CHECK(file && fscanf(file, "%*d (%*[^)]) %c", &state) == 1);
    fclose(file);
    return state == 'T';
}

/* The test's nodes share their process ids. A call that waited for the last PE would never return. */
static void with_a_stopped_target(void) {
    static long process, word = 5, counter = 7, probe;
    static uint64_t flag;
    char *inbox = shmem_malloc(2 * LONG), *data = malloc(LONG);
    int last = PES - 1, before_last = PES - 2;
    memset(data, 'x', LONG), process = getpid(), shmem_barrier_all();
    if (ME == 0) {
        long theirs = shmem_g(&process, last), got = 0, old = 0, beside = 0;
        kill(theirs, SIGSTOP);
        while (!is_stopped(theirs)) usleep(1000);
        shmem_get_nbi(&got, &word, 1, last), shmem_atomic_fetch_add_nbi(&old, &counter, 1, last);
        shmem_putmem_nbi(inbox, data, LONG, last), shmem_fence();
        shmem_putmem_signal_nbi(inbox + LONG, data, LONG, &flag, 1, SHMEM_SIGNAL_SET, last);
        shmem_p(&probe, 1, before_last), shmem_get_nbi(&beside, &word, 1, before_last);
        shmem_pe_quiet(&before_last, 1);
        CHECK(beside == 5);
        kill(theirs, SIGCONT), shmem_pe_quiet(&last, 1);
        CHECK(got == 5 && old == 7);
        memset(data, 'y', LONG);
    } else if (ME == last) {
        shmem_signal_wait_until(&flag, SHMEM_CMP_EQ, 1);
        CHECK(counter == 8 && !memcmp(inbox, data, LONG) && !memcmp(inbox + LONG, data, LONG));
    }
    shmem_free(inbox), free(data);
}

static void each_way_to_complete(void) {
    static long word, lock, sync_words[SHMEM_SYNC_SIZE];
    int right = RIGHT;
    word = 100 + ME, shmem_barrier_all();
    for (int way = 0; way < 9; way++) {
        shmem_ctx_t context = SHMEM_CTX_DEFAULT;
        shmem_team_t team;
        long got = 0, fetched = 0, *block = shmem_malloc(8);
        CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, PES, NULL, 0, &team));
        if (way == 1 || way == 2) CHECK(!shmem_ctx_create(SHMEM_CTX_PRIVATE, &context));
        if (way == 7) shmem_set_lock(&lock);
        shmem_get_nbi(context, &got, &word, 1, right), shmem_atomic_fetch_nbi(context, &fetched, &word, right);
        if (way == 0) shmem_quiet();
        if (way == 1) shmem_ctx_quiet(context);
        if (way == 2) shmem_ctx_destroy(context);
        if (way == 3) shmem_pe_quiet(&right, 1);
        if (way == 4) shmem_barrier_all();
        if (way == 5) shmem_barrier(ME, 0, 1, sync_words);
        if (way == 6) shmem_free(block), block = NULL;
        if (way == 7) shmem_clear_lock(&lock);
        if (way == 8) shmem_init(), shmem_finalize();
        CHECK(got == 100 + right && fetched == got);
        if (way == 1) shmem_ctx_destroy(context);
        shmem_free(block), shmem_team_destroy(team);
    }
}

/* Many more calls than the library keeps at once, to all PEs in turn. */
static void many(int is_warm) {
    static int table[MANY], tickets, got[MANY], old[MANY + 1];
    for (int i = 0; i < MANY; i++) table[i] = 31 * i + ME;
    old[MANY] = -1, tickets = 0, shmem_barrier_all();
    size_t before = mallinfo2().uordblks;
    for (int i = 0; i < MANY; i++) {
        shmem_get_nbi(got + i, table + 7919 * i % MANY, 1, i % PES);
        shmem_atomic_fetch_inc_nbi(old + i, &tickets, (ME + PES / 2) % PES);
    }
    /* The first time, an MPI library fills its pools. */
    CHECK(!is_warm || mallinfo2().uordblks < before + (3 << 20));
    shmem_quiet();
    char *seen = calloc(MANY, 1);
    for (int i = 0; i < MANY; i++) {
        CHECK(got[i] == 31 * (7919 * i % MANY) + i % PES && old[i] >= 0 && old[i] < MANY && !seen[old[i]]++);
    }
    shmem_barrier_all();
    CHECK(tickets == MANY && old[MANY] == -1);
    free(seen);
}

int main(void) {
    shmem_init();
    CHECK(PES >= 2);
    with_a_stopped_target(), each_way_to_complete(), many(0), many(1);
    finish();
}
