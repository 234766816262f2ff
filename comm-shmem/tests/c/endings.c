/* The last PE does what the argument names, while the others wait for it. */
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

/* Keeps a stream's lock, as a thread does that waits for input. */
static void *hold(void *stream) {
    for (flockfile(stream);;) pause();
    return NULL;
}

static void finalize_late(void) {
    shmem_finalize();
    printf("the handler returned\n");
}

int main(int argc, char **argv) {
    static long word[2], sync_words[SHMEM_SYNC_SIZE];
    long on_stack = 0;
    shmem_team_t team;
    shmem_ctx_t context;
    if (argc != 2) return 2;
    if (IS("older-handler")) atexit(finalize_late);
    if (IS("before-init")) shmem_barrier_all();
    if (IS("other-sync")) shmem_init_thread(SHMEM_THREAD_MULTIPLE, NULL);
    else IS("implicit-finalize") ? start_pes(0) : shmem_init();
    printf("PE %d has begun\n", ME);
    long *freed = shmem_malloc(8), *block = shmem_malloc(8);
    shmem_p(freed, 1, RIGHT), shmem_free(freed);
    shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, PES, NULL, 0, &team);
    shmem_team_create_ctx(team, 0, &context), shmem_p(context, word, 0, 0), shmem_team_destroy(team);

    if (IS("implicit-finalize") || IS("no-finalize")) {
        /* With start_pes a PE that has returned from main can still be reached. */
        if (ME == 0 && IS("implicit-finalize")) usleep(100000), shmem_g(word, PES - 1);
        if (ME == 0 && IS("no-finalize")) shmem_wait_until(word + 1, SHMEM_CMP_EQ, PES - 1);
        if (ME != 0) shmem_atomic_inc(word + 1, 0);
        return printf("PE %d ends\n", ME), 0;
    }
    if (IS("older-handler")) return shmem_barrier_all(), 0;
    if (IS("after-finalize")) shmem_finalize(), shmem_quiet();
    if (IS("other-block")) {
        long *other = shmem_malloc(8);
        shmem_free(ME ? other : block);
    }
    if (IS("other-sync")) {
        /* What two threads cause if they reach an active set in a different order on two PEs. */
        static long syncs[2][SHMEM_REDUCE_SYNC_SIZE], work[SHMEM_REDUCE_MIN_WRKDATA_SIZE];
        shmem_long_sum_to_all(word + !ME, word + !ME, 1, 0, 0, PES, work, syncs[!ME]);
    }
    if (IS("other-operator")) {
        static long double number;
        (ME ? shmem_longdouble_sum_reduce : shmem_longdouble_max_reduce)(SHMEM_TEAM_WORLD, &number, &number, 1);
    }
    if (ME == PES - 1) {
        printf("the last words\n");
        if (IS("not-symmetric")) shmem_long_p(&on_stack, 1, 0);
        if (IS("beside-a-reader")) {
            pthread_t reader;
            FILE *stream = tmpfile();
            pthread_create(&reader, NULL, hold, stream);
            while (!ftrylockfile(stream)) funlockfile(stream), usleep(1000);
            shmem_long_p(&on_stack, 1, 0);
        }
        if (IS("freed")) shmem_long_g(freed, 0);
        if (IS("past-the-end")) shmem_long_put(block, word, 2, 0);
        if (IS("huge-count")) shmem_long_get(word, block, SIZE_MAX / 8 + 2, 0);
        if (IS("no-such-pe")) shmem_long_atomic_inc(word, -1);
        if (IS("misaligned")) shmem_int_atomic_inc((int *)((char *)word + 1), 0);
        if (IS("bad-stride")) shmem_long_iput(word, word, 0, 1, 2, 0);
        if (IS("bad-comparison")) shmem_long_wait_until(word, 0, 0);
        if (IS("bad-free")) shmem_free(word);
        if (IS("bad-set")) shmem_barrier(0, 0, PES - 1, sync_words);
        if (IS("stale-team")) shmem_team_sync(team);
        if (IS("stale-context")) shmem_ctx_long_p(context, word, 0, 0);
        if (IS("lock-not-held")) shmem_clear_lock(word);
        if (IS("mismatch")) shmem_long_sum_reduce(SHMEM_TEAM_WORLD, word, word, 2);
        if (IS("in-child")) {
            int status;
            if (fflush(NULL), fork() == 0) shmem_barrier_all();
            wait(&status), shmem_global_exit(WEXITSTATUS(status));
        }
        if (IS("global-exit-0")) shmem_global_exit(0);
        if (IS("global-exit-7")) shmem_global_exit(7);
        if (IS("killed")) fflush(NULL), raise(SIGKILL);
        if (IS("returns-early")) return 0;
    }
    IS("returns-early") ? shmem_long_wait_until(word, SHMEM_CMP_EQ, 1) : shmem_barrier_all();
    printf("went on\n");
    shmem_finalize();
}
