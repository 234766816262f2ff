/* The whole API at any number of PEs. This file has set-up, memory, global variables and child processes. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

void one_sided(void), collectives(void), restarts(void);

long initialized[3] = {11, 22, 33};
static const int constants[4] = {2, 3, 5, 7};
static char sparse[256 << 20];
static long set_before_init, set_in_child;

static void queries(void) {
    int major, minor, level, on_stack;
    char name[SHMEM_MAX_NAME_LEN];
    shmem_info_get_version(&major, &minor), shmem_info_get_name(name), shmem_query_thread(&level);
    CHECK(major == SHMEM_MAJOR_VERSION && minor == SHMEM_MINOR_VERSION && !strcmp(name, SHMEM_VENDOR_STRING));
    CHECK(major == 1 && minor == 6);
    CHECK(level == SHMEM_THREAD_SERIALIZED && _my_pe() == ME && _num_pes() == PES);
    CHECK(shmem_pe_accessible(RIGHT) && !shmem_pe_accessible(PES) && !shmem_pe_accessible(-1));
    CHECK(shmem_addr_accessible(initialized, RIGHT) && !shmem_addr_accessible(&on_stack, RIGHT));
    CHECK(!shmem_ptr(&on_stack, ME) && !shmem_ptr(initialized, PES) && shmem_ptr(initialized, ME) == initialized);
}

static void globals(void) {
    CHECK(initialized[2] == 33 && shmem_g(&initialized[1], RIGHT) == 22);
    CHECK(shmem_g(&set_before_init, RIGHT) == 5 && shmem_g(&sparse[100 << 20], RIGHT) == 9);
    CHECK(shmem_g(&constants[3], RIGHT) == 7);
    shmem_atomic_add(&initialized[0], ME, 0);
    shmem_p(&sparse[sizeof sparse - 1], 'a' + ME, RIGHT);
    shmem_barrier_all();
    CHECK(initialized[0] == 11 + (ME ? 0 : PES * (PES - 1) / 2) && sparse[sizeof sparse - 1] == 'a' + LEFT);
}

static void pointers(void) {
    static int global;
    int *heap = shmem_calloc(1, sizeof *heap), *places[] = {&global, heap};
    int is_on_node = shmem_team_translate_pe(SHMEM_TEAM_WORLD, RIGHT, SHMEM_TEAM_SHARED) >= 0;
    for (int i = 0; i < 2; i++) {
        int *there = shmem_ptr(places[i], RIGHT);
        CHECK((there != NULL) == is_on_node && shmem_team_ptr(SHMEM_TEAM_WORLD, places[i], RIGHT) == there);
        there ? (void)(*there = ME + 1) : shmem_p(places[i], ME + 1, RIGHT);
        shmem_barrier_all();
        CHECK(*places[i] == LEFT + 1);
    }
    shmem_free(heap);
}

static void heap(void) {
    CHECK(!shmem_malloc(0) && !shmem_malloc(SIZE_MAX) && !shmem_malloc((size_t)1 << 50));
    CHECK(!shmem_calloc(SIZE_MAX / 2 + 2, 2) && !shmem_align(24, 8));
    char *aligned = shmem_align(1 << 16, 10);
    CHECK(aligned && (uintptr_t)aligned % (1 << 16) == 0);
    shmem_free(aligned), shmem_free(NULL);

    /* A put that is still on its way moves with the block. */
    long *grown = shmem_realloc(NULL, 2 * sizeof(long));
    shmem_p(grown + 1, ME, RIGHT);
    grown = shmem_realloc(grown, 1 << 20);
    CHECK(grown[1] == LEFT && shmem_g(grown + 1, RIGHT) == ME);
    CHECK(!shmem_realloc(grown, SIZE_MAX) && grown[1] == LEFT && !shmem_realloc(grown, 0));
    CHECK(!shmem_addr_accessible(grown, ME));

    /* A freed block serves again: as zeros, and with the new length as its end. */
    for (size_t size = 1000; size < 4 << 20; size *= 30) {
        char *first = shmem_malloc(size);
        memset(first, 1, size), shmem_barrier_all(), shmem_p(first + size / 2, 2, RIGHT), shmem_free(first);
        for (size_t len = size - size / 3; len <= size; len += size / 3) {
            char *again = shmem_calloc(len, 1);
            CHECK(again == first && !again[0] && !memcmp(again, again + 1, len - 1));
            CHECK(shmem_addr_accessible(again + len - 1, ME) && !shmem_addr_accessible(again + len, ME));
            shmem_barrier_all(), shmem_p(again + len - 1, 3, RIGHT), shmem_barrier_all();
            CHECK(again[len - 1] == 3);
            shmem_free(again);
        }
    }

    /* More blocks than are remembered, at addresses that earlier ones had. */
    enum { BLOCKS = 20 };
    for (int round = 0; round < 2; round++) {
        long *blocks[BLOCKS];
        for (int i = 0; i < BLOCKS; i++) blocks[i] = shmem_calloc((i + round) % 4 ? 3 : 3000, sizeof(long));
        for (int i = 0; i < 2 * BLOCKS; i++) shmem_atomic_add(blocks[i % BLOCKS] + 2, i, RIGHT);
        shmem_barrier_all();
        for (int i = 0; i < BLOCKS; i++) CHECK(blocks[i][2] == 2 * i + BLOCKS);
        for (int i = 0; i < BLOCKS; i++) shmem_free(blocks[i]);
    }
}

static void in_child(void) { set_in_child = 1; }

/* A child has the globals as they were at the fork, and neither side sees the other's later writes. */
static int fork_keeps_apart(void) {
    static volatile long shared = 1;
    int status;
    long before = shared, resident = resident_shared_kib();
    fflush(NULL);
    pid_t child = fork();
    if (child == 0) {
        usleep(2000);
        int is_whole = shared == before && sparse[100 << 20] == 9 && set_in_child == 1;
        shared = -1;
        if (fork() == 0) shared = -2, _exit(0);
        wait(NULL);
        exit(is_whole && shared == -1 ? 0 : 1);
    }
    shared = before + 1;
    waitpid(child, &status, 0);
    return status == 0 && shared == before + 1 && !set_in_child && resident_shared_kib() - resident < 64 << 10;
}

static void children(void) {
    char line[8] = "";
    FILE *pipe = popen("echo hi", "r");
    CHECK(fgets(line, sizeof line, pipe) && !strcmp(line, "hi\n") && pclose(pipe) == 0);
    CHECK(WEXITSTATUS(system("exit 3")) == 3);
    CHECK(fork_keeps_apart());
    shmem_barrier_all();
}

int main(void) {
    set_before_init = 5, sparse[100 << 20] = 9;
    pthread_atfork(NULL, NULL, in_child);
    restarts(), shmem_init();
    CHECK(resident_shared_kib() < 64 << 10);
    queries(), globals(), pointers(), heap(), children(), one_sided(), collectives();
    finish();
    return !(initialized[2] == 33 && fork_keeps_apart());
}
