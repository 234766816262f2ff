//! The thread that admits the ranks of a rendezvous, and serves their store.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use comm_core::internal::{Answer, Claim, Greeting, SignedClaim, Verdict};
use comm_core::{Error, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, sockopt};

use super::admission::{Admission, LOCAL_ADDRESS};
use super::{MOST_RANKS, tune};
use crate::store::{Failure, Server};
use crate::support::{poll_until, reserve_descriptors, spawn};

/// How long a caller has to prove itself.
const PROOF_TIME: Duration = Duration::from_secs(10);

/// With more callers than this, the oldest is dropped. If that was a rank, it calls again.
const MOST_CALLERS: usize = 256;

/// The handshake's answer, and the rank whose process is the host. Any number from the size up means none.
pub(super) type Reply = [u8; size_of::<Answer>() + size_of::<u32>()];

/// Listens on one address, or on every interface with both IPv4 and IPv6.
pub(super) fn listen(only: Option<IpAddr>, port: u16) -> io::Result<TcpListener> {
    let listen_on = |address: IpAddr| {
        let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
        // The connections of a job that has just ended must not keep the next one off its port.
        sockopt::set_socket_reuseaddr(&socket, true)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        rustix::net::bind(&socket, &SocketAddr::new(address, port))?;
        rustix::net::listen(&socket, i32::MAX)?;
        Ok::<_, Errno>(TcpListener::from(socket))
    };
    Ok(match listen_on(only.unwrap_or(Ipv6Addr::UNSPECIFIED.into())) {
        Err(cause) if only.is_none() && cause != Errno::ADDRINUSE => listen_on(Ipv4Addr::UNSPECIFIED.into())?,
        listener => listener?,
    })
}

/// Keeps the port open. The thread goes on after it is dropped, until the last rank has left.
pub(super) struct Host {
    shared: Arc<Shared>,
    address: SocketAddr,
}

struct Shared {
    listener: TcpListener,
    has_callers: AtomicBool,
}

/// What a host that is itself a rank of a launcher's job has besides its port.
pub(super) struct Owner {
    pub(super) claim: Claim,
    /// For the ranks of this node.
    pub(super) local: UnixListener,
}

impl Host {
    /// Without an `owner`, the first rank to come says how many there are.
    pub(super) fn start(
        listener: TcpListener,
        admission: Arc<Admission>,
        owner: Option<Owner>,
    ) -> Result<Self> {
        let mut address = listener.local_addr().map_err(|cause| Error::system("find the port", cause))?;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        comm_core::internal::withhold_socket(&listener);
        let shared = Arc::new(Shared { listener, has_callers: AtomicBool::new(false) });
        let acceptor = Acceptor {
            shared: Some(shared.clone()),
            admission,
            callers: VecDeque::new(),
            server: owner.as_ref().map(|owner| open_store(owner.claim.size)),
            own_rank: owner.as_ref().map(|owner| owner.claim.rank),
            local: owner.map(|owner| owner.local),
        };
        spawn("unicomm-host", move || acceptor.run())?;
        Ok(Self { shared, address })
    }

    /// Whether its job has come and gone.
    pub(super) fn has_ended(&self) -> bool {
        Arc::strong_count(&self.shared) == 1
    }

    /// Whether any rank has proved itself to it.
    pub(super) fn has_callers(&self) -> bool {
        // The flag publishes no other data.
        self.shared.has_callers.load(Ordering::Relaxed)
    }

    /// Where this process reaches it.
    pub(super) fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // This frees the port before it returns, and wakes the thread.
        let _ = rustix::net::shutdown(&self.shared.listener, Shutdown::Both);
    }
}

fn open_store(size: usize) -> Server {
    let mut server = Server::new(size);
    let _ = reserve_descriptors(size + MOST_CALLERS);
    if let Err(limit) = reserve_descriptors(size) {
        server.fail(Failure::Refused(format!(
            "the host of a rendezvous needs a descriptor for each of {size} ranks, but its hard limit is \
             {limit}; raise that (ulimit -Hn)"
        )));
    }
    server
}

/// A connection that has proved nothing yet. It costs a fixed amount, whatever it sends.
struct Caller {
    socket: OwnedFd,
    /// Whether it came through the Unix socket, and so from this user.
    is_local: bool,
    greeting: Greeting,
    claim: SignedClaim,
    received: usize,
    deadline: Instant,
}

struct Acceptor {
    /// `None` once the port is closed.
    shared: Option<Arc<Shared>>,
    local: Option<UnixListener>,
    admission: Arc<Admission>,
    /// Oldest first.
    callers: VecDeque<Caller>,
    server: Option<Server>,
    own_rank: Option<usize>,
}

impl Acceptor {
    fn run(mut self) {
        while self.shared.is_some() || self.server.as_ref().is_some_and(|server| !server.is_deserted()) {
            let mut watched = Vec::new();
            let ranks = self.server.as_ref().map(|server| server.watch(&mut watched)).unwrap_or_default();
            watched.extend(self.callers.iter().map(|caller| PollFd::new(&caller.socket, PollFlags::IN)));
            watched.extend(self.shared.iter().map(|shared| PollFd::new(&shared.listener, PollFlags::IN)));
            watched.extend(self.local.iter().map(|listener| PollFd::new(listener, PollFlags::IN)));
            if poll_until(&mut watched, self.callers.front().map(|caller| caller.deadline)).is_err() {
                return;
            }
            let mut ready =
                Vec::from_iter(watched.into_iter().map(|entry| !entry.revents().is_empty())).into_iter();

            if let Some(server) = &mut self.server {
                ranks.into_iter().filter(|_| ready.next() == Some(true)).for_each(|rank| server.serve(rank));
            }
            for caller in std::mem::take(&mut self.callers) {
                match ready.next() {
                    Some(true) => self.hear(caller),
                    _ if caller.deadline > Instant::now() => self.callers.push_back(caller),
                    _ => {}
                }
            }
            for is_local in [false, true] {
                if ready.next() == Some(true) {
                    self.accept(is_local);
                }
            }
            if let Some(server) = &mut self.server {
                if let Some(abort) = server.take_abort() {
                    server.pass_on(abort);
                }
                if server.has_started() && server.is_deserted() {
                    break;
                }
            }
        }
        self.shared.inspect(|shared| _ = rustix::net::shutdown(&shared.listener, Shutdown::Both));
    }

    /// Takes only a few at a time, so that a flood of connections cannot push out those that are answering.
    fn accept(&mut self, is_local: bool) {
        for _ in 0..MOST_CALLERS / 16 {
            let listener = match (is_local, &self.local, &self.shared) {
                (true, Some(local), _) => local.as_fd(),
                (false, _, Some(shared)) => shared.listener.as_fd(),
                _ => return,
            };
            let socket =
                match rustix::net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                    Ok(socket) => socket,
                    Err(Errno::INVAL) => return (self.shared, self.local, self.callers) = Default::default(),
                    Err(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => {
                        // The listener stays readable, so without this pause the thread would spin.
                        std::thread::sleep(Duration::from_millis(10));
                        return drop(self.callers.pop_front());
                    }
                    Err(_) => return,
                };
            let called = match is_local {
                true => self.admission.is_own_user(&socket).then_some(LOCAL_ADDRESS),
                false => rustix::net::getsockname(&socket).ok().and_then(|at| at.try_into().ok()),
            };
            let Some(Ok(greeting)) = called.map(|at| self.admission.local().greet(at)) else { continue };
            tune(&socket);
            if say(&socket, &greeting) {
                let (claim, deadline) = ([0; size_of::<SignedClaim>()], Instant::now() + PROOF_TIME);
                self.callers.push_back(Caller { socket, is_local, greeting, claim, received: 0, deadline });
            }
            if self.callers.len() > MOST_CALLERS {
                self.callers.pop_front();
            }
        }
    }

    fn hear(&mut self, mut caller: Caller) {
        let Ok(len @ 1..) = rustix::io::read(&caller.socket, &mut caller.claim[caller.received..]) else {
            return;
        };
        caller.received += len;
        if caller.received < caller.claim.len() {
            return self.callers.push_back(caller);
        }
        let credentials =
            if caller.is_local { Some(self.admission.local()) } else { self.admission.remote().ok() };
        let claim = credentials.and_then(|credentials| credentials.verify(&caller.greeting, &caller.claim));
        let claim = claim.filter(|claim| claim.rank < claim.size && claim.size <= MOST_RANKS);
        let Some((credentials, claim)) = credentials.zip(claim) else {
            // An answer that proves nothing tells a rank that its secret is wrong, and a stranger no more.
            say(&caller.socket, &[0; size_of::<Reply>()]);
            return;
        };
        // A rank that has tired of waiting for the answer calls again, and must not count as gone.
        if rustix::net::recv(&caller.socket, &mut [0], RecvFlags::PEEK) != Err(Errno::AGAIN) {
            return;
        }
        self.shared.iter().for_each(|shared| shared.has_callers.store(true, Ordering::Relaxed));
        let server = self.server.get_or_insert_with(|| open_store(claim.size));
        let (verdict, conflict) = judge(server, claim);
        let answer = credentials.answer(&caller.greeting, &caller.claim, verdict);
        let own_rank = self.own_rank.map_or(u32::MAX, |rank| rank as u32);
        // The caller hears first: the failure may end this process.
        let was_told = say(&caller.socket, &[&answer[..], &own_rank.to_le_bytes()].concat());
        match conflict {
            // Until all have met there is no telling which is right. Afterwards, the newcomer is wrong.
            Some(conflict) if !server.has_started() => server.fail(Failure::Refused(conflict)),
            None if was_told && verdict == Verdict::Admitted => {
                server.seat(claim.rank, caller.socket, claim.is_host || Some(claim.rank) == self.own_rank);
            }
            _ => {}
        }
    }
}

/// The answer to a claim, and what to tell the other ranks if it conflicts with theirs.
fn judge(server: &mut Server, Claim { rank, size, .. }: Claim) -> (Verdict, Option<String>) {
    if size != server.size() {
        let conflict = format!(
            "ranks disagree on the size of the job: rank {rank} says {size}, and another {}; give every rank \
             the same size, and each job a port or secret of its own",
            server.size()
        );
        return (Verdict::OtherSize(server.size()), Some(conflict));
    }
    // The rank may have only just left, to come again for the program's next job.
    server.serve(rank);
    if server.is_connected(rank) {
        (Verdict::Claimed, Some(describe_claimed(rank)))
    } else if server.has_started() {
        (Verdict::Over, None)
    } else {
        (Verdict::Admitted, None)
    }
}

pub(super) fn describe_claimed(rank: usize) -> String {
    format!(
        "two processes claim rank {rank}; give each its own rank, and each job a port or secret of its own"
    )
}

/// A message of the handshake always fits in the buffer of a new socket.
fn say(socket: &OwnedFd, message: &[u8]) -> bool {
    rustix::net::send(socket, message, SendFlags::NOSIGNAL) == Ok(message.len())
}
