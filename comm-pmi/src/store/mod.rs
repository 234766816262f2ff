//! The store through which ranks swap values, under the local launcher and in a TCP rendezvous.
//!
//! A rank keeps its puts until its next fence, and sends them with it. When every rank has arrived, the
//! server sends all of them to all. So a fence is one exchange, and a get is a local look-up.

mod client;
mod frame;
#[cfg(test)]
pub(crate) mod fuzz;
mod server;
#[cfg(test)]
mod tests;
mod values;

use std::fmt::Write;

pub(crate) use self::client::{Client, Identity};
pub(crate) use self::frame::Failure;
pub(crate) use self::server::Server;
pub(crate) use self::values::Values;

pub(crate) fn describe_abort(rank: usize, status: i32, reason: &str) -> String {
    let colon = if reason.is_empty() { "" } else { ": " };
    format!("rank {rank} aborted the job with status {status}{colon}{reason}")
}

/// Writes ascending ranks as `rank 3` or `ranks 1, 4-7`, and cuts a long list short.
pub(crate) fn describe_ranks(ranks: &[usize]) -> String {
    const MOST_RUNS: usize = 32;
    let mut text = String::from(if ranks.len() == 1 { "rank" } else { "ranks" });
    let mut runs = ranks.chunk_by(|left, right| left + 1 == *right);
    for (index, run) in runs.by_ref().take(MOST_RUNS).enumerate() {
        text += if index == 0 { " " } else { ", " };
        let _ = match run {
            [first, second] => write!(text, "{first}, {second}"),
            [first, .., last] => write!(text, "{first}-{last}"),
            _ => write!(text, "{}", run[0]),
        };
    }
    match runs.flatten().count() {
        0 => text,
        more => format!("{text} and {more} more"),
    }
}
