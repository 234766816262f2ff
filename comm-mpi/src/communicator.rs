//! Communicators: how they are made and how they end.

use std::cell::Cell;
use std::ffi::c_int;
use std::fmt;
use std::io::Write;
use std::marker::PhantomData;
use std::time::Duration;

use comm_backend::ReadSettings;
use comm_core::internal::Settings;
use comm_core::internal::agreement::{Call, Signature};
use comm_core::{Error, Result};

use crate::bootstrap::refuse;
use crate::raw::{Abi, Handle};
use crate::runtime::{Access, ThreadLevel, User};

/// A group of ranks, with messages and collectives that no other communicator sees.
///
/// It is always this crate's own duplicate, on which errors are returned. It is `Send` and not `Sync`:
/// give each thread a [`duplicate`](Self::duplicate). Dropping it never waits, and so leaves its handle
/// with the library, which has only some thousands. [`finalize`](Self::finalize) frees it.
pub struct Communicator {
    pub(crate) handle: Handle,
    pub(crate) user: User,
    /// `UNICOMM_TIMEOUT`.
    pub(crate) timeout: Option<Duration>,
    rank: usize,
    size: usize,
    _not_sync: PhantomData<Cell<()>>,
}

impl Communicator {
    /// All the ranks of the job. Collective.
    ///
    /// Unless the program has done so, this loads MPI and initializes it with [`ThreadLevel::Multiple`].
    pub fn world() -> Result<Self> {
        Self::world_with_level(ThreadLevel::Multiple)
    }

    /// [`world`](Self::world), asking for `level`. [`thread_level`](Self::thread_level) says what was given.
    pub fn world_with_level(level: ThreadLevel) -> Result<Self> {
        let settings = Settings::from_env().map_err(refuse)?;
        Self::world_of(User::start(&settings, Some(level))?, &settings, Ok(()))
    }

    /// If the `verdict` of any rank is an error, so is the result on all.
    pub(crate) fn world_of(user: User, settings: &Settings, verdict: Result<()>) -> Result<Self> {
        let world = user.runtime().api.constants.world;
        // MPI forbids two collectives at once on one communicator, at any thread level.
        static COPYING: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _turn = COPYING.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        // SAFETY: the handle is predefined.
        unsafe { Self::copy(user, world, settings.timeout, "world") }?.unless(verdict)
    }

    /// Duplicates an `MPI_Comm` of the program, given as `comm as usize`. Collective over it.
    ///
    /// The program may free its own afterwards. It stays the one to finalize MPI, after which every call
    /// is an error.
    ///
    /// # Safety
    ///
    /// `raw` is a communicator of the MPI library in this process, or `MPI_COMM_NULL`. During this call no
    /// other thread frees it, runs a collective on it or finalizes MPI. Below `MPI_THREAD_MULTIPLE`, no
    /// other thread is in MPI during this call or any on the result.
    pub unsafe fn from_raw(raw: usize) -> Result<Self> {
        let outcome = Settings::from_env();
        let settings = outcome.clone().unwrap_or_default();
        let user = User::start(&settings, None)?;
        let handle = user.runtime().api.handle(raw);
        if raw == 0 || handle == user.runtime().api.constants.no_communicator {
            return Err(Error::invalid(
                "from_raw",
                "the communicator is null; call this on its members alone",
            ));
        }
        // SAFETY: the caller vouches for the handle.
        unsafe { Self::copy(user, handle, settings.timeout, "from_raw") }?.unless(outcome.map(drop))
    }

    /// Duplicates a communicator of the `mpi` crate, as [`from_raw`](Self::from_raw) does. Collective over it.
    #[cfg(feature = "rsmpi")]
    pub fn from_rsmpi(communicator: &impl mpi::topology::Communicator) -> Result<Self> {
        // SAFETY: the borrow keeps the handle alive, and that crate's communicators stay on one thread.
        unsafe { Self::from_raw(communicator.as_raw().0 as usize) }
    }

    /// This rank's number, below [`size`](Self::size).
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The ABI of the library.
    pub fn abi(&self) -> Abi {
        self.user.runtime().api.abi
    }

    /// The library's name and version, such as `Open MPI v5.0.11`.
    pub fn library_version(&self) -> &str {
        &self.user.runtime().api.version
    }

    /// The level with which MPI runs.
    pub fn thread_level(&self) -> ThreadLevel {
        self.user.runtime().level
    }

    /// The greatest tag that the library takes, which is at least 32767.
    pub fn greatest_tag(&self) -> u32 {
        self.user.runtime().greatest_tag
    }

    /// Another communicator of the same ranks. Collective.
    pub fn duplicate(&self) -> Result<Self> {
        drop(self.agree(Signature::new(Call::Duplicate), Ok(()))?);
        // SAFETY: the handle is this communicator's, which only this thread is using.
        unsafe { Self::copy(self.user.clone(), self.handle, self.timeout, "duplicate") }
    }

    /// The ranks that pass the same `color`, ordered by `key` and then by their rank here. Collective.
    pub fn split(&self, color: usize, key: usize) -> Result<Self> {
        drop(self.agree(Signature::new(Call::Split), Ok(()))?);
        // MPI's colors and keys have 31 bits, so each is replaced by a small number that acts alike.
        let mut all = vec![[0; 2]; self.size];
        self.all_gather(&[[color, key]], &mut all)?;
        let color = all.iter().take_while(|theirs| theirs[0] != color).count() as c_int;
        let key = all.iter().filter(|theirs| theirs[1] < key).count() as c_int;

        let (user, mut new) = (self.user.clone(), Handle::default());
        let mpi = self.enter("split")?;
        // SAFETY: the handle is this communicator's, and the new one is nobody else's.
        unsafe {
            mpi.check("MPI_Comm_split", mpi.functions.comm_split(self.handle, color, key, &mut new))?;
            Self::own(&mpi, user, new, self.timeout)
        }
    }

    /// Frees the communicator. Collective.
    ///
    /// If this crate initialized MPI, and no other communicator or team is left, this finalizes MPI too.
    /// Otherwise the process does so when it exits with success.
    pub fn finalize(self) -> Result<()> {
        drop(self.agree(Signature::new(Call::Finalize), Ok(()))?);
        self.release()
    }

    /// Ends the whole job with `status`, or with 1 if that is not from 1 to 255. No destructors run.
    pub fn abort(&self, status: i32) -> ! {
        let status = if (1..=255).contains(&status) { status } else { 1 };
        _ = std::io::stdout().flush();
        self.user.runtime().abort(status);
        std::process::exit(status)
    }

    /// The second half of `finalize`. Where MPI cannot be called, the handle stays with the library.
    pub(crate) fn release(mut self) -> Result<()> {
        let Ok(mpi) = self.enter("finalize") else { return Ok(()) };
        // SAFETY: the handle is this communicator's, and no scope borrows that.
        mpi.check("MPI_Comm_free", unsafe { mpi.functions.comm_free(&mut self.handle) })?;
        drop(mpi);
        self.user.finish()
    }

    /// Gives a new communicator up on every rank if the `verdict` of any is an error.
    fn unless(self, verdict: Result<()>) -> Result<Self> {
        // A rank may get here through `world` while another comes through `from_raw`.
        drop(self.agree(Signature::new(Call::NewCommunicator), verdict)?);
        Ok(self)
    }

    pub(crate) fn enter(&self, operation: &'static str) -> Result<Access> {
        self.user.runtime().enter(operation)
    }

    pub(crate) fn checked_rank(&self, operation: &'static str, rank: usize) -> Result<c_int> {
        match rank < self.size {
            true => Ok(rank as c_int),
            false => Err(Error::invalid(operation, format!("there is no rank {rank} among {}", self.size))),
        }
    }

    /// # Safety
    ///
    /// `handle` is a live communicator.
    unsafe fn copy(
        user: User,
        handle: Handle,
        timeout: Option<Duration>,
        operation: &'static str,
    ) -> Result<Self> {
        let mpi = user.runtime().enter(operation)?;
        let (mut is_inter, mut new) = (0, Handle::default());
        // SAFETY: the caller vouches for the handle, and the new one is nobody else's.
        unsafe {
            mpi.check("MPI_Comm_test_inter", mpi.functions.comm_test_inter(handle, &mut is_inter))?;
            if is_inter != 0 {
                let detail = "this is an intercommunicator; join its groups with MPI_Intercomm_merge first";
                return Err(Error::invalid(operation, detail));
            }
            mpi.check("MPI_Comm_dup", mpi.functions.comm_dup(handle, &mut new))?;
            Self::own(&mpi, user, new, timeout)
        }
    }

    /// # Safety
    ///
    /// `handle` is a live intracommunicator that nothing else uses.
    unsafe fn own(mpi: &Access, user: User, handle: Handle, timeout: Option<Duration>) -> Result<Self> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the caller vouches for the handle.
        unsafe {
            let code = mpi.functions.comm_set_errhandler(handle, mpi.constants.errors_return);
            mpi.check("MPI_Comm_set_errhandler", code)?;
            mpi.check("MPI_Comm_rank", mpi.functions.comm_rank(handle, &mut rank))?;
            mpi.check("MPI_Comm_size", mpi.functions.comm_size(handle, &mut size))?;
        }
        Ok(Self { handle, user, timeout, rank: rank as usize, size: size as usize, _not_sync: PhantomData })
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}
