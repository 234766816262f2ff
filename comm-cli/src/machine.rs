//! What this machine is, in words.

use std::{env, fs};

pub(crate) fn system() -> String {
    format!("Linux {} {}", rustix::system::uname().release().to_string_lossy(), env::consts::ARCH)
}

pub(crate) fn cpu_model() -> Option<String> {
    let listing = fs::read_to_string("/proc/cpuinfo").ok()?;
    let (_, name) = listing.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'))?;
    Some(name.trim().to_owned())
}
