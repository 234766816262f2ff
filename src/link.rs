//! The choice of the link between nodes.

use comm_core::internal::{Bootstrap, Enrolment, Link};

use crate::{Error, Result};

pub(crate) fn open(_: &Enrolment<'_>, _: &mut dyn Bootstrap) -> Result<Box<dyn Link>> {
    Err(Error::startup("this build has no link between nodes"))
}
