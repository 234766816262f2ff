//! Ending the job, because the program asks for it or because a call cannot return its error.

use std::cell::Cell;
use std::ffi::c_int;
use std::fmt::Display;
use std::sync::{OnceLock, mpsc};
use std::time::Duration;
use std::{env, process, ptr, thread};

use comm_core::internal::{OuterCall, PAUSE_BEFORE_FAILING, spawn, warn};
use unicomm::{Error, Result};

use crate::library::{self, Library, Stage};

/// How long a process that is ending waits for the program's threads.
const EXIT_TIMEOUT: Duration = Duration::from_secs(4);

unsafe extern "C" {
    pub(crate) static stdout: *mut libc::FILE;
}

/// The C function that was called. It fits in a register.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Call(pub(crate) &'static &'static str);

impl Call {
    /// Has the core name this call in its reports, for as long as the result lives.
    #[inline]
    pub(crate) fn enter(self) -> OuterCall {
        OuterCall::named(self.0)
    }

    #[inline(always)]
    pub(crate) fn check<R>(self, result: Result<R>) -> R {
        result.unwrap_or_else(|error| self.fail_with(error))
    }

    #[inline(always)]
    pub(crate) fn require(self, name: &'static str, pointer: *const ()) {
        if pointer.is_null() {
            self.fail_for_null(name);
        }
    }

    /// Writes a result where the caller wants it.
    pub(crate) unsafe fn give<T>(self, into: *mut T, value: T) {
        self.require("the place for a result", into.cast());
        // SAFETY: the caller's promise.
        unsafe { into.write_unaligned(value) }
    }

    pub(crate) fn count(self, count: c_int) -> usize {
        count.try_into().unwrap_or_else(|_| self.fail(format_args!("the number of elements is {count}")))
    }

    #[cold]
    fn fail_for_null(self, name: &str) -> ! {
        self.fail(format_args!("{name} is a null pointer"))
    }

    #[cold]
    #[inline(never)]
    fn fail_with(self, error: Error) -> ! {
        if !matches!(error, Error::PeerLost { .. }) {
            self.fail(error);
        }
        // The lost PE's status is the job's, and if that PE is ending the job there is nothing to say.
        begin_ending(1);
        thread::sleep(PAUSE_BEFORE_FAILING);
        self.report(&error);
        exit(1)
    }

    /// Prints the call, the PE and the cause, and ends the job.
    #[cold]
    #[inline(never)]
    pub(crate) fn fail(self, cause: impl Display) -> ! {
        let stage = begin_ending(1);
        self.report(&cause);
        end(stage, 1)
    }

    pub(crate) fn report(self, cause: &dyn Display) {
        let from_launcher = || {
            let names = ["UNICOMM_JOB_RANK", "PMIX_RANK", "PMI_RANK", "RANK", "SLURM_PROCID"];
            names.into_iter().find_map(|name| env::var(name).ok()?.parse().ok())
        };
        let pe = library::get().map(|library| library.pe).or_else(from_launcher).unwrap_or(0);
        warn(format_args!("{} on PE {pe}: {cause}", self.0));
    }
}

pub(crate) fn global_exit(status: c_int) -> ! {
    end(begin_ending(status), status)
}

thread_local! {
    /// Whether this thread is inside `exit`, or about to be, and so may not call it again.
    static IS_EXITING: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn note_exit() {
    IS_EXITING.set(true);
}

/// Lets one thread through, with the program's output flushed, and returns the stage that it found.
fn begin_ending(status: c_int) -> Stage {
    static FIRST_STATUS: OnceLock<c_int> = OnceLock::new();
    let status = *FIRST_STATUS.get_or_init(|| status);
    let give_up = move || {
        thread::sleep(EXIT_TIMEOUT);
        // SAFETY: it takes any status.
        unsafe { libc::_exit(status) }
    };
    let before = library::close(Stage::Ending);
    // An exit handler may be waiting for this thread.
    if before == Stage::Ending && !IS_EXITING.get() {
        give_up();
    }
    // Flushing all streams waits for any thread that is reading one, and then keeps `exit` waiting too.
    let (done, is_done) = mpsc::channel::<()>();
    // SAFETY: the stream is the C library's own, and a null pointer means every stream.
    let _ = spawn("unicomm flush", move || unsafe {
        libc::fflush(stdout);
        libc::fflush(ptr::null_mut());
        drop(done);
    });
    if is_done.recv_timeout(EXIT_TIMEOUT / 2) == Err(mpsc::RecvTimeoutError::Timeout) {
        let _ = spawn("unicomm exit", give_up);
    }
    before
}

fn end(stage: Stage, status: c_int) -> ! {
    match library::get().filter(|_| stage == Stage::Running && !IS_EXITING.get()).and_then(Library::world_ref)
    {
        Some(world) => {
            note_exit();
            world.abort(status)
        }
        None => exit(status),
    }
}

fn exit(status: c_int) -> ! {
    if IS_EXITING.replace(true) {
        // SAFETY: it takes any status.
        unsafe { libc::_exit(status) }
    }
    process::exit(status)
}
