//! What the host of a rendezvous and its ranks ask of each other.
//!
//! With `UNICOMM_SECRET` or a unique id, both prove that secret. Otherwise ranks on the host's node come
//! through a Unix socket, for which the kernel names the user at each end. Ranks on other nodes prove the
//! launcher's secret, or else the key in the user's home directory.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::OnceLock;

use comm_backend::tcp::Credentials;
use comm_core::internal::Settings;
use comm_core::{Error, Result};

use super::key_file::{self, KeyFile};
use super::{Rendezvous, addresses};

/// What a greeting has for its address on the Unix socket. No TCP connection has this one.
pub(super) const LOCAL_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// Where the secret for TCP comes from.
enum Source {
    Given,
    Launcher(String),
    Home(KeyFile),
    /// The job is on one node, so nobody has reason to come by TCP.
    Nowhere,
}

pub(super) struct Admission {
    fingerprint: Vec<u8>,
    local: Credentials,
    source: Source,
    /// Made at the first need, so that a job on one node needs no home directory.
    remote: OnceLock<Credentials>,
    can_tell_users: bool,
}

impl Admission {
    pub(super) fn by_secret(fingerprint: &[u8], secret: &[u8]) -> Self {
        Self {
            fingerprint: fingerprint.into(),
            local: Credentials::new(fingerprint, secret),
            source: Source::Given,
            remote: OnceLock::new(),
            can_tell_users: can_tell_users(),
        }
    }

    pub(super) fn of(job: &Rendezvous, settings: &Settings) -> Result<Self> {
        let given = settings.secret.as_deref();
        let mut admission = Self::by_secret(job.fingerprint.as_bytes(), given.unwrap_or_default().as_bytes());
        admission.source = match &job.launcher_secret {
            _ if given.is_some() => Source::Given,
            _ if job.only.is_some() && admission.can_tell_users => Source::Nowhere,
            Some(secret) => Source::Launcher(secret.clone()),
            None => {
                let file = KeyFile { home: job.home.clone() };
                // A job that is likely to be on one node should not fail for a file that it will not use.
                if !job.is_with_rank_0 || addresses::loopback(&job.host).is_none() {
                    file.check()?;
                }
                Source::Home(file)
            }
        };
        Ok(admission)
    }

    /// Whether the ranks on the host's node are known by their user.
    pub(super) fn goes_by_user(&self) -> bool {
        self.can_tell_users && !matches!(self.source, Source::Given)
    }

    /// Whether the host may see itself at another address than the one that was called. That would let a
    /// stranger pass a call on to any host with the same secret, and a key serves all of its user's jobs.
    pub(super) fn allows_translation(&self) -> bool {
        matches!(self.source, Source::Given)
    }

    /// For the Unix socket, and for greetings, which prove nothing.
    pub(super) fn local(&self) -> &Credentials {
        &self.local
    }

    /// For TCP.
    pub(super) fn remote(&self) -> Result<&Credentials> {
        if let Some(known) = self.remote.get() {
            return Ok(known);
        }
        let secret = match &self.source {
            Source::Given => return Ok(&self.local),
            Source::Launcher(secret) => secret.clone().into(),
            Source::Home(file) => file.load()?,
            Source::Nowhere => return Err(Error::startup("a job on one node admits no rank by TCP")),
        };
        Ok(self.remote.get_or_init(|| Credentials::new(&self.fingerprint, &secret)))
    }

    /// What to do if ranks do not take each other's proofs.
    pub(super) fn advice(&self) -> String {
        match self.source {
            Source::Home(_) => format!(
                "every rank must run as one user and see the same ~/{}; where nodes share no home, set \
                 UNICOMM_SECRET to the same random text on every rank",
                key_file::NAME
            ),
            _ => "give every rank the same UNICOMM_SECRET".into(),
        }
    }

    /// Whether the other end of a Unix socket belongs to this process's user.
    pub(super) fn is_own_user(&self, socket: &OwnedFd) -> bool {
        // rustix's type cannot hold the process id 0, which a peer in another PID namespace has.
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let (place, mut len) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes, which is the size of `peer`.
        let status = unsafe {
            libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut len)
        };
        status == 0
            && peer.uid == rustix::process::geteuid().as_raw()
            && (self.can_tell_users || peer.pid as u32 == std::process::id())
    }
}

/// In a user namespace, all users from outside appear under one id. A process with that id cannot tell
/// itself from them.
fn can_tell_users() -> bool {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let overflow = read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65534);
    rustix::process::geteuid().as_raw() != overflow
        || read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"])
}
