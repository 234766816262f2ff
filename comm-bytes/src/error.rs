//! What can go wrong with a buffer, each with the path and the numbers.

use std::fmt;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

/// Why a call on a buffer failed.
///
/// `Debug` prints the variant and the message, so an error that `main` returns reads well.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system refused to open, read or map a file.
    #[error("could not {action} {path:?}: {cause}")]
    #[non_exhaustive]
    File {
        /// What was attempted, with the offset and length.
        action: String,
        /// The path that the file was opened by.
        path: PathBuf,
        /// The system's answer.
        cause: Arc<io::Error>,
    },

    /// The path names something that cannot be read at an offset.
    #[error("{path:?} is {found}, and a window needs a regular file")]
    #[non_exhaustive]
    NotAFile {
        /// The path that was given.
        path: PathBuf,
        /// What is there: "a directory", "a pipe" and so on.
        found: &'static str,
    },

    /// A window ends beyond its file, or beyond the largest offset.
    #[error(
        "the window of {len} bytes at offset {offset} {} {path:?}, which has {file_len} bytes",
        if offset.checked_add(*len).is_some() { "passes the end of" } else { "overflows 64 bits and is not in" }
    )]
    #[non_exhaustive]
    PastEnd {
        /// The path that was given.
        path: PathBuf,
        /// Where the window starts.
        offset: u64,
        /// The length of the window.
        len: u64,
        /// The length of the file.
        file_len: u64,
    },

    /// A file lost its end between being opened and being read.
    #[error(
        "could not read {len} bytes at offset {offset} of {path:?}: it has shrunk from {opened_len} to \
         {file_len} bytes since it was opened"
    )]
    #[non_exhaustive]
    Shrunk {
        /// The path that the file was opened by.
        path: PathBuf,
        /// Where the read started.
        offset: u64,
        /// The length of the read.
        len: u64,
        /// The length of the file when it was opened.
        opened_len: u64,
        /// The length that the read found.
        file_len: u64,
    },

    /// A file was written between being opened and being read, so the read might have mixed two versions.
    #[error(
        "could not read {len} bytes at offset {offset} of {path:?}: it has changed since it was opened; open it \
         again, or have its writer make a new file and rename that into place"
    )]
    #[non_exhaustive]
    Changed {
        /// The path that the file was opened by.
        path: PathBuf,
        /// Where the read started.
        offset: u64,
        /// The length of the read.
        len: u64,
    },

    /// A split or a slice does not lie within the buffer.
    #[error("could not {action}: {}", describe(*len, path))]
    #[non_exhaustive]
    OutOfRange {
        /// What was attempted, with its positions.
        action: String,
        /// The length of the buffer.
        len: usize,
        /// The file, if the buffer is a window of one.
        path: Option<PathBuf>,
    },

    /// A destination is not exactly as long as the buffer.
    #[error("could not copy into {into} bytes: {}; slice one to the length of the other", describe(*len, path))]
    #[non_exhaustive]
    LengthMismatch {
        /// The length of the buffer.
        len: usize,
        /// The length of the destination, in bytes.
        into: usize,
        /// The file, if the buffer is a window of one.
        path: Option<PathBuf>,
    },

    /// The buffer is not a whole number of elements.
    #[error("{}, which is not a whole number of {element} ({size} bytes each)", describe(*len, path))]
    #[non_exhaustive]
    ElementSize {
        /// The name of the element type.
        element: &'static str,
        /// The size of one element.
        size: usize,
        /// The length of the buffer.
        len: usize,
        /// The file, if the buffer is a window of one.
        path: Option<PathBuf>,
    },

    /// The buffer does not start where an element can.
    #[error(
        "a view of {element} needs an alignment of {needed}, and the buffer has {found}; use into_vec or \
         copy_into, which work at any alignment"
    )]
    #[non_exhaustive]
    Misaligned {
        /// The name of the element type.
        element: &'static str,
        /// The alignment of the element type.
        needed: usize,
        /// The alignment of the buffer.
        found: usize,
    },

    /// An allocation cannot be met.
    #[error(
        "could not allocate {len} bytes{}: {detail}",
        path.as_ref().map_or(String::new(), |path| format!(" to load {path:?} (chunks and copy_into need less)"))
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// How much was asked for.
        len: usize,
        /// Who refused.
        detail: String,
        /// The file that was to be loaded, if any.
        path: Option<PathBuf>,
    },

    /// Another process could still change this memory, so it cannot be lent as a slice.
    #[error("the descriptor is not memory sealed with F_SEAL_WRITE and F_SEAL_SHRINK: {found}")]
    #[non_exhaustive]
    NotSealed {
        /// What the descriptor is.
        found: String,
    },

    /// An argument can never be right, such as an alignment of 3 or chunks of no bytes.
    #[error("{operation}: {detail}")]
    #[non_exhaustive]
    InvalidArgument {
        /// The call that was refused.
        operation: &'static str,
        /// What was found and what is needed.
        detail: String,
    },

    /// An error of another process, of which only the message has travelled.
    #[error("{detail}")]
    #[non_exhaustive]
    Elsewhere {
        /// Where it happened, and what.
        detail: String,
    },

    /// The system refused something that concerns no named file.
    #[error("could not {action}: {cause}")]
    #[non_exhaustive]
    System {
        /// What was attempted.
        action: String,
        /// The system's answer.
        cause: Arc<io::Error>,
    },
}

fn describe(len: usize, path: &Option<PathBuf>) -> String {
    match path {
        Some(path) => format!("the window of {path:?} has {len} bytes"),
        None => format!("the buffer has {len} bytes"),
    }
}

impl Error {
    /// For the other crates of the workspace. Not covered by any promise of stability.
    #[doc(hidden)]
    pub fn elsewhere(detail: impl Into<String>) -> Self {
        Self::Elsewhere { detail: detail.into() }
    }

    #[cold]
    pub(crate) fn out_of_memory(len: usize, detail: impl Into<String>) -> Self {
        Self::OutOfMemory { len, detail: detail.into(), path: None }
    }

    #[cold]
    pub(crate) fn system(action: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Self::System { action: action.into(), cause: Arc::new(cause.into()) }
    }

    /// Names the file that a failed allocation was for.
    pub(crate) fn loading(mut self, file: Option<PathBuf>) -> Self {
        if let Self::OutOfMemory { path, .. } = &mut self {
            *path = file;
        }
        self
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let variant = match self {
            Self::File { .. } => "File",
            Self::NotAFile { .. } => "NotAFile",
            Self::PastEnd { .. } => "PastEnd",
            Self::Shrunk { .. } => "Shrunk",
            Self::Changed { .. } => "Changed",
            Self::OutOfRange { .. } => "OutOfRange",
            Self::LengthMismatch { .. } => "LengthMismatch",
            Self::ElementSize { .. } => "ElementSize",
            Self::Misaligned { .. } => "Misaligned",
            Self::OutOfMemory { .. } => "OutOfMemory",
            Self::NotSealed { .. } => "NotSealed",
            Self::InvalidArgument { .. } => "InvalidArgument",
            Self::Elsewhere { .. } => "Elsewhere",
            Self::System { .. } => "System",
        };
        write!(f, "{variant}: {self}")
    }
}
