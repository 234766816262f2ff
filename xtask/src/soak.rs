//! Starts the soak, which is the package in `tests/soak`, inside a private cluster.

use anyhow::Result;

use crate::{process, workspace};

#[derive(Debug, clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Arguments {
    /// Build without optimization, and with overflow checks and debug assertions.
    #[arg(long)]
    pub(crate) debug: bool,
    /// Passed on, `--help` too.
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    pub(crate) options: Vec<String>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let nodes = serde_json::to_string(&workspace::root().join("xtask/cluster/nodes"))?;
    let runner = format!("target.'cfg(unix)'.runner = [{nodes}]");
    let mut command = process::cargo(["run", "--package=soak", "--config", &runner]);
    command.args((!arguments.debug).then_some("--release")).arg("--").args(&arguments.options);
    // The seed is an option, and that of the cluster tests would change what it means.
    process::run(command.env_remove("CLUSTER_TEST_SEED").env("CLUSTER_NODES", "4"))
}
