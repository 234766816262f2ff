//! The one connection to a peer, which carries frames both ways.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::time::Duration;

use comm_backend::tcp::Source;
use comm_core::internal::{Copier, Loss, Sink};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, Shutdown};

use super::frame::{HEADER, Header};
use super::receiving::{End, Inbox, Stage};
use super::sending::{self, Outbox};
use super::socket::Socket;
use crate::keepalive;

pub(super) struct Connection {
    pub(super) socket: Socket,
    pub(super) inbox: Inbox,
    pub(super) outbox: Outbox,
    peer: usize,
    address: Option<SocketAddr>,
    /// Why a write failed. The peer is lost only once all that it sent has been read.
    write_error: Option<Errno>,
}

impl Connection {
    pub(super) fn new(socket: Socket, peer: usize, outbox: Outbox) -> Self {
        let address = socket.far_end();
        let connection = Self { socket, inbox: Inbox::new(), outbox, peer, address, write_error: None };
        connection.watch();
        connection
    }

    /// Asks to hear of room to write for as long as frames are waiting.
    fn watch(&self) {
        let room = if self.outbox.is_empty() { EventFlags::empty() } else { EventFlags::OUT };
        self.socket.watched.report(Source::Peer(self.peer), EventFlags::IN | room);
    }

    /// # Safety
    /// As for [`Link::send`](comm_core::internal::Link::send).
    #[inline]
    pub(super) unsafe fn send(
        &mut self,
        header: Header,
        body: NonNull<[u8]>,
        token: u64,
        copier: &Copier,
    ) -> bool {
        let (is_first, mut sent) = (self.outbox.is_empty(), 0);
        if is_first {
            // SAFETY: the caller's promise.
            match unsafe { sending::write_frame(&self.socket, &header, body, copier) } {
                Ok(count) if count == HEADER + body.len() => return true,
                Ok(count) => sent = count,
                Err(errno) => self.stop_writing(errno),
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.outbox.push(header, body, sent, token) };
        if is_first {
            self.watch();
        }
        false
    }

    #[cold]
    fn stop_writing(&mut self, errno: Errno) {
        self.write_error.get_or_insert(errno);
        // Whatever the error was, reads now give what has arrived and then the end.
        let _ = net::shutdown(&self.socket.watched, Shutdown::Both);
    }

    /// Writes and reads what can be, and says whether that was anything.
    #[inline]
    pub(super) fn serve(
        &mut self,
        ready: EventFlags,
        stage: &mut Stage,
        sink: &mut dyn Sink,
    ) -> Result<bool, Loss> {
        let mut moved = false;
        if ready.contains(EventFlags::OUT) && !self.outbox.is_empty() {
            match self.outbox.flush(&self.socket, sink) {
                Ok(wrote) => moved = wrote,
                Err(errno) => self.stop_writing(errno),
            }
            if self.outbox.is_empty() {
                self.watch();
            }
        }
        if ready != EventFlags::OUT {
            moved |= self.inbox.read(&self.socket, self.peer, stage, sink).map_err(|end| self.loss(end))?;
        }
        Ok(moved)
    }

    #[cold]
    fn loss(&self, end: End) -> Loss {
        match (end, self.write_error) {
            (End::BadFrame(what), _) => self.broken(&format!("was cut: {what}")),
            (End::Closed, None) => Loss::Closed,
            (End::Failed(errno), _) | (End::Closed, Some(errno)) => match errno {
                // This is the error of a reset that follows the peer's close.
                Errno::PIPE => Loss::Closed,
                // A process that ends with something unread resets its connections, and so does a firewall.
                Errno::CONNRESET => Loss::Reset,
                _ => self.broken(&format!("failed: {}", io::Error::from(errno))),
            },
        }
    }

    /// See [`Socket::is_silent`].
    pub(super) fn look(&mut self, timeout: Duration) -> Result<(), Loss> {
        if self.socket.is_silent() {
            return Err(self.broken(&format!("went silent for {timeout:?} (UNICOMM_LINK_TIMEOUT)")));
        }
        Ok(())
    }

    /// For a peer that is given up. An orderly end might reach it once the network is back, and pass for this rank's death.
    pub(super) fn reset_on_drop(&self) {
        let _ = net::sockopt::set_socket_linger(&self.socket, Some(Duration::ZERO));
    }

    fn broken(&self, how: &str) -> Loss {
        let at = self.address.map_or(String::new(), |address| format!(" at {address}"));
        Loss::Broken(format!("the TCP connection to it{at} {how}"))
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Closing with something unread would reset the connection, and lose what has yet to go out.
        keepalive::discard_unread(&self.socket);
    }
}
