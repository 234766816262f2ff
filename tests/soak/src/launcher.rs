//! The launcher of `unicomm run`, inside this program so that the soak needs no second build.

use comm_backend::ReadSettings;
use comm_core::internal::Settings;
use comm_pmi::internal::{Hosts, Launch};

use crate::plan::Plan;

/// Where `xtask/cluster/nodes` keeps its state.
pub(crate) const CLUSTER: &str = "/run/cluster";

/// Starts the plan's ranks with this process's arguments, and returns only if that fails.
pub(crate) fn run(plan: &Plan) -> anyhow::Result<()> {
    let mut launch = Launch::of_this_program(plan.ranks, &Settings::from_env()?);
    if let Some(hosts) = &plan.hosts {
        launch.hosts = Some(Hosts::new(&hosts.join(","), None, Some(vec![format!("{CLUSTER}/rsh").into()]))?);
    }
    Err(launch.run_and_exit().into())
}
