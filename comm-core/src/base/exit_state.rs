//! The ways in which a rank can be gone from a team or a job.

/// How a rank came to be gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExitState {
    Left = 1,
    Failed,
    Panicked,
    Died,
    /// Its link broke.
    CutOff,
    /// A link never reached it, which is also how a rank looks that left in good order before it was called.
    Unreached,
    /// It has found a mismatch that the other ranks in the collective cannot find for themselves.
    Disagreed,
}

impl ExitState {
    /// Whether something is sure to have gone wrong.
    pub(crate) fn is_failure(self) -> bool {
        !matches!(self, Self::Left | Self::Unreached)
    }

    pub(crate) fn from_code(code: u32) -> Option<Self> {
        [Self::Left, Self::Failed, Self::Panicked, Self::Died, Self::CutOff, Self::Unreached, Self::Disagreed]
            .into_iter()
            .find(|&exit_state| exit_state as u32 == code)
    }
}

/// Why a member is out of the team: the exit state of `rank`, which is that member or the first cause of
/// its failure.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Departure {
    pub(crate) rank: usize,
    pub(crate) exit_state: ExitState,
}
