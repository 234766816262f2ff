//! What a rank does to its own process, to make the system refuse or interrupt it.

use std::{env, fs, ptr};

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
        "no-process-vm" => comm_test::seccomp::refuse_single_copies(libc::EPERM),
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
