/* What programs write with MPI in place of unicomm's patterns. src/patterns/ has the twin of each case.
 *
 * usage: program patterns PAGE NAME:SIZE...    time two ranks, on one node or two, as harness.h does
 *
 * A case makes its data, calls `report` with one round, and checks the result. */
#include <stdint.h>

static void check(int is_right, const char *name) {
    if (!is_right) fprintf(stderr, "%s gave a wrong result\n", name), MPI_Abort(MPI_COMM_WORLD, 1);
}

/* A block of n x n x n doubles on each rank, with one layer of ghost cells at its faces. */
static struct { double *cells; MPI_Comm graph; MPI_Datatype sent[6], received[6]; } halo;

static void halo_round(int unused) {
    static const int ones[6] = {1, 1, 1, 1, 1, 1};
    static const MPI_Aint zeros[6];
    (void)unused;
    MPI_Neighbor_alltoallw(halo.cells, ones, zeros, halo.sent, halo.cells, ones, zeros, halo.received, halo.graph);
}

static MPI_Datatype layer(int n, int dimension, int at) {
    int sizes[3] = {n + 2, n + 2, n + 2}, lens[3] = {n, n, n}, starts[3] = {1, 1, 1};
    MPI_Datatype type;
    lens[dimension] = 1, starts[dimension] = at;
    MPI_Type_create_subarray(3, sizes, lens, starts, MPI_ORDER_C, MPI_DOUBLE, &type);
    MPI_Type_commit(&type);
    return type;
}

/* The ranks lie along the dimension `cut`. The neighbours are a graph, since libraries differ in how they match
 * the two messages of a periodic Cartesian dimension of one or two ranks. */
static void time_halo(const char *name, int n, int cut, int is_periodic) {
    int peers[6], weights[6] = {1, 1, 1, 1, 1, 1}, count = 0;
    for (int d = 0; d < 3 && is_periodic; d++)
        for (int side = 0; side < 2; side++, count++) {
            peers[count] = d == cut ? !me : me;
            halo.sent[count] = layer(n, d, side ? n : 1), halo.received[count] = layer(n, d, side ? 0 : n + 1);
        }
    if (!is_periodic) {
        peers[count++] = !me;
        halo.sent[0] = layer(n, cut, me ? 1 : n), halo.received[0] = layer(n, cut, me ? 0 : n + 1);
    }
    MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, count, peers, weights, count, peers, weights, MPI_INFO_NULL, 0,
                                   &halo.graph);
    size_t side = n + 2, len = side * side * side, strides[3] = {side * side, side, 1};
    if (!(halo.cells = malloc(len * sizeof(double)))) fail("allocate a block");
    for (size_t at = 0; at < len; at++) halo.cells[at] = 2.0 * at + me;
    report(name, halo_round, n, 1);

    size_t first = strides[0] + strides[1] + 1, last = first + (n - 1) * strides[cut];
    check(me ? halo.cells[first - strides[cut]] == 2.0 * last : halo.cells[last + strides[cut]] == 2.0 * first + 1, name);
    for (int i = 0; i < count; i++) MPI_Type_free(halo.sent + i), MPI_Type_free(halo.received + i);
    MPI_Comm_free(&halo.graph), free(halo.cells);
}

/* Items for ranks that a hash picks, exchanged whenever BATCH have been made. Every rank has as many, so the ranks
 * need not find out when all are done. */
enum { BATCH = 16384 };
static struct { uint64_t *outgoing, *incoming, sum; } mail;

static uint64_t item(uint64_t index) { return index * 0x9e3779b97f4a7c15; }

static void mailbox_round(int items) {
    static const int starts[2] = {0, BATCH};
    uint64_t *outgoing = mail.outgoing, ranks = job_size, sum = 0;
    for (uint64_t index = (uint64_t)me * items, end = index + items; index < end;) {
        int sent[2] = {0, 0}, received[2];
        for (uint64_t stop = end < index + BATCH ? end : index + BATCH; index < stop; index++) {
            uint64_t to = (item(index) >> 32) * ranks >> 32;
            outgoing[to * BATCH + sent[to]++] = item(index);
        }
        MPI_Alltoall(sent, 1, MPI_INT, received, 1, MPI_INT, MPI_COMM_WORLD);
        int places[2] = {0, received[0]};
        MPI_Alltoallv(outgoing, sent, starts, MPI_UINT64_T, mail.incoming, received, places, MPI_UINT64_T, MPI_COMM_WORLD);
        for (int at = 0; at < received[0] + received[1]; at++) sum += mail.incoming[at];
    }
    mail.sum = sum;
}

static void time_mailbox(const char *name, int items) {
    if (!(mail.outgoing = malloc(4 * BATCH * sizeof(uint64_t)))) fail("allocate the batches");
    mail.incoming = mail.outgoing + 2 * BATCH;
    report(name, mailbox_round, items, 1);
    MPI_Allreduce(MPI_IN_PLACE, &mail.sum, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    check(mail.sum == item((uint64_t)items * (2 * (uint64_t)items - 1)), name);
    free(mail.outgoing);
}

/* A cube of n x n x n doubles on each rank. A checkpoint is a new file that then replaces the old one. Overwriting
 * in place does less than unicomm, since a failure then loses both. */
static struct { double *cells; MPI_Datatype view; char path[4096], new_path[4100]; } checkpoint;

static MPI_File open_checkpoint(const char *path, int mode) {
    MPI_File file;
    check(!MPI_File_open(MPI_COMM_WORLD, path, mode, MPI_INFO_NULL, &file), "MPI_File_open");
    check(!MPI_File_set_view(file, 0, MPI_DOUBLE, checkpoint.view, "native", MPI_INFO_NULL), "MPI_File_set_view");
    return file;
}

static void write_checkpoint(const char *path, int n) {
    MPI_File file = open_checkpoint(path, MPI_MODE_CREATE | MPI_MODE_RDWR);
    check(!MPI_File_write_all(file, checkpoint.cells, n * n * n, MPI_DOUBLE, MPI_STATUS_IGNORE), "MPI_File_write_all");
    check(!MPI_File_sync(file) && !MPI_File_close(&file), "MPI_File_sync");
}

static void overwrite_round(int n) { write_checkpoint(checkpoint.path, n); }

static void checkpoint_round(int n) {
    write_checkpoint(checkpoint.new_path, n);
    MPI_Barrier(MPI_COMM_WORLD);
    check(me || !rename(checkpoint.new_path, checkpoint.path), "rename");
    MPI_Barrier(MPI_COMM_WORLD);
}

static void time_checkpoint(const char *name, void (*round)(int), int n, int cut, const char *page) {
    int sizes[3] = {n, n, n}, lens[3] = {n, n, n}, starts[3] = {0, 0, 0}, len = n * n * n;
    sizes[cut] = 2 * n, starts[cut] = me * n;
    MPI_Type_create_subarray(3, sizes, lens, starts, MPI_ORDER_C, MPI_DOUBLE, &checkpoint.view);
    MPI_Type_commit(&checkpoint.view);
    snprintf(checkpoint.path, sizeof checkpoint.path, "%s-%s-%d", page, name, n);
    snprintf(checkpoint.new_path, sizeof checkpoint.new_path, "%s.new", checkpoint.path);
    if (!(checkpoint.cells = malloc(len * sizeof(double)))) fail("allocate a block");
    for (int at = 0; at < len; at++) checkpoint.cells[at] = 2.0 * at + me;
    report(name, round, n, 1);

    memset(checkpoint.cells, 0, len * sizeof(double));
    MPI_File file = open_checkpoint(checkpoint.path, MPI_MODE_RDONLY | MPI_MODE_DELETE_ON_CLOSE);
    MPI_File_read_all(file, checkpoint.cells, len, MPI_DOUBLE, MPI_STATUS_IGNORE), MPI_File_close(&file);
    for (int at = 0; at < len; at++) check(checkpoint.cells[at] == 2.0 * at + me, name);
    MPI_Type_free(&checkpoint.view), free(checkpoint.cells);
}

static void run_patterns(int rank, int ranks, int argc, char **argv) {
    me = rank, job_size = ranks;
    if (me == 0) printf("ranks %d\n", ranks);
    if (ranks != 2) return;
    share_page(argv[2]);
    pin();
    MPI_Barrier(MPI_COMM_WORLD); /* connects the ranks */
    for (int i = 3; i < argc; i++) {
        char name[32];
        int size;
        check(sscanf(argv[i], "%31[^:]:%d", name, &size) == 2, argv[i]);
        if (!strcmp(name, "halo-planes")) time_halo(name, size, 0, 1);
        else if (!strcmp(name, "halo-strided")) time_halo(name, size, 2, 1);
        else if (!strcmp(name, "halo-one-face")) time_halo(name, size, 0, 0);
        else if (!strcmp(name, "mailbox")) time_mailbox(name, size);
        else if (!strcmp(name, "checkpoint-planes")) time_checkpoint(name, checkpoint_round, size, 0, argv[2]);
        else if (!strcmp(name, "checkpoint-strided")) time_checkpoint(name, checkpoint_round, size, 2, argv[2]);
        else if (!strcmp(name, "checkpoint-in-place")) time_checkpoint(name, overwrite_round, size, 0, argv[2]);
        else check(0, name);
    }
    fflush(stdout);
}
