//! The kinds of memory behind a buffer, and the trait that adds one.

use std::any::Any;

/// What a [`Bytes`](crate::Bytes) keeps its contents in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backing {
    /// Aligned heap memory. The private copy that `modify` makes is of this kind too.
    Heap,
    /// The allocation of a `Vec`, taken without a copy.
    Vec,
    /// Data that lives as long as the program.
    Static,
    /// A window of a file, read on first use.
    File,
    /// A window of a file, mapped.
    Mapped,
    /// Sealed memory that other processes may have mapped too.
    Shared,
    /// Memory that goes back to a [`Pool`](crate::Pool).
    Pool,
    /// A [`Storage`] from another crate, by the name that it gives itself.
    Other(&'static str),
}

/// Memory that another crate can put behind a [`Bytes`](crate::Bytes).
///
/// The value is dropped with the last buffer that refers to it. Both slices must be the same bytes,
/// at the same address and of the same length, on every call. A storage that breaks this rule gets
/// errors or wrong contents, and nothing worse.
///
/// ```
/// use comm_bytes::{Backing, Bytes, Storage};
///
/// struct Text(String);
///
/// impl Storage for Text {
///     fn backing(&self) -> Backing {
///         Backing::Other("text")
///     }
///     fn as_slice(&self) -> &[u8] {
///         self.0.as_bytes()
///     }
/// }
///
/// let bytes = Bytes::from_storage(Text("unicomm".into())).slice(3..)?;
/// assert_eq!(bytes.read()?, b"comm");
/// assert!(bytes.storage::<Text>().is_some());
/// # Ok::<(), comm_bytes::Error>(())
/// ```
pub trait Storage: Any + Send + Sync {
    /// What buffers over this storage report: [`Backing::Other`] with a name.
    fn backing(&self) -> Backing;

    /// The contents.
    fn as_slice(&self) -> &[u8];

    /// The contents, if they may be changed in place. With `None`, `modify` copies them to the heap.
    fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        None
    }
}
