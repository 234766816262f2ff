//! Starts a job for a test, and watches it under a deadline.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal};

pub(crate) const UNICOMM: &str = env!("CARGO_BIN_EXE_unicomm");
const DEADLINE: Duration = Duration::from_secs(60);

/// A command in a process group of its own, with pipes for its output and none of the user's settings.
pub(crate) fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("UNICOMM_")) {
        command.env_remove(name);
    }
    // A shell ignores these in what it runs in the background, as these tests may be, and that is inherited.
    let heed = || {
        for signal in [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP] {
            // SAFETY: the default action needs no handler.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        Ok(())
    };
    // SAFETY: `signal` may be called between fork and exec.
    unsafe { command.pre_exec(heed) };
    command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub(crate) fn run(arguments: &[&str]) -> Command {
    let mut command = command(UNICOMM);
    command.arg("run").args(arguments);
    command
}

/// A job whose ranks run `script`, in which `$r` is the rank.
pub(crate) fn shell(ranks: usize, script: &str) -> Command {
    run(&["-n", &ranks.to_string(), "sh", "-c", &format!("r=$UNICOMM_JOB_RANK; {script}")])
}

/// Says that `what` cannot be tested here, or fails if nothing may be skipped.
pub(crate) fn skip(what: &str, reason: &str) {
    assert!(std::env::var_os("UNICOMM_TEST_NO_SKIP").is_none(), "cannot run {what}: {reason}");
    // The test harness would hide what `eprintln!` prints.
    std::io::stderr().write_all(format!("skipped {what}: {reason}\n").as_bytes()).unwrap();
}

/// The command line that runs only the calling test.
pub(crate) fn this_test() -> [String; 4] {
    let (binary, test) = (std::env::current_exe().unwrap(), std::thread::current().name().unwrap().into());
    [binary.to_str().unwrap().into(), test, "--exact".into(), "--nocapture".into()]
}

/// Whether `descriptor` became readable before the deadline.
fn becomes_ready(descriptor: &impl std::os::fd::AsFd, deadline: Instant) -> bool {
    let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).unwrap();
    rustix::event::poll(&mut [PollFd::new(descriptor, PollFlags::IN)], Some(&left)).unwrap() > 0
}

/// A handle that stays with one process, even if its id is used again.
pub(crate) struct Process(OwnedFd);

impl Process {
    pub(crate) fn of(pid: &str) -> Self {
        let pid = Pid::from_raw(pid.parse().unwrap()).unwrap();
        Self(rustix::process::pidfd_open(pid, PidfdFlags::empty()).unwrap())
    }

    pub(crate) fn signal(&self, signal: Signal) {
        rustix::process::pidfd_send_signal(&self.0, signal).unwrap();
    }

    pub(crate) fn ends_within(&self, time: Duration) -> bool {
        becomes_ready(&self.0, Instant::now() + time)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = rustix::process::pidfd_send_signal(&self.0, Signal::KILL);
    }
}

pub(crate) struct Job {
    pub(crate) child: Child,
    pub(crate) stdout: Option<File>,
    seen: Vec<u8>,
    started: Instant,
}

#[derive(Debug)]
pub(crate) struct Ended {
    pub(crate) status: Option<i32>,
    pub(crate) signal: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    pub(crate) took: Duration,
}

impl Job {
    pub(crate) fn start(command: &mut Command) -> Self {
        let started = Instant::now();
        let mut child = command.spawn().unwrap();
        let stdout = child.stdout.take().map(|pipe| File::from(OwnedFd::from(pipe)));
        Self { child, stdout, seen: Vec::new(), started }
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub(crate) fn has_time(&self) -> bool {
        self.started.elapsed() < DEADLINE
    }

    /// Reads until the output so far has `text` in it `count` times, and returns that output.
    pub(crate) fn expect(&mut self, text: &str, count: usize) -> String {
        loop {
            let seen = String::from_utf8_lossy(&self.seen).into_owned();
            if seen.matches(text).count() >= count {
                return seen;
            }
            assert!(self.read_more(), "the output ended without {count} of {text:?}: {seen:?}");
        }
    }

    fn read_more(&mut self) -> bool {
        let Some(stdout) = &mut self.stdout else { return false };
        let is_ready = becomes_ready(stdout, self.started + DEADLINE);
        assert!(is_ready, "the job hangs after {:?}", String::from_utf8_lossy(&self.seen));
        let mut buffer = [0; 65536];
        // A terminal ends with an error.
        let len = stdout.read(&mut buffer).unwrap_or(0);
        self.seen.extend(&buffer[..len]);
        len > 0
    }

    pub(crate) fn finish(mut self) -> Ended {
        let stderr = self.child.stderr.take();
        let stderr = std::thread::spawn(|| stderr.map(|pipe| std::io::read_to_string(pipe).unwrap()));
        while self.read_more() {}
        assert!(Process::of(&self.child.id().to_string()).ends_within(DEADLINE), "the launcher hangs");
        let status = self.child.wait().unwrap();
        Ended {
            status: status.code(),
            signal: status.signal(),
            took: self.started.elapsed(),
            stdout: String::from_utf8_lossy(&self.seen).into_owned(),
            stderr: stderr.join().unwrap().unwrap_or_default(),
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) fn finish(command: &mut Command) -> Ended {
    Job::start(command).finish()
}

pub(crate) fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}
