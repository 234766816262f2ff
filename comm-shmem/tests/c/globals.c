/* Global variables in programs that are linked or started in unusual ways. See globals.sh. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

#ifdef LOADS
#define CALL(name) ((__typeof__(name) *)dlsym(library, #name))
#else
#define CALL(name) name
#endif

atomic_long writes[2] = {0, 1};
__attribute__((weak)) int stop_writer(void);

/* It lies after `writes`, and would make a move take long enough for a writer to run into it. */
char ballast[32 << 20];
static volatile long word = 1;

static void write_word(void) { word = 2; }

static void *rest(void *unused) { return pause(), unused; }

static int status_of(pid_t child) {
    int status;
    return waitpid(child, &status, 0) == child ? status : -1;
}

int main(int argc, char **argv) {
    pthread_t thread;
    pid_t child;
    if (argc != 2) return 2;
    memset(ballast, 1, sizeof ballast);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    if (IS("older-handler")) pthread_atfork(NULL, NULL, write_word);
    if (IS("closes")) for (int descriptor = 3; descriptor < 100; descriptor++) close(descriptor);
    if (IS("forks-first")) {
        /* The child becomes the PE, and has a thread by then. */
        if ((child = fork())) return status_of(child) || word != 1;
        word = 3, pthread_create(&thread, NULL, rest, NULL);
    }
#ifdef LOADS
    void *library = dlopen("libunicomm_shmem.so", RTLD_NOW);
#endif
    CALL(shmem_init)();
    if (stop_writer && !stop_writer()) return puts("writes were lost"), 1;
    int me = CALL(shmem_my_pe)(), right = (me + 1) % CALL(shmem_n_pes)();
    long *block = CALL(shmem_calloc)(1, sizeof(long));
    CALL(shmem_long_p)(block, 5, right), CALL(shmem_barrier_all)();
    if (*block != 5) return 1;
    if (IS("heap-only")) return CALL(shmem_finalize)(), 0;

    if (IS("forks")) {
        if (!(child = fork())) word = 2, _exit(0);
        if (status_of(child) || word != 1) return puts("the child failed, or wrote its parent's variable"), 1;
    }
    if (IS("spawns") && WEXITSTATUS(system("exit 3")) != 3) return 1;
    if (IS("older-handler") || IS("bypasses-handlers")) {
        child = IS("older-handler") ? fork() : syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
        if (!child) word = 2, _exit(0);
        if (!WIFSIGNALED(status_of(child)) || word != 1) return 1;
    }
    CALL(shmem_barrier_all)(), CALL(shmem_long_p)((long *)&word, 9, right), CALL(shmem_barrier_all)();
    return CALL(shmem_finalize)(), word != 9;
}
