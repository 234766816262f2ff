//! The GPU API in several processes: on a stand-in driver, or on real GPUs with `UNICOMM_TEST_GPU=real`.

mod bad_input;
mod capture;
mod collectives;
mod costs;
mod cudarc;
mod deadlocks;
mod drivers;
mod failures;
mod header;
mod hip;
mod layouts;
mod memory;
mod messages;
mod mismatches;
mod nccl;
mod nodes;
mod one_sided;
mod raw_graphs;
mod registration;
mod reports;
mod support;
mod timeouts;
