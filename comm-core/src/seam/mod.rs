//! What back ends implement: `Bootstrap` and `Link`.

pub(crate) mod bootstrap;
pub(crate) mod closing;
pub(crate) mod link;
pub(crate) mod roster;
pub(crate) mod runs;
