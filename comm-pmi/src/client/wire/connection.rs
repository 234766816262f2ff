//! The lines of the PMI-1 protocol: `name=value` fields over a stream socket.

use std::os::fd::OwnedFd;

use comm_core::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::client::patience::{Patience, Wait};

/// Servers keep their lines to about 1024 bytes.
const LONGEST_LINE: usize = 16 * 1024;

pub(super) struct Connection {
    socket: OwnedFd,
    /// What to call the other end in messages.
    server: String,
    unread: Vec<u8>,
}

/// One line from the server. Its fields come in any order, with any others among them.
pub(super) struct Reply {
    line: String,
}

impl Connection {
    pub(super) fn new(socket: OwnedFd, server: String) -> Self {
        Self { socket, server, unread: Vec::new() }
    }

    /// Sends `cmd=<request>`, and reads a reply whose command is `expected`.
    pub(super) fn ask(&mut self, request: &str, expected: &str, patience: &Patience) -> Result<Reply> {
        let mut wait = patience.begin();
        // Slurm takes whatever one read gives it as one request, so the line goes out in one piece.
        let line = format!("cmd={request}\n");
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            match send(&self.socket, rest, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
                Ok(sent) => rest = &rest[sent..],
                Err(Errno::AGAIN | Errno::INTR) => self.wait_for(PollFlags::OUT, &mut wait)?,
                Err(error) => return Err(self.gone(&error.to_string())),
            }
        }
        self.receive(expected, patience)
    }

    pub(super) fn receive(&mut self, expected: &str, patience: &Patience) -> Result<Reply> {
        let reply = Reply { line: self.read_line(&mut patience.begin())? };
        if reply.field("cmd") != Some(expected) {
            return Err(self.malformed(&reply, &format!("cmd={expected}")));
        }
        Ok(reply)
    }

    /// Like [`ask`](Self::ask), for a request that the server has to grant.
    pub(super) fn demand(&mut self, request: &str, expected: &str, patience: &Patience) -> Result<Reply> {
        let reply = self.ask(request, expected, patience)?;
        if !reply.is_success() {
            let (server, command) = (&self.server, request.split(' ').next().unwrap_or(request));
            return Err(Error::startup(format!("{server} refused cmd={command}: {}", reply.excerpt())));
        }
        Ok(reply)
    }

    pub(super) fn number(&self, reply: &Reply, name: &str) -> Result<usize> {
        let number = reply.field(name).and_then(|text| text.parse().ok());
        number.ok_or_else(|| self.malformed(reply, &format!("a number in {name}")))
    }

    pub(super) fn malformed(&self, reply: &Reply, expected: &str) -> Error {
        let (server, found) = (&self.server, reply.excerpt());
        Error::startup(format!(
            "{server} sent a malformed reply: expected {expected}, found {found}; check that the launcher \
             speaks PMI-1"
        ))
    }

    fn read_line(&mut self, wait: &mut Wait<'_>) -> Result<String> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let line = String::from_utf8_lossy(&self.unread[..end]).into_owned();
                self.unread.drain(..=end);
                return Ok(line);
            }
            if self.unread.len() > LONGEST_LINE {
                return Err(Error::startup(format!(
                    "{} sent an oversized reply, of more than {LONGEST_LINE} bytes; check that the launcher \
                     speaks PMI-1",
                    self.server
                )));
            }
            self.wait_for(PollFlags::IN, wait)?;
            let mut buffer = [0; 2048];
            match recv(&self.socket, &mut buffer, RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(self.gone("it closed the connection")),
                Ok((length, _)) => self.unread.extend_from_slice(&buffer[..length]),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(error) => return Err(self.gone(&error.to_string())),
            }
        }
    }

    /// May return early.
    fn wait_for(&self, event: PollFlags, wait: &mut Wait<'_>) -> Result<()> {
        let slice = Timespec::try_from(wait.next()?).ok();
        match poll(&mut [PollFd::new(&self.socket, event)], slice.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(Error::system(format!("wait for {}", self.server), error)),
        }
    }

    fn gone(&self, how: &str) -> Error {
        Error::startup(format!(
            "{} has gone ({how}): the job is ending, or an earlier program has used up this rank's \
             connection; launch each program separately",
            self.server
        ))
    }
}

impl Reply {
    pub(super) fn field(&self, name: &str) -> Option<&str> {
        self.line.split_ascii_whitespace().find_map(|field| field.strip_prefix(name)?.strip_prefix('='))
    }

    /// Some replies have no `rc`.
    pub(super) fn is_success(&self) -> bool {
        self.field("rc").is_none_or(|code| code == "0")
    }

    fn excerpt(&self) -> String {
        format!("{:?}", &self.line[..self.line.floor_char_boundary(120)])
    }
}
