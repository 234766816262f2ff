//! Starting, feeding and ending a rank's [`Trace`](crate::group::trace::Trace).

mod calls;
mod setup;

pub(crate) use self::calls::OpenCalls;
