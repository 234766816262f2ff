//! What graphs need. The vendor replays them, on any stream and at any time, even after their team has ended.

use std::mem::offset_of;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};

use comm_core::{Error, Result};

use super::{Gpu, Health, Kernels};
use crate::Device;
use crate::kernels::{Own, Status};
use crate::local::Allocation;
use crate::tracker::lock;

/// All that a team's kernels touch before they find that the team has ended. It lasts as long as the process.
struct Captured {
    status: Arc<Allocation>,
    health: Weak<Health>,
    _kernels: Arc<Kernels>,
}

static CAPTURED: Mutex<Vec<Captured>> = Mutex::new(Vec::new());

impl Gpu {
    /// Whether a call of the team has ever met a stream that was being captured.
    pub(crate) fn has_graphs(&self) -> bool {
        self.is_captured.get()
    }

    pub(super) fn note_capture(&self) {
        if self.is_captured.replace(true) {
            return;
        }
        let status = self.health.status.clone();
        status.unlist();
        self.kernels.unlist();
        lock(&CAPTURED).push(Captured {
            status,
            health: Arc::downgrade(&self.health),
            _kernels: self.kernels.clone(),
        });
    }

    /// Queues the store after which a replay only reports that it is too late. The team's memory is freed only
    /// once the streams are idle, and so after it.
    pub(super) fn end_graphs(&self) -> Result<()> {
        if !self.is_captured.take() {
            return Ok(());
        }
        let failed = self.kernels.team.own + offset_of!(Own, failed) as u64;
        // SAFETY: the word is never freed.
        unsafe { self.device.enter()?.fill(failed, 1, size_of::<u64>(), self.control.raw()) }
    }
}

/// How often each such team's kernels had failed when a stream last looked. Nobody knows which stream a graph
/// ran on, so each of the device's streams reports it once.
#[derive(Debug, Default)]
pub(crate) struct Replays(Mutex<Vec<u64>>);

impl Replays {
    pub(crate) fn new(device: &Device) -> Self {
        let replays = Self::default();
        _ = replays.check(device);
        replays
    }

    pub(crate) fn check(&self, device: &Device) -> Result<()> {
        let (all, mut seen, mut failed) = (lock(&CAPTURED), lock(&self.0), None);
        seen.resize(all.len(), 0);
        for (team, seen) in all.iter().zip(seen.iter_mut()).filter(|(team, _)| team.status.device() == device)
        {
            let spoilt = team.status.word(offset_of!(Status, spoilt) / 8).load(SeqCst);
            if std::mem::replace(seen, spoilt) != spoilt {
                failed = Some(team.health.clone());
            }
        }
        drop((all, seen));
        let Some(health) = failed else { return Ok(()) };
        health.upgrade().filter(|health| !health.has_ended_well()).map_or(Ok(()), |health| health.check())?;
        Err(Error::unusable(
            "a graph has done nothing, or not all its work, because the Gpu whose calls it holds has been \
             finalized or dropped",
        ))
    }
}
