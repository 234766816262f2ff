// The generic names in C++, beside an overload of the program's own.
#include "check.h"

static int own_calls;
static void shmem_p(short *dest, short value, int pe) { own_calls++, shmem_short_p(dest, value, pe); }

int main() {
    static double inbox[4], sum;
    static short narrow;
    static long counter;
    static uint64_t flag;
    shmem_init();
    const double mine[2] = {ME + 0.5, ME + 1.5};
    shmem_ibput(inbox, mine, 2, 1, 1, 2, RIGHT), shmem_p(SHMEM_CTX_DEFAULT, inbox + 1, 0.25, RIGHT);
    shmem_p(&narrow, 3, RIGHT), shmem_fadd(&counter, 2, RIGHT), shmem_fence();
    shmem_signal_add(SHMEM_CTX_DEFAULT, &flag, 1, RIGHT), shmem_signal_add(&flag, 1, RIGHT);
    shmem_wait_until(&flag, SHMEM_CMP_EQ, 2), shmem_sync(SHMEM_TEAM_WORLD);
    CHECK(inbox[0] == LEFT + 0.5 && inbox[1] == 0.25 && inbox[2] == LEFT + 1.5);
    CHECK(narrow == 3 && own_calls == 1 && counter == 2);
    CHECK(!shmem_sum_inscan(SHMEM_TEAM_WORLD, &sum, inbox + 1, 1) && sum == 0.25 * (ME + 1));
    finish();
}
