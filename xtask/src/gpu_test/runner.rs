//! Runs the steps of a row until its time is up, and then ends every process that they have left.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid};

use super::rows::Row;
use super::step::{Outcome, Step, Verdict};
use crate::process;

const POLL: Duration = Duration::from_millis(20);

/// A process that is stuck inside the driver may outlast SIGKILL, and is not waited for beyond this.
const PATIENCE_AFTER_KILL: Duration = Duration::from_secs(1);

/// Of a longer output, this much of the start and of the end is kept.
const KEPT_BYTES: u64 = 32 << 10;

pub(super) struct Runner<'a> {
    directory: &'a Path,
    /// Children that belong to no row: the holder of the driver, and any of the shell that became this process.
    spared: Vec<Pid>,
    /// It ends when its input is closed.
    holder: Option<Child>,
}

/// A step that is running.
struct Running {
    number: usize,
    child: Child,
    output: File,
}

impl<'a> Runner<'a> {
    pub(super) fn new(directory: &'a Path) -> Self {
        // Launchers put ranks in groups and sessions of their own, so those are found by becoming their parent.
        // On a kernel that refuses this, ranks still end when they lose their launcher.
        _ = set_child_subreaper(Some(getpid()));
        Self { directory, spared: children(), holder: None }
    }

    /// Starts the driver in a process that keeps it loaded, and gives its description of the machine.
    pub(super) fn hold_driver(&mut self, programs: &Path, limit: Duration) -> Result<String> {
        let (step, until) =
            (Step::new("", programs.join("gpu_bench")).with(["hold-driver"]), Instant::now() + limit);
        let (mut child, output) = self.start(&step, Stdio::piped())?;
        loop {
            let (status, text) = (child.try_wait()?, read(&output)?);
            let ready =
                text.split_inclusive('\n').find_map(|line| line.strip_prefix("ready: ")?.strip_suffix('\n'));
            if let Some(machine) = ready {
                self.spared.push(Pid::from_child(&child));
                self.holder = Some(child);
                return Ok(machine.to_owned());
            }
            if let Some(status) = status {
                bail!("the driver did not start ({status}):\n{text}");
            }
            if Instant::now() >= until {
                self.end_leftovers();
                bail!("the driver did not start within {limit:?}:\n{text}");
            }
            sleep(POLL);
        }
    }

    /// The outcome of each step.
    pub(super) fn run(&self, row: &Row, until: Instant) -> Result<Vec<Outcome>> {
        if row.at_once > 1 {
            return self.run_together(&row.steps, row.at_once, until);
        }
        let mut outcomes = Vec::new();
        for (number, step) in row.steps.iter().enumerate() {
            // One that hangs leaves a third of the time to those after it.
            let is_last = row.steps[number + 1..].iter().all(|later| later.obstacle.is_some());
            let kept =
                if is_last { Duration::ZERO } else { until.saturating_duration_since(Instant::now()) / 3 };
            outcomes.push(self.run_alone(step, until - kept)?);
        }
        Ok(outcomes)
    }

    fn run_alone(&self, step: &Step, until: Instant) -> Result<Outcome> {
        let first = self.run_together(std::slice::from_ref(step), 1, until)?.remove(0);
        match (&first.verdict, &step.retry) {
            (Verdict::Failed(_), Some((words, retry))) if first.output.contains(words) => {
                let Outcome { verdict, output } = self.run_alone(retry, until)?;
                Ok(Outcome { verdict, output: format!("{}\n$ {}\n{output}", first.output, retry.command()) })
            }
            _ => Ok(first),
        }
    }

    fn run_together(&self, steps: &[Step], at_once: usize, until: Instant) -> Result<Vec<Outcome>> {
        let silent = |verdict| Outcome { verdict, output: String::new() };
        let before =
            |step: &Step| step.obstacle.map_or(Verdict::NotStarted, |it| Verdict::Skipped(it.to_owned()));
        let mut outcomes: Vec<_> = steps.iter().map(before).map(silent).collect();
        let mut waiting = (0..steps.len()).filter(|&number| steps[number].obstacle.is_none());
        let mut running = Vec::<Running>::new();
        while Instant::now() < until {
            if running.len() < at_once
                && let Some(number) = waiting.next()
            {
                match self.start(&steps[number], Stdio::null()) {
                    Ok((child, output)) => running.push(Running { number, child, output }),
                    Err(error) => outcomes[number] = silent(Verdict::Failed(format!("{error:#}"))),
                }
                continue;
            }
            if running.is_empty() {
                break;
            }
            sleep(POLL);
            for at in (0..running.len()).rev() {
                if let Some(status) = running[at].child.try_wait()? {
                    let Running { number, output, .. } = running.swap_remove(at);
                    let output = read(&output)?;
                    outcomes[number] = Outcome { verdict: steps[number].judge(status, &output), output };
                }
            }
        }
        for Running { number, mut child, output } in running {
            // Before the kill, so that it does not end with the ranks' complaints about that.
            outcomes[number] = Outcome { verdict: Verdict::Hung, output: read(&output)? };
            _ = child.kill();
        }
        self.end_leftovers();
        Ok(outcomes)
    }

    /// Gives the process, and the file that holds its output.
    fn start(&self, step: &Step, input: Stdio) -> Result<(Child, File)> {
        let named = tempfile::NamedTempFile::new_in(self.directory)?;
        let (reading, writing) = (named.reopen()?, File::options().append(true).open(&named)?);
        let mut command = Command::new(&step.words[0]);
        command.args(&step.words[1..]).envs(step.variables.iter().copied()).current_dir(self.directory);
        // The usual wait before a report is longer than many a row's time.
        command
            .envs(std::env::var_os("UNICOMM_WARN_AFTER").is_none().then_some(("UNICOMM_WARN_AFTER", "10s")));
        command.stdin(input).stderr(writing.try_clone()?).stdout(writing);
        process::end_with_this_process(&mut command);
        Ok((
            command.spawn().with_context(|| format!("could not start {}", step.words[0].display()))?,
            reading,
        ))
    }

    /// The children of each process that ends become this one's, so this works its way down the tree.
    fn end_leftovers(&self) {
        let until = Instant::now() + PATIENCE_AFTER_KILL;
        loop {
            let left: Vec<_> = children().into_iter().filter(|child| !self.spared.contains(child)).collect();
            if left.is_empty() || Instant::now() >= until {
                return;
            }
            left.iter().for_each(|&child| _ = kill_process(child, Signal::KILL));
            sleep(POLL);
            left.iter().for_each(|&child| _ = waitpid(Some(child), WaitOptions::NOHANG));
        }
    }
}

/// Not every kernel has a list of them in /proc, but each process has its parent there.
fn children() -> Vec<Pid> {
    let me = std::process::id().to_string();
    let child = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let status = fs::read(entry.path().join("stat")).ok()?;
        (String::from_utf8_lossy(&status).rsplit_once(") ")?.1.split(' ').nth(1)? == me).then_some(pid)
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}

fn read(mut file: &File) -> Result<String> {
    let (len, mut bytes) = (file.metadata()?.len(), Vec::new());
    file.rewind()?;
    if len > 2 * KEPT_BYTES {
        file.take(KEPT_BYTES).read_to_end(&mut bytes)?;
        bytes.extend(format!("\n[{} bytes left out]\n", len - 2 * KEPT_BYTES).bytes());
        file.seek(SeekFrom::Start(len - KEPT_BYTES))?;
    }
    file.take(2 * KEPT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
