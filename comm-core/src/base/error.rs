//! Everything that can go wrong, each with a message that says what to do about it.

use std::fmt;
use std::io;
use std::sync::Arc;
use std::time::Duration;

/// The result of a unicomm call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// `Debug` prints the variant and the message, so an error that `main` returns reads well.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A rank that this call needed has died, panicked or left. The team fails fast from here on, unless the call
    /// was a receive or probe from any source. [`Team::shrink`](crate::Team::shrink) gives a team of the survivors.
    #[error("{detail}")]
    #[non_exhaustive]
    PeerLost {
        /// The lost rank, counted within the team. Where one failure led to others, the first.
        rank: usize,
        /// What was waiting, and what became of the rank.
        detail: String,
    },

    /// Ranks disagree about a collective. The team fails fast from here on.
    #[error("{detail}")]
    #[non_exhaustive]
    Mismatch {
        /// Who called what.
        detail: String,
    },

    /// Ranks wait for each other, and none of them can ever go on. The team fails fast from here on.
    #[error("{detail}")]
    #[non_exhaustive]
    Deadlock {
        /// Who waits for whom, and where in the program.
        detail: String,
    },

    /// A member has called [`Team::revoke`](crate::Team::revoke). The team fails fast from here on.
    #[error("{detail}")]
    #[non_exhaustive]
    Revoked {
        /// Which member.
        detail: String,
    },

    /// A wait took longer than `UNICOMM_TIMEOUT`.
    #[error("{detail}")]
    #[non_exhaustive]
    Timeout {
        /// How long the call waited.
        waited: Duration,
        /// The ranks that it was waiting for, counted within the team.
        missing: Vec<usize>,
        /// What was waiting.
        detail: String,
    },

    /// A message was longer than the buffer for it. The message is used up and the team is usable.
    #[error(
        "the message from rank {from} with tag {tag} has {message_bytes} bytes, but the buffer holds \
         {buffer_bytes}; pass a longer buffer, or use probe or recv_vec"
    )]
    #[non_exhaustive]
    Truncated {
        /// The sender.
        from: usize,
        /// The message's tag.
        tag: u32,
        /// The length of the message.
        message_bytes: usize,
        /// The length of the buffer.
        buffer_bytes: usize,
    },

    /// An argument was wrong, or the call is not allowed here. Nothing was changed.
    #[error("{operation}: {detail}")]
    #[non_exhaustive]
    InvalidArgument {
        /// The call that was refused.
        operation: &'static str,
        /// What was found and what is needed.
        detail: String,
    },

    /// The team has ended, or an operation was given up halfway and left it or an array unusable.
    #[error("{detail}")]
    #[non_exhaustive]
    Unusable {
        /// What ended it.
        detail: String,
    },

    /// An allocation cannot be met. The team is usable.
    #[error("{detail}")]
    #[non_exhaustive]
    OutOfMemory {
        /// What was asked for and what there is.
        detail: String,
    },

    /// A setting has a value that it does not accept.
    #[error("{name}: {detail}")]
    #[non_exhaustive]
    Setting {
        /// The name of its variable.
        name: String,
        /// What was found and what it accepts.
        detail: String,
    },

    /// The job could not start, or the launcher stopped answering.
    #[error("{detail}")]
    #[non_exhaustive]
    Startup {
        /// The cause and what to do about it.
        detail: String,
    },

    /// A rank was asked for a value that it did not put before the last collecting fence.
    #[error(
        "rank {rank} has no value under the key {key:?}; it must put one before a fence that collects data"
    )]
    #[non_exhaustive]
    KeyNotFound {
        /// The rank that was asked.
        rank: usize,
        /// The key.
        key: String,
    },

    /// An outside library that is needed cannot be loaded, or lacks a symbol.
    #[error("{detail}")]
    #[non_exhaustive]
    Library {
        /// Which library, such as `PMIx`.
        library: &'static str,
        /// Each attempt, and why it failed.
        detail: String,
    },

    /// An outside library answered with a status of failure.
    #[error("{detail}")]
    #[non_exhaustive]
    Backend {
        /// Which library, such as `PMIx`.
        library: &'static str,
        /// What the status means.
        kind: BackendErrorKind,
        /// The status as that library numbers it.
        code: i32,
        /// The call, its status, and what to do about it.
        detail: String,
    },

    /// A buffer could not be read or cut, on this rank or on the one that was sending it. The team is usable.
    #[error(transparent)]
    Bytes(#[from] comm_bytes::Error),

    /// The operating system refused something.
    #[error("could not {action}: {cause}")]
    #[non_exhaustive]
    System {
        /// What was attempted.
        action: String,
        /// The system's answer.
        cause: Arc<io::Error>,
    },

    /// The program's own error, from [`Error::other`] or from `?` on an [`io::Error`]. No call of unicomm makes one.
    #[error("{cause}")]
    #[non_exhaustive]
    Other {
        /// What the program gave. From a rank of `processes`, only its message is left.
        cause: Arc<dyn std::error::Error + Send + Sync>,
    },
}

impl Error {
    /// Wraps an error or a message of the program's own, so that the body of a scope, a lock or a test can return it.
    ///
    /// ```
    /// # use comm_core::internal::facade as unicomm;
    /// let outcome = unicomm::threads(2, |_| "ten".parse::<u32>().map_err(unicomm::Error::other));
    /// let Err(unicomm::Error::Other { cause, .. }) = outcome else { panic!("that is no number") };
    /// assert!(cause.is::<std::num::ParseIntError>());
    /// ```
    pub fn other(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other { cause: cause.into().into() }
    }
}

/// Makes an [`Error::Other`], so that `?` works on the program's own input and output.
impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        Self::other(cause)
    }
}

/// What an outside library's status means, whichever library gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackendErrorKind {
    /// Its server cannot be reached, or has gone.
    Unreachable,
    /// Another rank, or the job, has ended.
    PeerFailed,
    /// What was asked for does not exist.
    NotFound,
    /// It gave up waiting.
    TimedOut,
    /// Its server refused this process.
    PermissionDenied,
    /// It ran out of memory or of something else.
    OutOfResources,
    /// It, or its server, lacks the operation.
    Unsupported,
    /// It refused an argument.
    InvalidArgument,
    /// It could not make sense of its server's data.
    Protocol,
    /// Anything else. A later version may give the same status a kind of its own.
    Other,
}

macro_rules! constructors {
    ($($name:ident => $variant:ident($($field:ident: $type:ty),*),)*) => {$(
        #[cold]
        pub fn $name($($field: $type),*) -> Self {
            Self::$variant { $($field: $field.into()),* }
        }
    )*};
}

/// Constructors for the other crates of the workspace. Not covered by any promise of stability.
#[doc(hidden)]
impl Error {
    constructors! {
        peer_lost => PeerLost(rank: usize, detail: impl Into<String>),
        mismatch => Mismatch(detail: impl Into<String>),
        truncated => Truncated(from: usize, tag: u32, message_bytes: usize, buffer_bytes: usize),
        unusable => Unusable(detail: impl Into<String>),
        out_of_memory => OutOfMemory(detail: impl Into<String>),
        timeout => Timeout(waited: Duration, missing: Vec<usize>, detail: impl Into<String>),
        invalid => InvalidArgument(operation: &'static str, detail: impl Into<String>),
        setting => Setting(name: impl Into<String>, detail: impl Into<String>),
        startup => Startup(detail: impl Into<String>),
        key_not_found => KeyNotFound(rank: usize, key: impl Into<String>),
        library => Library(library: &'static str, detail: impl Into<String>),
        backend => Backend(library: &'static str, kind: BackendErrorKind, code: i32, detail: impl Into<String>),
    }

    #[cold]
    pub fn system(action: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Self::System { action: action.into(), cause: Arc::new(cause.into()) }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let variant = match self {
            Self::PeerLost { .. } => "PeerLost",
            Self::Mismatch { .. } => "Mismatch",
            Self::Deadlock { .. } => "Deadlock",
            Self::Revoked { .. } => "Revoked",
            Self::Timeout { .. } => "Timeout",
            Self::Truncated { .. } => "Truncated",
            Self::InvalidArgument { .. } => "InvalidArgument",
            Self::Unusable { .. } => "Unusable",
            Self::OutOfMemory { .. } => "OutOfMemory",
            Self::Setting { .. } => "Setting",
            Self::Startup { .. } => "Startup",
            Self::KeyNotFound { .. } => "KeyNotFound",
            Self::Library { .. } => "Library",
            Self::Backend { .. } => "Backend",
            Self::Bytes(_) => "Bytes",
            Self::System { .. } => "System",
            Self::Other { .. } => "Other",
        };
        write!(f, "{variant}: {self}")
    }
}

/// Names ranks in ascending order for a message: "rank 3", or "ranks 0-2, 7".
pub(crate) fn list_ranks(ranks: &[usize]) -> String {
    let runs: Vec<String> = ranks
        .chunk_by(|before, after| before + 1 == *after)
        .map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        })
        .collect();
    format!("{} {}", if ranks.len() == 1 { "rank" } else { "ranks" }, runs.join(", "))
}
