//! What the TCP link and the TCP rendezvous share in order to admit only the job's ranks.

mod acceptor;
mod events;
mod handshake;
mod partial;

pub use self::acceptor::{Acceptor, Caller, MOST_STRANGERS, Policy, local_address};
pub use self::events::{Events, NO_TIME, Source, Watched};
pub use self::handshake::{Answer, Claim, Credentials, Greeting, SignedClaim, Verdict};
pub use self::partial::{Partial, say};
