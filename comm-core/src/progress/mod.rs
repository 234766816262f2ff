//! How calls come to an end: the one routine through which every call waits, the table of requests, and the helper
//! thread that drives them while their owner computes.

mod backoff;
mod biased;
mod caller;
mod driver;
mod helper;
mod requests;
mod traced;
mod verdict;
mod wait;

pub(crate) use backoff::{LONGEST_NAP, may_nap};
pub(crate) use biased::{Biased, Borrowed, Taken};
pub(crate) use caller::Caller;
pub(crate) use driver::{Driver, OpenScope, open_scopes};
pub(crate) use helper::{Background, Helper};
pub(crate) use requests::{ListId, Requests};
pub(crate) use verdict::Verdict;
pub(crate) use wait::{Awaited, Lull, Rest, Step, WAIT_ANY, Waiter, Watchdog};
