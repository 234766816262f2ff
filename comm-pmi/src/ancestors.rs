//! The processes above this one, among which is its launcher.

use std::fs;

/// The ids of this process's parent, of its parent, and so on, as far as `/proc` shows them.
pub(crate) fn of_this_process() -> impl Iterator<Item = u32> {
    let parent = |process: &u32| {
        let status = fs::read(format!("/proc/{process}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    // The bound matters only if ids are reused during the walk.
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent)
        .take_while(|&id| id != 0)
        .take(64)
}
