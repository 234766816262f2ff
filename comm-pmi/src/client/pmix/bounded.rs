//! Puts a deadline on calls that have none.

use std::sync::mpsc::{self, RecvTimeoutError};

use comm_core::{Error, Result};

use crate::client::patience::Patience;
use crate::support;

/// Runs `call` on a thread of its own, which is abandoned if `patience` runs out.
///
/// That thread blocks signals, and the library's progress thread inherits its mask. So neither takes one
/// of the program's signals, and a write to a server that has gone cannot end the process with SIGPIPE.
pub(super) fn call<R: Send + 'static>(
    patience: &Patience,
    call: impl FnOnce() -> Result<R> + Send + 'static,
) -> Result<R> {
    let (sender, receiver) = mpsc::channel();
    let thread = support::spawn("unicomm-pmix", move || _ = sender.send(call()))?;
    let mut wait = patience.begin();
    loop {
        match receiver.recv_timeout(wait.next()?) {
            Ok(outcome) => {
                _ = thread.join();
                return outcome;
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::startup("the thread for PMIx panicked"));
            }
        }
    }
}
