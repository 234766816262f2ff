//! Which failures a job that keeps going may survive, and the one line that the launcher prints for each.

use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;

use super::outcome::Ending;
use crate::store::Server;

pub(super) struct Losses {
    /// In the order in which they were seen.
    endings: Vec<Ending>,
    /// Joins the ranks' stderr, so that no line of theirs is cut. It never blocks.
    pipe: OwnedFd,
    /// The lines for which the pipe has had no room.
    unsent: Vec<u8>,
}

impl Losses {
    pub(super) fn new(pipe: OwnedFd) -> Self {
        Self { endings: Vec::new(), pipe, unsent: Vec::new() }
    }

    /// Takes the losses out of `failures`, and reports them.
    pub(super) fn take_from(&mut self, failures: &mut Vec<Ending>, server: &Server) {
        for loss in failures.extract_if(.., |failure| is_loss(failure, server)) {
            self.unsent.extend(format!("unicomm: {loss}; any other ranks keep going\n").as_bytes());
            self.endings.push(loss);
        }
        if !self.unsent.is_empty() {
            self.unsent.drain(..rustix::io::write(&self.pipe, &self.unsent).unwrap_or(0));
        }
    }

    /// Closes the pipe. Gives the losses, and what is still to be printed.
    pub(super) fn finish(self) -> (Vec<Ending>, Vec<u8>) {
        (self.endings, self.unsent)
    }
}

/// A failing status may be a survivor's way to say that the job has failed. So such a rank counts as lost only if
/// another has gone on without it.
fn is_loss(failure: &Ending, server: &Server) -> bool {
    match failure {
        // SIGPIPE says that the reader of the job's output has gone.
        Ending::Failed(rank, status) => {
            status.signal().is_some_and(|signal| signal != libc::SIGPIPE) || server.is_given_up(*rank)
        }
        // Without ranks, what was lost is the output of those that had finished.
        Ending::HostLost(_, ranks, _) => !ranks.is_empty(),
        _ => false,
    }
}
