//! The ways to start a job, with real processes.

mod again;
mod grow;
mod init;
mod large;
mod processes;
mod rendezvous;
mod versions;
