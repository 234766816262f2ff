/* What programs write with MPI in place of unicomm's patterns. src/patterns/ has the twin of each case.
 *
 * usage: program patterns PAGE NAME:SIZE...    time two ranks, on one node or two, as harness.h does
 *
 * A case makes its data, calls `report` with one round, and checks the result. */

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
        else check(0, name);
    }
    fflush(stdout);
}
