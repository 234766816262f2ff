/* Teams, active sets and their collectives, each against an answer computed here. */
#include <complex.h>
#include <float.h>
#include <math.h>

#include "check.h"

#define REDUCTIONS(T)                                                            \
    {                                                                            \
        static T in[2], out[4];                                                  \
        T sum = 0, product = 1, least = 1, most = 1;                             \
        for (int pe = 0; pe < size; pe++) {                                      \
            T theirs = pe % 3 == 1 ? -2 : pe % 3 + 1;                            \
            sum += theirs, product *= theirs;                                    \
            least = theirs < least ? theirs : least, most = theirs > most ? theirs : most; \
            if (pe == me) in[0] = theirs;                                        \
        }                                                                        \
        shmem_sum_reduce(team, out, in, 1), shmem_prod_reduce(team, out + 1, in, 1); \
        shmem_min_reduce(team, out + 2, in, 1), shmem_max_reduce(team, out + 3, in, 1); \
        CHECK(out[0] == sum && out[1] == product && out[2] == least && out[3] == most); \
    }

#define SCANS(T)                                                                          \
    {                                                                                     \
        static T in[2], out[3];                                                           \
        T before[2] = {0, 0}, mine[2] = {me % 3 + 1, me % 2 - 1};                         \
        for (int pe = 0; pe < me; pe++) before[0] += pe % 3 + 1, before[1] += (T)(pe % 2 - 1); \
        in[0] = mine[0], in[1] = mine[1], out[2] = 7;                                     \
        CHECK(!shmem_sum_inscan(team, out, in, 2) && !shmem_sum_exscan(team, in, in, 2) && out[2] == 7); \
        for (int i = 0; i < 2; i++) CHECK(out[i] == (T)(before[i] + mine[i]) && in[i] == before[i]); \
    }

#define SIGNED_BITS(T, NAME)                                                              \
    {                                                                                     \
        static T in, out[3];                                                              \
        T all = -1, any = 0, odd = 0;                                                     \
        for (int pe = 0; pe < size; pe++) all &= 3 - 5 * pe, any |= 3 - 5 * pe, odd ^= 3 - 5 * pe; \
        in = 3 - 5 * me, shmem_##NAME##_and_reduce(team, out, &in, 1);                    \
        shmem_##NAME##_or_reduce(team, out + 1, &in, 1), shmem_xor_reduce(team, out + 2, &in, 1); \
        CHECK(out[0] == all && out[1] == any && out[2] == odd);                           \
    }

enum { LONGEST = 40001, MOST_PES = 64 };
static long source[LONGEST], dest[LONGEST], sync_words[SHMEM_SYNC_SIZE];

static void reductions(shmem_team_t team) {
    int me = shmem_team_my_pe(team), size = shmem_team_n_pes(team);
    REAL_TYPES(REDUCTIONS)
    SIGNED_BITS(short, short) SIGNED_BITS(int, int) SIGNED_BITS(long, long) SIGNED_BITS(long long, longlong)
    static uint64_t bits[3];
    static double complex number;
    static long double fine;
    uint64_t all = ~0ull >> (64 - size);
    bits[0] = ~(1ull << me), bits[1] = 1ull << me, bits[2] = 3, number = me + I, fine = me ? 0 : 1 + LDBL_EPSILON;
    shmem_and_reduce(team, bits, bits, 1), shmem_or_reduce(team, bits + 1, bits + 1, 1);
    shmem_xor_reduce(team, bits + 2, bits + 2, 1), shmem_sum_reduce(team, &number, &number, 1);
    shmem_sum_reduce(team, &fine, &fine, 1);
    CHECK(bits[0] == ~all && bits[1] == all && bits[2] == size % 2 * 3u);
    CHECK(number == size * (size - 1) / 2 + size * I && fine == 1 + LDBL_EPSILON);

    /* Staged and in place; apart, onto itself, and with a range that differs between PEs. */
    int lengths[] = {0, 5, 256, 257, LONGEST - 2};
    for (int i = 0; i < 15; i++) {
        int len = lengths[i / 3];
        long *into = i % 3 == 0 ? dest : i % 3 == 1 ? source : dest + me % 2;
        for (int at = 0; at <= len; at++) source[at] = at + me;
        into[len] = -1;
        CHECK(shmem_sum_reduce(team, into, source, len) == 0 && into[len] == -1);
        for (int at = 0; at < len; at++) CHECK(into[at] == (long)size * at + size * (size - 1) / 2);
    }
}

static void scans(shmem_team_t team) {
    static const long constant = 3;
    static double complex number;
    static double zero;
    int me = shmem_team_my_pe(team);
    REAL_TYPES(SCANS)
    number = 1 + me * I, zero = -1;
    shmem_sum_inscan(team, &number, &number, 1), shmem_sum_exscan(team, &zero, &zero, 1);
    CHECK(number == me + 1 + me * (me + 1) / 2 * I && zero == -me && !signbit(zero) == !me);
    CHECK(!shmem_sum_inscan(team, dest, &constant, 1) && dest[0] == 3 * (me + 1));
    CHECK(!shmem_long_sum_exscan(team, NULL, NULL, 0) && shmem_sum_inscan(SHMEM_TEAM_INVALID, dest, source, 1));
    for (int at = 0; at < LONGEST; at++) source[at] = at + me;
    shmem_sum_exscan(team, dest, source, LONGEST), shmem_sum_inscan(team, source, source, LONGEST);
    for (int at = 0; at < LONGEST; at++) {
        CHECK(dest[at] == (long)me * at + me * (me - 1) / 2 && source[at] == dest[at] + at + me);
    }
}

static void moves(shmem_team_t team) {
    static const long constant[2] = {8, 9};
    int me = shmem_team_my_pe(team), size = shmem_team_n_pes(team), at = 0;
    for (int i = 0; i < LONGEST; i++) source[i] = 100000 * me + i;
    shmem_broadcast(team, dest, source, LONGEST, size - 1);
    CHECK(dest[0] == 100000 * (size - 1) && dest[LONGEST - 1] == dest[0] + LONGEST - 1);
    shmem_broadcast(team, dest, constant, 2, 0);
    CHECK(dest[1] == 9);
    shmem_collect(team, dest, source, me);
    for (int pe = 0; pe < size; pe++)
        for (int i = 0; i < pe; i++) CHECK(dest[at++] == 100000 * pe + i);
    dest[me] = -me, shmem_fcollect(team, dest, dest + me, 1);
    for (int pe = 0; pe < size; pe++) CHECK(dest[pe] == -pe);
    shmem_alltoall(team, dest, source, 2);
    for (int i = 0; i < 2 * size; i++) CHECK(dest[i] == 100000 * (i / 2) + 2 * me + i % 2);
    memset(dest, 0, sizeof dest), shmem_alltoalls(team, dest, source, 2, 3, 2);
    for (int i = 0; i < 2 * size; i++)
        CHECK(dest[2 * i] == 100000 * (i / 2) + 3 * (2 * me + i % 2) && dest[2 * i + 1] == 0);
    CHECK(shmem_sync(team) == 0);
}

static void teams(void) {
    shmem_team_t back, none, row, column, found;
    shmem_team_config_t config = {3}, read = {0};
    int size = (PES + 1) / 2;
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, PES + 1, NULL, 0, &none) && none == SHMEM_TEAM_INVALID);
    CHECK(shmem_team_split_strided(none, 0, 1, 1, NULL, 0, &none) && shmem_team_my_pe(none) == -1);
    /* Every other PE, from the last one down. */
    CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, PES - 1, -2, size, &config, SHMEM_TEAM_NUM_CONTEXTS, &back));
    CHECK(shmem_team_my_pe(back) == ((PES - 1 - ME) % 2 ? -1 : (PES - 1 - ME) / 2));
    if (back != SHMEM_TEAM_INVALID) {
        static int arrivals;
        shmem_ctx_t context;
        CHECK(!shmem_team_get_config(back, SHMEM_TEAM_NUM_CONTEXTS, &read) && read.num_contexts == 3);
        CHECK(shmem_team_translate_pe(back, 0, SHMEM_TEAM_WORLD) == PES - 1);
        CHECK(shmem_team_translate_pe(SHMEM_TEAM_WORLD, PES - 2, back) == -1);
        CHECK(!shmem_team_create_ctx(back, 0, &context) && !shmem_ctx_get_team(context, &found) && found == back);
        shmem_atomic_inc(context, &arrivals, 0), shmem_ctx_quiet(context), shmem_sync(back);
        CHECK(arrivals == (ME == PES - 1 ? size : 0));
        reductions(back), scans(back), moves(back);
    }
    shmem_team_destroy(back);
    CHECK(!shmem_team_split_2d(SHMEM_TEAM_WORLD, 3, NULL, 0, &row, NULL, 0, &column));
    CHECK(shmem_team_my_pe(row) == ME % 3 && shmem_team_my_pe(column) == ME / 3);
    moves(row), moves(column), shmem_team_destroy(row), shmem_team_destroy(column);
}

/* The PEs outside a set go on to the next without a word. */
static void active_sets(void) {
    static long work[SHMEM_REDUCE_MIN_WRKDATA_SIZE], flag;
    for (int log = 0; log < 2; log++) {
        for (int start = 0; start < PES && start < 3; start++) {
            int stride = 1 << log, size = (PES - 1 - start) / stride + 1, me = (ME - start) / stride;
            if (ME < start || (ME - start) % stride) continue;
            shmem_sync(start, log, size, sync_words);
            shmem_p(&flag, 10 * log + start + 1, start + (me + 1) % size * stride);
            shmem_barrier(start, log, size, sync_words);
            CHECK(flag == 10 * log + start + 1);
            source[0] = ME, dest[0] = -1;
            shmem_broadcast64(dest, source, 1, size - 1, start, log, size, sync_words);
            CHECK(dest[0] == (me == size - 1 ? -1 : start + (size - 1) * stride));
            shmem_fcollect64(dest, source, 1, start, log, size, sync_words);
            for (int pe = 0; pe < size; pe++) CHECK(dest[pe] == start + pe * stride);
            source[999] = 1, shmem_long_sum_to_all(dest, source, 1000, start, log, size, work, sync_words);
            CHECK(dest[999] == size && sync_words[0] == SHMEM_SYNC_VALUE);
        }
        shmem_barrier_all();
    }
}

void collectives(void) {
    CHECK(PES <= MOST_PES);
    reductions(SHMEM_TEAM_WORLD), moves(SHMEM_TEAM_WORLD), reductions(SHMEM_TEAM_SHARED);
    scans(SHMEM_TEAM_WORLD), teams(), active_sets();
}
