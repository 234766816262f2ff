//! How teams, transfers and messages are named, in shared memory and on the wire.

/// The same on all of a team's ranks. The world is 0.
pub(crate) type TeamId = u64;

pub(crate) const WORLD: TeamId = 0;

pub(crate) type TransferId = u32;

/// Messages of different lanes never match each other's receives.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Lane {
    #[default]
    User,
    /// The steps of collectives in a team on several nodes.
    Collective,
}

/// What a message says about itself.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Label {
    pub(crate) from: usize,
    pub(crate) tag: u32,
    pub(crate) lane: Lane,
    /// What a binding has said of its type and shape, or 0.
    pub(crate) contents: u16,
    pub(crate) bytes: usize,
}

impl Label {
    pub(crate) fn wire_tag(self) -> u64 {
        u64::from(self.contents) << 48 | (self.lane as u64) << 32 | u64::from(self.tag)
    }

    #[inline]
    pub(crate) fn from_wire(from: usize, tag: u64, bytes: usize) -> Option<Self> {
        let lane = *[Lane::User, Lane::Collective].get(usize::from((tag >> 32) as u16))?;
        Some(Self { from, tag: tag as u32, lane, contents: (tag >> 48) as u16, bytes })
    }
}
