//! What every layer uses: errors, settings, atomics, copy loops, reduction kernels and helpers for the kernel.

pub(crate) mod atom;
pub(crate) mod background;
pub(crate) mod bursts;
pub(crate) mod by_rank;
pub(crate) mod copy;
pub(crate) mod error;
pub(crate) mod error_fields;
pub(crate) mod exit;
pub(crate) mod exit_state;
pub(crate) mod interpreter;
pub(crate) mod label;
pub(crate) mod reduce;
pub(crate) mod report;
pub(crate) mod seqlock;
pub(crate) mod settings;
pub(crate) mod site;
pub(crate) mod statistics;
pub(crate) mod status;
pub(crate) mod sync;
pub(crate) mod system;
pub(crate) mod tiny;
pub(crate) mod trace_file;
pub(crate) mod update;
