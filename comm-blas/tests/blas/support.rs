//! Runs a test on each back end, in processes of its own.

use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use comm_test::gpu::{blas_stand_in, hip_stand_in, stand_in};
pub(crate) use comm_test::gpu::{capture, is_real, leave_out, skip};
use unicomm::blas::{Backend, Context, live_handles};
use unicomm::gpu::Gpu;
use unicomm::{BlasChoice, Config, Error, Result, Team};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum On {
    Rust,
    Library,
    Gpu,
}

/// Defines a module with a test on each back end for the function of the same name.
macro_rules! on_each {
    ($($name:ident),*) => {$(
        mod $name {
            crate::support::on_each!(@ $name: on_rust Rust, on_library Library, on_gpu Gpu);
        }
    )*};
    (@ $name:ident: $($test:ident $on:ident),*) => {$(
        #[test]
        fn $test() -> unicomm::Result<()> {
            super::$name(crate::support::On::$on)
        }
    )*};
}
pub(crate) use on_each;

/// The settings for a back end, or `None` if the test has been skipped.
pub(crate) fn config(on: On) -> Option<Config> {
    let config = Config::new().test_timeout(Duration::from_secs(100));
    match (on, std::env::var_os("UNICOMM_TEST_BLAS")) {
        (On::Rust, _) => Some(config.blas(BlasChoice::Rust)),
        // The threads of BLIS spin, which is slow beside other tests.
        (On::Library, Some(path)) => Some(config.libblas(path).blas_threads(1)),
        (On::Library, None) => {
            let config = config.blas(BlasChoice::OpenBlas);
            if matches!(config.threads(1, |team| Context::new(&team).map(drop)), Err(Error::Library { .. })) {
                _ = skip("OpenBLAS is not installed");
                return None;
            }
            Some(config)
        }
        (On::Gpu, _) if is_real() => Some(config),
        (On::Gpu, _) => on_stand_ins(config),
    }
}

/// Runs `body` on each rank with a new context, and checks that no handle is left.
#[track_caller]
pub(crate) fn on_ranks(on: On, ranks: usize, body: impl FnOnce(&Team, &Context) -> Result<()>) -> Result<()> {
    let Some(config) = config(on) else { return Ok(()) };
    config.processes(ranks, |team| {
        let gpu = (on == On::Gpu).then(|| Gpu::new(&team)).transpose()?;
        let context = gpu.as_ref().map_or_else(|| Context::new(&team), Context::new)?;
        assert_eq!(context.library().backend == Backend::Rust, on == On::Rust);
        body(&team, &context)?;
        context.synchronize()?;
        drop(context);
        gpu.map_or(Ok(()), Gpu::finalize)?;
        assert_nothing_is_left();
        team.finalize()
    })
}

#[track_caller]
pub(crate) fn alone(on: On, body: impl FnOnce(&Context) -> Result<()>) -> Result<()> {
    on_ranks(on, 1, |_, context| body(context))
}

#[track_caller]
pub(crate) fn assert_nothing_is_left() {
    let left: Vec<_> = live_handles().iter().map(ToString::to_string).collect();
    assert!(left.is_empty(), "{left:#?}");
}

#[track_caller]
pub(crate) fn assert_invalid<T: Debug>(outcome: Result<T>, words: &str) {
    match outcome {
        Err(error @ Error::InvalidArgument { .. }) if error.to_string().contains(words) => {}
        other => panic!("expected an invalid argument with {words:?}, and got {other:?}"),
    }
}

/// Calls a generic function for each of BLAS's four types.
macro_rules! for_each_number {
    ($function:ident($($argument:expr),*)) => {{
        $function::<f32>($($argument),*)?;
        $function::<f64>($($argument),*)?;
        $function::<unicomm::Complex<f32>>($($argument),*)?;
        $function::<unicomm::Complex<f64>>($($argument),*)
    }};
}
pub(crate) use for_each_number;

/// Without a C++ compiler, this says that the test was skipped. With HIP's headers named, they stand in for AMD's.
fn on_stand_ins(config: Config) -> Option<Config> {
    let (driver, hip) = (stand_in::library()?, std::env::var_os("XTASK_HIP_HEADERS"));
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    let blas = BUILT.get_or_init(|| blas_stand_in::over(driver, hip.is_some())).clone();
    Some(match hip {
        Some(include) => config.libhip(hip_stand_in::over(driver, include.as_ref())).libhipblas(blas),
        None => config.libcuda(driver).libcublas(blas),
    })
}
