/* SHMEM_THREAD_MULTIPLE, and the thread of writer.c while the library starts. */
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "check.h"

enum { THREADS = 3, ROUNDS = 50 };

atomic_long writes[2] = {0, 1};
int stop_writer(void);

/* Would make a move of the globals take long enough for the writer to run into it. */
static char ballast[8 << 20];
static shmem_team_t teams[THREADS];
static long counter, go, sums[THREADS], late[THREADS], seven = 7, got[THREADS];

static void *work(void *argument) {
    long thread = (long)argument;
    shmem_ctx_t own;
    CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE, &own) == 0);
    /* This blocks until the main thread of another PE is through its collectives. */
    shmem_wait_until(&go, SHMEM_CMP_EQ, 1);
    for (int round = 0; round < ROUNDS; round++) {
        shmem_atomic_inc(&counter, round % PES), shmem_atomic_fetch_inc(own, &counter, round % PES);
        long fetched = 0;
        shmem_atomic_fetch_nbi(own, &fetched, &seven, round % PES), shmem_ctx_quiet(own);
        CHECK(fetched == 7);
        sums[thread] = thread + round, shmem_sum_reduce(teams[thread], sums + thread, sums + thread, 1);
        CHECK(sums[thread] == PES * (thread + round));
    }
    shmem_ctx_destroy(own);
    /* The main thread's barrier has to complete these. */
    shmem_p(late + thread, 1, RIGHT), shmem_atomic_fetch_nbi(got + thread, &seven, RIGHT);
    return NULL;
}

static void *meet_all(void *unused) { return shmem_barrier_all(), unused; }

/* PE 0 forms an active set while its other thread is in a barrier, which PE 1 joins only afterwards. */
static void form_beside_a_barrier(void) {
    static long sync_words[SHMEM_SYNC_SIZE];
    pthread_t other;
    if (ME == 0) pthread_create(&other, NULL, meet_all, NULL), usleep(50000);
    if (ME < 2 && PES > 2) shmem_sync(0, 0, 2, sync_words);
    ME == 0 ? (void)pthread_join(other, NULL) : shmem_barrier_all();
}

int main(void) {
    pthread_t threads[THREADS];
    int provided;
    memset(ballast, 1, sizeof ballast);
    if (shmem_init_thread(SHMEM_THREAD_MULTIPLE, &provided)) return 1;
    CHECK(provided == SHMEM_THREAD_MULTIPLE && stop_writer());

    for (long i = 0; i < THREADS; i++) {
        CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, PES, NULL, 0, teams + i) == 0);
        pthread_create(threads + i, NULL, work, (void *)i);
    }
    shmem_barrier_all(), shmem_p(&go, 1, RIGHT);
    for (int round = 0; round < ROUNDS / 5; round++) shmem_free(shmem_malloc(20000));
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    shmem_barrier_all();
    for (int i = 0; i < THREADS; i++) CHECK(late[i] == 1 && got[i] == 7);
    shmem_sum_reduce(SHMEM_TEAM_WORLD, &counter, &counter, 1);
    CHECK(counter == 2 * THREADS * ROUNDS * PES);
    form_beside_a_barrier(), finish();
}
