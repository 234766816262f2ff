//! The checks that every change must pass.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::{self, cargo, stdout};
use crate::release::outside::Outside;
use crate::release::{api, features, platforms};
use crate::setup::{self, Source};
use crate::steps::{self, Step};
use crate::{cluster_test, gpu_check, python, soak, verify, workspace};

/// What the tests over ssh need, and the feature `link-pmix` to read the header.
const PACKAGES_FOR_FULL: &[&str] =
    &["openssh-client", "openssh-server", "libamdhip64-dev", "libclang-dev", "pkg-config"];

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Run only the checks with these names, such as `clippy`.
    checks: Vec<String>,
    /// Add every cluster test, the other sets of features, the big tests, loom, tiny rings, the
    /// sanitizers, aarch64 and musl, torch, and use from packages and from a git URL.
    #[arg(long)]
    full: bool,
    /// Install what the checks need first. Without --full, conda-forge is left out if it has no installer.
    #[arg(long)]
    install: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let full = arguments.full;
    let with_conda = full || setup::conda_installer().is_some();
    if arguments.install {
        setup::debian(&[setup::DEBIAN_PACKAGES, if full { PACKAGES_FOR_FULL } else { &[] }].concat())?;
        python::install(full)?;
        if with_conda {
            setup::conda()?;
        }
    }
    let require = if with_conda { vec![Source::Debian, Source::Conda] } else { vec![Source::Debian] };
    let cluster = cluster_test::Arguments { full, require, ..Default::default() };
    let gpu = gpu_check::Arguments { full, install: arguments.install, ..Default::default() };
    let outside = Outside::new()?;

    let always: [Step<'_>; 9] = [
        ("format", &|| process::run(&mut cargo(["fmt", "--all", "--check"]))),
        ("tests", &|| {
            let no_skip = full.then_some(("UNICOMM_TEST_NO_SKIP", "1"));
            process::run(cargo(["test", "--locked", "--workspace", "--no-fail-fast"]).envs(no_skip))
        }),
        ("clippy", &|| process::run(&mut clippy(&["--workspace"]))),
        ("documentation", &|| {
            process::run(
                cargo(["doc", "--locked", "--workspace", "--no-deps"]).env("RUSTDOCFLAGS", "-D warnings"),
            )
        }),
        ("python", &python::check),
        ("pytest", &|| python::test(full)),
        ("api", &|| api::run(&api::Arguments { check: true })),
        ("cluster-test", &|| cluster_test::run(&cluster)),
        ("gpu-check", &|| gpu_check::run(&gpu)),
    ];
    let extra: [Step<'_>; 16] = [
        ("no-default-features", &|| {
            process::run(&mut clippy(&["--package=unicomm", "--package=comm-pmi", "--no-default-features"]))
        }),
        ("bytes", &|| {
            let selection = ["--package=unicomm", "--package=comm-bytes", "--features=unicomm/bytes"];
            process::run(&mut clippy(&selection))?;
            process::run(&mut cargo(["test", "--locked", "--package=comm-bytes", "--features=bytes"]))
        }),
        ("link-pmix", &link_pmix),
        ("rsmpi", &rsmpi),
        ("big-tests", &|| {
            let only_ignored = ["--", "--ignored", "--test-threads=1"];
            process::run(
                cargo(["test", "--locked", "--workspace", "--release", "--tests"]).args(only_ignored),
            )
        }),
        ("soak", &|| {
            [["--minutes=0.5", "--kills=200"], ["--shrink", "--kills=100"]].into_iter().try_for_each(
                |options| {
                    soak::run(&soak::Arguments { debug: true, options: options.map(String::from).into() })
                },
            )
        }),
        ("loom", &verify::loom),
        ("tiny", &|| verify::tiny(&Default::default())),
        ("sanitize", &|| verify::sanitize::run(&Default::default())),
        ("features", &features::run),
        ("aarch64", &|| platforms::check("aarch64-unknown-linux-gnu")),
        ("musl", &|| platforms::check("x86_64-unknown-linux-musl")),
        ("packages", &|| outside.use_packages()),
        ("use-from-git", &|| outside.use_git()),
        ("pip-from-git", &|| outside.use_pip()),
        ("torch", &python::test_torch),
    ];

    steps::run(&always, &extra, full, &arguments.checks)
}

pub(crate) fn clippy(selection: &[&str]) -> Command {
    let mut command = cargo(["clippy", "--locked", "--all-targets"]);
    command.args(selection).args(["--", "-D", "warnings"]);
    command
}

/// Checks the bindings against the header, then runs a linked build under a real launcher.
fn link_pmix() -> Result<()> {
    let variables = features::pmix_directories()?;
    let selection = ["--package=comm-pmi", "--features=link-pmix"];
    process::run(clippy(&selection).envs(variables.clone()))?;
    process::run(cargo(["test", "--locked"]).args(selection).envs(variables.clone()))?;

    let runner =
        "target.'cfg(unix)'.runner = 'timeout 120 mpirun.openmpi --allow-run-as-root --oversubscribe -n 2'";
    let mut launched = cargo(["test", "--locked", "--config", runner, "--test=launchers"]);
    launched.args(selection).args(["--", "--exact", "conformance::launched", "--nocapture"]);
    let output = stdout(launched.envs(variables).current_dir(workspace::root()))?;
    ensure!(output.contains("passed: rank 1 of 2"), "the linked build did not run as two ranks:\n{output}");
    Ok(())
}

/// Runs the example that links Open MPI through the `mpi` crate.
fn rsmpi() -> Result<()> {
    let selection = ["--package=unicomm", "--features=rsmpi"];
    process::run(clippy(&["--package=programs", "--features=rsmpi"]).env("MPICC", "mpicc.openmpi"))?;
    process::run(clippy(&selection).env("MPICC", "mpicc.openmpi"))?;
    let runner =
        "target.'cfg(unix)'.runner = 'timeout 120 mpirun.openmpi --allow-run-as-root --oversubscribe -n 3'";
    let mut launched = cargo(["run", "--locked", "--config", runner, "--example=beside_mpi"]);
    let output =
        stdout(launched.args(selection).env("MPICC", "mpicc.openmpi").current_dir(workspace::root()))?;
    ensure!(output.contains("3 ranks add up to 6"), "the example did not run as three ranks:\n{output}");
    Ok(())
}
