//! A connection to the launcher that outlasts a finalize, for OpenSHMEM, whose programs may start again after one.

use std::fmt;
use std::sync::{Arc, Mutex};

use comm_core::internal::{Bootstrap, Settings, lock};

use crate::config::{Connection, join};
use crate::{Config, Error, Result, Team};

/// The launcher's bootstrap, until the session is closed.
type Shared = Arc<Mutex<Option<Box<dyn Bootstrap>>>>;

/// A launcher admits each process once. This keeps that admission, and joins the job as often as it is asked to.
pub struct Session {
    connection: Connection<Shared>,
    settings: Settings,
    joins: u64,
}

/// One join's use of the launcher's bootstrap. Its keys are its own, and its finalize tells the launcher nothing.
struct Borrowed {
    shared: Shared,
    number: u64,
    name: &'static str,
    rank: usize,
    size: usize,
    job_id: String,
}

impl Session {
    /// Takes the place of [`init`](crate::init), so a process can do only one of the two, once.
    pub fn open() -> Result<Self> {
        let (connection, settings) =
            Config::new().connect(|bootstrap| Arc::new(Mutex::new(Some(bootstrap))))?;
        Ok(Self { connection, settings, joins: 0 })
    }

    /// Makes a new team of all ranks, which shares nothing with earlier ones. Collective.
    pub fn join(&mut self) -> Result<Team> {
        let settings = self.settings.clone();
        self.joins += 1;
        match &self.connection {
            Connection::Launcher(shared) => {
                let borrowed = with(shared, |bootstrap| {
                    let (name, rank, size) = (bootstrap.name(), bootstrap.rank(), bootstrap.size());
                    let job_id = bootstrap.job_id().into();
                    Ok(Borrowed { shared: shared.clone(), number: self.joins, name, rank, size, job_id })
                })?;
                join(Box::new(borrowed), settings)
            }
            #[cfg(feature = "mpi")]
            Connection::Mpi(world) => crate::mpi::start(world, Ok(settings)),
        }
    }

    /// Tells the launcher that this process leaves in good order.
    pub fn close(self) -> Result<()> {
        match self.connection {
            Connection::Launcher(shared) => lock(&shared).take().map_or(Ok(()), Bootstrap::finalize),
            #[cfg(feature = "mpi")]
            Connection::Mpi(world) => comm_mpi::internal::release(world),
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("joins", &self.joins).finish_non_exhaustive()
    }
}

fn with<R>(shared: &Shared, request: impl FnOnce(&mut dyn Bootstrap) -> Result<R>) -> Result<R> {
    request(lock(shared).as_deref_mut().ok_or_else(|| Error::startup("this process has left its launcher"))?)
}

impl Bootstrap for Borrowed {
    fn name(&self) -> &'static str {
        self.name
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn job_id(&self) -> &str {
        &self.job_id
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        with(&self.shared, |bootstrap| bootstrap.put(&key_of(self.number, key), value))
    }

    fn get(&mut self, rank: usize, key: &str) -> Result<Vec<u8>> {
        with(&self.shared, |bootstrap| bootstrap.get(rank, &key_of(self.number, key)))
    }

    fn fence(&mut self, collect: bool) -> Result<()> {
        with(&self.shared, |bootstrap| bootstrap.fence(collect))
    }

    fn blame(&mut self, rank: usize) {
        lock(&self.shared).iter_mut().for_each(|bootstrap| bootstrap.blame(rank));
    }

    fn has_launcher(&self) -> bool {
        lock(&self.shared).as_ref().is_none_or(|bootstrap| bootstrap.has_launcher())
    }

    fn abort(&mut self, status: i32, reason: &str) {
        lock(&self.shared).iter_mut().for_each(|bootstrap| bootstrap.abort(status, reason));
    }

    fn finalize(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// The first join has the keys of `init`, by which ranks of different versions recognize each other.
fn key_of(join: u64, key: &str) -> String {
    if join == 1 { key.into() } else { format!("{key}#{join}") }
}
