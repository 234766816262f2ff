/* A thread that blocks every signal and writes a variable of the executable, as threads of libraries may. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The executable defines it. */
extern atomic_long writes[2];

static pthread_t thread;
static atomic_int must_stop;
static long count, faults;

static void *write_globals(void *unused) {
    struct sigaction action;
    int zeros = open("/dev/zero", O_RDONLY | O_CLOEXEC);
    /* libmpi and UCX set handlers of their own while they start, which the library then removes. */
    const char *link = getenv("UNICOMM_LINK");
    int loads_others = link && (!strcmp(link, "mpi") || !strcmp(link, "ucx"));
    for (; !must_stop; count++) {
        writes[0]++;
        if (count % 64) continue;
        sigaction(SIGSEGV, NULL, &action);
        faults += action.sa_handler != SIG_DFL && !loads_others;
        faults += read(zeros, writes + 1, sizeof(long)) != sizeof(long);
    }
    return unused;
}

__attribute__((constructor)) static void start_writer(void) {
    sigset_t all, before;
    sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(&thread, NULL, write_globals, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    while (!writes[0]) usleep(100);
}

/* Returns whether every write is there, no system call failed, and no handler was seen. */
int stop_writer(void) {
    struct sigaction action;
    must_stop = 1;
    pthread_join(thread, NULL), sigaction(SIGSEGV, NULL, &action);
    return writes[0] == count && !faults && action.sa_handler == SIG_DFL;
}
