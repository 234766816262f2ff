//! Checks every Python file of the checkout with ruff and mypy, and tests the Python package.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::{process, setup, workspace};

const CHECKS: &str = "python-checks";
const TORCH: &str = "torch";
const PYTEST_FOR_TORCH: &str = "pytest-for-torch";
const TORCH_TESTS: &str = "comm-py/tests/test_torch.py";

/// Has pip build with cargo's profile `dev`.
pub(crate) const UNOPTIMIZED: &str = "--config-settings=build-args=--profile=dev";

pub(crate) fn install(with_torch: bool) -> Result<()> {
    let packages =
        ["ruff==0.17.*", "mypy==2.5.*", "maturin==1.*", "pytest==9.*", "numba", "ml_dtypes", "mpi4py"];
    setup::virtual_environment(CHECKS, &packages)?;
    if with_torch {
        // PyPI's torch comes with several GB of GPU libraries.
        setup::conda_environment(TORCH, "bin/torchrun", &["pytorch-cpu", "numpy"])?;
        setup::wheels(PYTEST_FOR_TORCH, &["pytest==9.*", "iniconfig", "packaging", "pluggy", "pygments"])?;
    }
    Ok(())
}

fn tool(environment: &str, name: &str) -> Result<PathBuf> {
    let path = workspace::environment(environment)?.join("bin").join(name);
    ensure!(path.exists(), "{} is missing; pass --install", path.display());
    Ok(path)
}

pub(crate) fn check() -> Result<()> {
    let mut git = Command::new("git");
    let files = process::stdout(git.args([
        "ls-files",
        "-z",
        "--cached",
        "--others",
        "--exclude-standard",
        "*.py",
        "*.pyi",
    ]))?;
    let checks: [(&str, &[&str]); 3] =
        [("ruff", &["check", "--no-cache"]), ("ruff", &["format", "--check", "--no-cache"]), ("mypy", &[])];
    checks.into_iter().try_for_each(|(name, options)| {
        process::run(Command::new(tool(CHECKS, name)?).args(options).args(files.split_terminator('\0')))
    })
}

/// All but the tests of torch. With `no_skip`, one that lacks namespaces or Open MPI fails.
pub(crate) fn test(no_skip: bool) -> Result<()> {
    let mut pytest = pytest(&tool(CHECKS, "python")?, &[])?;
    process::run(
        pytest.args(["--ignore", TORCH_TESTS]).envs(no_skip.then_some(("UNICOMM_TEST_NO_SKIP", "1"))),
    )
}

/// The wheel is the same, though the interpreter is another.
pub(crate) fn test_torch() -> Result<()> {
    let mut pytest = pytest(&tool(TORCH, "python")?, &[workspace::environment(PYTEST_FOR_TORCH)?])?;
    process::run(pytest.arg(TORCH_TESTS).env("UNICOMM_TEST_NO_SKIP", "1"))
}

/// Builds the wheel and unpacks it in `target`, where `python` finds it.
fn pytest(python: &Path, packages: &[PathBuf]) -> Result<Command> {
    let folder = workspace::root().join("target/python");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let mut pip = Command::new(tool(CHECKS, "pip")?);
    pip.args(["install", "--quiet", "--no-deps", "--no-build-isolation", UNOPTIMIZED, ".", "--target"])
        .arg(&folder);
    process::run(pip.env("PATH", first_on_path(tool(CHECKS, "")?)?))?;

    let mut command = Command::new(python);
    command.args(["-m", "pytest", "--quiet"]).env("PATH", first_on_path(folder.join("bin"))?);
    command.env("PYTHONPATH", env::join_paths([&folder].into_iter().chain(packages))?);
    Ok(command)
}

fn first_on_path(folder: PathBuf) -> Result<OsString> {
    Ok(env::join_paths(
        [folder].into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap_or_default())),
    )?)
}
