//! The patterns, through the public API and against serial answers.

mod npy;
