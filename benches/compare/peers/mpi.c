/* The two-sided cases on an MPI library, with ordinary heap buffers. */
#include "harness.h"
#include <mpi.h>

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
    root = !root;
    if (me == root) produce(input, bytes), MPI_Bcast(input, bytes, MPI_BYTE, root, WORLD);
    else MPI_Bcast(output, bytes, MPI_BYTE, root, WORLD), consume(output, bytes);
}

static void allgather(int bytes) {
    produce(input, bytes);
    MPI_Allgather(input, bytes, MPI_BYTE, output, bytes, MPI_BYTE, WORLD);
    consume(output, 2 * bytes);
}

static void alltoall(int bytes) {
    produce(input, 2 * bytes);
    MPI_Alltoall(input, bytes, MPI_BYTE, output, bytes, MPI_BYTE, WORLD);
    consume(output, 2 * bytes);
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

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    run(rank, ranks, argc, argv);
    MPI_Finalize();
}
