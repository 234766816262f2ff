//! The atomics, futex and clock of the build for loom.
