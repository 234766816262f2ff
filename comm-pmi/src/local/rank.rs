//! How a process learns that it is a rank of the local launcher, and reaches it.
//!
//! A rank inherits a handoff socket, in which one message waits: the descriptor of its connection to
//! the store. The socket passes through wrappers such as shells and debuggers. The first program that
//! contains unicomm closes it to its own children as it loads, so they are never taken for the rank, even
//! if they start before it calls `init`. Only one process can receive the message.

use std::ffi::c_int;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{env, fs};

use comm_core::internal::{Bootstrap, Settings};
use comm_core::{Error, Result};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

use crate::store::{Client, Identity};

pub(super) const RANK_VARIABLE: &str = "UNICOMM_JOB_RANK";
pub(super) const SIZE_VARIABLE: &str = "UNICOMM_JOB_SIZE";
pub(super) const ID_VARIABLE: &str = "UNICOMM_JOB_ID";

/// `version:descriptor:inode` of the handoff socket, or `taken:pid:namespace` below the process that took it.
pub(super) const SOCKET_VARIABLE: &str = "UNICOMM_JOB_SOCKET";
pub(super) const VERSION: u64 = 1;

/// The bytes that wait in the handoff socket. They let a rank that has lost its variables recognise it.
pub(super) const MESSAGE: &[u8] = b"unicomm rank";

struct Place {
    rank: usize,
    size: usize,
    job_id: String,
    handoff: Mutex<Option<OwnedFd>>,
}

#[used]
#[unsafe(link_section = ".init_array")]
static TAKE_PLACE_AT_LOAD: extern "C" fn() = {
    extern "C" fn take_place_at_load() {
        place();
    }
    take_place_at_load
};

/// `None` in a process that is no rank. An error says why one that should be cannot be.
fn place() -> &'static Option<Result<Place, String>> {
    static PLACE: OnceLock<Option<Result<Place, String>>> = OnceLock::new();
    PLACE.get_or_init(|| {
        let Some(handoff) = env::var_os(SOCKET_VARIABLE).filter(|handoff| !handoff.is_empty()) else {
            let reason = "it started this process as a rank, but a wrapper has removed the variables \
                          UNICOMM_JOB_*; have the wrapper pass them on";
            return holds_handoff().then(|| Err(reason.into()));
        };
        // An id names a process only together with its PID namespace: each has a process 1.
        let namespace = rustix::fs::stat(c"/proc/self/ns/pid").map_or(0, |namespace| namespace.st_ino);
        let (handoff, taken) =
            (handoff.to_string_lossy(), format!("taken:{}:{namespace}", std::process::id()));
        if handoff == taken {
            return Some(Err("this process replaced the program that was the rank, and lost its socket; \
                             start it with a wrapper that does not contain unicomm"
                .into()));
        }
        if handoff.starts_with("taken:") {
            return None;
        }
        let place = take_place(&handoff);
        if place.is_ok() {
            // SAFETY: this runs as the program loads, before it has threads. In a library that is loaded
            // later it only swaps one pointer of the environment, because the variable exists.
            unsafe { env::set_var(SOCKET_VARIABLE, taken) };
        }
        Some(place)
    })
}

/// Whether a descriptor of this process is a handoff socket that nobody has used.
fn holds_handoff() -> bool {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse::<RawFd>().ok()).any(|descriptor| {
        let (mut family, mut len, mut bytes) = (0, size_of::<c_int>() as _, [0u8; MESSAGE.len()]);
        let (family_at, flags) = ((&raw mut family).cast(), libc::MSG_PEEK | libc::MSG_DONTWAIT);
        // SAFETY: these take any number, and write no more than the given lengths. A peek removes nothing.
        unsafe {
            libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_DOMAIN, family_at, &mut len) == 0
                && family == libc::AF_UNIX
                && libc::recv(descriptor, bytes.as_mut_ptr().cast(), bytes.len(), flags) > 0
                && bytes == MESSAGE
        }
    })
}

fn take_place(handoff: &str) -> Result<Place, String> {
    let numbers: Option<Vec<u64>> = handoff.split(':').map(|number| number.parse().ok()).collect();
    let Some(&[VERSION, descriptor, inode]) = numbers.as_deref() else {
        return Err(format!(
            "{SOCKET_VARIABLE} is {handoff:?}, which is not what this version of unicomm writes; use the \
             launcher of the program's own version, or unset it"
        ));
    };
    let number = |name| env::var(name).ok()?.parse::<usize>().ok();
    let (rank, size) =
        number(RANK_VARIABLE).zip(number(SIZE_VARIABLE)).filter(|(rank, size)| rank < size).ok_or(
            format!("{RANK_VARIABLE} or {SIZE_VARIABLE} was changed; leave them as the launcher set them"),
        )?;

    let descriptor = RawFd::try_from(descriptor).unwrap_or(-1);
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: `fstat` takes any number, and fills `status` when it succeeds.
    let status = unsafe { (libc::fstat(descriptor, status.as_mut_ptr()) == 0).then(|| status.assume_init()) };
    if !status.is_some_and(|status| status.st_mode & libc::S_IFMT == libc::S_IFSOCK && status.st_ino == inode)
    {
        return Err(format!(
            "the socket of rank {rank}, descriptor {descriptor}, is not open here; a wrapper must pass it \
             on, and if {SOCKET_VARIABLE} is left over from another job, unset it"
        ));
    }
    // SAFETY: the inode shows that this is the socket that the launcher opened for this code to own.
    let handoff = unsafe { OwnedFd::from_raw_fd(descriptor) };
    rustix::io::fcntl_setfd(&handoff, rustix::io::FdFlags::CLOEXEC).map_err(|cause| cause.to_string())?;
    Ok(Place {
        rank,
        size,
        job_id: env::var(ID_VARIABLE).unwrap_or_default(),
        handoff: Mutex::new(Some(handoff)),
    })
}

/// Whether the local launcher started this process as a rank. The programs that a rank runs are not.
pub fn is_rank() -> bool {
    // The read keeps the linker from dropping the object file that holds the constructor.
    std::hint::black_box(&TAKE_PLACE_AT_LOAD);
    place().is_some()
}

/// Joins the job of which this process is a rank.
pub fn connect(settings: &Settings) -> Result<impl Bootstrap + use<>> {
    let refuse = |reason: &str| Error::startup(format!("cannot reach the local launcher: {reason}"));
    let place = place().as_ref().ok_or_else(|| refuse("it did not start this process"))?;
    let Place { rank, size, job_id, handoff } = place.as_ref().map_err(|reason| refuse(reason))?;
    let handoff = handoff.lock().unwrap_or_else(PoisonError::into_inner).take();
    let socket = handoff.map(receive_connection).transpose()?.flatten().ok_or_else(|| {
        refuse(&format!("rank {rank} has already joined this job; launch each program as a job of its own"))
    })?;
    let (job_id, server) = (job_id.clone(), "the local launcher".into());
    let identity = Identity { name: "local", rank: *rank, size: *size, job_id, server, server_rank: None };
    let mut client = Client::new(socket, identity, settings);
    if settings.keep_going {
        client.keep_going();
    }
    Ok(client)
}

fn receive_connection(handoff: OwnedFd) -> Result<Option<OwnedFd>> {
    let refuse = |cause| Error::system("receive the connection to the local launcher", cause);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    let received =
        rustix::net::recvmsg(handoff, &mut [IoSliceMut::new(&mut [0; MESSAGE.len()])], &mut control, flags);
    let was_waiting = received.map_err(refuse)?.bytes > 0;
    let socket = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    if was_waiting && socket.is_none() { Err(refuse(rustix::io::Errno::MFILE)) } else { Ok(socket) }
}
