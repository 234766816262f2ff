//! The thread that carries the ranks' output to the launcher's own streams.
//!
//! It is a thread so that a reader that stalls, such as a pager, holds up neither fences nor Ctrl-C.

use std::io::{self, IsTerminal};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::thread::JoinHandle;
use std::time::Instant;

use comm_core::{Error, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::{Shutdown, SocketType};

use super::lines::Lines;
use super::spawn::socket_pair;
use crate::support::{earliest, poll_until, spawn};

/// The rows and columns of a terminal.
pub(super) type Size = [u16; 2];

/// Where output ends up.
#[derive(Clone, Copy)]
pub(super) enum Stream {
    Descriptor {
        descriptor: BorrowedFd<'static>,
        is_terminal: bool,
    },
    Function(fn(&[u8])),
    /// With a launcher on another host, perhaps on a terminal. This process never writes it.
    Elsewhere(Option<Size>),
}

impl Stream {
    /// This process's stdout and stderr. If they are one file, each rank gets one pipe for both, which
    /// keeps the order of what it writes.
    pub(super) fn standard() -> Vec<Self> {
        let both = [rustix::stdio::stdout(), rustix::stdio::stderr()];
        let [out, err] = both.map(|stream| rustix::fs::fstat(stream).map(|file| (file.st_dev, file.st_ino)));
        let stream = |&descriptor: &BorrowedFd<'static>| Self::Descriptor {
            descriptor,
            is_terminal: descriptor.is_terminal(),
        };
        both[..if out == err { 1 } else { 2 }].iter().map(stream).collect()
    }

    pub(super) fn terminal(self) -> Option<Size> {
        match self {
            Self::Descriptor { descriptor, is_terminal: true } => Some(
                rustix::termios::tcgetwinsize(descriptor).map_or([0; 2], |size| [size.ws_row, size.ws_col]),
            ),
            Self::Elsewhere(terminal) => terminal,
            _ => None,
        }
    }

    pub(super) fn write_all(self, mut bytes: &[u8]) -> io::Result<()> {
        let descriptor = match self {
            Self::Descriptor { descriptor, .. } => descriptor,
            Self::Function(function) => {
                function(bytes);
                return Ok(());
            }
            Self::Elsewhere(_) => return Err(io::ErrorKind::Unsupported.into()),
        };
        while !bytes.is_empty() {
            match rustix::io::write(descriptor, bytes) {
                Ok(written) => bytes = &bytes[written..],
                Err(Errno::AGAIN) => _ = poll_until(&mut [PollFd::new(&descriptor, PollFlags::OUT)], None)?,
                Err(Errno::INTR) => {}
                Err(cause) => return Err(cause.into()),
            }
        }
        Ok(())
    }
}

/// How the output ended.
#[derive(Default)]
pub(super) struct Summary {
    /// Whether stderr was left in the middle of a line.
    pub(super) is_mid_line: bool,
    /// Why output was lost, unless its reader simply went away.
    pub(super) error: Option<io::Error>,
}

pub(super) struct Output {
    /// The launcher shuts this down when the ranks are gone, and the thread closes its end when done.
    pub(super) link: OwnedFd,
    thread: JoinHandle<Summary>,
}

impl Output {
    /// `sources` has a list for each stream, with a descriptor for each rank. The launcher's own `notices` join
    /// the last stream.
    pub(super) fn start(
        streams: &[Stream],
        mut sources: Vec<Vec<OwnedFd>>,
        notices: OwnedFd,
        prefixes: bool,
    ) -> Result<Self> {
        let ranks = sources[0].len();
        sources[streams.len() - 1].push(notices);
        let refuse = |cause| Error::system("set up the forwarding of output", cause);
        let (link, far_end) = socket_pair(SocketType::STREAM).map_err(refuse)?;
        for source in sources.iter().flatten() {
            rustix::fs::fcntl_setfl(source, OFlags::NONBLOCK).map_err(refuse)?;
        }
        let destination = |(&stream, sources): (&Stream, Vec<OwnedFd>)| Destination {
            stream,
            lines: Lines::new(ranks, prefixes),
            sources: sources.into_iter().map(Some).collect(),
        };
        let destinations = streams.iter().zip(sources).map(destination).collect();
        Ok(Self { link, thread: spawn("unicomm-output", move || forward(destinations, &far_end))? })
    }

    /// Asks the thread to write what the ranks have left, and not to wait for more.
    pub(super) fn wind_up(&self) {
        let _ = rustix::net::shutdown(&self.link, Shutdown::Write);
    }

    pub(super) fn join(self) -> Summary {
        self.thread.join().unwrap_or_default()
    }
}

struct Destination {
    stream: Stream,
    lines: Lines,
    sources: Vec<Option<OwnedFd>>,
}

fn forward(mut destinations: Vec<Destination>, link: &OwnedFd) -> Summary {
    let (mut buffer, mut merged) = (vec![0; 64 << 10], Vec::new());
    let (mut error, mut due, mut is_winding_up) = (None, None, false);
    while due.is_some()
        || destinations.iter().any(|destination| destination.sources.iter().any(Option::is_some))
    {
        let (mut watched, mut places) = (Vec::new(), Vec::new());
        for (index, destination) in destinations.iter().enumerate() {
            for (rank, source) in destination.sources.iter().enumerate() {
                if let Some(source) = source.as_ref().filter(|_| destination.lines.has_room(rank)) {
                    watched.push(PollFd::new(source, PollFlags::IN));
                    places.push((index, rank));
                }
            }
        }
        if !is_winding_up {
            watched.push(PollFd::new(link, PollFlags::IN));
            let _ = poll_until(&mut watched, due);
            is_winding_up = watched.pop().is_some_and(|link| !link.revents().is_empty());
        } else if places.is_empty() {
            let _ = poll_until(&mut [], due);
        }
        let mut is_ready = watched.into_iter().map(|source| is_winding_up || !source.revents().is_empty());
        places.retain(|_| is_ready.next() == Some(true));
        drop(is_ready);

        for (index, rank) in places {
            let Destination { lines, sources, .. } = &mut destinations[index];
            match sources[rank].as_ref().map(|source| rustix::io::read(source, &mut buffer[..])) {
                Some(Ok(len @ 1..)) => lines.push(rank, &buffer[..len], Instant::now()),
                // When winding up, only a process outside the job can still hold the other end.
                Some(Err(Errno::AGAIN)) if !is_winding_up => {}
                _ => {
                    sources[rank] = None;
                    lines.close(rank);
                }
            }
        }
        due = None;
        for destination in destinations.iter_mut().filter(|destination| !destination.sources.is_empty()) {
            let before = Instant::now();
            let next = destination.lines.drain(&mut merged, before);
            due = earliest(due, next);
            if merged.is_empty() {
                continue;
            }
            if let Err(cause) = destination.stream.write_all(&merged) {
                // The ranks now meet a closed pipe, as they would have without a launcher between.
                destination.sources.clear();
                error = error.or(Some(cause).filter(|cause| cause.kind() != io::ErrorKind::BrokenPipe));
            }
            destination.lines.excuse(before.elapsed());
            merged.clear();
        }
    }
    let _ = rustix::net::shutdown(link, Shutdown::Both);
    Summary {
        is_mid_line: destinations.last().is_some_and(|destination| destination.lines.is_mid_line()),
        error,
    }
}
