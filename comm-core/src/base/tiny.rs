//! The build for tests in which rings are tiny and counters wrap early: `--cfg unicomm_tiny`.

/// `usual`, but `tiny` in that build.
pub(crate) const fn or_tiny<T: Copy>(usual: T, tiny: T) -> T {
    if cfg!(unicomm_tiny) { tiny } else { usual }
}

/// Where a wrapping counter starts: at zero, but in that build `steps` before it wraps.
pub(crate) const fn first_count(steps: usize) -> u32 {
    or_tiny(0, (steps as u32).wrapping_neg())
}
