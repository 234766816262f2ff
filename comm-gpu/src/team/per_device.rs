//! What all of a process's teams on one GPU share, since a wait of any can keep the driver from serving the rest.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use comm_core::{Error, Result};

use super::Health;
use super::stream_state::StreamStates;
use crate::local::{Activity, programs_streams};
use crate::staging::RequestRing;
use crate::tracker::lock;
use crate::{Device, Stream};

/// How long a stall is assumed to go on. A driver that has one hardware queue stalls in every sleep.
const STALL_LASTS: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct PerDevice {
    /// Zeroes local arrays.
    pub(crate) stream: Stream,
    pub(crate) requests: RequestRing,
    teams: Mutex<Vec<(Weak<Health>, Weak<StreamStates>)>>,
    stalled_at: Mutex<Option<Instant>>,
}

static ALL: Mutex<Vec<Weak<PerDevice>>> = Mutex::new(Vec::new());

fn find_in(all: &[Weak<PerDevice>], device: &Device) -> Option<Arc<PerDevice>> {
    all.iter().filter_map(Weak::upgrade).find(|found| found.stream.device() == device)
}

impl PerDevice {
    /// There is one while a [`Gpu`](crate::Gpu) lives on the device.
    pub(crate) fn find(device: &Device) -> Option<Arc<Self>> {
        let all = lock(&ALL).clone();
        find_in(&all, device)
    }

    pub(super) fn get(device: &Device) -> Result<Arc<Self>> {
        let mut all = lock(&ALL);
        if let Some(found) = find_in(&all, device) {
            return Ok(found);
        }
        let stream = device.urgent_stream()?;
        let requests = RequestRing::new(&stream)?;
        let made = Arc::new(Self { stream, requests, teams: Mutex::default(), stalled_at: Mutex::default() });
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&made));
        Ok(made)
    }

    /// Adds a team, and prepares it for the streams that there are.
    pub(super) fn add_team(&self, health: &Arc<Health>, states: &Arc<StreamStates>) -> Result<()> {
        let mut teams = lock(&self.teams);
        teams.retain(|(_, states)| states.strong_count() > 0);
        teams.push((Arc::downgrade(health), Arc::downgrade(states)));
        drop(teams);
        programs_streams(self.stream.device()).iter().try_for_each(|activity| states.prepare(activity))
    }

    /// Prepares every team for a new stream of the program's.
    pub(crate) fn add_stream(&self, activity: &Arc<Activity>) -> Result<()> {
        let teams = lock(&self.teams).clone();
        teams
            .iter()
            .filter_map(|(_, states)| states.upgrade())
            .try_for_each(|states| states.prepare(activity))
    }

    /// Fails every team, because the device runs nothing more.
    pub(crate) fn fail(&self, error: &Error) {
        let teams = lock(&self.teams).clone();
        teams
            .iter()
            .filter_map(|(health, _)| health.upgrade())
            .for_each(|health| _ = health.fail(error.clone()));
    }

    /// Notes that the driver is holding up the work of a team's launcher thread.
    pub(super) fn note_stall(&self) {
        *lock(&self.stalled_at) = Some(Instant::now());
    }

    /// Whether waits must do without those threads.
    pub(super) fn is_stalled(&self) -> bool {
        lock(&self.stalled_at).is_some_and(|then| then.elapsed() < STALL_LASTS)
    }
}
