/* What the test programs share. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                        \
    do {                                                                                        \
        if (!(condition)) {                                                                     \
            fprintf(stderr, "%s:%d on PE %d: %s\n", __FILE__, __LINE__, shmem_my_pe(), #condition); \
            shmem_global_exit(1);                                                               \
        }                                                                                       \
    } while (0)

#define IS(name) !strcmp(argv[1], name)

#define ME shmem_my_pe()
#define PES shmem_n_pes()
#define RIGHT ((ME + 1) % PES)
#define LEFT ((ME + PES - 1) % PES)

/* The types that a generic selection tells apart. */
#define ATOMIC_TYPES(X) X(int) X(long) X(long long) X(unsigned) X(unsigned long) X(unsigned long long)
#define REAL_TYPES(X) \
    ATOMIC_TYPES(X)   \
    X(char) X(signed char) X(unsigned char) X(short) X(unsigned short) X(float) X(double) X(long double)

static inline long resident_shared_kib(void) {
    char line[256];
    long kib = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, "RssShmem: %ld", &kib);
    fclose(status);
    return kib;
}

/* The line by which cluster-test knows that one job of the right shape ran. */
static inline void finish(void) {
    static int nodes;
    nodes = shmem_team_my_pe(SHMEM_TEAM_SHARED) == 0;
    shmem_int_sum_reduce(SHMEM_TEAM_WORLD, &nodes, &nodes, 1);
    shmem_finalize();
    printf("passed: rank %d of %d on %d nodes\n", ME, PES, nodes);
}
