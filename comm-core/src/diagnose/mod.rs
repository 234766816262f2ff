//! Telling the user what the job does: reports of long waits, traces and statistics.

mod statistics;
pub(crate) mod trace;
