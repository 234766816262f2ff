//! Telling the user what the job does: reports of long waits, traces and statistics.

pub(crate) mod statistics;
pub(crate) mod trace;
