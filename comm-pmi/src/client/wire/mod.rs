//! The PMI-1 wire protocol, which hydra and `srun --mpi=pmi2` both serve.

mod connection;
#[cfg(test)]
pub(crate) mod fuzz;

use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use comm_core::internal::Settings;
use comm_core::{Error, Result};
use rustix::fs::{FileType, fstat};
use rustix::stdio::{stderr, stdout};

use self::connection::Connection;
use super::claim::{self, Claim};
use super::{Client, Identity, Patience, Session, check_rank};
use crate::{support, variables};

/// Servers advertise 1024, but Slurm breaks at 1000 and hydra 4 cuts values short without a word.
const VALUE_CHARACTERS: usize = 512;

/// The room that the names of chunks need.
const KEY_CHARACTERS: usize = 56;

struct Wire {
    connection: Connection,
    store: String,
    chunk_bytes: usize,
    reply: Patience,
    /// The rank, and the mark that this process put under it, until the first fence has checked that.
    mark: Option<(usize, [u8; 12])>,
    _claim: Option<Claim>,
}

pub(crate) fn connect(settings: &Settings) -> Result<Session> {
    Session::open("pmi", settings, || {
        let greeting = if variables::is_set("PMI_PORT") && !has_descriptor() {
            dial(settings)?
        } else {
            inherit(settings)?
        };
        let mark = support::random().map_err(|error| Error::system("draw random bytes", error))?;
        Wire::start(greeting, mark)
    })
}

impl Wire {
    /// Learns the server's limits, and puts `mark` under this rank.
    fn start(greeting: Greeting, mark: [u8; 12]) -> Result<(Self, Identity)> {
        let Greeting { mut connection, reply, rank, size, claim } = greeting;
        connection.demand("init pmi_version=1 pmi_subversion=1", "response_to_init", &reply)?;

        let limits = connection.demand("get_maxes", "maxes", &reply)?;
        // Both limits count a closing NUL.
        let characters = connection.number(&limits, "vallen_max")?.saturating_sub(1).min(VALUE_CHARACTERS);
        if connection.number(&limits, "keylen_max")? <= KEY_CHARACTERS || characters < 32 {
            return Err(connection.malformed(&limits, "room for keys of 56 bytes and values of 32"));
        }
        let named = connection.demand("get_my_kvsname", "my_kvsname", &reply)?;
        let store = named.field("kvsname").filter(|name| (1..=256).contains(&name.len()));
        let store = store.ok_or_else(|| connection.malformed(&named, "a kvsname of 1 to 256 bytes"))?;

        let mut wire = Self {
            store: store.to_owned(),
            connection,
            chunk_bytes: characters / 4 * 3,
            reply,
            mark: Some((rank, mark)),
            _claim: claim,
        };
        // The server never learns PMI_RANK, so only the store can show that two processes have the same.
        wire.put(&mark_name(rank), &mark)?;
        let job_id = wire.store.clone();
        Ok((wire, Identity { rank, size, job_id }))
    }
}

/// Whether `PMI_FD` names a socket that this process inherited, and is not just left over.
pub(crate) fn has_descriptor() -> bool {
    descriptor().is_ok()
}

struct Greeting {
    connection: Connection,
    reply: Patience,
    rank: usize,
    size: usize,
    claim: Option<Claim>,
}

fn descriptor() -> Result<RawFd> {
    let number: RawFd = variables::number("PMI_FD", "PMI")?;
    // SAFETY: both calls only inspect the descriptor, fail if it is closed, and `stat` is plain data.
    let (flags, mode) = unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        libc::fstat(number, &mut status);
        (libc::fcntl(number, libc::F_GETFD), status.st_mode)
    };
    let problem = match flags {
        -1 => "is not open",
        _ if mode & libc::S_IFMT != libc::S_IFSOCK => "is not a socket",
        // It would not have survived `exec`, so it is the program's own.
        _ if flags & libc::FD_CLOEXEC != 0 => "was not inherited from a launcher",
        _ => return Ok(number),
    };
    Err(Error::startup(format!(
        "PMI_FD is {number}, but that descriptor {problem}: the variable is left over from an outer job, or \
         a wrapper closed it. To run without that launcher, unset PMI_*"
    )))
}

fn inherit(settings: &Settings) -> Result<Greeting> {
    let number = descriptor()?;
    let (rank, size) = (variables::number("PMI_RANK", "PMI")?, variables::number("PMI_SIZE", "PMI")?);
    check_rank(rank, size, "PMI_RANK and PMI_SIZE")?;
    // SAFETY: the launcher opened it for this process's PMI client, and `Session::open` admits one.
    let socket = unsafe { OwnedFd::from_raw_fd(number) };
    let inode = rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)
        .and_then(|()| fstat(&socket))
        .map_err(|error| Error::system("take over the descriptor in PMI_FD", error))?
        .st_ino;
    let claim = Some(Claim::take(&format!("PMI socket {inode}"), rank)?);
    let server = format!("the PMI server on PMI_FD {number}");
    let reply = Patience::for_reply(settings, &server);
    Ok(Greeting { connection: Connection::new(socket, server), reply, rank, size, claim })
}

/// `mpiexec -pmi-port` gives an address to call instead of a descriptor.
fn dial(settings: &Settings) -> Result<Greeting> {
    let address = variables::text("PMI_PORT", "PMI")?;
    let id: usize = variables::number("PMI_ID", "PMI")?;
    let server = format!("the PMI server at PMI_PORT {address:?}");
    let stream = address.to_socket_addrs().and_then(|addresses| {
        let mut outcome = Err(std::io::ErrorKind::NotFound.into());
        for address in addresses {
            outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, settings.startup_limit()));
        }
        outcome
    });
    let stream = stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream)).map_err(|error| {
        Error::startup(format!(
            "{server} cannot be reached: {error}. If the variable is left over from an outer job, unset \
             PMI_*"
        ))
    })?;
    let reply = Patience::for_reply(settings, &server);
    introduce(Connection::new(stream.into(), server), id, reply)
}

/// Asks a server that was called who this process is.
fn introduce(mut connection: Connection, id: usize, reply: Patience) -> Result<Greeting> {
    connection.demand(&format!("initack pmiid={id}"), "initack", &reply)?;
    let mut setting =
        |name| connection.receive("set", &reply).and_then(|line| connection.number(&line, name));
    let (size, rank, _) = (setting("size")?, setting("rank")?, setting("debug")?);
    check_rank(rank, size, "PMI_PORT and PMI_ID")?;
    Ok(Greeting { connection, reply, rank, size, claim: None })
}

/// After an abort hydra drops whatever output it has not read yet, which is usually the reason.
fn let_output_drain() {
    let is_waiting = |stream: BorrowedFd<'_>| {
        let is_pipe = fstat(stream).is_ok_and(|status| FileType::from_raw_mode(status.st_mode).is_fifo());
        is_pipe && rustix::io::ioctl_fionread(stream).is_ok_and(|bytes| bytes > 0)
    };
    let start = Instant::now();
    while (is_waiting(stdout()) || is_waiting(stderr())) && start.elapsed() < Duration::from_secs(2) {
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn mark_name(rank: usize) -> String {
    format!("uc-{rank:x}-mark")
}

impl Client for Wire {
    fn chunk_bytes(&self) -> usize {
        self.chunk_bytes
    }

    fn put(&mut self, name: &str, chunk: &[u8]) -> Result<()> {
        let request =
            format!("put kvsname={} key={name} value={}", self.store, URL_SAFE_NO_PAD.encode(chunk));
        self.connection.demand(&request, "put_result", &self.reply).map(drop)
    }

    fn get(&mut self, _: usize, name: &str) -> Result<Option<Vec<u8>>> {
        let request = format!("get kvsname={} key={name}", self.store);
        let reply = self.connection.ask(&request, "get_result", &self.reply)?;
        if !reply.is_success() {
            return Ok(None);
        }
        let chunk = reply.field("value").and_then(|text| URL_SAFE_NO_PAD.decode(text).ok());
        chunk.map(Some).ok_or_else(|| self.connection.malformed(&reply, "the value that was put"))
    }

    fn fence(&mut self, _: bool, patience: Patience) -> Result<()> {
        self.connection.demand("barrier_in", "barrier_out", &patience)?;
        let Some((rank, mark)) = self.mark.take() else { return Ok(()) };
        match self.get(rank, &mark_name(rank))? {
            Some(stored) if stored == mark => Ok(()),
            Some(_) => Err(claim::taken(rank)),
            None => Err(Error::startup(format!("the PMI server has lost a value that rank {rank} put"))),
        }
    }

    fn abort(&mut self, status: i32, _: &str) {
        let_output_drain();
        // No reply comes: this waits for the launcher to end the process.
        _ = self.connection.ask(&format!("abort exitcode={status}"), "abort", &Patience::for_parting());
    }

    fn finalize(&mut self) -> Result<()> {
        self.connection.demand("finalize", "finalize_ack", &self.reply).map(drop)
    }

    /// Slurm lets the other ranks run on after one has failed, and so does hydra on other nodes.
    fn report_failure(&mut self, status: i32) {
        // SAFETY: a null stream asks for all of them. The launcher answers with SIGKILL, which flushes none.
        unsafe { libc::fflush(std::ptr::null_mut()) };
        self.abort(status, "");
    }
}
