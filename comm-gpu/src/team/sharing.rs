//! Whether other ranks of the job, in any team, use this rank's GPU.

use std::sync::atomic::Ordering::Relaxed;

use comm_core::internal::Watch;

use crate::Device;

/// In place of the one rank that has opened a device.
const SEVERAL: u64 = u32::MAX as u64;

/// A device's entry in the node's table: a hash of its UUID, above the rank that has opened it.
#[derive(Debug)]
pub(super) struct Sharing(Option<usize>);

impl Sharing {
    /// Enters this rank as a user of `device`, for the rest of the job.
    pub(super) fn join(watch: &Watch, device: &Device) -> Self {
        let hash: [u64; 4] = bytemuck::cast(hmac_sha256::Hash::hash(&device.info().uuid));
        let (key, me) = (hash[0] & !SEVERAL, watch.place_on_node() as u64 + 1);
        let enter = |entry: u64| match entry {
            0 => Some(key | me),
            _ if entry & !SEVERAL != key => None,
            _ => Some(if entry == key | me { entry } else { key | SEVERAL }),
        };
        Self(
            watch.device_users().iter().position(|entry| entry.fetch_update(Relaxed, Relaxed, enter).is_ok()),
        )
    }

    /// It can become true at any time.
    #[inline]
    pub(super) fn is_shared(&self, watch: &Watch) -> bool {
        self.0.is_some_and(|at| watch.device_users()[at].load(Relaxed) & SEVERAL == SEVERAL)
    }
}
