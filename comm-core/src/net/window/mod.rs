//! The symmetric memory that ranks on other nodes can reach.

mod reaching;
mod serving;
mod turns;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(super) use self::reaching::Flushes;
pub(crate) use self::reaching::fence;
pub(super) use self::serving::Writing;
pub(super) use self::turns::Turns;
use super::{Lent, LockedLink};
use crate::base::copy::Copier;
use crate::base::label::TeamId;
use crate::seam::link::{Link, Native};

/// The same on all of a team's ranks.
pub(crate) type WindowId = u64;

/// Keeps the memory of a window mapped.
pub(super) type Memory = Arc<dyn Send + Sync>;

/// This rank's part of a region.
pub(super) struct Window {
    team: TeamId,
    region: Memory,
    memory: Lent,
    copier: Copier,
    /// Whether it is only kept mapped, for native transfers that peers may still have under way.
    is_closed: bool,
    /// Whether this rank has stopped making native transfers with the team's windows.
    is_retired: bool,
    own_key: Option<Vec<u8>>,
    /// The peers whose key has been asked for, and whether it has been learnt.
    keys: BTreeMap<usize, bool>,
    /// For each peer: the count of writes to it after the last native put into this window.
    native_puts: BTreeMap<usize, u64>,
}

fn native(link: &mut Option<Box<dyn Link>>) -> Option<&mut dyn Native> {
    link.as_mut()?.native()
}

impl LockedLink {
    /// Lets the team's other nodes reach `memory`, which lies in `region`.
    pub(crate) fn open_window(
        &mut self,
        team: TeamId,
        id: WindowId,
        region: Memory,
        memory: Lent,
        copier: Copier,
    ) {
        let (own_key, keys, native_puts) = Default::default();
        let window = Window {
            team,
            region,
            memory,
            copier,
            is_closed: false,
            is_retired: false,
            own_key,
            keys,
            native_puts,
        };
        if let Some(channel) = self.state.channels.get_mut(&team).filter(|it| it.is_open()) {
            channel.windows.insert(id);
            self.state.windows.insert(id, window);
        }
    }

    /// Whether a native put of this rank may yet land in the window. Unlike a frame, it would not find out that that is gone.
    pub(crate) fn is_putting_into(&self, id: WindowId) -> bool {
        let mut puts = self.state.windows.get(&id).into_iter().flat_map(|window| &window.native_puts);
        puts.any(|(&peer, &writes)| self.loss_of(peer).is_none() && !self.has_landed(peer, writes))
    }

    /// Forgets a window that no rank will use again.
    pub(crate) fn remove_window(&mut self, id: WindowId) {
        if let Some(native) = native(&mut self.link) {
            native.conceal(id);
        }
        let window = self.state.windows.remove(&id);
        if let Some(channel) = window.and_then(|window| self.state.channels.get_mut(&window.team)) {
            channel.windows.remove(&id);
        }
    }

    /// Starts no more native transfers with the team's windows.
    pub(crate) fn retire_windows_of(&mut self, team: TeamId) {
        for id in self.state.channels.get(&team).iter().flat_map(|channel| &channel.windows) {
            self.state.windows.entry(*id).and_modify(|window| window.is_retired = true);
        }
    }

    pub(super) fn close_windows_of(&mut self, team: TeamId) {
        for id in self.state.channels[&team].windows.clone() {
            match self.state.windows.get_mut(&id) {
                Some(window) if window.own_key.is_some() => window.is_closed = true,
                _ => self.remove_window(id),
            }
        }
    }
}
