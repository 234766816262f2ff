/* Starting again after a finalize, at each thread level. */
#include <dirent.h>
#include <pthread.h>
#include <unistd.h>

#include "check.h"

enum { STARTS = 4 };

static long kept, arrivals;
static pthread_barrier_t turn;

static int is_initialized(void) {
    int answer = -1;
    shmem_query_initialized(&answer);
    return answer;
}

/* The descriptors and the threads of this process. */
static int held(void) {
    int count = 0;
    for (int i = 0; i < 2; i++) {
        DIR *directory = opendir(i ? "/proc/self/fd" : "/proc/self/task");
        while (readdir(directory)) count++;
        closedir(directory);
    }
    return count;
}

/* One thread that uses the library in two of its lives. */
static void *outlast(void *unused) {
    for (int i = 0; i < 2; i++) {
        pthread_barrier_wait(&turn), shmem_atomic_inc(&arrivals, 0), pthread_barrier_wait(&turn);
    }
    return unused;
}

void restarts(void) {
    pthread_t other;
    int held_before = 0;
    pthread_barrier_init(&turn, NULL, 2), pthread_create(&other, NULL, outlast, NULL);
    for (int start = 0; start < STARTS; start++) {
        int level = start == 2 ? SHMEM_THREAD_SINGLE : SHMEM_THREAD_MULTIPLE, provided;
        shmem_team_t team;
        if (is_initialized() || shmem_init_thread(level, &provided)) exit(1);
        CHECK(is_initialized() && provided == level && kept == (start ? 10 * start + LEFT : 0));
        /* Neither of these is given back by the program. */
        long *block = shmem_calloc(1000, sizeof *block);
        CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, PES, NULL, 0, &team));
        if (start < 2) pthread_barrier_wait(&turn), pthread_barrier_wait(&turn);
        if (start == 1) pthread_join(other, NULL);

        /* An inner finalize is a barrier, and frees nothing. */
        shmem_init(), shmem_p(block + 999, ME + 1, RIGHT), shmem_finalize();
        CHECK(is_initialized() && block[999] == LEFT + 1 && block[0] == 0 && !shmem_team_sync(team));
        shmem_p(&kept, 10 * (start + 1) + ME, RIGHT), shmem_finalize();
        if (start == 2) held_before = held();
    }
    /* A thread that has been told to end may take a moment. */
    for (int tries = 0; tries < 1000 && held() > held_before; tries++) usleep(10000);
    CHECK(!is_initialized() && held() <= held_before && arrivals == (ME ? 0 : 2 * PES));
}
