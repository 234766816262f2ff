//! Starts the comparison with peers, which is the package in `benches/compare`.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::workspace;

#[derive(Debug, clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Arguments {
    /// Passed on, `--help` too.
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    options: Vec<OsString>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    // It stays in the user's directory, against which a relative --prefix is meant.
    let mut command = Command::new(env!("CARGO"));
    command.args(["run", "--release", "--package", "compare", "--manifest-path"]);
    command.arg(workspace::root().join("Cargo.toml")).arg("--").args(&arguments.options);
    for name in ["ompi5", "mpich5"] {
        let prefix = workspace::environment(name)?;
        if prefix.join("bin").is_dir() {
            command.arg("--prefix").arg(prefix);
        }
    }
    let status = command.status().context("could not start cargo")?;
    ensure!(status.success(), "the comparison ended with {status}");
    Ok(())
}
