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
    if (IS("fails-after-finalize")) {
        shmem_finalize();
        return printf("PE %d ends\n", ME), ME == PES - 1 ? 3 : 0;
    }
    if (IS("earlier-team") || IS("does-not-restart")) {
        shmem_team_t later;
        shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, PES, NULL, 0, &team), shmem_finalize();
        if (IS("does-not-restart") && ME == PES - 1) return 0;
        shmem_init();
        for (int i = 0; i < 4; i++) shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, PES, NULL, 0, &later);
    }
    if (IS("other-size")) shmem_malloc(ME ? 8 : 7);
    if (IS("other-scan")) (ME ? shmem_long_sum_inscan : shmem_long_sum_exscan)(SHMEM_TEAM_WORLD, word, word, 2);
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
        if (IS("short-stride")) shmem_long_ibput(word, word, 3, 2, 3, 2, 0);
        if (IS("huge-block")) shmem_long_ibget(word, block, 0, 0, SIZE_MAX / 8 + 2, 1, 0);
        if (IS("huge-stride")) shmem_long_ibput(word, word, PTRDIFF_MAX / 4 + 1, 1, 1, 2, 0);
        if (IS("scan-overlaps")) shmem_long_sum_inscan(SHMEM_TEAM_WORLD, sync_words + 1, sync_words, 2);
        if (IS("quiet-no-such-pe")) shmem_pe_quiet((int[]){0, PES}, 2);
        if (IS("quiet-null")) shmem_pe_quiet(NULL, 1);
        if (IS("fetch-null")) shmem_long_atomic_fetch_nbi(NULL, word, 0);
        if (IS("signal-on-stack")) shmem_signal_set((uint64_t *)&on_stack, 1, 0);
        if (IS("session-null")) shmem_ctx_session_start(SHMEM_CTX_DEFAULT, 0, NULL, SHMEM_CTX_SESSION_TOTAL_OPS);
        if (IS("stale-session")) shmem_ctx_session_stop(context);
        if (IS("bad-comparison")) shmem_long_wait_until(word, 0, 0);
        if (IS("bad-free")) shmem_free(word);
        if (IS("bad-set")) shmem_barrier(0, 0, PES - 1, sync_words);
        if (IS("stale-team") || IS("earlier-team")) shmem_team_sync(team);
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
        if (IS("returns-early") || IS("get-from-the-gone")) return 0;
    }
    /* Once the PE has left, no quiet may pass for complete. */
    while (IS("get-from-the-gone")) {
        word[1] = 1, shmem_long_get_nbi(word + 1, word, 1, PES - 1), shmem_quiet(), usleep(1000);
        if (word[1] == 1) break;
    }
    if (IS("get-from-the-gone")) return printf("went on\n"), 0;
    IS("returns-early") ? shmem_long_wait_until(word, SHMEM_CMP_EQ, 1) : shmem_barrier_all();
    printf("went on\n");
    shmem_finalize();
}
