//! Ctrl-C and other signals, with and without a terminal.

use std::fs::File;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::process::{Signal, kill_process, kill_process_group};
use rustix::pty::{self, OpenptFlags};

use crate::job::{Job, UNICOMM, command, run, shell, this_test};

/// In a rank: says how many times SIGINT came before SIGUSR1, which the launcher passes on behind it.
fn count_interrupts_if_rank() {
    static COUNTS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
    extern "C" fn count(signal: i32) {
        COUNTS[usize::from(signal == libc::SIGUSR1)].fetch_add(1, Ordering::SeqCst);
    }
    if !comm_pmi::internal::is_rank() {
        return;
    }
    for signal in [libc::SIGINT, libc::SIGUSR1] {
        // SAFETY: the handler only adds to an atomic.
        unsafe { libc::signal(signal, count as extern "C" fn(i32) as libc::sighandler_t) };
    }
    for (count, text) in COUNTS.iter().zip(["ready", "interrupted"]) {
        println!("{text}");
        while count.load(Ordering::SeqCst) == 0 {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
    println!("count={}", COUNTS[0].load(Ordering::SeqCst));
    std::process::exit(0);
}

/// Stops the launcher while its group is signalled, since two signals that are both pending count as one.
fn check_interrupted_once(mut job: Job, reaches_group: bool, interrupt: impl Fn(&Job)) {
    job.expect("ready", 3);
    if reaches_group {
        kill_process(job.pid(), Signal::STOP).unwrap();
    }
    interrupt(&job);
    if reaches_group {
        std::thread::sleep(Duration::from_millis(100));
        kill_process(job.pid(), Signal::CONT).unwrap();
    }
    job.expect("interrupted", 3);
    kill_process(job.pid(), Signal::USR1).unwrap();
    let ended = job.finish();
    assert_eq!((ended.status, ended.stdout.matches("count=1").count()), (Some(0), 3), "{ended:?}");
}

/// Runs `unicomm run` in a session of its own, with a new terminal for all three streams.
pub(crate) fn start_on_terminal(arguments: &[String]) -> Job {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags).unwrap();
    pty::unlockpt(&master).unwrap();
    let terminal = pty::ioctl_tiocgptpeer(&master, flags).unwrap();
    let mut command = Command::new(UNICOMM);
    command.arg("run").args(arguments).stdin(terminal.try_clone().unwrap());
    command.stdout(terminal.try_clone().unwrap()).stderr(terminal);
    // SAFETY: the closure makes two system calls and allocates nothing.
    unsafe {
        command.pre_exec(|| {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(std::os::fd::BorrowedFd::borrow_raw(0))?)
        });
    }
    let mut job = Job::start(&mut command);
    job.stdout = Some(File::from(master));
    job
}

pub(crate) fn type_in(job: &Job, keys: &[u8]) {
    job.stdout.as_ref().unwrap().write_all(keys).unwrap();
}

#[test]
fn sigint_reaches_each_rank_once_however_it_is_sent() {
    count_interrupts_if_rank();
    for wrapper in [&[][..], &["setsid"]] {
        let start = || Job::start(run(&["-n", "3"]).args(wrapper).args(this_test()));
        check_interrupted_once(start(), false, |job| kill_process(job.pid(), Signal::INT).unwrap());
        check_interrupted_once(start(), true, |job| kill_process_group(job.pid(), Signal::INT).unwrap());
    }
    let job = start_on_terminal(&[&["-n3".into()], &this_test()[..]].concat());
    check_interrupted_once(job, true, |job| type_in(job, b"\x03"));
}

#[test]
fn rank_0_reads_the_terminal_and_all_ranks_write_to_one() {
    let script =
        "[ -t 1 ] && echo tty; [ -t 0 ] && printf 'name? ' && read name && echo \"hello $name\"; true";
    let mut job = start_on_terminal(&["-n2", "sh", "-c", script].map(String::from));
    job.expect("tty\r\n", 2);
    job.expect("name? ", 1);
    type_in(&job, b"world\n");
    let ended = job.finish();
    assert_eq!(ended.status, Some(0));
    assert!(
        ended.stdout.contains("hello world\r\n") && ended.stdout.matches("name?").count() == 1,
        "{ended:?}"
    );
}

#[test]
fn the_launcher_dies_of_a_typed_ctrl_c_so_that_a_shell_loop_stops() {
    let mut job = start_on_terminal(&["-n2", "sh", "-c", "echo ready; exec sleep 60"].map(String::from));
    job.expect("ready", 2);
    type_in(&job, b"\x03");
    assert_eq!(job.finish().signal, Some(libc::SIGINT));
}

#[test]
fn ranks_that_die_of_a_signal_give_its_status_without_comment() {
    for (signal, status) in [(Signal::INT, 130), (Signal::TERM, 143)] {
        let mut job = Job::start(shell(2, "echo ready; exec cat").stdin(Stdio::piped()));
        job.expect("ready", 2);
        kill_process(job.pid(), signal).unwrap();
        let ended = job.finish();
        assert_eq!((ended.status, &*ended.stderr), (Some(status), ""));
    }
}

#[test]
fn ranks_that_ignore_ctrl_c_are_killed_by_a_second_or_after_the_grace() {
    for grace in ["1h", "100ms"] {
        let mut job =
            Job::start(shell(2, "trap '' INT; echo ready; exec sleep 600").env("UNICOMM_GRACE", grace));
        job.expect("ready", 2);
        let launcher = crate::job::Process::of(&job.child.id().to_string());
        kill_process(job.pid(), Signal::INT).unwrap();
        while grace == "1h" && !launcher.ends_within(Duration::from_millis(400)) && job.has_time() {
            kill_process(job.pid(), Signal::INT).unwrap();
        }
        let ended = job.finish();
        assert_eq!(ended.status, Some(130));
        assert!(ended.stderr.contains("ended ranks 0, 1"), "{ended:?}");
    }
}

#[test]
fn a_reader_that_has_stalled_does_not_hold_up_sigterm() {
    // Ranks that must be killed give the launcher something to say, on a stderr that has stalled too.
    let script = "exec \"$0\" run -n 2 sh -c 'trap \"\" TERM; exec yes' 2>&1";
    let mut job = Job::start(command("sh").args(["-c", script, UNICOMM]).env("UNICOMM_GRACE", "100ms"));
    job.expect("y", 1);
    let _stalled = job.stdout.take();
    kill_process(job.pid(), Signal::TERM).unwrap();
    assert_eq!(job.finish().status, Some(143));
}
