//! The two cores on which everything runs: chooses them, and sees whether anything else uses them.

use std::time::Duration;
use std::{fs, thread};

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

/// Sleeps a moment, and says whether other work took over a quarter of this process's cores meanwhile.
///
/// One time slice lost to it is longer than a batch, so such work moves medians, and by a lot.
pub(crate) fn is_busy() -> Result<bool> {
    let cores = allowed_cores()?;
    let read = || fs::read_to_string("/proc/stat").map(|text| ticks(&text, &cores));
    let (idle_before, all_before) = read().context("could not read /proc/stat")?;
    thread::sleep(Duration::from_millis(200));
    let (idle, all) = read().context("could not read /proc/stat")?;
    Ok(4 * idle.saturating_sub(idle_before) < 3 * all.saturating_sub(all_before))
}

/// The clock ticks that these cores have been idle for, and have counted in all.
fn ticks(statistics: &str, cores: &[usize]) -> (u64, u64) {
    let (mut idle, mut all) = (0, 0);
    for core in cores {
        let name = format!("cpu{core} ");
        let line = statistics.lines().find_map(|line| line.strip_prefix(&name)).unwrap_or_default();
        // user, nice, system, idle, iowait, irq, softirq, steal; the rest are parts of the first two.
        let counts: Vec<u64> = line.split_whitespace().take(8).filter_map(|word| word.parse().ok()).collect();
        idle += counts.iter().skip(3).take(2).sum::<u64>();
        all += counts.iter().sum::<u64>();
    }
    (idle, all)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_chosen_cores_are_counted() {
        let statistics = "cpu  9 9 9 9 9 9 9 9 9 9\ncpu10 7 7 7 7 7 7 7 7 7 7\ncpu1 1 2 3 400 50 6 7 8 1 2\n";
        assert_eq!(super::ticks(statistics, &[1]), (450, 477));
    }
}
