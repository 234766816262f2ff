//! How a job of the local launcher ended, and which of several failures was the cause.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;
use std::{fmt, io};

use super::signals::name_of;
use crate::store::{describe_abort, describe_ranks};
use crate::support::exit_status;

/// What ended a job.
#[derive(Debug)]
pub enum Ending {
    /// Every rank exited with status 0, but for those that a job which keeps going has lost.
    Success,
    /// This rank was the first to fail.
    Failed(usize, ExitStatus),
    /// This rank called `abort`, with this status and reason.
    Aborted(usize, i32, String),
    /// The launcher got this signal, and the ranks died of it or had to be killed.
    Interrupted(i32),
    /// This host could no longer be reached, with these ranks running, for this reason.
    HostLost(String, Vec<usize>, String),
    /// The job ran for longer than this limit.
    TimedOut(Duration),
    /// The ranks succeeded, but some of their output could not be written.
    OutputLost(io::Error),
}

/// The result of a job.
#[derive(Debug)]
pub struct Outcome {
    /// What ended it.
    pub ending: Ending,
    /// The ranks that were still running when their time was up, and that the launcher killed.
    pub killed: Vec<usize>,
    /// Whether the ending is the loss of a rank, which was reported as it happened.
    pub(super) is_reported: bool,
    /// Whether the ranks left stderr in the middle of a line.
    pub(super) is_mid_line: bool,
    /// Whether the launcher gave up waiting for the reader of its output.
    pub(super) is_stalled: bool,
}

impl Ending {
    fn rank(&self) -> Option<usize> {
        match self {
            Self::Failed(rank, _) | Self::Aborted(rank, ..) => Some(*rank),
            _ => None,
        }
    }

    fn is_about(&self, rank: usize) -> bool {
        self.rank() == Some(rank) || matches!(self, Self::HostLost(_, ranks, _) if ranks.contains(&rank))
    }

    /// The cause among `failures`, which are in the order in which they were seen. That order can mislead:
    /// a rank that reports the loss of a peer may exit while the peer still unwinds or dumps core.
    pub(super) fn first_cause(mut failures: Vec<Self>, blamed_by: impl Fn(usize) -> Option<usize>) -> Self {
        if failures.is_empty() {
            return Self::Success;
        }
        let mut cause = failures.remove(0);
        while let Some(blamed) = cause.rank().and_then(&blamed_by)
            && let Some(index) = failures.iter().position(|failure| failure.is_about(blamed))
        {
            cause = failures.remove(index);
        }
        cause
    }
}

impl Outcome {
    /// Of a job whose ranks never started.
    pub(super) fn of(ending: Ending) -> Self {
        Self { ending, killed: Vec::new(), is_reported: false, is_mid_line: false, is_stalled: false }
    }

    /// The launcher's exit status.
    pub fn status(&self) -> u8 {
        match &self.ending {
            Ending::Success => 0,
            Ending::Failed(_, status) => status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8,
            Ending::Aborted(_, status, _) => exit_status(*status),
            Ending::Interrupted(signal) => 128 + *signal as u8,
            Ending::HostLost(..) | Ending::TimedOut(_) | Ending::OutputLost(_) => 1,
        }
    }

    /// Whether there is something to say. As in a shell, Ctrl-C and a closed pipe speak for themselves.
    pub(super) fn needs_report(&self) -> bool {
        let is_plain = match &self.ending {
            Ending::Success | Ending::Interrupted(_) | Ending::Aborted(_, 0, _) => true,
            Ending::Failed(_, status) => status.signal() == Some(libc::SIGPIPE),
            _ => false,
        };
        !(is_plain || self.is_reported) || !self.killed.is_empty()
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Success => write!(f, "every rank succeeded"),
            Self::Failed(rank, status) => match status.signal() {
                Some(signal) => write!(f, "rank {rank} was killed by {}", name_of(signal)),
                None => write!(f, "rank {rank} exited with status {}", status.code().unwrap_or(0)),
            },
            Self::Aborted(rank, status, reason) => f.write_str(&describe_abort(*rank, *status, reason)),
            Self::Interrupted(signal) => write!(f, "the job got {}", name_of(*signal)),
            Self::HostLost(host, ranks, reason) if ranks.is_empty() => {
                write!(f, "lost {host} before all the output of its ranks had come: {reason}")
            }
            Self::HostLost(host, ranks, reason) => {
                write!(f, "lost {host}, which ran {}: {reason}", describe_ranks(ranks))
            }
            Self::TimedOut(limit) => write!(f, "the job did not finish in {limit:?}"),
            Self::OutputLost(cause) => write!(f, "could not write the output of the ranks: {cause}"),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ending.fmt(f)?;
        if !self.killed.is_empty() {
            write!(f, "; the launcher ended {}, still running", describe_ranks(&self.killed))?;
        }
        Ok(())
    }
}
