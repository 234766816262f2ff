//! The state of MPI in this process: who initialized it, who may call it, and when it ends.

use std::ffi::{c_int, c_void};
use std::ops::Deref;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, RwLock, RwLockReadGuard};

use comm_backend::keeping_signals;
use comm_core::internal::Settings;
use comm_core::{BootstrapChoice, Error, Result};

use crate::find::{self, Launcher};
use crate::raw::{Api, Handle};
use crate::{exit, link, watchdog};

/// How threads may use MPI.
///
/// Below [`Multiple`](Self::Multiple), a call from any thread but the one that initialized MPI is an error.
/// That includes `Serialized`, because this crate cannot take turns with other users of the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum ThreadLevel {
    /// The process has one thread.
    Single,
    /// One thread calls MPI.
    Funneled,
    /// One thread at a time calls MPI.
    Serialized,
    /// Any threads call MPI at once.
    Multiple,
}

#[derive(Debug)]
pub(crate) struct Runtime {
    pub(crate) api: Api,
    pub(crate) level: ThreadLevel,
    pub(crate) greatest_tag: u32,
    pub(crate) world_size: usize,
    /// Whether this crate initialized MPI, and so has to finalize it.
    pub(crate) is_ours: bool,
}

/// Proof that this thread may call MPI, which cannot be finalized meanwhile. A thread holds one at most.
pub(crate) struct Access {
    runtime: &'static Runtime,
    _open: RwLockReadGuard<'static, bool>,
}

/// A claim on MPI. This crate finalizes only when there is none left.
#[derive(Debug)]
pub(crate) struct User(&'static Runtime);

static RUNTIME: OnceLock<Result<Runtime>> = OnceLock::new();
/// The number of [`User`]s. Starting holds the lock too, so that one thread does it.
static USERS: Mutex<usize> = Mutex::new(0);
/// Whether MPI may still be called. Each call holds this for reading.
static OPEN: RwLock<bool> = RwLock::new(true);

static LAUNCHER_IS_TAKEN: AtomicBool = AtomicBool::new(false);

/// Notes that another back end speaks PMIx or PMI to the launcher, after which `MPI_Init` would abort.
pub fn note_launcher_is_taken() {
    LAUNCHER_IS_TAKEN.store(true, Relaxed);
}

fn users() -> MutexGuard<'static, usize> {
    USERS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl User {
    /// Joins the MPI that is running, or else initializes it with `level` if there is one.
    pub(crate) fn start(settings: &Settings, level: Option<ThreadLevel>) -> Result<Self> {
        let launcher = Launcher::detect();
        let is_checked = settings.bootstrap != BootstrapChoice::Local;
        let mut users = users();
        let outcome = match RUNTIME.get() {
            Some(outcome) => outcome,
            None => {
                if level.is_none() && !find::is_running() {
                    let detail = "no shared MPI library in this process is between MPI_Init and MPI_Finalize";
                    return Err(Error::invalid("from_raw", detail));
                }
                if LAUNCHER_IS_TAKEN.load(Relaxed) && !find::is_running() {
                    let detail = "`init` holds this process's one connection to the launcher, so MPI cannot \
                                  start; initialize MPI first, or set `mpi`";
                    return Err(Error::setting("UNICOMM_BOOTSTRAP", detail));
                }
                let api = find::library(settings, &launcher)?;
                let level = match api.progress() {
                    (_, true) => return Err(finalized()),
                    (true, _) => None,
                    (false, _) => launcher.admit(&api).map(|()| level)?,
                };
                // The program may be calling MPI, so a refused thread must not get as far as `begin`.
                if level.is_none() {
                    check_thread(&api, thread_level(&api), "use MPI")?;
                }
                RUNTIME.get_or_init(|| watchdog::bounded("MPI_Init", settings, || Runtime::begin(api, level)))
            }
        };
        let runtime = outcome.as_ref().map_err(Error::clone)?;
        if is_checked || runtime.is_ours {
            launcher.confirm(&runtime.api, runtime.world_size)?;
        }
        *users += 1;
        Ok(Self(runtime))
    }

    pub(crate) fn runtime(&self) -> &'static Runtime {
        self.0
    }

    /// Lets go, and finalizes MPI if this crate initialized it and has no other use for it.
    pub(crate) fn finish(self) -> Result<()> {
        let runtime = self.0;
        drop(self);
        let users = users();
        if *users == 0 && runtime.is_ours { runtime.finalize() } else { Ok(()) }
    }
}

impl Clone for User {
    fn clone(&self) -> Self {
        *users() += 1;
        Self(self.0)
    }
}

impl Drop for User {
    fn drop(&mut self) {
        *users() -= 1;
    }
}

impl Runtime {
    /// The one in this process, if it has started.
    pub(crate) fn get() -> Option<&'static Self> {
        RUNTIME.get()?.as_ref().ok()
    }

    fn begin(api: Api, initialize: Option<ThreadLevel>) -> Result<Self> {
        let Api { functions, constants, .. } = &api;
        let null = ptr::null_mut;
        if let Some(level) = initialize {
            let wanted = [constants.single, constants.funneled, constants.serialized, constants.multiple]
                [level as usize];
            // SAFETY: MPI is not initialized, and no other thread gets here. The handles are predefined.
            unsafe {
                let init = || functions.init_thread(ptr::null_mut(), ptr::null_mut(), wanted, &mut 0);
                // Before it has started, a library may abort when asked to explain a code.
                let code = keeping_signals(init).0;
                if code != 0 {
                    return Err(Error::startup(format!("MPI_Init_thread failed with code {code} in {api}")));
                }
                // An error that belongs to no communicator goes to one of these two.
                for handle in [constants.world, constants.alone] {
                    let code = functions.comm_set_errhandler(handle, constants.errors_return);
                    api.check("MPI_Comm_set_errhandler", code)?;
                }
            }
        }
        exit::settle_at_exit(initialize.is_some());

        let (mut size, mut key, mut found, mut limit) = (0, 0, 0, ptr::null::<c_int>());
        let (copy, delete) = match functions.has_narrow_handles {
            true => (never_copy::<c_int> as *const c_void, close::<c_int> as *const c_void),
            false => (never_copy::<Handle> as *const c_void, close::<Handle> as *const c_void),
        };
        // SAFETY: MPI is running and this thread may call it. The callbacks have this ABI's types, and the
        // attribute is a pointer to an integer.
        let greatest_tag = unsafe {
            api.check("MPI_Comm_size", functions.comm_size(constants.world, &mut size))?;
            api.check(
                "MPI_Comm_create_keyval",
                functions.comm_create_keyval(copy, delete, &mut key, null()),
            )?;
            api.check("MPI_Comm_set_attr", functions.comm_set_attr(constants.alone, key, null()))?;
            let value = (&raw mut limit).cast();
            let code = functions.comm_get_attr(constants.world, constants.tag_limit_key, value, &mut found);
            api.check("MPI_Comm_get_attr", code)?;
            if found != 0 { *limit as u32 } else { 32767 }
        };
        let (level, is_ours) = (thread_level(&api), initialize.is_some());
        Ok(Self { api, level, greatest_tag, world_size: size as usize, is_ours })
    }

    pub(crate) fn enter(&'static self, operation: &'static str) -> Result<Access> {
        let open = OPEN.read().unwrap_or_else(PoisonError::into_inner);
        if !*open {
            return Err(finalized());
        }
        check_thread(&self.api, self.level, operation)?;
        Ok(Access { runtime: self, _open: open })
    }

    /// Does nothing if MPI has ended already, or if another thread is in a call.
    pub(crate) fn finalize(&'static self) -> Result<()> {
        match self.enter("finalize") {
            Err(Error::Unusable { .. }) => return Ok(()),
            other => drop(other?),
        }
        if !OPEN.try_write().is_ok_and(|mut open| std::mem::replace(&mut *open, false)) {
            return Ok(());
        }
        // MPICH 4.0 stops locking before it deletes attributes, so `close` would come too late for it.
        link::end_all();
        // SAFETY: this thread may call MPI, and no call of this crate is under way or will begin.
        match unsafe { self.api.functions.finalize() }.0 {
            0 => Ok(()),
            code => Err(Error::startup(format!("MPI_Finalize failed with code {code} in {}", self.api))),
        }
    }

    /// Asks the library to end the whole job. It returns if this thread cannot.
    pub(crate) fn abort(&'static self, status: i32) {
        // The access is not kept: the library may call `exit`, and a handler there `MPI_Finalize`.
        if self.enter("abort").is_ok() {
            // SAFETY: this thread may call MPI.
            unsafe { self.abort_unchecked(status) };
        }
    }

    /// # Safety
    ///
    /// This thread may call MPI.
    pub(crate) unsafe fn abort_unchecked(&self, status: i32) {
        comm_core::internal::let_output_drain();
        exit::disarm();
        // SAFETY: the caller's promise.
        _ = unsafe { self.api.functions.abort(self.api.constants.world, status) };
    }
}

impl Deref for Access {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.runtime.api
    }
}

fn thread_level(api: &Api) -> ThreadLevel {
    let mut level = 0;
    // SAFETY: any thread may ask while MPI is running.
    _ = unsafe { api.functions.query_thread(&mut level) };
    match level {
        _ if level >= api.constants.multiple => ThreadLevel::Multiple,
        _ if level >= api.constants.serialized => ThreadLevel::Serialized,
        _ if level >= api.constants.funneled => ThreadLevel::Funneled,
        _ => ThreadLevel::Single,
    }
}

fn check_thread(api: &Api, level: ThreadLevel, operation: &'static str) -> Result<()> {
    let mut is_main = c_int::from(level == ThreadLevel::Multiple);
    if is_main == 0 {
        // SAFETY: any thread may ask while MPI is running.
        _ = unsafe { api.functions.is_thread_main(&mut is_main) };
    }
    if is_main != 0 {
        return Ok(());
    }
    let detail = format!(
        "MPI has the thread level {level:?}, and another thread initialized it; call from that thread, or \
         initialize MPI with MPI_THREAD_MULTIPLE"
    );
    Err(Error::invalid(operation, detail))
}

fn finalized() -> Error {
    Error::unusable("MPI has been finalized in this process, and cannot start again; finalize it last")
}

/// `MPI_Finalize` begins by deleting the attributes of `MPI_COMM_SELF`. So whoever calls it waits here
/// for this crate's calls on other threads, later ones are refused, and the links end.
extern "C" fn close<H>(_: H, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    *OPEN.write().unwrap_or_else(PoisonError::into_inner) = false;
    link::end_all();
    0
}

unsafe extern "C" fn never_copy<H>(
    _: H,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    is_copied: *mut c_int,
) -> c_int {
    // SAFETY: the library passes the address of its flag.
    unsafe { is_copied.write(0) };
    0
}
