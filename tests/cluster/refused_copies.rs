//! Transfers still arrive where the kernel refuses to let one process read another, as containers often do.

use std::mem::offset_of;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};
use unicomm::{Result, Team};

use crate::support::run::{Deadline, Tuning, Way, run};
use crate::{collectives, messages, reductions, scopes};

/// Makes `process_vm_readv` and `process_vm_writev` fail with `errno` on this thread, for good.
fn refuse_single_copies(errno: i32) {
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

fn transfer(team: &Team) -> Result<()> {
    messages::every_length_arrives_intact(team)?;
    scopes::everyone_exchanges_with_everyone(team)?;
    collectives::broadcast_reaches_everyone(team)?;
    collectives::gather_and_scatter_keep_rank_order(team)?;
    collectives::all_gather_keeps_rank_order(team)?;
    collectives::all_to_all_transposes(team)?;
    collectives::counts_may_vary_by_rank(team)?;
    reductions::a_sum_has_the_same_bits_at_every_length(team)
}

#[test]
fn from_the_start() {
    let _deadline = Deadline::new("transfers refused from the start");
    // The ranks inherit the filter from this thread, which ends with the test.
    refuse_single_copies(libc::EPERM);
    run(Way::Processes, 2, Tuning::Default.config(), &transfer);
    run(Way::Processes, 3, Tuning::PLAIN.config().single_copy(unicomm::Choice::Auto), &transfer);
}

#[test]
fn on_one_rank_in_the_middle_of_a_job() {
    let _deadline = Deadline::new("transfers refused in the middle of a job");
    let firsts = [transfer, collectives::all_to_all_transposes, collectives::broadcast_reaches_everyone];
    for first in firsts {
        run(Way::Processes, 3, Tuning::FORCED.config(), &|team| {
            messages::every_length_arrives_intact(team)?;
            if team.rank() == 1 {
                refuse_single_copies(libc::ENOSYS);
            }
            first(team)
        });
    }
}
