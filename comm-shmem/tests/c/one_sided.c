/* Puts, gets, atomics, signals, waits and locks. */
#include "check.h"

#define TRANSFERS(T)                                                                     \
    {                                                                                    \
        static T inbox[12];                                                              \
        static uint64_t flag;                                                            \
        T mine[4] = {ME + 1, ME + 2, ME + 3, ME + 4}, back[4] = {0}, third = (T)100 / 3; \
        shmem_p(inbox, third, RIGHT), shmem_p(context, inbox + 1, third + 1, RIGHT);     \
        shmem_put(inbox + 2, mine, 2, RIGHT), shmem_put_nbi(context, inbox + 4, mine, 1, RIGHT); \
        shmem_iput(inbox + 5, mine, 3, 2, 2, RIGHT);                                     \
        shmem_ctx_quiet(context), shmem_fence();                                         \
        shmem_put_signal(inbox + 10, mine + 3, 1, &flag, 7, SHMEM_SIGNAL_SET, RIGHT);    \
        CHECK(shmem_signal_wait_until(&flag, SHMEM_CMP_NE, 0) == 7);                     \
        T l = LEFT, expected[12] = {third, third + 1, l + 1, l + 2, l + 1, l + 1, 0, 0, l + 3, 0, l + 4, 0}; \
        for (int i = 0; i < 12; i++) CHECK(inbox[i] == expected[i]);                     \
        shmem_barrier_all();                                                             \
        CHECK(shmem_g(inbox, RIGHT) == third && shmem_g(context, inbox + 10, RIGHT) == mine[3]); \
        shmem_iget(back, inbox + 5, 2, 3, 2, RIGHT), shmem_get_nbi(back + 1, inbox + 3, 1, RIGHT); \
        shmem_quiet();                                                                   \
        CHECK(back[0] == mine[0] && back[1] == mine[1] && back[2] == mine[2] && back[3] == 0); \
    }

/* Three blocks of two elements, which lie 3 apart here and 4 apart there. */
#define BLOCK_STRIDED(T)                                                                      \
    {                                                                                         \
        static T inbox[2][11];                                                                \
        T mine[8], back[2][15] = {{0}};                                                       \
        for (int i = 0; i < 8; i++) mine[i] = ME + i + 1;                                     \
        shmem_ibput(inbox[0], mine, 4, 3, 2, 3, RIGHT), shmem_ibput(context, inbox[1], mine, 4, 3, 2, 3, RIGHT); \
        shmem_ctx_quiet(context), shmem_barrier_all();                                        \
        shmem_ibget(back[0], inbox[1], 5, 4, 2, 3, RIGHT), shmem_ibget(context, back[1], inbox[0], 5, 4, 2, 3, RIGHT); \
        for (int k = 0; k < 2; k++) {                                                         \
            for (int i = 0; i < 11; i++) CHECK(inbox[k][i] == (T)(i % 4 < 2 ? LEFT + i / 4 * 3 + i % 4 + 1 : 0)); \
            for (int i = 0; i < 15; i++) CHECK(back[k][i] == (i % 5 < 2 ? mine[i / 5 * 3 + i % 5] : 0)); \
        }                                                                                     \
    }

#define ATOMICS(T)                                                                          \
    {                                                                                       \
        static T counter, word[2];                                                          \
        T old = 0;                                                                          \
        shmem_atomic_inc(&counter, 0), shmem_atomic_add(context, &counter, 2, 0);           \
        shmem_atomic_set(word, (T)-5, RIGHT), shmem_fence();                                \
        CHECK(shmem_atomic_fetch_add(word, 7, RIGHT) == (T)-5);                             \
        CHECK(shmem_atomic_compare_swap(word, 3, 9, RIGHT) == 2);                           \
        CHECK(shmem_atomic_compare_swap(word, 2, 9, RIGHT) == 2 && shmem_atomic_swap(word, 1, RIGHT) == 9); \
        shmem_atomic_fetch_inc_nbi(context, &old, word, RIGHT), shmem_ctx_quiet(context);   \
        CHECK(old == 1 && shmem_atomic_fetch(word, RIGHT) == 2);                            \
        T olds[5] = {0};                                                                    \
        shmem_atomic_compare_swap_nbi(olds, word, 2, 6, RIGHT), shmem_fence();              \
        shmem_atomic_fetch_add_nbi(olds + 1, word, -9, RIGHT), shmem_fence();               \
        shmem_atomic_swap_nbi(olds + 2, word, 4, RIGHT), shmem_quiet();                     \
        shmem_atomic_fetch_nbi(olds + 3, word, RIGHT), shmem_quiet();                       \
        CHECK(olds[0] == 2 && olds[1] == 6 && olds[2] == (T)-3 && olds[3] == 4 && olds[4] == 0); \
        shmem_barrier_all();                                                                \
        CHECK(counter == (T)(ME ? 0 : 3 * PES) && word[1] == 0);                            \
        /* The sign counts. */                                                              \
        word[1] = -1;                                                                       \
        CHECK(shmem_test(word + 1, (T)-1 < (T)1 ? SHMEM_CMP_LT : SHMEM_CMP_GT, 1));         \
    }

static void other_atomics(void) {
    static uint32_t bits = 0xc;
    static double real = 0.5;
    static long old_style;
    CHECK(shmem_atomic_fetch_or(&bits, 0x6, RIGHT) == 0xc && shmem_atomic_fetch_and(&bits, 0x7, RIGHT) == 0xe);
    CHECK(shmem_atomic_fetch_xor(&bits, 0x3, RIGHT) == 0x6 && shmem_atomic_fetch(&bits, RIGHT) == 0x5);
    uint32_t olds[3];
    shmem_atomic_fetch_or_nbi(olds, &bits, 0xc, RIGHT), shmem_fence();
    shmem_atomic_fetch_and_nbi(olds + 1, &bits, 0x9, RIGHT), shmem_fence();
    shmem_atomic_fetch_xor_nbi(olds + 2, &bits, 0xc, RIGHT), shmem_quiet();
    CHECK(olds[0] == 0x5 && olds[1] == 0xd && olds[2] == 0x9);
    CHECK(shmem_atomic_swap(&real, -1.25, RIGHT) == 0.5 && shmem_fetch(&real, RIGHT) == -1.25);
    CHECK(shmem_long_fadd(&old_style, 4, RIGHT) == 0 && shmem_cswap(&old_style, 4, 1, RIGHT) == 4);
    shmem_barrier_all();
    shmem_wait(&old_style, 0);
    CHECK(shmem_uint32_finc(&bits, RIGHT) == 0x5 && shmem_swap(&bits, 0, RIGHT) == 0x6);
}

static void blocks(void) {
    enum { LEN = (1 << 20) + 3 };
    static uint64_t flag;
    char *inbox = shmem_calloc(LEN + 1, 1), *mine = malloc(LEN), *back = calloc(LEN, 1);
    for (int i = 0; i < LEN; i++) mine[i] = (char)(i % 251 + ME);
    shmem_putmem(NULL, NULL, 0, RIGHT), shmem_getmem(NULL, NULL, 0, RIGHT);
    shmem_putmem_signal(NULL, NULL, 0, &flag, 1, SHMEM_SIGNAL_ADD, RIGHT);
    shmem_putmem_signal_nbi(inbox + 1, mine, LEN, &flag, 2, SHMEM_SIGNAL_ADD, RIGHT);
    shmem_signal_wait_until(&flag, SHMEM_CMP_EQ, 3);
    CHECK(shmem_signal_fetch(&flag) == 3 && inbox[0] == 0 && inbox[LEN] == (char)((LEN - 1) % 251 + LEFT));
    shmem_barrier_all();
    shmem_getmem(back, inbox + 1, LEN, RIGHT);
    CHECK(!memcmp(back, mine, LEN));
    shmem_iget128(back, inbox + 1, 1, 2, 2, RIGHT), shmem_get16(back + 32, inbox + 1, 1, RIGHT);
    CHECK(!memcmp(back + 16, mine + 32, 16) && !memcmp(back + 32, mine, 2) && back[34] == mine[34]);
    shmem_free(inbox), free(mine), free(back);
}

/* Blocks that are packed together, that fill several frames, and that travel alone. */
static void long_blocks(void) {
    static const short constant[5] = {1, 2, 3, 4, 5};
    size_t shapes[][2] = {{1, 1}, {3, 70001}, {4096, 9}, {4097, 9}, {300001, 2}};
    for (int i = 0; i < 5; i++) {
        size_t block = shapes[i][0], count = shapes[i][1], stride = block + i % 2 * 5, len = block * count;
        char *inbox = shmem_calloc((count - 1) * stride + block, 1), *mine = malloc(len), *back = calloc(len, 1);
        for (size_t at = 0; at < len; at++) mine[at] = at % 101 + ME + 1;
        shmem_ibput8(inbox, mine, stride, block, block, count, RIGHT), shmem_barrier_all();
        for (size_t at = 0; at < (count - 1) * stride + block; at++) {
            size_t from = at / stride * block + at % stride;
            CHECK(inbox[at] == (char)(at % stride < block ? from % 101 + LEFT + 1 : 0));
        }
        shmem_ibget8(back, inbox, block, stride, block, count, RIGHT);
        CHECK(!memcmp(back, mine, len));
        shmem_free(inbox), free(mine), free(back);
    }
    short got[4];
    shmem_ibput128(NULL, NULL, 0, 0, 0, 5, RIGHT), shmem_ibget64(NULL, NULL, 5, 5, 5, 0, RIGHT);
    shmem_ctx_ibget16(SHMEM_CTX_DEFAULT, got, constant, 2, 3, 2, 2, RIGHT);
    CHECK(got[0] == 1 && got[1] == 2 && got[2] == 4 && got[3] == 5);
}

/* On a team in reverse order, so that its PE 0 is the last. */
static void signals_and_sessions(void) {
    static uint64_t sum, set[2], landed;
    const shmem_ctx_session_config_t config = {3};
    shmem_team_t reversed;
    shmem_ctx_t context;
    int first[] = {0, 0};
    CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, PES - 1, -1, PES, NULL, 0, &reversed));
    CHECK(!shmem_team_create_ctx(reversed, 0, &context));
    shmem_ctx_session_start(SHMEM_CTX_INVALID, 0, NULL, 0), shmem_ctx_session_stop(SHMEM_CTX_INVALID);
    shmem_ctx_session_start(context, SHMEM_CTX_SESSION_BATCH, &config, SHMEM_CTX_SESSION_TOTAL_OPS);
    shmem_ctx_session_start(context, 0, NULL, 0);
    shmem_signal_add(&sum, 1ull << 40, PES - 1), shmem_signal_add(context, &sum, ME, 0);
    shmem_signal_set(set, ME + 1, RIGHT), shmem_signal_set(context, set + 1, ME + 1, PES - 1 - RIGHT);
    /* A session holds nothing back for good. */
    for (int i = 0; i < 2; i++) CHECK(shmem_signal_wait_until(set + i, SHMEM_CMP_NE, 0) == LEFT + 1u);
    if (ME == PES - 1) shmem_signal_wait_until(&sum, SHMEM_CMP_EQ, ((uint64_t)PES << 40) + PES * (PES - 1) / 2);
    shmem_ctx_session_stop(context), shmem_ctx_session_stop(context);

    shmem_pe_quiet(NULL, 0), shmem_ctx_pe_quiet(SHMEM_CTX_INVALID, first, 1);
    uint64_t old = PES;
    shmem_atomic_fetch_inc_nbi(context, &old, &landed, 0), shmem_ctx_pe_quiet(context, first, 2);
    CHECK(old < (uint64_t)PES);
    shmem_team_destroy(reversed);
}

static void waits(void) {
    static int flags[4];
    static short narrow;
    int comparisons[] = {SHMEM_CMP_EQ, SHMEM_CMP_NE, SHMEM_CMP_GT, SHMEM_CMP_GE, SHMEM_CMP_LT, SHMEM_CMP_LE};
    for (int value = -1; value <= 1; value++) {
        int expected[] = {0 == value, 0 != value, 0 > value, 0 >= value, 0 < value, 0 <= value};
        for (int i = 0; i < 6; i++) CHECK(shmem_test(flags, comparisons[i], value) == expected[i]);
    }
    int odd_only[] = {1, 0, 1, 0}, none[] = {1, 1, 1, 1}, seen = 0;
    const int values[] = {0, 5, 1, 6};
    size_t indices[4];
    CHECK(shmem_test_any(flags, 4, NULL, SHMEM_CMP_NE, 0) == SIZE_MAX);
    CHECK(shmem_wait_until_any(flags, 4, none, SHMEM_CMP_NE, 0) == SIZE_MAX);
    CHECK(shmem_wait_until_some(flags, 0, indices, NULL, SHMEM_CMP_NE, 0) == 0);
    shmem_barrier_all();
    shmem_atomic_set(flags + 1, 5, RIGHT), shmem_p(flags + 3, 6, RIGHT), shmem_p(&narrow, 3, RIGHT);
    shmem_wait_until_all(flags, 4, odd_only, SHMEM_CMP_GE, 5), shmem_wait_until(&narrow, SHMEM_CMP_EQ, 3);
    CHECK(!shmem_test_all(flags, 4, NULL, SHMEM_CMP_GE, 5) && shmem_test_all(&narrow, 1, NULL, SHMEM_CMP_GT, -1));
    CHECK(shmem_test_all_vector(flags, 4, odd_only, SHMEM_CMP_EQ, values));
    CHECK(shmem_wait_until_some_vector(flags, 4, indices, NULL, SHMEM_CMP_EQ, values) == 3);
    CHECK(indices[0] == 0 && indices[1] == 1 && indices[2] == 3);
    for (int i = 0; i < 100; i++) seen |= 1 << shmem_wait_until_any(flags, 4, NULL, SHMEM_CMP_NE, 0);
    CHECK(seen == (1 << 1 | 1 << 3));
}

static void locks(void) {
    static long lock, count;
    for (int i = 0; i < 20; i++) {
        if (i % 2) shmem_set_lock(&lock);
        else while (shmem_test_lock(&lock)) {}
        shmem_p(&count, shmem_g(&count, PES - 1) + 1, PES - 1);
        shmem_clear_lock(&lock);
    }
    shmem_barrier_all();
    if (ME == PES - 1) {
        CHECK(count == 20 * PES && shmem_test_lock(&lock) == 0);
    }
    shmem_barrier_all();
    CHECK(ME == PES - 1 || shmem_test_lock(&lock) == 1);
}

void one_sided(void) {
    shmem_ctx_t context;
    CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE, &context) == 0);
    REAL_TYPES(TRANSFERS)
    REAL_TYPES(BLOCK_STRIDED)
    ATOMIC_TYPES(ATOMICS)
    shmem_ctx_destroy(context);
    other_atomics(), blocks(), long_blocks(), signals_and_sessions(), waits(), locks();
}
