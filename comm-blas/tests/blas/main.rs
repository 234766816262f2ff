//! comm-blas through its public API: on the built-in BLAS, on OpenBLAS and on a GPU.
//!
//! The GPU is a stand-in unless `UNICOMM_TEST_GPU=real`. `UNICOMM_TEST_BLAS` names a library to take OpenBLAS's place.

mod bad_input;
mod choice;
mod data;
mod device;
mod edges;
mod lifetimes;
mod products;
mod support;
mod team;
mod transfers;
mod vectors;
