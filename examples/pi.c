/* Estimates pi from random darts. The PEs draw batches from one counter, and add up their hits.
 *
 *     oshcc -O2 pi.c -o pi && oshrun -np 4 ./pi
 */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCHES = 100, DARTS = 10000 };

/* Global variables are symmetric: every PE can reach every other's. */
static long next_batch, hits;

int main(void) {
    shmem_init();
    for (long batch; (batch = shmem_atomic_fetch_inc(&next_batch, 0)) < BATCHES;) {
        srand(batch + 1);
        for (int dart = 0; dart < DARTS; dart++) {
            double x = rand() / (double)RAND_MAX, y = rand() / (double)RAND_MAX;
            hits += x * x + y * y <= 1;
        }
    }
    shmem_sum_reduce(SHMEM_TEAM_WORLD, &hits, &hits, 1);
    if (shmem_my_pe() == 0) printf("pi is about %.2f, from %d PEs\n", 4.0 * hits / BATCHES / DARTS, shmem_n_pes());
    shmem_finalize();
}
