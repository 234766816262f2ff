//! Filters that make system calls fail, as those of many containers do.

use std::mem::offset_of;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};
use rustix::process::{Resource, Rlimit, setrlimit};

/// Makes `process_vm_readv` and `process_vm_writev` fail with `errno` on this thread, for good.
pub fn refuse_single_copies(errno: i32) {
    refuse(libc::SYS_process_vm_readv, errno);
    refuse(libc::SYS_process_vm_writev, errno);
    // SAFETY: the call is given no buffers.
    let copied =
        unsafe { libc::process_vm_readv(libc::getpid(), std::ptr::null(), 0, std::ptr::null(), 0, 0) };
    assert_eq!((copied, std::io::Error::last_os_error().raw_os_error()), (-1, Some(errno)));
}

/// Makes a system call fail with `errno` on this thread, for good.
pub fn refuse(call: libc::c_long, errno: i32) {
    filter(call, libc::SECCOMP_RET_ERRNO | errno as u32);
}

/// Has the kernel kill this process, with no core file, when this thread makes a system call.
pub fn kill_at(call: libc::c_long) {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
    filter(call, libc::SECCOMP_RET_KILL_PROCESS);
}

fn filter(call: libc::c_long, action: u32) {
    let step = |code: u32, k: u32, jt: u8| sock_filter { code: code as u16, jt, jf: 0, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, offset_of!(libc::seccomp_data, nr) as u32, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, call as u32, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
        step(BPF_RET | BPF_K, action, 0),
    ];
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: `program` and its steps outlive the calls.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, u64::from(libc::SECCOMP_MODE_FILTER), &program), 0);
    }
}
