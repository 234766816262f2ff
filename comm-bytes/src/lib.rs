//! Aligned, file-backed, shared and pooled buffers behind one type, [`Bytes`].
//!
//! ```
//! use comm_bytes::Bytes;
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("mesh.bin");
//! # std::fs::write(&path, bytemuck::cast_slice(&[1.0f32, 2.0, 3.0, 4.0]))?;
//! let file = Bytes::from_file(&path, 0, 16)?; // opens the file and reads nothing
//! let (_, mine) = file.split_at(8)?; // still nothing
//! assert_eq!(mine.view::<f32>()?, [3.0, 4.0]); // reads these eight bytes
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("unicomm supports Linux on x86-64 and aarch64 only");

mod allocation;
mod backing;
mod buffer;
#[cfg(feature = "bytes")]
mod bytes_crate;
mod compare;
mod error;
mod file;
mod headroom;
mod mapped;
mod memory_file;
mod pool;
mod shared;
mod split;
mod typed;
mod version;

pub use backing::{Backing, Storage};
pub use buffer::Bytes;
pub use error::Error;
pub use pool::Pool;
pub use shared::SharedMemory;
pub use split::Chunks;

/// What the other crates of the workspace build on. Not covered by any promise of stability.
#[doc(hidden)]
pub mod internal {
    pub use crate::buffer::{copy_to_pointer, read_unloaded};
    pub use crate::headroom::{check as check_headroom, control_groups, first_touch_can_fail, headroom};
    pub use crate::memory_file::{HUGE_PAGE, Mapping, MemoryFile, each_used};
    pub use crate::typed::count_of;
}
