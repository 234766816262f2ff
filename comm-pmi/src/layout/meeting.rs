//! The ranks of one node find each other at an abstract Unix socket, which no other node can reach.

use std::io::{self, ErrorKind, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::thread;
use std::time::{Duration, Instant};

use comm_core::{Error, Result};

use crate::{hash, support};

pub(super) struct Meeting {
    address: SocketAddr,
    /// The first rank to come is the host.
    listener: Option<UnixListener>,
    limit: Duration,
}

impl Meeting {
    pub(super) fn at(place: &[u8], limit: Duration) -> Result<Self> {
        let name = format!("unicomm-node-{:032x}", hash::wide(place));
        let address = SocketAddr::from_abstract_name(name).map_err(failed)?;
        let listener = match UnixListener::bind_addr(&address) {
            Ok(listener) => Some(listener),
            Err(error) if error.kind() == ErrorKind::AddrInUse => None,
            Err(error) => return Err(failed(error)),
        };
        Ok(Self { address, listener, limit })
    }

    /// Gives the ranks of this node to the lowest of them. `fence` waits for every rank of the job.
    pub(super) fn attend(
        self,
        rank: usize,
        fence: impl FnOnce() -> Result<()>,
    ) -> Result<Option<Vec<usize>>> {
        let mut stream = match &self.listener {
            None => {
                let stream = self.check_in(rank).map_err(failed)?;
                fence()?;
                stream
            }
            // Guests are let in during the fence, since the queue may be too short for all of them.
            Some(listener) => thread::scope(|scope| {
                let host = support::without_signals(|| {
                    thread::Builder::new().spawn_scoped(scope, || self.host(listener, rank))
                });
                let host = host.map_err(failed)?;
                let fenced = fence();
                // After the fence every guest is in the queue, so the host's own arrival is the last.
                let stream = self.check_in(rank).inspect_err(|_| {
                    _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
                });
                let hosted = host.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                fenced?;
                hosted.and(stream).map_err(failed)
            })?,
        };
        let mut list = Vec::new();
        stream.read_to_end(&mut list).map_err(failed)?;
        let ranks: Vec<_> =
            list.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes) as usize).collect();
        Ok((!ranks.is_empty()).then_some(ranks))
    }

    fn check_in(&self, rank: usize) -> io::Result<UnixStream> {
        let start = Instant::now();
        let stream = loop {
            match UnixStream::connect_addr(&self.address) {
                // The host has the name, and is about to listen.
                Err(error)
                    if error.kind() == ErrorKind::ConnectionRefused && start.elapsed() < self.limit =>
                {
                    thread::sleep(Duration::from_millis(1));
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                outcome => break outcome?,
            }
        };
        if !is_own_user(&stream)? {
            return Err(io::Error::other("another user holds the socket"));
        }
        stream.set_read_timeout(Some(self.limit))?;
        send(&stream, &(rank as u64).to_le_bytes())?;
        Ok(stream)
    }

    fn host(&self, listener: &UnixListener, own_rank: usize) -> io::Result<()> {
        let mut ranks = Vec::new();
        let mut lowest: Option<(u64, UnixStream)> = None;
        while ranks.last() != Some(&(own_rank as u64)) {
            let (mut guest, _) = listener.accept()?;
            if !is_own_user(&guest)? {
                continue;
            }
            let mut rank = [0; 8];
            guest.set_read_timeout(Some(self.limit))?;
            guest.read_exact(&mut rank)?;
            let rank = u64::from_le_bytes(rank);
            ranks.push(rank);
            // Every other guest is hung up on, which tells it that it is not the lowest.
            if lowest.as_ref().is_none_or(|(lowest, _)| rank < *lowest) {
                lowest = Some((rank, guest));
            }
        }
        ranks.sort_unstable();
        let list: Vec<u8> = ranks.into_iter().flat_map(u64::to_le_bytes).collect();
        lowest.map_or(Ok(()), |(_, guest)| send(&guest, &list))
    }
}

/// Unlike `write_all`, this cannot raise SIGPIPE.
fn send(stream: &UnixStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let sent =
            rustix::io::retry_on_intr(|| rustix::net::send(stream, bytes, rustix::net::SendFlags::NOSIGNAL))?;
        bytes = &bytes[sent..];
    }
    Ok(())
}

fn is_own_user(stream: &UnixStream) -> io::Result<bool> {
    Ok(rustix::net::sockopt::socket_peercred(stream)?.uid == rustix::process::geteuid())
}

fn failed(cause: io::Error) -> Error {
    Error::system("meet the other ranks of this node at a Unix socket", cause)
}
