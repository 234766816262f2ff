//! Handing a descriptor to the other ranks of this node, over a Unix socket with no file.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use rustix::event::{EventfdFlags, PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::base::background::without_signals;

/// How long a socket may be bound and not yet listening before a guest gives up.
const NOT_LISTENING: Duration = Duration::from_secs(10);

/// How many connections may be open without having shown the secret. Beyond it the oldest is dropped.
const MOST_UNPROVEN: usize = 256;

/// Where to ask, and the secret to show. Anyone can list the names of sockets, so the two are unrelated.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
#[allow(missing_debug_implementations, reason = "it is secret")]
pub struct Invitation {
    name: [u8; 16],
    secret: [u8; 16],
}

/// The listening end of a handover.
#[allow(missing_debug_implementations, reason = "it has a secret")]
pub struct Host {
    listener: OwnedFd,
    secret: [u8; 16],
}

/// A rank's role in the handover.
#[allow(missing_debug_implementations, reason = "a host has a secret")]
pub enum Role {
    /// It has the socket.
    Host(Host),
    /// It has been given the descriptor.
    Guest(OwnedFd),
}

fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags | SocketFlags::CLOEXEC, None)?)
}

/// It asks the C library, because rustix refuses the process id of 0 that a peer in another PID namespace has.
fn is_same_user(connection: &OwnedFd) -> bool {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (mut len, into) = (size_of::<libc::ucred>() as libc::socklen_t, (&raw mut peer).cast());
    // SAFETY: the option fills a `ucred`, whose length is given.
    let status = unsafe {
        libc::getsockopt(connection.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, into, &raw mut len)
    };
    status == 0 && peer.uid == rustix::process::geteuid().as_raw()
}

impl Invitation {
    /// One that nobody else has.
    pub fn random() -> io::Result<Self> {
        crate::base::system::random::<32>().map(bytemuck::must_cast)
    }

    /// For tests: ranks of one machine that give different numbers do not find each other.
    pub fn on(self, made_up_node: u64) -> Self {
        Self { name: (u128::from_le_bytes(self.name) ^ u128::from(made_up_node)).to_le_bytes(), ..self }
    }

    fn address(&self) -> io::Result<SocketAddrUnix> {
        let name = format!("unicomm-{:032x}", u128::from_le_bytes(self.name));
        Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
    }

    /// Becomes the host, unless another process on this node already is.
    pub(crate) fn host(&self) -> io::Result<Option<Host>> {
        let listener = socket(SocketFlags::NONBLOCK)?;
        match net::bind(&listener, &self.address()?) {
            Err(Errno::ADDRINUSE) => return Ok(None),
            bound => bound?,
        }
        net::listen(&listener, super::MOST_RANKS as i32)?;
        Ok(Some(Host { listener, secret: self.secret }))
    }

    /// Becomes the host or gets the descriptor from it. If the host fails first, another takes its place.
    pub fn host_or_fetch(&self) -> io::Result<Role> {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        let no_host = [ConnectionRefused, ConnectionReset, BrokenPipe, UnexpectedEof];
        let began = Instant::now();
        loop {
            if let Some(host) = self.host()? {
                return Ok(Role::Host(host));
            }
            match self.fetch() {
                Err(error) if no_host.contains(&error.kind()) && began.elapsed() < NOT_LISTENING => {
                    std::thread::sleep(began.elapsed() / 4);
                }
                outcome => return outcome.map(Role::Guest),
            }
        }
    }

    /// Gets the descriptor from this node's host. If the host ends, so does the wait.
    pub(crate) fn fetch(&self) -> io::Result<OwnedFd> {
        let (connection, address) = (socket(SocketFlags::empty())?, self.address()?);
        retry_on_intr(|| net::connect(&connection, &address))?;
        if !is_same_user(&connection) {
            let detail = "the socket belongs to another user";
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, detail));
        }
        retry_on_intr(|| net::send(&connection, &self.secret, SendFlags::NOSIGNAL))?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            net::recvmsg(&connection, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        descriptor.ok_or_else(|| match received.bytes {
            0 => io::Error::new(io::ErrorKind::UnexpectedEof, "the rank that holds it has ended"),
            _ => Errno::MFILE.into(),
        })
    }
}

impl Host {
    /// Gives `descriptor` to every guest with the secret, from a thread that lasts while `work` runs.
    /// If serving fails the socket closes, so that no guest is left waiting.
    pub fn serve_during<R>(self, descriptor: BorrowedFd, work: impl FnOnce() -> R) -> io::Result<R> {
        let stop = rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?;
        let stopped = stop.as_fd();
        std::thread::scope(|scope| {
            let serve = move || self.serve(descriptor, stopped);
            let server = without_signals(|| std::thread::Builder::new().spawn_scoped(scope, serve))?;
            let outcome = {
                // Stops the thread, also when `work` panics.
                let _stop = scopeguard::guard((), |()| _ = rustix::io::write(stopped, &1u64.to_ne_bytes()));
                work()
            };
            server.join().map_err(|_| io::Error::other("the serving thread panicked"))?.map(|()| outcome)
        })
    }

    fn serve(self, descriptor: BorrowedFd<'_>, stopped: BorrowedFd<'_>) -> io::Result<()> {
        let mut guests: Vec<OwnedFd> = Vec::new();
        loop {
            let watched = [stopped, self.listener.as_fd()].into_iter().chain(guests.iter().map(AsFd::as_fd));
            let mut watched: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            retry_on_intr(|| poll(&mut watched, None))?;
            if !watched[0].revents().is_empty() {
                return Ok(());
            }
            match net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                Ok(guest) if is_same_user(&guest) => guests.push(guest),
                Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
                Err(error) => return Err(error.into()),
            }
            guests.retain(|guest| !self.answer(guest, descriptor));
            if guests.len() > MOST_UNPROVEN {
                guests.remove(0);
            }
        }
    }

    /// Returns whether the guest has been dealt with.
    fn answer(&self, guest: &OwnedFd, descriptor: BorrowedFd<'_>) -> bool {
        let mut shown = [0; 16];
        match net::recv(guest, &mut shown, RecvFlags::empty()) {
            Err(Errno::AGAIN | Errno::INTR) => return false,
            Ok((16, _)) if u128::from_le_bytes(shown) == u128::from_le_bytes(self.secret) => {
                let (mut space, rights) =
                    ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [descriptor]);
                let mut control = SendAncillaryBuffer::new(&mut space);
                control.push(SendAncillaryMessage::ScmRights(&rights));
                // A guest that does not get it sees the connection close, and reports that itself.
                let _ = net::sendmsg(guest, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL);
            }
            _ => {}
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_guest_with_the_secret_gets_the_descriptor() {
        let (invitation, file) = (Invitation::random().unwrap(), tempfile::tempfile().unwrap());
        file.set_len(77).unwrap();
        let host = invitation.host().unwrap().expect("the name is new");
        assert!(invitation.host().unwrap().is_none(), "there is one host");
        let fetched = host.serve_during(file.as_fd(), || {
            let silent = socket(SocketFlags::empty()).unwrap();
            net::connect(&silent, &invitation.address().unwrap()).unwrap();
            assert!(Invitation { secret: [0; 16], ..invitation }.fetch().is_err());
            invitation.fetch().unwrap()
        });
        assert_eq!(rustix::fs::fstat(fetched.unwrap()).unwrap().st_size, 77);
    }
}
