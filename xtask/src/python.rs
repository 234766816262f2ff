//! Checks every Python file of the checkout with ruff and mypy.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::{process, setup, workspace};

const ENVIRONMENT: &str = "python-checks";

pub(crate) fn install() -> Result<()> {
    setup::virtual_environment(ENVIRONMENT, &["ruff==0.17.*", "mypy==2.5.*"])
}

pub(crate) fn check() -> Result<()> {
    let tools = workspace::environment(ENVIRONMENT)?.join("bin");
    ensure!(
        tools.join("mypy").exists(),
        "ruff and mypy are missing from {}; pass --install",
        tools.display()
    );
    let mut git = Command::new("git");
    let files =
        process::stdout(git.args(["ls-files", "-z", "--cached", "--others", "--exclude-standard", "*.py"]))?;
    let checks: [(&str, &[&str]); 3] = [
        ("ruff", &["check", "--no-cache"]),
        ("ruff", &["format", "--check", "--no-cache"]),
        // torch is too large to install for this, so its calls go unchecked.
        ("mypy", &["--strict", "--ignore-missing-imports", "--cache-dir=target/mypy"]),
    ];
    checks.into_iter().try_for_each(|(tool, options)| {
        process::run(Command::new(tools.join(tool)).args(options).args(files.split_terminator('\0')))
    })
}
