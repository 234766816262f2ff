//! A filter like that of many containers.

use std::mem::offset_of;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

/// Makes `process_vm_readv` and `process_vm_writev` fail with `errno` on this thread, for good.
pub fn refuse_single_copies(errno: i32) {
    let step = |code: u32, k: u32, jt: u8| sock_filter { code: code as u16, jt, jf: 0, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, offset_of!(libc::seccomp_data, nr) as u32, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_process_vm_readv as u32, 2),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_process_vm_writev as u32, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
    ];
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: `program` and its steps outlive the calls, and the last call is given no buffers.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, u64::from(libc::SECCOMP_MODE_FILTER), &program), 0);
        assert_eq!(libc::process_vm_readv(libc::getpid(), std::ptr::null(), 0, std::ptr::null(), 0, 0), -1);
    }
    assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(errno));
}
