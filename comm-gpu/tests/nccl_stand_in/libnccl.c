// A stand-in for libnccl over that for libcuda, which aborts the process on a misuse. It is built against the real
// header, has only the benchmark's all-reduce, and proves nothing about NCCL's speed.

#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <nccl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fputs("the stand-in NCCL requires " #condition "\n", stderr), abort()))

enum { MOST_RANKS = 4, PIECE = 1 << 20 };

// What the ranks share, in a memory file of the process that made the id.
struct Shared {
    _Atomic int is_ready;
    pthread_barrier_t barrier;
    CUcontext contexts[MOST_RANKS];
    size_t counts[MOST_RANKS];
    float pieces[MOST_RANKS][PIECE];
};

struct ncclComm {
    struct Shared* shared;
    int size, rank;
};

static CUcontext current(void) {
    CUcontext context;
    cuCtxGetCurrent(&context);
    return context;
}

static int is_on_device(const float* at) {
    CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    unsigned type = 0;
    cuPointerGetAttributes(1, &attribute, (void*[]){&type}, (CUdeviceptr)at);
    return type == CU_MEMORYTYPE_DEVICE;
}

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    int file = memfd_create("stand-in", MFD_CLOEXEC);
    REQUIRE(ftruncate(file, sizeof(struct Shared)) == 0);
    snprintf(id->internal, sizeof id->internal, "/proc/%d/fd/%d", getpid(), file);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank) {
    REQUIRE(0 <= rank && rank < size && size <= MOST_RANKS && current());
    int file = open(id.internal, O_RDWR | O_CLOEXEC);
    struct Shared* shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    REQUIRE(shared != MAP_FAILED);
    close(file);
    if (rank == 0) {
        pthread_barrierattr_t between_processes;
        pthread_barrierattr_init(&between_processes);
        pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
        pthread_barrier_init(&shared->barrier, &between_processes, size);
        shared->is_ready = 1;
    }
    while (!shared->is_ready) usleep(100);
    // The stand-in's contexts are the same in every process, so they tell its devices apart.
    shared->contexts[rank] = current();
    pthread_barrier_wait(&shared->barrier);
    for (int other = 0; other < rank; other++) REQUIRE(shared->contexts[other] != current());
    *made = malloc(sizeof **made);
    **made = (struct ncclComm){shared, size, rank};
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    struct Shared* shared = comm->shared;
    const float* from = input;
    float* to = output;
    REQUIRE(shared && shared->contexts[comm->rank] == current() && type == ncclFloat32 && op == ncclMax);
    REQUIRE(is_on_device(from) && is_on_device(from + count - 1));
    REQUIRE(is_on_device(to) && is_on_device(to + count - 1));
    cuStreamSynchronize(stream);
    for (size_t start = 0; start < count; start += PIECE) {
        size_t len = count - start < PIECE ? count - start : PIECE;
        shared->counts[comm->rank] = count;
        memcpy(shared->pieces[comm->rank], from + start, len * sizeof(float));
        pthread_barrier_wait(&shared->barrier);
        for (int rank = 0; rank < comm->size; rank++) {
            REQUIRE(shared->counts[rank] == count);
            for (size_t at = 0; at < len; at++) {
                float theirs = shared->pieces[rank][at];
                if (rank == 0 || theirs > to[start + at]) to[start + at] = theirs;
            }
        }
        pthread_barrier_wait(&shared->barrier);
    }
    return ncclSuccess;
}

// The communicator keeps its address, so that a later use is caught.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    REQUIRE(comm->shared);
    munmap(comm->shared, sizeof *comm->shared);
    comm->shared = NULL;
    return ncclSuccess;
}
