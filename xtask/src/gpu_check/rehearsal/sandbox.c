// Runs a command on a kernel that refuses what gVisor, containers' filters and old kernels do, all at once.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/mman.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define UNLESS(test, value, skip) BPF_JUMP(BPF_JMP | (test) | BPF_K, value, 0, skip)
#define FAIL(error) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (error))
#define REFUSE(call, error) LOAD(nr), UNLESS(BPF_JEQ, SYS_##call, 1), FAIL(error)
#define REFUSE_IF(call, argument, test, value, error) \
    LOAD(nr), UNLESS(BPF_JEQ, SYS_##call, 3), LOAD(args[argument]), UNLESS(test, value, 1), FAIL(error)

static struct sock_filter steps[] = {
    REFUSE(process_vm_readv, EPERM),
    REFUSE(process_vm_writev, EPERM),
    REFUSE(ptrace, EPERM),
    REFUSE(kcmp, ENOSYS),
    REFUSE(pidfd_open, ENOSYS),
    REFUSE(pidfd_getfd, ENOSYS),
    REFUSE(pidfd_send_signal, ENOSYS),
    REFUSE(clone3, ENOSYS),
    REFUSE(close_range, ENOSYS),
    REFUSE(openat2, ENOSYS),
    REFUSE(faccessat2, ENOSYS),
    REFUSE(copy_file_range, ENOSYS),
    REFUSE(epoll_pwait2, ENOSYS),
    REFUSE(futex_waitv, ENOSYS),
    REFUSE(membarrier, ENOSYS),
    REFUSE(rseq, ENOSYS),
    REFUSE(userfaultfd, ENOSYS),
    REFUSE(io_uring_setup, ENOSYS),
    REFUSE(perf_event_open, ENODEV),
    REFUSE(mbind, EPERM),
    REFUSE(get_mempolicy, EPERM),
    REFUSE(set_mempolicy, EPERM),
    REFUSE(move_pages, EPERM),
    REFUSE(unshare, EPERM),
    // Any mode but plain allocation, such as punching a hole.
    REFUSE_IF(fallocate, 1, BPF_JGT, 0, EOPNOTSUPP),
    REFUSE_IF(lseek, 2, BPF_JGE, SEEK_DATA, EINVAL),
    REFUSE_IF(madvise, 2, BPF_JEQ, MADV_REMOVE, ENOSYS),
    REFUSE_IF(madvise, 2, BPF_JGE, MADV_WIPEONFORK, EINVAL),
    REFUSE_IF(fcntl, 1, BPF_JEQ, F_OFD_GETLK, EINVAL),
    REFUSE_IF(fcntl, 1, BPF_JEQ, F_OFD_SETLK, EINVAL),
    REFUSE_IF(ioctl, 1, BPF_JEQ, TIOCGPTPEER, ENOTTY),
    REFUSE_IF(prctl, 0, BPF_JEQ, PR_SET_PTRACER, EINVAL),
    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
};

int main(int count, char** words) {
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    if (count > 1 && !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
        execvp(words[1], words + 1);
    perror("sandbox");
    return 127;
}
