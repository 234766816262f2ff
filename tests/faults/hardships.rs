//! What a rank does to its own process, to make the system refuse or interrupt it.

use std::mem::offset_of;
use std::{env, fs, io, ptr};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::VICTIM;
use crate::rank::Part;

pub(crate) fn from_the_start(part: &Part<'_>) {
    if part.fault == "signals" {
        start_a_storm();
    }
}

pub(crate) fn before_the_operation(part: &Part<'_>) {
    match part.fault {
        "no-process-vm" => refuse_single_copies(),
        _ if part.me != VICTIM => {}
        "no-memory" => leave_memory(6 << 20),
        // SAFETY: no other thread reads the environment, as those of MPI have finished starting.
        "bad-setting" => unsafe { env::set_var("UNICOMM_SPIN", "maybe") },
        // SAFETY: there is no other thread before `init`.
        "other-setting" => unsafe { env::set_var("UNICOMM_RING_SIZE", "64k") },
        fault => fault.strip_prefix("descriptors-").into_iter().for_each(leave_descriptors),
    }
}

/// Interrupts this process's system calls 2,000 times a second.
fn start_a_storm() {
    extern "C" fn ignore(_: libc::c_int) {}
    let every = libc::timeval { tv_sec: 0, tv_usec: 500 };
    // SAFETY: the handler does nothing, and zeros are an action with no `SA_RESTART`.
    unsafe {
        let action = libc::sigaction { sa_sigaction: ignore as *const () as usize, ..std::mem::zeroed() };
        assert_eq!(libc::sigaction(libc::SIGALRM, &action, ptr::null_mut()), 0);
        let timer = libc::itimerval { it_interval: every, it_value: every };
        assert_eq!(libc::setitimer(libc::ITIMER_REAL, &timer, ptr::null_mut()), 0);
    }
}

fn limit(resource: Resource, most: u64) {
    setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) }).unwrap();
}

fn leave_descriptors(spare: &str) {
    limit(Resource::Nofile, 128);
    let mut all = Vec::from_iter(std::iter::from_fn(|| fs::File::open("/").ok()));
    all.truncate(all.len() - spare.parse::<usize>().unwrap());
    std::mem::forget(all);
}

fn leave_memory(spare: u64) {
    let pages = fs::read_to_string("/proc/self/statm").unwrap();
    let pages: u64 = pages.split(' ').next().unwrap().parse().unwrap();
    limit(Resource::As, pages * rustix::param::page_size() as u64 + spare);
}

fn refuse_single_copies() {
    let step = |code: u32, k: u32, jt: u8| sock_filter { code: code as u16, jt, jf: 0, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, offset_of!(libc::seccomp_data, nr) as u32, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_process_vm_readv as u32, 2),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_process_vm_writev as u32, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
    ];
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: `program` and its steps outlive the calls, and the last call is given no buffers.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, u64::from(libc::SECCOMP_MODE_FILTER), &program), 0);
        assert_eq!(libc::process_vm_readv(libc::getpid(), ptr::null(), 0, ptr::null(), 0, 0), -1);
    }
    assert_eq!(io::Error::last_os_error().raw_os_error(), Some(libc::EPERM));
}
