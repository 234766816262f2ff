//! The ways to join a job, as `unicomm._start` calls them.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use comm_core::internal::Bootstrap;
use pyo3::prelude::*;
use unicomm::mpi::Communicator;
use unicomm::{Config, Error, Result, UniqueId};

use crate::arguments::naturals;
use crate::error::Outcome;
use crate::interpreter::{self, call_back};
use crate::team::{Job, Team};

/// Names and values, as their variables would have them.
type Settings = Vec<(String, String)>;

fn config_of(settings: Settings) -> Result<Config> {
    settings.iter().try_fold(Config::new(), |config, (name, value)| config.set(name, value))
}

fn configured<R>(settings: Settings, body: impl FnOnce(Config) -> Result<R>) -> Outcome<R> {
    interpreter::enter(&[], true, || body(config_of(settings)?))
}

/// The first team of a job.
fn world(team: unicomm::Team, is_torchs: bool) -> Team {
    let job = Job { has_link: team.topology().node_count() > 1, is_torchs };
    Team::new(team, job)
}

fn join(
    settings: Settings,
    is_torchs: bool,
    start: impl FnOnce(Config) -> Result<unicomm::Team>,
) -> Outcome<Team> {
    configured(settings, start).map(|team| world(team, is_torchs))
}

#[pyfunction]
pub(crate) fn init(settings: Settings) -> Outcome<Team> {
    join(settings, false, |config| config.init())
}

#[pyfunction]
pub(crate) fn unique_id(settings: Settings) -> Outcome<String> {
    configured(settings, |config| Ok(config.unique_id()?.to_string()))
}

#[pyfunction]
pub(crate) fn init_with_id(id: String, rank: usize, size: usize, settings: Settings) -> Outcome<Team> {
    join(settings, false, |config| config.init_with_id(&id.parse()?, rank, size))
}

#[pyfunction]
pub(crate) fn grow(
    team: &Team,
    places: &Bound<'_, PyAny>,
    start: Py<PyAny>,
    settings: Settings,
) -> Outcome<Team> {
    let both = naturals(("places", places))
        .and_then(|places| Ok((places, config_of(settings).map_err(|error| error.to_string())?)));
    let (places, config) = both.map_err(|refusal| team.refuse_steps("grow", refusal))?;
    let start = |id: &UniqueId| call_back(|py| start.call1(py, (id.to_string(),)).map(drop));
    team.slowly("grow", |team| config.grow(team, &places, start)).map(|team| world(team, false))
}

/// `handle` must be that of a live mpi4py communicator.
#[pyfunction]
pub(crate) fn init_with_mpi(handle: usize, settings: Settings) -> Outcome<Team> {
    join(settings, false, |config| {
        // SAFETY: the package's one caller takes the handle from a communicator that it holds.
        let communicator = unsafe { Communicator::from_raw(handle) }?;
        let team = config.init_with_mpi(&communicator)?;
        communicator.finalize().map(|()| team)
    })
}

type Entries = Vec<(String, Vec<u8>)>;

/// A bootstrap over a function that gives every rank the entries of all. It keeps them, so it needs the function only
/// while the job starts.
struct Exchange {
    rank: usize,
    /// The starting call holds it, and so drops it with the GIL.
    all_gather: Weak<Py<PyAny>>,
    unsent: Entries,
    known: Vec<BTreeMap<String, Vec<u8>>>,
}

impl Bootstrap for Exchange {
    fn name(&self) -> &'static str {
        "torch's store"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.known.len()
    }

    fn job_id(&self) -> &str {
        "torch"
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.unsent.push((key.into(), value.into()));
        Ok(())
    }

    fn get(&mut self, rank: usize, key: &str) -> Result<Vec<u8>> {
        self.known
            .get(rank)
            .and_then(|entries| entries.get(key))
            .cloned()
            .ok_or_else(|| Error::key_not_found(rank, key))
    }

    fn fence(&mut self, _collect: bool) -> Result<()> {
        let all_gather = self
            .all_gather
            .upgrade()
            .ok_or_else(|| Error::startup("the store is used only while a job starts"))?;
        let all: Vec<Entries> =
            call_back(|py| all_gather.bind(py).call1((std::mem::take(&mut self.unsent),))?.extract())?;
        self.known.iter_mut().zip(all).for_each(|(known, entries)| known.extend(entries));
        Ok(())
    }

    fn abort(&mut self, _status: i32, _reason: &str) {}

    fn finalize(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// Starts the job of a torch process group.
#[pyfunction]
pub(crate) fn init_with_exchange(
    all_gather: Py<PyAny>,
    rank: usize,
    size: usize,
    settings: Settings,
) -> Outcome<Team> {
    let all_gather = Arc::new(all_gather);
    let exchange = Exchange {
        rank,
        all_gather: Arc::downgrade(&all_gather),
        unsent: Vec::new(),
        known: vec![BTreeMap::new(); size],
    };
    join(settings, true, |config| config.init_with_bootstrap(Box::new(exchange)))
}

/// `os._exit`, after what was sent has been delivered.
#[pyfunction]
pub(crate) fn exit_at_once(status: i32) {
    // SAFETY: Python calls `exit` only after it has stopped all other threads' code, and this one keeps the GIL.
    unsafe { comm_core::internal::exit_at_once(status) }
}
