//! The ways to start a job, with real processes.

mod again;
mod init;
mod large;
mod processes;
mod rendezvous;
mod versions;
