//! Non-blocking calls. Each is a transfer of the team's endpoint or a ticket of its engine, whoever keeps its buffers
//! alive: a [`Scope`], which borrows them, or a [`Pending`], which owns them.

mod calls;
mod collectives;
mod owned;
mod pending;
mod request;
mod scope;
mod waiting;

pub use self::calls::{Received, received};
pub(super) use self::owned::OwnedRequests;
pub use self::pending::Pending;
pub use self::request::Request;
pub use self::scope::Scope;
pub use self::waiting::{Waitable, wait_any, wait_some};
use crate::base::label::TransferId;
use crate::collective::Ticket;

/// What a request is known by in its team.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    /// It was complete at once, or has been finished.
    Nothing,
    Transfer(TransferId),
    Collective(Ticket),
}
