//! The symmetric memory that ranks on other nodes can reach.

mod reaching;
mod serving;

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;

pub(super) use self::serving::Writing;
use super::LockedLink;
use crate::base::copy::Copier;
use crate::base::label::TeamId;
use crate::shm::Region;

/// The same on all of a team's ranks.
pub(crate) type WindowId = u64;

/// This rank's part of a region.
pub(super) struct Window {
    team: TeamId,
    region: Arc<Region>,
    memory: NonNull<[u8]>,
    copier: Copier,
    /// Whether it is only kept mapped, for native transfers that peers may still have under way.
    is_closed: bool,
    /// Whether this rank has stopped making native transfers with the team's windows.
    is_retired: bool,
    own_key: Option<Vec<u8>>,
    /// The peers whose key has been asked for, and whether it has been learnt.
    keys: BTreeMap<usize, bool>,
}

impl LockedLink {
    /// Lets the team's other nodes reach `memory`, which lies in `region`.
    pub(crate) fn open_window(
        &mut self,
        team: TeamId,
        id: WindowId,
        region: Arc<Region>,
        memory: NonNull<[u8]>,
        copier: Copier,
    ) {
        let (own_key, keys) = Default::default();
        let window =
            Window { team, region, memory, copier, is_closed: false, is_retired: false, own_key, keys };
        if self.is_open(team) {
            self.state.windows.insert(id, window);
        }
    }

    /// Forgets a window that no rank will use again.
    pub(crate) fn remove_window(&mut self, id: WindowId) {
        if let Some(native) = self.link.as_mut().and_then(|link| link.native()) {
            native.conceal(id);
        }
        self.state.windows.remove(&id);
    }

    /// Starts no more native transfers with the team's windows.
    pub(crate) fn retire_windows_of(&mut self, team: TeamId) {
        self.state
            .windows
            .values_mut()
            .filter(|window| window.team == team)
            .for_each(|window| window.is_retired = true);
    }

    pub(super) fn close_windows_of(&mut self, team: TeamId) {
        let mut unexposed = Vec::new();
        for (&id, window) in self.state.windows.iter_mut().filter(|(_, window)| window.team == team) {
            window.is_closed = true;
            unexposed.extend(window.own_key.is_none().then_some(id));
        }
        unexposed.into_iter().for_each(|id| self.remove_window(id));
    }
}
