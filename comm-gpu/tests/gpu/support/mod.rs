//! Runs a test's ranks in each of the ways in which they can reach each other.

mod hold;

use std::ffi::CStr;
use std::fmt::Debug;
use std::path::PathBuf;
use std::time::Duration;

use bytemuck::Pod;
use comm_backend::ReadSettings;
use comm_core::internal::Settings;
use comm_gpu::internal::{Access, choose};
pub(crate) use comm_test::gpu::{capture, driver_symbol, is_real, leave_out, skip};
use unicomm::gpu::{Device, Gpu, Slice, Stream, live_handles};
use unicomm::{Choice, Config, Error, Result, Team};

pub(crate) use self::hold::Hold;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Way {
    /// Mapped, with kernels that spin, even if the ranks have to share a GPU.
    Spinning,
    /// Mapped, all on one GPU.
    Sharing,
    /// Through pinned memory.
    Staged,
    /// The last rank maps no other, and the rest share a GPU.
    Mixed,
}

/// Defines a module with a test of each way for the function of the same name.
macro_rules! in_every_way {
    ($($name:ident),*) => {$(
        mod $name {
            crate::support::in_every_way!(@ $name: spinning Spinning, sharing Sharing, staged Staged);
            crate::support::in_every_way!(@ $name: #[ignore = "slow; `cargo xtask gpu-check` runs it"] mixed Mixed);
        }
    )*};
    (@ $name:ident: $($(#[$about:meta])? $test:ident $way:ident),*) => {$(
        #[test]
        $(#[$about])?
        fn $test() -> unicomm::Result<()> {
            super::$name(crate::support::Way::$way)
        }
    )*};
}
pub(crate) use in_every_way;

/// Whether this process is that rank of a test's job, which may then have settings of its own.
pub(crate) fn is_rank(rank: usize) -> bool {
    std::env::var("UNICOMM_JOB_RANK").is_ok_and(|mine| mine == rank.to_string())
}

/// Sets a variable in a rank's own process, before it has loaded a driver.
pub(crate) fn set_variable(name: &str, value: impl AsRef<std::ffi::OsStr>) {
    // SAFETY: no other thread of a rank runs code that reads the environment without the standard library.
    unsafe { std::env::set_var(name, value) }
}

/// The settings for a way, or `None` if the test has been skipped.
pub(crate) fn config(way: Way, ranks: usize) -> Option<Config> {
    config_on(hip_headers(), way, ranks)
}

/// A timeout for a test that runs into it. Setting up is timed too, and a real driver is slow to start.
pub(crate) fn short_timeout() -> Duration {
    Duration::from_secs(if is_real() { 5 } else { 2 })
}

/// The headers for a run of all tests on the stand-in for HIP.
pub(crate) fn hip_headers() -> Option<PathBuf> {
    std::env::var_os("XTASK_HIP_HEADERS").map(PathBuf::from)
}

/// Likewise, where the stand-in is that for HIP if its headers are given.
pub(crate) fn config_on(hip_headers: Option<PathBuf>, way: Way, ranks: usize) -> Option<Config> {
    let mut config = Config::new().test_timeout(Duration::from_secs(100));
    if !is_real() {
        let library = comm_test::gpu::stand_in::library()?;
        config = match hip_headers {
            Some(include) => config.libhip(comm_test::gpu::hip_stand_in::over(library, &include)),
            None => config.libcuda(library),
        };
        config = config.libnccl(library);
    }
    let is_last = is_rank(ranks - 1);
    Some(match way {
        Way::Spinning if lacks(Access::Plain) => config.gpu_spin(Choice::On).gpu_device(0),
        Way::Spinning => config.gpu_spin(Choice::On).gpu_map(Choice::On),
        Way::Sharing => config.gpu_device(0),
        Way::Staged => config.gpu_map(Choice::Off),
        Way::Mixed => config.gpu_device(0).gpu_map(if is_last { Choice::Off } else { Choice::Auto }),
    })
}

/// Whether some two of a real machine's GPUs lack this access to each other. Tests that need it then take one GPU.
pub(crate) fn lacks(needed: Access) -> bool {
    let Some(Ok(driver)) = is_real().then(|| choose(&Settings::from_env()?)) else { return false };
    let count = driver.devices().len();
    let mut pairs = (0..count).flat_map(|from| (0..count).map(move |to| (from, to)));
    pairs.any(|(from, to)| from != to && !driver.access(from, to).is_ok_and(|found| found >= needed))
}

/// Has the driver that this process is about to load give each stream a hardware queue of its own.
pub(crate) fn use_many_queues() {
    ["CUDA_DEVICE_MAX_CONNECTIONS", "GPU_MAX_HW_QUEUES"].iter().for_each(|name| set_variable(name, "32"));
}

/// Runs `body` on each rank, finalizes, and checks that no handle is left.
#[track_caller]
pub(crate) fn on_ranks(
    way: Way,
    ranks: usize,
    body: impl FnOnce(&Team, &Gpu, &Stream) -> Result<()>,
) -> Result<()> {
    let Some(config) = config(way, ranks) else { return Ok(()) };
    on_ranks_with(config, ranks, body)
}

/// Likewise with settings of the test's own.
#[track_caller]
pub(crate) fn on_ranks_with(
    config: Config,
    ranks: usize,
    body: impl FnOnce(&Team, &Gpu, &Stream) -> Result<()>,
) -> Result<()> {
    config.processes(ranks, |team| {
        let gpu = Gpu::new(&team)?;
        let stream = gpu.device().stream()?;
        body(&team, &gpu, &stream)?;
        gpu.finalize()?;
        drop(stream);
        assert_nothing_is_left();
        team.finalize()
    })
}

/// One of the numbers that the stand-in keeps.
pub(crate) fn ask_stand_in(device: &Device, name: &CStr) -> Result<i32> {
    // SAFETY: they all have this type.
    unsafe { driver_symbol::<extern "C" fn() -> i32>(device, name) }.map(|ask| ask())
}

/// What this process has sent to a rank through the stand-in for NCCL.
pub(crate) fn nccl_bytes_sent(device: &Device, peer: usize) -> u64 {
    // SAFETY: that is its type.
    let ask = unsafe { driver_symbol::<extern "C" fn(i32) -> u64>(device, c"stand_in_nccl_bytes_sent") };
    ask.unwrap()(peer as i32)
}

#[track_caller]
pub(crate) fn assert_lost(outcome: Result<()>, lost: usize) {
    assert!(matches!(outcome, Err(Error::PeerLost { rank, .. }) if rank == lost), "{outcome:?}");
}

/// Runs this test again in a process of its own, with `case` in [`own_case`], and gives the lines that unicomm printed.
pub(crate) fn complaints_in(case: &str) -> Vec<String> {
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    again.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    let output = again.env("TEST_CASE", case).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{case}: {text}");
    text.lines().filter_map(|line| Some(line.split_once("unicomm: ")?.1.to_owned())).collect()
}

pub(crate) fn own_case() -> Option<String> {
    std::env::var("TEST_CASE").ok()
}

#[track_caller]
pub(crate) fn assert_nothing_is_left() {
    let left: Vec<_> = live_handles().iter().map(ToString::to_string).collect();
    assert!(left.is_empty(), "{left:#?}");
}

pub(crate) fn read<'a, T: Pod>(stream: &Stream, view: impl Into<Slice<'a, T>>) -> Result<Vec<T>> {
    let view = view.into();
    let mut data = vec![T::zeroed(); view.len()];
    stream.download(view, &mut data).map(|()| data)
}

/// Bytes that differ from seed to seed, and whose period is no multiple of any piece's length.
pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut state = seed as u64 * 2 + 1;
    let mut next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as u8
    };
    let period: Vec<u8> = (0..len.min(4099)).map(|_| next()).collect();
    let mut all = period.repeat(len.div_ceil(4099));
    all.truncate(len);
    all
}

#[track_caller]
pub(crate) fn assert_same(found: &[u8], expected: &[u8], what: impl Debug) {
    if found != expected {
        let at = found.iter().zip(expected).position(|(found, expected)| found != expected);
        panic!("{what:?}: {} bytes for {}, which first differ at {at:?}", found.len(), expected.len());
    }
}

#[track_caller]
pub(crate) fn assert_invalid<T: Debug>(outcome: Result<T>, words: &str) {
    match outcome {
        Err(error @ Error::InvalidArgument { .. }) if error.to_string().contains(words) => {}
        other => panic!("expected an invalid argument with {words:?}, and got {other:?}"),
    }
}
