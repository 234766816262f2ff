//! The thread that admits the ranks of a rendezvous, and serves their store.

use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use comm_backend::tcp::{
    Acceptor, Answer, Caller, Claim, Credentials, Events, MOST_STRANGERS, NO_TIME, Policy, Source, Verdict,
    local_address,
};
use comm_core::{Error, Result};
use rustix::event::{PollFd, PollFlags, epoll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};

use super::admission::{Admission, LOCAL_ADDRESS};
use super::{MOST_RANKS, tune};
use crate::store::{Failure, Server};
use crate::support::{poll_until, reserve_descriptors, spawn};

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
        let service = Service::new(shared.clone(), admission, owner);
        let service = service.map_err(|cause| Error::system("watch the port of the rendezvous", cause))?;
        spawn("unicomm-host", move || service.run())?;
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
    let _ = reserve_descriptors(size + MOST_STRANGERS);
    if let Err(limit) = reserve_descriptors(size) {
        server.fail(Failure::Refused(format!(
            "the host of a rendezvous needs a descriptor for each of {size} ranks, but its hard limit is \
             {limit}; raise that (ulimit -Hn)"
        )));
    }
    server
}

/// Who may come through the port, and who through the Unix socket.
struct Terms {
    admission: Arc<Admission>,
    /// The end of each [`Reply`].
    own_rank: [u8; 4],
}

impl Policy for Terms {
    fn greeter(&self) -> &Credentials {
        self.admission.local()
    }

    fn called(&self, socket: &OwnedFd) -> Option<SocketAddr> {
        match rustix::net::getsockname(socket).ok()?.address_family() {
            AddressFamily::UNIX => self.admission.is_own_user(socket).then_some(LOCAL_ADDRESS),
            _ => local_address(socket),
        }
    }

    fn credentials(&self, called: SocketAddr) -> Option<&Credentials> {
        if called == LOCAL_ADDRESS { Some(self.admission.local()) } else { self.admission.remote().ok() }
    }

    fn is_valid(&self, claim: Claim) -> bool {
        claim.rank < claim.size && claim.size <= MOST_RANKS
    }

    fn trailer(&self) -> &[u8] {
        &self.own_rank
    }
}

/// What the host's thread holds.
struct Service {
    acceptor: Acceptor<Terms>,
    events: Events,
    /// `None` once the port is closed.
    shared: Option<Arc<Shared>>,
    server: Option<Server>,
    own_rank: Option<usize>,
}

impl Service {
    fn new(shared: Arc<Shared>, admission: Arc<Admission>, owner: Option<Owner>) -> io::Result<Self> {
        let (events, claim) = (Events::new()?, owner.as_ref().map(|owner| owner.claim));
        let mut listeners = vec![events.watch(shared.listener.try_clone()?.into(), Source::Listener)?];
        if let Some(owner) = owner {
            listeners.push(events.watch(owner.local.into(), Source::Listener)?);
        }
        let own_rank = claim.map(|claim| claim.rank);
        let terms =
            Terms { admission, own_rank: own_rank.map_or(u32::MAX, |rank| rank as u32).to_le_bytes() };
        let acceptor = Acceptor::new(listeners, terms, None, &events)?;
        let server = claim.map(|claim| open_store(claim.size));
        Ok(Self { acceptor, events, shared: Some(shared), server, own_rank })
    }

    fn run(mut self) {
        while self.shared.is_some() || self.server.as_ref().is_some_and(|server| !server.is_deserted()) {
            let mut watched = Vec::new();
            let ranks = self.server.as_ref().map(|server| server.watch(&mut watched)).unwrap_or_default();
            watched.push(PollFd::new(&self.events, PollFlags::IN));
            if poll_until(&mut watched, None).is_err() {
                return;
            }
            let mut ready =
                Vec::from_iter(watched.into_iter().map(|entry| !entry.revents().is_empty())).into_iter();

            if let Some(server) = &mut self.server {
                ranks.into_iter().filter(|_| ready.next() == Some(true)).for_each(|rank| server.serve(rank));
            }
            if ready.next() == Some(true) {
                self.take_calls();
            }
            if let Some(server) = &mut self.server {
                if let Some(abort) = server.take_abort() {
                    server.pass_on(abort);
                }
                if self.shared.is_none() && !server.has_started() {
                    server
                        .fail(Failure::Refused("the rendezvous was closed before all ranks had come".into()));
                }
                if server.has_started() && server.is_deserted() {
                    break;
                }
            }
        }
        self.shared.as_ref().inspect(|shared| _ = rustix::net::shutdown(&shared.listener, Shutdown::Both));
    }

    fn take_calls(&mut self) {
        let mut ready = [const { MaybeUninit::uninit() }; 2 * MOST_STRANGERS];
        let Ok((ready, _)) = epoll::wait(&self.events, &mut ready, Some(&NO_TIME)) else { return };
        for event in &*ready {
            match Source::decode(event.data) {
                Source::Listener => self.acceptor.accept(&self.events),
                Source::Stranger(number) => {
                    if let Some(caller) = self.acceptor.hear(number) {
                        self.admit(caller);
                    }
                }
                Source::Alarm => {
                    self.events.silence_alarm();
                    self.acceptor.tick(Instant::now(), &self.events);
                }
                // The store has the sockets of the ranks.
                Source::Peer(_) => {}
            }
        }
        self.shared.take_if(|_| !self.acceptor.is_open());
    }

    fn admit(&mut self, caller: Caller) {
        let claim = caller.claim;
        self.shared.iter().for_each(|shared| shared.has_callers.store(true, Ordering::Relaxed));
        let server = self.server.get_or_insert_with(|| open_store(claim.size));
        let (verdict, conflict) = judge(server, claim);
        // The caller hears first: the failure may end this process. One for which there is no descriptor
        // hears nothing, and calls again.
        match (self.acceptor.answer(caller, verdict, &self.events), conflict) {
            // Until all have met there is no telling which is right. Afterwards, the newcomer is wrong.
            (_, Some(conflict)) if !server.has_started() => server.fail(Failure::Refused(conflict)),
            (Ok(Some(socket)), _) => {
                let socket = socket.into_descriptor();
                tune(&socket);
                server.attach(claim.rank, socket, claim.is_host || Some(claim.rank) == self.own_rank);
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
