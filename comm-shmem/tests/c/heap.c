/* What the heap grants, and what that costs. The argument names a case, which heap.sh sets up. */
#include "check.h"

#define MIB ((size_t)1 << 20)

/* Under SHMEM_SYMMETRIC_SIZE=64M. */
static void limited(void) {
    CHECK(!shmem_malloc(1024 * MIB) && !shmem_malloc(64 * MIB + 1));
    char *all = shmem_malloc(64 * MIB);
    CHECK(all && !shmem_malloc(1) && !shmem_calloc(1, 1) && !shmem_align(64, 1));
    all[5] = 5;
    char *less = shmem_realloc(all, 40 * MIB), *rest = shmem_malloc(24 * MIB);
    CHECK(less && rest && !shmem_realloc(less, 40 * MIB + 1) && less[5] == 5);
    shmem_free(rest);
    CHECK((all = shmem_realloc(less, 64 * MIB)) && all[5] == 5);
    shmem_free(all);
    CHECK(shmem_malloc(64 * MIB));
}

/* Takes blocks of twice the size until it gets null, by `way`, and checks that they cost little. */
static void doubling(int way) {
    char *block = NULL, *kept[64];
    size_t size = MIB, granted = 0, count = 0;
    for (char *next; (next = way == 0 ? shmem_realloc(block, size) : shmem_calloc(size, 1)); size *= 2) {
        CHECK(next[size - 1] == 0 && (way != 0 || !block || next[size / 2 - 1] == 7));
        next[size - 1] = 7;
        CHECK(resident_shared_kib() < 64 << 10);
        if (way == 1) shmem_free(next);
        if (way == 2) kept[count++] = next;
        if (way == 0) block = next;
        granted = size;
    }
    CHECK(granted >= 128 * MIB);
    for (shmem_free(block); count; count--) shmem_free(kept[count - 1]);
}

/* With 1 GiB available. Blocks count against that though they are untouched, and no longer once freed. */
static void untouched(void) {
    for (int round = 0; round < 2; round++) {
        char *blocks[64];
        int count = 0;
        while (count < 64 && (blocks[count] = shmem_malloc(100 * MIB))) count++;
        CHECK(count == 10 / PES && resident_shared_kib() < 64 << 10);
        shmem_p(blocks[0] + 99 * MIB, 'a' + ME, RIGHT), shmem_barrier_all();
        CHECK(blocks[0][99 * MIB] == 'a' + LEFT);
        while (count) shmem_free(blocks[--count]);
    }
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    shmem_init();
    if (IS("limited")) limited();
    if (IS("doubling")) doubling(0), doubling(1), doubling(2);
    if (IS("untouched")) untouched();
    /* Where a first touch could raise SIGBUS, none is left to come. */
    if (IS("strict")) CHECK(shmem_malloc(100 * MIB) && resident_shared_kib() >= 100 << 10);
    if (IS("other-sizes")) shmem_malloc(64 * MIB + ME);
    shmem_finalize();
}
