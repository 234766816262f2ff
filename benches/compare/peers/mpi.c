/* The two-sided cases on an MPI library, with ordinary heap buffers. */
#include "harness.h"
#include <mpi.h>
#include "patterns.h"

#define WORLD MPI_COMM_WORLD
static float *input, *output;

static void prepare(size_t largest) { input = touched(2 * largest), output = touched(2 * largest); }

static double slowest(double seconds) {
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return seconds;
}

static void barrier(int unused) { (void)unused, MPI_Barrier(WORLD); }

static void send_one(int bytes) {
    produce(input, bytes);
    MPI_Send(input, bytes, MPI_BYTE, !me, 0, WORLD);
}

static void receive_one(int bytes) {
    MPI_Recv(output, bytes, MPI_BYTE, !me, 0, WORLD, MPI_STATUS_IGNORE);
    consume(output, bytes);
}

static void pingpong(int bytes) {
    if (me == 0) send_one(bytes), receive_one(bytes);
    else receive_one(bytes), send_one(bytes);
}

static void stream(int bytes) {
    for (int i = 0; i < WINDOW; i++) me == 0 ? send_one(bytes) : receive_one(bytes);
    me == 0 ? receive_one(bytes) : send_one(bytes);
}

static void allreduce(int bytes) {
    produce(output, bytes);
    MPI_Allreduce(MPI_IN_PLACE, output, bytes / 4, MPI_FLOAT, MPI_SUM, WORLD);
    consume(output, bytes);
}

static void broadcast(int bytes) {
    static int root;
    root = (root + 1) % job_size;
    if (me == root) produce(input, bytes), MPI_Bcast(input, bytes, MPI_BYTE, root, WORLD);
    else MPI_Bcast(output, bytes, MPI_BYTE, root, WORLD), consume(output, bytes);
}

static void allgather(int bytes) {
    produce(input, bytes);
    MPI_Allgather(input, bytes, MPI_BYTE, output, bytes, MPI_BYTE, WORLD);
    consume(output, (size_t)job_size * bytes);
}

static void alltoall(int bytes) {
    produce(input, (size_t)job_size * bytes);
    MPI_Alltoall(input, bytes, MPI_BYTE, output, bytes, MPI_BYTE, WORLD);
    consume(output, (size_t)job_size * bytes);
}

static void time_cases(int size_count, const int *sizes) {
    if (is_across) barrier(0); /* connects the ranks */
    else report("barrier", barrier, 0, 1), report("stream", stream, 8, WINDOW);
    for (int i = 0; i < size_count; i++) {
        report("pingpong", pingpong, sizes[i], 2);
        report("allreduce", allreduce, sizes[i], 1);
        if (is_across) continue;
        report("broadcast", broadcast, sizes[i], 1);
        report("allgather", allgather, sizes[i], 1);
        report("alltoall", alltoall, sizes[i], 1);
    }
}

enum { WAITING = 10000 };
static long inbox[WAITING];

static int tag_of(int i, int reversed) { return reversed ? WAITING - 1 - i : i; }

static void send_all(int reversed) {
    for (int i = 0; i < WAITING; i++) MPI_Send(inbox, 1, MPI_LONG, 1, tag_of(i, reversed), WORLD);
}

static void messages_wait(int reversed) {
    if (me == 0) send_all(0);
    barrier(0);
    for (int i = 0; me == 1 && i < WAITING; i++)
        MPI_Recv(inbox, 1, MPI_LONG, 0, tag_of(i, reversed), WORLD, MPI_STATUS_IGNORE);
    barrier(0);
}

static void receives_wait(int reversed) {
    static MPI_Request requests[WAITING];
    static MPI_Status *volatile no_statuses = MPI_STATUSES_IGNORE;
    for (int i = 0; me == 1 && i < WAITING; i++) MPI_Irecv(inbox + i, 1, MPI_LONG, 0, i, WORLD, requests + i);
    barrier(0);
    if (me == 0) send_all(reversed);
    else MPI_Waitall(WAITING, requests, no_statuses);
}

static void time_matching(void) {
    report_unpinned("messages-in-order", 2, "unpinned", messages_wait, 0, WAITING);
    report_unpinned("messages-reversed", 2, "unpinned", messages_wait, 1, WAITING);
    report_unpinned("receives-in-order", 2, "unpinned", receives_wait, 0, WAITING);
    report_unpinned("receives-reversed", 2, "unpinned", receives_wait, 1, WAITING);
}

#include "calls.h"

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    if (argc > 2 && !strcmp(argv[1], "calls")) run_calls(rank, ranks, argc, argv);
    else (argc > 2 && !strcmp(argv[1], "patterns") ? run_patterns : run)(rank, ranks, argc, argv);
    MPI_Finalize();
}
