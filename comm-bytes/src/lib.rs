//! Aligned, file-backed, shared and pooled buffers.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("unicomm supports Linux on x86-64 and aarch64 only");

mod memory_file;

/// What the other crates of the workspace build on. Not covered by any promise of stability.
#[doc(hidden)]
pub mod internal {
    pub use crate::memory_file::{HUGE_PAGE, Mapping, MemoryFile};
}
