//! Delivers what a rank has sent, if its process exits while the link is open.
//!
//! The kernel resets a closed socket that the peer still writes to, and drops what it has yet to transmit.

use std::sync::{Arc, Mutex, Once, TryLockError, Weak};
use std::time::{Duration, Instant};

use super::progress::Shared;
use crate::base::exit::{PATIENCE_AT_EXIT, at_exit};
use crate::base::system::lock;

const NAP: Duration = Duration::from_millis(1);

static OPEN: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());

pub(super) fn deliver_at_exit(shared: &Arc<Shared>) {
    static HANDLER: Once = Once::new();
    let mut open = lock(&OPEN);
    open.retain(|shared| shared.strong_count() > 0);
    open.push(Arc::downgrade(shared));
    HANDLER
        .call_once(|| at_exit(|_| lock(&OPEN).iter().filter_map(Weak::upgrade).for_each(|it| deliver(&it))));
}

/// It leaves the link open, for a later handler that finalizes.
fn deliver(shared: &Shared) {
    // The link's library is about to be torn down.
    shared.stop_serving();
    let (mut least, mut since) = (usize::MAX, Instant::now());
    while since.elapsed() < PATIENCE_AT_EXIT {
        // This very thread may hold the lock, if it exits from a signal handler.
        match shared.locked.try_lock() {
            Ok(mut locked) => {
                let left = locked.link.as_mut().map_or(0, |link| link.undelivered());
                if left == 0 {
                    return;
                } else if left < least {
                    (least, since) = (left, Instant::now());
                }
            }
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Poisoned(_)) => return,
        }
        std::thread::sleep(NAP);
    }
}
