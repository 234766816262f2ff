//! A [`Bootstrap`] over a communicator of its own.

use std::collections::HashMap;

use comm_core::internal::{Bootstrap, Settings, warn};
use comm_core::{BootstrapChoice, Error, LinkChoice, Result};

use crate::runtime::User;
use crate::watchdog::{STARTING, bounded};
use crate::{Communicator, ThreadLevel, find};

struct Session {
    communicator: Communicator,
    settings: Settings,
    job_id: String,
    known: HashMap<(usize, Vec<u8>), Vec<u8>>,
    /// The keys and values since the last collecting fence, each after its length.
    unsent: Vec<u8>,
}

/// Whether the job starts through MPI. A launcher serves a process once, so one that uses MPI has to.
pub fn is_chosen(settings: &Settings) -> Result<bool> {
    let reason = match settings.bootstrap {
        BootstrapChoice::Mpi => return Ok(true),
        BootstrapChoice::Auto => return Ok(settings.link == LinkChoice::Mpi || find::is_running()),
        _ if settings.link == LinkChoice::Mpi => "UNICOMM_LINK asks for MPI, which also has to start the job",
        BootstrapChoice::Pmix | BootstrapChoice::Pmi if find::is_running() => {
            "this program has initialized MPI, which holds the connection to the launcher"
        }
        _ => return Ok(false),
    };
    Err(Error::setting("UNICOMM_BOOTSTRAP", format!("{reason}; unset it, or set `mpi`")))
}

/// Joins all the ranks of the job, and initializes MPI unless the program has.
pub fn connect(settings: &Settings) -> Result<Box<dyn Bootstrap>> {
    let world = world(settings)?;
    bounded(STARTING, settings, || Session::open(world, settings))
}

/// A communicator of all the ranks of the job. It initializes MPI unless the program has.
pub fn world(settings: &Settings) -> Result<Communicator> {
    let world = join_world(settings, Ok(()))?;
    if let (1, Some(ranks @ 2..)) = (world.size(), settings.ranks) {
        let detail = format!(
            "it asks for {ranks} ranks, but this job starts through MPI, which has one; start the ranks with \
             mpiexec, or unset UNICOMM_RANKS"
        );
        return Err(Error::setting("UNICOMM_RANKS", detail));
    }
    Ok(world)
}

fn join_world(settings: &Settings, verdict: Result<()>) -> Result<Communicator> {
    // A team may end on another thread than it began on.
    let user = User::start(settings, Some(ThreadLevel::Multiple))?;
    bounded(STARTING, settings, || Communicator::world_of(user, settings, verdict))
}

/// Stands in for [`world`] on a rank whose settings are bad, so that the others fail too and do not wait.
/// Before MPI runs, that is left to the launcher.
pub fn refuse(error: Error) -> Error {
    if find::is_running() {
        _ = join_world(&Settings::default(), Err(error.clone()));
    }
    error
}

/// Frees a communicator without waiting for its other ranks.
pub fn release(communicator: Communicator) -> Result<()> {
    communicator.release()
}

/// Joins the ranks of `communicator`, on a duplicate of it.
pub fn over(communicator: &Communicator, settings: &Settings) -> Result<Box<dyn Bootstrap>> {
    bounded(STARTING, settings, || Session::open(communicator.duplicate()?, settings))
}

impl Session {
    fn open(communicator: Communicator, settings: &Settings) -> Result<Box<dyn Bootstrap>> {
        // MPI has no name for a job, so rank 0 makes one up.
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut name = [u64::from(std::process::id()), now.as_nanos() as u64];
        communicator.broadcast(&mut name, 0)?;
        let job_id = format!("mpi-{}-{:x}", name[0], name[1]);
        Ok(Box::new(Self {
            communicator,
            settings: settings.clone(),
            job_id,
            known: HashMap::new(),
            unsent: Vec::new(),
        }))
    }

    /// Gives every rank what each has put since the last time.
    fn exchange(&mut self) -> Result<()> {
        let (mut mine, mut lengths) = (std::mem::take(&mut self.unsent), vec![0; self.size()]);
        self.communicator.all_gather(&[mine.len()], &mut lengths)?;
        let longest = lengths.iter().copied().max().unwrap_or_default();
        mine.resize(longest, 0);
        let mut all = vec![0; longest * self.size()];
        self.communicator.all_gather(&mine, &mut all)?;
        for (rank, len) in lengths.into_iter().enumerate() {
            let mut batch = &all[rank * longest..][..len];
            while let (Some(key), Some(value)) = (take_field(&mut batch), take_field(&mut batch)) {
                self.known.insert((rank, key.to_vec()), value.to_vec());
            }
        }
        Ok(())
    }
}

impl Bootstrap for Session {
    fn name(&self) -> &'static str {
        "MPI"
    }

    fn rank(&self) -> usize {
        self.communicator.rank()
    }

    fn size(&self) -> usize {
        self.communicator.size()
    }

    fn job_id(&self) -> &str {
        &self.job_id
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let entry = (self.rank(), key.into());
        if self.known.contains_key(&entry) {
            let detail = format!("rank {} has already put the key {key:?}; use a new key", self.rank());
            return Err(Error::invalid("put", detail));
        }
        self.known.insert(entry, value.to_vec());
        for field in [key.as_bytes(), value] {
            self.unsent.extend(field.len().to_le_bytes());
            self.unsent.extend(field);
        }
        Ok(())
    }

    fn get(&mut self, rank: usize, key: &str) -> Result<Vec<u8>> {
        self.communicator.checked_rank("get", rank)?;
        self.known.get(&(rank, key.into())).cloned().ok_or_else(|| Error::key_not_found(rank, key))
    }

    fn fence(&mut self, collect: bool) -> Result<()> {
        let settings = self.settings.clone();
        bounded(STARTING, &settings, || if collect { self.exchange() } else { self.communicator.barrier() })
    }

    fn needs_every_rank(&self) -> bool {
        self.communicator.user.runtime().is_ours
    }

    fn abort(&mut self, status: i32, reason: &str) {
        // A failure must not wrap round to success.
        let status = if status != 0 && status as u8 == 0 { 1 } else { status };
        let separator = if reason.is_empty() { "" } else { ": " };
        warn(format_args!("rank {} aborts with status {status}{separator}{reason}", self.rank()));
        self.communicator.user.runtime().abort(status);
    }

    fn finalize(self: Box<Self>) -> Result<()> {
        self.communicator.release()
    }
}

fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = bytes.split_first_chunk()?;
    let field;
    (field, *bytes) = rest.split_at_checked(usize::from_le_bytes(*len))?;
    Some(field)
}
