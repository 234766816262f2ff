//! Starts the job, strikes it from outside, and notes how it ends.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::operations::LARGE;
use crate::recovery::LONER;
use crate::{RANKS, VICTIM, journal, leftovers};

/// The longest that the ranks may take to get ready, and any later step.
const STARTING: Duration = Duration::from_secs(40);
const PATIENCE: Duration = Duration::from_secs(15);

/// Longer than the `UNICOMM_LINK_TIMEOUT` of the rows that stop a rank.
const STOP: Duration = Duration::from_millis(2600);
/// Longer than an exit with failure waits for its peers.
const LONG_STOP: Duration = Duration::from_secs(6);
const OUTAGE: Duration = Duration::from_millis(500);

/// Leaves `/dev` the devices that programs need, and no `shm`.
const REMOVE_SHM: &str = "mount -t tmpfs none /mnt && cd /mnt && ln -s /proc/self/fd fd && mkdir pts && \
    mount --bind /dev/pts pts && ln -s pts/ptmx ptmx && for name in null zero random urandom; do \
    touch $name && mount --bind /dev/$name $name || exit; done && mount --rbind /mnt /dev && ! test -e /dev/shm";
const SHRINK_SHM: &str = "mount -t tmpfs -o size=4k none /dev/shm";

/// A firewall on each node that answers all TCP from the other with a reset.
const REJECT: &str = "for node in n1 n2; do /run/cluster/rsh $node \"nft 'add table ip cut; \
    add chain ip cut in { type filter hook input priority 0; }; \
    add rule ip cut in iifname eth0 tcp flags & rst == 0 reject with tcp reset'\"; done";

pub(crate) fn run(fault: &str, operation: &str, command: &[&str]) -> Result<()> {
    ensure!(
        fs::exists("/run/cluster/rsh")?,
        "this changes mounts and networks, so it runs only inside `nodes`"
    );
    // What this process has inherited would pass for a leak of the job's.
    // SAFETY: the call only sets a flag on each descriptor.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
    let outcome = perform(fault, operation, command);
    journal::text().lines().for_each(|line| println!("\njournal {line}"));
    outcome
}

fn perform(fault: &str, operation: &str, command: &[&str]) -> Result<()> {
    if let Some(script) =
        [("no-dev-shm", REMOVE_SHM), ("tiny-dev-shm", SHRINK_SHM)].iter().find(|it| it.0 == fault)
    {
        shell(&format!("for node in n1 n2; do /run/cluster/rsh $node '{0}' || exit; done; {0}", script.1))?;
    }
    let (processes, things) = (leftovers::processes(), leftovers::files_and_ports());
    let mut launcher =
        Command::new(command[0]).args(&command[1..]).current_dir("/run/cluster/head").spawn()?;

    let all_have = |event: &str| (0..RANKS).all(|rank| journal::has(&format!("{event} {rank}")));
    let has_failed = |launcher: &mut Child| {
        journal::text().contains(" set-up ") || !matches!(launcher.try_wait(), Ok(None))
    };
    until(STARTING, "the ranks to get ready", || all_have("ready") || has_failed(&mut launcher))?;
    ensure!(all_have("ready"), "the job did not come to its operation");
    if operation.starts_with("mid-") {
        await_halfway()?;
    } else {
        // Lets the others go to sleep in their waits, which in `init` comes after loading libraries.
        sleep(Duration::from_millis(if operation == "init" { 400 } else { 40 }));
    }
    strike(fault, operation, &mut launcher)?;

    let is_done = |rank| {
        ["outcome", "leaves"].iter().any(|event| journal::has(&format!("{event} {rank}")))
            || !leftovers::is_alive(&process_of(rank))
    };
    until(PATIENCE, "each rank to report or end", || (0..RANKS).all(is_done))?;
    journal::note("end");
    until(PATIENCE, "the launcher to end", || !matches!(launcher.try_wait(), Ok(None)))?;
    journal::note(&format!("status {}", launcher.wait()?.code().unwrap_or(-1)));
    let _ = until(PATIENCE, "", || leftovers::processes().is_subset(&processes));
    for process in leftovers::processes().difference(&processes) {
        let name = fs::read_to_string(format!("/proc/{process}/comm")).unwrap_or_default();
        journal::note(&format!("left process {name}"));
    }
    leftovers::files_and_ports()
        .difference(&things)
        .for_each(|thing| journal::note(&format!("left {thing}")));
    journal::note("counted");
    Ok(())
}

/// Notes `fault` at the moment from which the ranks' time counts, and `cue` if the victim is to go on.
fn strike(fault: &str, operation: &str, launcher: &mut Child) -> Result<()> {
    let isolate =
        |how| shell(&format!("bridge link set dev v1 isolated {how}; bridge link set dev v2 isolated {how}"));
    let stop_rank_0_for = |time| {
        signal(0, Signal::STOP)?;
        journal::note("fault");
        journal::note("cue");
        sleep(time);
        journal::note("continued");
        signal(0, Signal::CONT)
    };
    match fault {
        "stopped" => return stop_rank_0_for(STOP),
        _ if operation == "last-words" => return stop_rank_0_for(Duration::from_millis(300)),
        _ if operation == "no-finalize" => return stop_rank_0_for(LONG_STOP),
        "outage" | "partition" | "cut-off" | "comes-back" => isolate("on")?,
        "rejected" => shell(REJECT)?,
        _ => {}
    }
    journal::note("fault");
    match fault {
        "killed" | "forks-and-dies" | "spawns-and-dies" => signal(VICTIM, Signal::KILL),
        "first-killed" | "first-killed-then-aborts" => signal(0, Signal::KILL).map(|()| journal::note("cue")),
        "node-killed" => kill_first_node().map(|()| journal::note("cue")),
        "comes-back" => {
            until(PATIENCE, "the loner to write", || journal::has("written"))?;
            // Stopped, it does not notice that it is cut off.
            signal(LONER, Signal::STOP)?;
            until(PATIENCE, "the others to shrink", || {
                (0..LONER).all(|rank| journal::has(&format!("shrunk {rank}")))
            })?;
            isolate("off")?;
            journal::note("cue");
            signal(LONER, Signal::CONT)
        }
        "launcher-killed" => Ok(launcher.kill()?),
        "outage" => {
            journal::note("cue");
            sleep(OUTAGE);
            isolate("off")
        }
        _ => {
            journal::note("cue");
            Ok(())
        }
    }
}

/// Kills the ranks of the first node. Under `unicomm run` their process group is that of the node's agent, which dies too.
fn kill_first_node() -> Result<()> {
    let status = fs::read_to_string(format!("/proc/{}/stat", process_of(0)))?;
    let group = status.rsplit_once(") ").and_then(|(_, rest)| rest.split(' ').nth(2)).context("no group")?;
    if fs::read(format!("/proc/{group}/cmdline")).is_ok_and(|words| words.ends_with(b"\0agent\0")) {
        let group = Pid::from_raw(group.parse()?).context("no group")?;
        return Ok(kill_process_group(group, Signal::KILL)?);
    }
    signal(0, Signal::KILL).and_then(|()| signal(1, Signal::KILL))
}

/// Returns at a moment when one part of the target's buffer has a newer round's data than another.
fn await_halfway() -> Result<()> {
    let target = journal::find("target").context("no rank named its buffer")?;
    let (rank, address) = target.split_once(' ').context("the target has no address")?;
    let memory = File::open(format!("/proc/{}/mem", process_of(rank.parse()?)))?;
    let (address, began): (u64, _) = (address.parse()?, Instant::now());
    let byte_at = |eighths: u64| {
        let mut byte = [0];
        memory.read_exact_at(&mut byte, address + eighths * LARGE as u64 / 8).map(|()| byte)
    };
    loop {
        let (late, early, late_again) = (byte_at(7)?, byte_at(1)?, byte_at(7)?);
        if late == late_again && early != late {
            return Ok(());
        }
        ensure!(began.elapsed() < PATIENCE, "no transfer was seen halfway");
        sleep(Duration::from_micros(100));
    }
}

fn process_of(rank: usize) -> String {
    journal::find(&format!("started {rank}")).expect("a rank that is ready has started")
}

fn signal(rank: usize, signal: Signal) -> Result<()> {
    Ok(kill_process(Pid::from_raw(process_of(rank).parse()?).context("no process")?, signal)?)
}

fn shell(script: &str) -> Result<()> {
    let status = Command::new("sh").args(["-ec", script]).status()?;
    ensure!(status.success(), "`{script}` ended with {status}");
    Ok(())
}

fn until(limit: Duration, awaited: &str, mut is_so: impl FnMut() -> bool) -> Result<()> {
    let began = Instant::now();
    while !is_so() {
        ensure!(began.elapsed() < limit, "waited {limit:?} for {awaited}");
        sleep(journal::TICK.max(began.elapsed() / 50));
    }
    Ok(())
}
