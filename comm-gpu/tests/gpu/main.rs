//! The GPU API in several processes: on a stand-in driver, or on real GPUs with `UNICOMM_TEST_GPU=real`.

mod bad_input;
mod capture;
mod collectives;
mod cudarc;
mod deadlocks;
mod drivers;
mod failures;
mod header;
mod hip;
mod layouts;
mod memory;
mod nccl;
mod one_sided;
mod raw_graphs;
mod reports;
mod support;
mod timeouts;
