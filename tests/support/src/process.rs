//! Runs a program to its end or to a deadline, and leaves nothing of a late one behind.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Pid, Signal, kill_process_group};

/// How long a launcher gets to end its ranks before it is killed itself.
const GRACE: Duration = Duration::from_secs(5);

/// A program in a process group of its own. Dropping it kills the group.
pub struct Running {
    child: Child,
    /// Leads the group, so that its id cannot pass to another. Ctrl-C does not reach the group, so the
    /// leader ends it when its stdin closes, which happens however this process ends.
    leader: Child,
    started: Instant,
    /// Stdout and stderr, if they are captured.
    captured: Option<[File; 2]>,
    has_ended: bool,
}

#[derive(Debug)]
pub struct Ended {
    /// `None` if it was stopped at the deadline.
    pub status: Option<ExitStatus>,
    pub stdout: String,
    pub stderr: String,
    pub elapsed: Duration,
}

/// Runs `command` with no input, and captures its output.
pub fn run(command: &mut Command, deadline: Duration) -> io::Result<Ended> {
    Running::capture(command.stdin(Stdio::null()))?.finish(deadline)
}

/// The command that runs only the calling test again.
pub fn this_test() -> Command {
    let mut command = Command::new(env::current_exe().expect("a test knows its program"));
    command.args([thread::current().name().expect("the harness names a test's thread"), "--exact"]);
    command
}

impl Running {
    /// Starts `command` with the streams that it has been given.
    pub fn start(command: &mut Command) -> io::Result<Self> {
        let script = format!("trap '' TERM; read _; kill -TERM 0; sleep {}; kill -KILL 0", GRACE.as_secs());
        let mut leader = Command::new("/bin/sh");
        leader.args(["-c", &script]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut leader = leader.process_group(0).spawn()?;
        let started = Instant::now();
        let child = command.process_group(leader.id() as i32).spawn();
        let child = child.inspect_err(|_| _ = (leader.kill(), leader.wait()))?;
        Ok(Self { child, leader, started, captured: None, has_ended: false })
    }

    /// Starts `command` with its output in files. Unlike pipes, they need no reader while ranks have the
    /// cores, and a daemon that outlives a launcher holds nothing up.
    pub fn capture(command: &mut Command) -> io::Result<Self> {
        let [stdout, stderr] = [tempfile::tempfile()?, tempfile::tempfile()?];
        // Ranks and launchers write at once, and only appending keeps all that they write.
        [&stdout, &stderr].into_iter().try_for_each(|file| fcntl_setfl(file, OFlags::APPEND))?;
        let mut running = Self::start(command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?))?;
        running.captured = Some([stdout, stderr]);
        Ok(running)
    }

    /// Waits for the program to end. After `deadline` from now, it is stopped with all that it started.
    pub fn finish(mut self, deadline: Duration) -> io::Result<Ended> {
        let group = Pid::from_child(&self.leader);
        let (exit, exited) = mpsc::channel::<()>();
        let watchdog = thread::spawn(move || {
            let is_late = |limit| exited.recv_timeout(limit) == Err(RecvTimeoutError::Timeout);
            if !is_late(deadline) {
                return true;
            }
            _ = kill_process_group(group, Signal::TERM);
            is_late(GRACE);
            _ = kill_process_group(group, Signal::KILL);
            false
        });
        let status = self.child.wait();
        let elapsed = self.started.elapsed();
        drop(exit);
        let is_in_time = watchdog.join().expect("the watchdog does not panic");
        let status = Some(status?).filter(|_| is_in_time);
        self.has_ended = true;
        let (stdout, stderr) = match self.captured.take() {
            Some([stdout, stderr]) => (contents(stdout)?, contents(stderr)?),
            None => Default::default(),
        };
        Ok(Ended { status, stdout, stderr, elapsed })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.has_ended {
            _ = kill_process_group(Pid::from_child(&self.leader), Signal::KILL);
            _ = (self.child.kill(), self.child.wait());
        }
        _ = (self.leader.kill(), self.leader.wait());
    }
}

impl Ended {
    /// The exit code, or `None` after a signal. Panics if the program was late.
    #[track_caller]
    pub fn code(&self) -> Option<i32> {
        let Some(status) = self.status else {
            panic!("the program was still running after {:?}:\n{}", self.elapsed, self.output());
        };
        status.code()
    }

    /// Stdout, then stderr.
    pub fn output(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}

fn contents(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    #[test]
    fn it_gives_the_status_and_each_stream() {
        let ended = run(Command::new("sh").args(["-c", "echo out; echo err >&2; exit 3"]), LONG).unwrap();
        assert_eq!((ended.code(), &*ended.stdout, &*ended.stderr), (Some(3), "out\n", "err\n"));
        assert!(run(&mut Command::new("/nowhere"), LONG).is_err());
    }

    /// The pipe closes only when the program's own child has ended too.
    #[test]
    fn a_program_is_stopped_with_all_that_it_started() {
        let ways: [fn(Running); 3] = [
            |late| assert!(late.finish(Duration::ZERO).unwrap().status.is_none()),
            drop,
            // As when this process is killed.
            |mut orphan| {
                drop(orphan.leader.stdin.take());
                assert_eq!(orphan.finish(LONG).unwrap().code(), None);
            },
        ];
        for stop in ways {
            let (mut reader, writer) = io::pipe().unwrap();
            let script = "(echo; sleep 30; echo survived) & wait";
            let running = Running::start(Command::new("sh").args(["-c", script]).stdout(writer)).unwrap();
            reader.read_exact(&mut [0]).unwrap();
            stop(running);
            assert_eq!(io::read_to_string(reader).unwrap(), "");
        }
    }
}
