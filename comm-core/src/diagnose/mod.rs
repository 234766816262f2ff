//! Telling the user about a long wait: who holds it up, and what they are doing instead.

mod deadlock;
mod findings;
mod inquiry;
pub(crate) mod report;
