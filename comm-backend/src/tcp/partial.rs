//! Sends and receives the messages of the handshake on sockets that never block.

use std::io;
use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

/// Sends a message, which always fits in the buffer of a new socket.
pub fn say(socket: impl AsFd, message: &[u8]) -> io::Result<()> {
    let sent = rustix::io::retry_on_intr(|| net::send(&socket, message, SendFlags::NOSIGNAL))?;
    if sent == message.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

/// A message, as far as it has come.
#[derive(Debug)]
pub struct Partial<const N: usize> {
    bytes: [u8; N],
    filled: usize,
}

impl<const N: usize> Default for Partial<N> {
    fn default() -> Self {
        Self { bytes: [0; N], filled: 0 }
    }
}

impl<const N: usize> Partial<N> {
    /// Reads no further than the message's end, and gives the message once it is whole.
    pub fn read(&mut self, socket: impl AsFd) -> io::Result<Option<[u8; N]>> {
        match net::recv(socket, &mut self.bytes[self.filled..], RecvFlags::empty()) {
            Ok((0, _)) => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it hung up")),
            Ok((count, _)) => self.filled += count,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        Ok((self.filled == N).then_some(self.bytes))
    }
}
