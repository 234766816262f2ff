//! Tests of the public API, written once and run over threads, over processes and under any launcher.
//!
//! | Variable | Effect |
//! |---|---|
//! | `CLUSTER_TEST_FULL=1` | every rank count with every tuning, instead of a covering subset |
//! | `CLUSTER_TEST_SEED=n` | other random data and lengths |
//! | `CLUSTER_TEST_RANKS=n` | the size of the job that `launched::every_case` must find itself in |

#[macro_use]
mod support;

mod across_nodes;
mod allocation;
mod atomics;
mod background;
mod bad_input;
mod borrows;
mod collectives;
mod contexts;
mod costs;
mod deadlocks;
mod first_causes;
mod flow_control;
mod launched;
mod logging;
mod lost_ranks;
mod messages;
mod mismatch;
mod one_sided;
mod owned;
mod phases;
mod recovery;
mod reductions;
mod refused_copies;
mod reports;
mod scale;
mod scopes;
mod shared_cores;
mod slow_ranks;
mod statistics;
mod teams;
mod traces;
mod verdicts;
