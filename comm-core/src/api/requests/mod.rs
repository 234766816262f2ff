//! Non-blocking calls. Each is a transfer of the team's endpoint or a ticket of its engine, whoever keeps its buffers
//! alive: a [`Scope`], which borrows them, or a [`Pending`], which owns them.

mod calls;
mod owned;
mod pending;
mod request;
mod scope;
mod waiting;

use std::cell::Cell;

pub use self::calls::{Received, received};
pub(super) use self::owned::OwnedRequests;
pub use self::pending::Pending;
pub(super) use self::request::Output;
pub use self::request::Request;
pub use self::scope::Scope;
pub use self::waiting::{Waitable, wait_any, wait_some};
use crate::base::label::TransferId;
use crate::collective::Ticket;
use crate::p2p::Endpoint;
use crate::progress::ListId;

/// What a request is known by in its team.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    /// It was complete at once, or has been finished.
    Nothing,
    Transfer(TransferId),
    Collective(Ticket),
}

/// The transfers of a scope, or of a team's owned requests. It is opened for the first.
#[derive(Default)]
struct List(Cell<Option<ListId>>);

impl List {
    #[inline]
    fn open(&self, endpoint: &mut Endpoint) -> ListId {
        let list = self.0.get().unwrap_or_else(|| endpoint.open_list());
        self.0.set(Some(list));
        list
    }
}
