//! What ranks and the driver tell each other, as lines of JSON on a socket that unicomm knows nothing of.

use std::fmt;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// From a rank.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Event {
    /// The first, with the rank's number. It then waits for [`Order::Go`].
    Hello(usize),
    Entered(Phase),
    /// The rank will be killed at this time.
    Doomed(Duration),
    /// A round has ended, and the rank holds nothing of it.
    Sample(Sample),
    Failed(Failure),
    /// The rank has ended a round among `members`, and is about to agree or shrink. `error` is what the round gave, unless
    /// the plan has a rank revoke it.
    Voted {
        round: usize,
        members: Vec<usize>,
        vote: bool,
        error: Option<String>,
    },
    Decided(usize, Decision),
    /// A result was not the model's.
    Wrong(String),
    /// The answer to [`Order::Where`].
    At(String),
}

/// What a call of `agree` gave, or one of `shrink` and `lost` after it. Ranks count within the job.
#[derive(Clone, Debug, Deserialize, Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Decision {
    Agreed(bool),
    Shrunk { kept: Vec<usize>, lost: Vec<usize> },
}

/// From the driver.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Order {
    Go,
    /// Finalize after this round.
    Stop,
    Where,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Init,
    Work,
    Agree,
    Shrink,
    Finalize,
    Done,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Init => "in init",
            Self::Work => "at work",
            Self::Agree => "in agree",
            Self::Shrink => "in shrink",
            Self::Finalize => "in finalize",
            Self::Done => "after finalize",
        })
    }
}

/// A call that gave an error.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Failure {
    pub(crate) time: Duration,
    /// If the error is `PeerLost`, its rank, counted within the job.
    pub(crate) lost: Option<usize>,
    /// The ranks of the team that the call was made in, likewise.
    pub(crate) members: Vec<usize>,
    pub(crate) text: String,
}

/// Something that must not grow, and by how much it may rise all the same.
pub(crate) struct Gauge {
    pub(crate) name: &'static str,
    pub(crate) slack: u64,
}

/// The slack covers what rises to a bound: queues keep their greatest capacity, and malloc keeps the
/// pages around the blocks in use.
pub(crate) const GAUGES: [Gauge; 7] = [
    Gauge { name: "heap in use, KiB", slack: 512 },
    Gauge { name: "resident private, KiB", slack: 4096 },
    Gauge { name: "resident shared, KiB", slack: 4096 },
    Gauge { name: "memory files, KiB", slack: 4096 },
    Gauge { name: "mappings", slack: 8 },
    Gauge { name: "descriptors", slack: 0 },
    Gauge { name: "threads", slack: 0 },
];

pub(crate) type Sample = [u64; GAUGES.len()];

/// The time on a clock that all processes share, since the nodes are namespaces of one machine.
pub(crate) fn now() -> Duration {
    let time = clock_gettime(ClockId::Monotonic);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// In one write, so that neither a kill nor another thread cuts the line.
pub(crate) fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

/// The messages that come, until the other end has closed.
pub(crate) fn receive<T: DeserializeOwned>(socket: UnixStream) -> impl Iterator<Item = T> {
    let lines = BufReader::new(socket).lines().map_while(Result::ok);
    lines.map(|line| serde_json::from_str(&line).expect("both ends are this program"))
}
