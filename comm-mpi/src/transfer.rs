//! A call under way, and the matching of receives to messages.
//!
//! No library may be given a buffer that is shorter than its message: Open MPI 4 and 5 write past the
//! end, and MPICH 5 may report success. So a receive waits here until a probe has shown its message's
//! length, and every wait of this crate matches all the receives of its thread.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::rc::Rc;

use comm_core::internal::{status, warn};
use comm_core::{Error, Result};

use crate::extent::Extent;
use crate::raw::{Handle, RawStatus};
use crate::runtime::{Access, Runtime};
use crate::{Communicator, Status};

/// The polls after which a wait starts to offer its core to other ranks.
const POLLS_BEFORE_YIELDING: u32 = 64;

thread_local! {
    /// In the order in which they were started. A scope keeps its communicator on one thread.
    /// It has no destructor, so that calls from other destructors still find it.
    static UNMATCHED: RefCell<ManuallyDrop<Vec<(Receive, Transfer)>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

#[derive(Clone, Debug)]
pub(crate) struct Transfer(Rc<RefCell<State>>);

#[derive(Debug)]
enum State {
    Unmatched,
    /// The library has the buffer. `_discarded` stands in for one that was too short.
    Moving {
        request: Handle,
        outcome: Result<Status>,
        _discarded: Vec<u8>,
    },
    Done(Result<Status>),
    Reported,
}

/// The arguments of a receive, with the source and tag as the library numbers them.
pub(crate) struct Receive {
    pub(crate) communicator: Handle,
    pub(crate) from: c_int,
    pub(crate) tag: c_int,
    pub(crate) data: *mut c_void,
    pub(crate) bytes: usize,
    pub(crate) element_bytes: usize,
}

/// A message that a probe has found.
#[derive(Clone, Copy)]
struct Arrival {
    from: c_int,
    tag: c_int,
    bytes: usize,
}

impl Transfer {
    /// Follows a request that has no status to give.
    ///
    /// # Safety
    ///
    /// The request is pending and nobody else's, and its buffers last until the transfer is over.
    pub(crate) unsafe fn of(request: Handle) -> Self {
        let outcome = Ok(status(0, 0, 0));
        Self(Rc::new(RefCell::new(State::Moving { request, outcome, _discarded: Vec::new() })))
    }

    /// # Safety
    ///
    /// Until the transfer is over, any bytes may be written to the buffer, and only this thread uses the
    /// communicator.
    pub(crate) unsafe fn receive(mpi: &Access, receive: Receive) -> Self {
        let transfer = Self(Rc::new(RefCell::new(State::Unmatched)));
        UNMATCHED.with_borrow_mut(|unmatched| unmatched.push((receive, transfer.clone())));
        match_receives(mpi);
        transfer
    }

    /// Moves this thread's calls along, and says whether this one is over.
    pub(crate) fn poll(&self, communicator: &Communicator) -> bool {
        if matches!(*self.0.borrow(), State::Done(_) | State::Reported) {
            return true;
        }
        let mpi = match communicator.enter("wait") {
            Ok(mpi) => mpi,
            Err(error) if self.cancel() => {
                self.0.replace(State::Done(Err(error)));
                return true;
            }
            Err(error) => give_up(communicator.user.runtime(), communicator.rank(), &error.to_string()),
        };
        match_receives(&mpi);
        let state = &mut *self.0.borrow_mut();
        let State::Moving { request, outcome, .. } = state else { return !matches!(state, State::Unmatched) };
        // SAFETY: the request is pending, and only this transfer has it.
        let code = unsafe { mpi.functions.test(request, &mut 0, &mut RawStatus::default()) };
        match (mpi.check("MPI_Test", code), *request == mpi.constants.no_request) {
            (tested, true) => *state = State::Done(tested.and(outcome.clone())),
            (Ok(()), false) => return false,
            (Err(error), false) => {
                drop(mpi);
                give_up(communicator.user.runtime(), communicator.rank(), &error.to_string())
            }
        }
        true
    }

    /// Waits until it is over, and gives its outcome unless that has been given before.
    pub(crate) fn finish(&self, communicator: &Communicator) -> Option<Result<Status>> {
        let mut polls = 0;
        while !self.poll(communicator) {
            if polls < POLLS_BEFORE_YIELDING { polls += 1 } else { std::thread::yield_now() }
        }
        match self.0.replace(State::Reported) {
            State::Done(outcome) => Some(outcome),
            _ => None,
        }
    }

    /// Takes back a receive that has no message yet, and says whether this was one.
    pub(crate) fn cancel(&self) -> bool {
        let is_unmatched = matches!(*self.0.borrow(), State::Unmatched);
        if is_unmatched {
            UNMATCHED.with_borrow_mut(|all| all.retain(|(_, other)| !Rc::ptr_eq(&self.0, &other.0)));
            self.0.replace(State::Reported);
        }
        is_unmatched
    }
}

/// Returning would hand a buffer back while the library can still touch it.
pub(crate) fn give_up(runtime: &'static Runtime, rank: usize, reason: &str) -> ! {
    warn(format_args!("rank {rank} aborts, because MPI still holds a message's buffer: {reason}"));
    runtime.abort(1);
    std::process::exit(1)
}

fn match_receives(mpi: &Access) {
    UNMATCHED.with_borrow_mut(|unmatched| {
        let mut index = 0;
        while let Some((receive, _)) = unmatched.get(index) {
            let Some(found) = receive.probe(mpi).transpose() else {
                index += 1;
                continue;
            };
            // The message may have come in since an earlier receive looked, and that has first choice.
            let has_claim = |(earlier, _): &(Receive, Transfer)| {
                earlier.communicator == receive.communicator
                    && found.as_ref().is_ok_and(|&arrival| earlier.accepts(mpi, arrival))
            };
            if let Some(earlier) = unmatched[..index].iter().position(has_claim) {
                index = earlier;
                continue;
            }
            let (receive, transfer) = unmatched.remove(index);
            let state = found.and_then(|arrival| receive.start(mpi, arrival));
            transfer.0.replace(state.unwrap_or_else(|error| State::Done(Err(error))));
        }
    });
}

impl Receive {
    fn accepts(&self, mpi: &Access, arrival: Arrival) -> bool {
        [arrival.from, mpi.constants.any_source].contains(&self.from)
            && [arrival.tag, mpi.constants.any_tag].contains(&self.tag)
    }

    fn probe(&self, mpi: &Access) -> Result<Option<Arrival>> {
        let (mut is_there, mut status, mut bytes) = (0, RawStatus::default(), 0);
        // SAFETY: the communicator is live, and the status is read only once it has been filled.
        unsafe {
            let code =
                mpi.functions.iprobe(self.from, self.tag, self.communicator, &mut is_there, &mut status);
            mpi.check("MPI_Iprobe", code)?;
            if is_there == 0 {
                return Ok(None);
            }
            mpi.check(
                "MPI_Get_elements_x",
                mpi.functions.get_elements(&status, mpi.constants.byte, &mut bytes),
            )?;
        }
        let (from, tag) = (status.0[mpi.constants.source_index], status.0[mpi.constants.tag_index]);
        Ok(Some(Arrival { from, tag, bytes: bytes as usize }))
    }

    fn start(self, mpi: &Access, Arrival { from, tag, bytes }: Arrival) -> Result<State> {
        let (mut data, mut discarded) = (self.data, Vec::<u8>::new());
        let (source, unit) = (from as usize, self.element_bytes.max(1));
        let outcome = if bytes > self.bytes {
            let attempt = || format!("make room to discard a message of {bytes} bytes that is too long");
            discarded.try_reserve_exact(bytes).map_err(|cause| Error::system(attempt(), cause))?;
            data = discarded.as_mut_ptr().cast();
            Err(Error::truncated(source, tag as u32, bytes, self.bytes))
        } else if bytes % unit != 0 {
            Err(Error::mismatch(format!(
                "the message from rank {source} with tag {tag} has {bytes} bytes, which is not a whole number \
                 of elements of {unit} bytes; send and receive the same type"
            )))
        } else {
            Ok(status(source, tag as u32, bytes / unit))
        };
        let (extent, mut request) = (Extent::of(mpi, bytes)?, Handle::default());
        // SAFETY: `data` has room for the message that was probed. This receive gets that very one, since
        // it is the first with its source and tag, and nothing else receives on the communicator.
        let code = unsafe {
            mpi.functions.irecv(
                data,
                extent.count,
                extent.datatype,
                from,
                tag,
                self.communicator,
                &mut request,
            )
        };
        mpi.check("MPI_Irecv", code).map(|()| State::Moving { request, outcome, _discarded: discarded })
    }
}
