//! Chooses the two cores on which everything runs, and names them.

use std::fs;

use anyhow::{Context, Result, bail};
use comm_cli::timing::allowed_cores;
use rustix::thread::{CpuSet, sched_setaffinity};

/// Confines this process and all that it starts to two of its cores, and describes them.
pub(crate) fn take_two_cores() -> Result<String> {
    let allowed = allowed_cores()?;
    let [first, next, ..] = allowed[..] else {
        bail!("this process may use one core, and the comparison needs two");
    };
    // Two hardware threads of one core share even its first cache, which ranks seldom do.
    let topology = |core| format!("/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list");
    let siblings = |core: usize| fs::read_to_string(topology(core)).ok();
    let second = allowed.iter().copied().find(|&core| siblings(core) != siblings(first)).unwrap_or(next);

    let mut cores = CpuSet::new();
    cores.set(first);
    cores.set(second);
    sched_setaffinity(None, &cores)
        .with_context(|| format!("could not move to cores {first} and {second}"))?;

    let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let model = model.map_or(std::env::consts::ARCH, |(_, name)| name.trim());
    let kernel = rustix::system::uname();
    Ok(format!("cores {first} and {second} of {model}, Linux {}", kernel.release().to_string_lossy()))
}
