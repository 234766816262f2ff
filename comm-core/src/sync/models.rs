//! The protocols under loom.
