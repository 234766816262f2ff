//! `unicomm._core`, the compiled part of the Python package. It converts arguments, and has no algorithm.

mod arguments;
mod array;
mod call;
mod element;
mod error;
mod function;
mod gpu;
mod interpreter;
mod loan;
mod mailbox;
mod methods;
mod numba;
mod one_sided;
mod patterns;
mod request;
mod shared;
mod start;
mod team;

use pyo3::prelude::*;

/// Arrays are read and pinned under the GIL.
#[pymodule(gil_used = true, name = "_core")]
mod module {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        gpu::Gpu,
        interpreter::hide_folder,
        mailbox::Mailbox,
        methods::Status,
        numba::{numba_entry, raise_numba_failure},
        one_sided::{Atomics, Lock, Remote, RemoteAtomic, Symmetric},
        patterns::{Block, Grid, Halo},
        request::{Notifier, Request, wait_any, wait_some},
        shared::broadcast_shared,
        start::{exit_at_once, grow, init, init_with_exchange, init_with_id, init_with_mpi, unique_id},
        team::{Team, Topology, fail_teams},
    };

    #[pymodule_init]
    fn prepare(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::interpreter::install();
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
