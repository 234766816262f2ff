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
    Deadlocked,
    /// It has revoked the team.
    Revoked,
    /// Its connection was reset, as by its death or by a firewall.
    Reset,
}

/// The highest [certainty](ExitState::certainty).
pub(crate) const CERTAIN: u8 = 2;

impl ExitState {
    /// Whether something is sure to have gone wrong.
    pub(crate) fn is_failure(self) -> bool {
        !matches!(self, Self::Left | Self::Unreached)
    }

    /// What is said of a rank can be overruled by what ranks higher here: a guess, the decision to give it up, and evidence.
    pub(crate) fn certainty(self) -> u8 {
        match self {
            Self::Reset | Self::Unreached => 0,
            Self::CutOff => 1,
            _ => CERTAIN,
        }
    }

    pub(crate) fn from_code(code: u32) -> Option<Self> {
        use ExitState::*;
        let all = [Left, Failed, Panicked, Died, CutOff, Unreached, Disagreed, Deadlocked, Revoked, Reset];
        all.into_iter().find(|&exit_state| exit_state as u32 == code)
    }
}

/// Why a member is out of the team: the exit state of `rank`, which is that member or the first cause of
/// its failure.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Departure {
    pub(crate) rank: usize,
    pub(crate) exit_state: ExitState,
}

impl Departure {
    /// Whether `member`, which is out for this reason, has failed. One that lost another has, even if that other only left.
    pub(crate) fn is_failure_of(self, member: usize) -> bool {
        self.exit_state.is_failure() || self.rank != member
    }
}

/// That a rank is out of the job or of a team, and the first cause of that.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Exit {
    pub(crate) rank: usize,
    pub(crate) exit_state: ExitState,
    pub(crate) cause: Departure,
}

impl Exit {
    /// With no cause but the rank's own.
    pub(crate) fn new(rank: usize, exit_state: ExitState) -> Self {
        Self { rank, exit_state, cause: Departure { rank, exit_state } }
    }

    /// Never 0, and below 2^56.
    pub(crate) fn pack(self) -> u64 {
        let half = |rank: usize, exit_state: ExitState| (rank as u64) << 4 | exit_state as u64;
        half(self.cause.rank, self.cause.exit_state) << 28 | half(self.rank, self.exit_state)
    }

    /// `None` unless the word is an exit among `size` ranks.
    pub(crate) fn unpack(word: u64, size: usize) -> Option<Self> {
        let half = |bits: u64| {
            let exit_state = ExitState::from_code(bits as u32 & 15)?;
            (bits >> 4 < size as u64).then_some(Departure { rank: (bits >> 4) as usize, exit_state })
        };
        let Departure { rank, exit_state } = half(word % (1 << 28))?;
        Some(Self { rank, exit_state, cause: half(word >> 28)? })
    }
}
