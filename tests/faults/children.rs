//! The processes that the victim forks or runs.

use std::process::{self, Command, Stdio};
use std::{env, fs};

use unicomm::{Error, Team};

use crate::journal;

pub(crate) fn start(fault: &str, world: Option<&Team>) {
    match fault {
        "forks" => {
            let child = fork(|| misuse(world.expect("the operation has a team")));
            let mut status = -1;
            // SAFETY: `status` is writable.
            assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
            assert_eq!(status, 0, "the forked child failed");
        }
        "forks-and-dies" => {
            fork(|| {
                // Launchers of MPI take a rank for alive while its output is open.
                // SAFETY: the child has no use for it.
                unsafe { (libc::close(libc::STDOUT_FILENO), libc::close(libc::STDERR_FILENO)) };
                journal::note("forked");
                journal::wait_for("end");
            });
            journal::wait_for("forked");
        }
        "spawns-and-dies" => {
            let mut child = Command::new(env::current_exe().unwrap());
            child.arg("child").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
            std::mem::forget(child.spawn().unwrap());
            journal::wait_for("inherited");
        }
        _ => {}
    }
}

fn fork(body: impl FnOnce()) -> libc::pid_t {
    // SAFETY: glibc lets the child of a process with threads allocate, and it takes no other lock but unicomm's.
    let child = unsafe { libc::fork() };
    assert!(child >= 0);
    if child == 0 {
        body();
        process::exit(0);
    }
    child
}

/// Every call must be refused, and none may disturb the parent's job.
fn misuse(team: &Team) {
    let is_refused = |outcome| assert!(matches!(outcome, Err(Error::Unusable { .. })), "{outcome:?}");
    (0..team.size()).for_each(|rank| is_refused(team.send(&[usize::MAX], rank, 0)));
    is_refused(team.barrier());
    is_refused(team.alloc::<u8>(1).map(drop));
    // SAFETY: the child exits without touching the original again, as if it had returned from `main`.
    is_refused(unsafe { std::ptr::read(team) }.finalize());
}

/// The program that the victim runs. It outlives the victim.
pub(crate) fn count_descriptors() {
    let entries = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let beyond_streams = entries.filter(|entry| !matches!(entry.file_name().to_str(), Some("0" | "1" | "2")));
    let targets = beyond_streams.filter_map(|entry| fs::read_link(entry.path()).ok());
    let inherited = Vec::from_iter(targets.filter(|target| !target.starts_with("/proc")));
    journal::note(&format!("inherited {} {inherited:?}", inherited.len()));
    journal::wait_for("end");
}
