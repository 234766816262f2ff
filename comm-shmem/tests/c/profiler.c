/* A tool that replaces one function, and reaches the library through the profiling name. */
#include <pshmem.h>

#include "check.h"

static int calls;

void shmem_long_p(long *dest, long value, int pe) { calls++, pshmem_long_p(dest, value, pe); }

int main(void) {
    static long inbox;
    shmem_init();
    shmem_pcontrol(1, "ignored"), shmem_p(&inbox, 4, RIGHT), shmem_barrier_all();
    CHECK(calls == 1 && inbox == 4);
    finish();
}
