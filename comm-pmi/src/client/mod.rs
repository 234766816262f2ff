//! A [`Bootstrap`] over the key-value server of an outside launcher.
//!
//! PMIx and the PMI wire protocol differ only below [`Client`]. Both limit keys and values, give each
//! process one connection for good, and take a rank that leaves without finalizing for a failure.

mod claim;
mod exit;
mod patience;
#[cfg(feature = "pmix")]
pub(crate) mod pmix;
pub(crate) mod wire;

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use comm_core::internal::{Bootstrap, Settings, warn};
use comm_core::{Error, Result};

use self::patience::Patience;
use crate::{hash, store, support};

/// A value's first chunk starts with its length, so no chunk is empty.
const HEADER_BYTES: usize = size_of::<u64>();

/// A connection to a launcher's server. A name has at most 63 letters, digits and dashes.
pub(crate) trait Client: Send {
    /// The most bytes in one chunk.
    fn chunk_bytes(&self) -> usize;

    fn put(&mut self, name: &str, chunk: &[u8]) -> Result<()>;

    /// Gives `None` at once if `rank` did not put `name`.
    fn get(&mut self, rank: usize, name: &str) -> Result<Option<Vec<u8>>>;

    fn fence(&mut self, collect: bool, patience: Patience) -> Result<()>;

    fn abort(&mut self, status: i32, reason: &str);

    fn finalize(&mut self) -> Result<()>;

    /// Whether the server treats a rank that dies while it is connected as the end of the job. If so,
    /// [`abort`](Self::abort) must also work after [`finalize`](Self::finalize), and a second `finalize` do nothing.
    fn must_leave_early(&self) -> bool {
        false
    }

    /// Called as a process exits that has failed, for a launcher that would not notice.
    fn report_failure(&mut self, _status: i32) {}
}

/// What a launcher says about this process.
pub(crate) struct Identity {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) job_id: String,
}

/// The client until it is finalized, shared with the exit handler.
type Slot = Mutex<Option<Connected>>;

struct Connected {
    client: Box<dyn Client>,
    /// What went wrong with the server. Its replies may be out of step, so it is not asked again.
    failure: Option<Error>,
    /// Whether the job has started and can lose ranks. One that fails then leaves in good order, so the others are spared.
    keeps_going: bool,
}

impl Connected {
    fn slot(client: impl Client + 'static) -> Arc<Slot> {
        Arc::new(Mutex::new(Some(Self { client: Box::new(client), failure: None, keeps_going: false })))
    }
}

pub(crate) struct Session {
    name: &'static str,
    identity: Identity,
    slot: Arc<Slot>,
    settings: Settings,
    keys: HashSet<u128>,
    all_arrived: bool,
    /// Once the rank has left the server early: the one key that can still be fetched, and each rank's value.
    kept: Option<(String, Vec<Vec<u8>>)>,
}

impl Session {
    /// Makes this process's one connection to its launcher.
    fn open<C: Client + 'static>(
        name: &'static str,
        settings: &Settings,
        connect: impl FnOnce() -> Result<(C, Identity)>,
    ) -> Result<Self> {
        // A second connection would read the first one's values. The flag guards no other memory.
        static USED: AtomicBool = AtomicBool::new(false);
        if USED.swap(true, Ordering::Relaxed) {
            return Err(Error::startup(
                "this process has already contacted its launcher, which serves each process once; \
                 join once and pass the result on",
            ));
        }
        let (client, identity) = connect()?;
        let slot = Connected::slot(client);
        exit::settle_at_exit(Arc::clone(&slot));
        Ok(Self {
            name,
            identity,
            slot,
            settings: settings.clone(),
            keys: HashSet::new(),
            all_arrived: false,
            kept: None,
        })
    }

    fn with_client<R>(&self, request: impl FnOnce(&mut dyn Client) -> Result<R>) -> Result<R> {
        let mut slot = self.slot.lock().unwrap_or_else(PoisonError::into_inner);
        let connected = slot.as_mut().ok_or_else(|| Error::startup("this process is exiting"))?;
        if let Some(failure) = &connected.failure {
            return Err(failure.clone());
        }
        let outcome = request(&mut *connected.client);
        // A value that went with its rank says nothing about the server.
        connected.failure =
            outcome.as_ref().err().filter(|error| !matches!(error, Error::PeerLost { .. })).cloned();
        outcome
    }
}

impl Bootstrap for Session {
    fn name(&self) -> &'static str {
        self.name
    }

    fn rank(&self) -> usize {
        self.identity.rank
    }

    fn size(&self) -> usize {
        self.identity.size
    }

    fn job_id(&self) -> &str {
        &self.identity.job_id
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let hashed = hash::wide(key.as_bytes());
        if !self.keys.insert(hashed) {
            return Err(Error::invalid("put", format!("the key {key:?} already has a value; use a new key")));
        }
        self.with_client(|client| {
            let (first, rest) = value.split_at(value.len().min(client.chunk_bytes() - HEADER_BYTES));
            let first = [&(value.len() as u64).to_le_bytes(), first].concat();
            let chunks = std::iter::once(first.as_slice()).chain(rest.chunks(client.chunk_bytes()));
            for (index, chunk) in chunks.enumerate() {
                client.put(&chunk_name(self.rank(), hashed, index), chunk)?;
            }
            Ok(())
        })
    }

    fn get(&mut self, rank: usize, key: &str) -> Result<Vec<u8>> {
        if rank >= self.size() {
            return Err(Error::invalid(
                "get",
                format!("there is no rank {rank} in a job of {}", self.size()),
            ));
        }
        if let Some((kept_key, values)) = &self.kept {
            let value = values.get(rank).filter(|_| key == kept_key);
            return value.cloned().ok_or_else(|| Error::key_not_found(rank, key));
        }
        let hashed = hash::wide(key.as_bytes());
        let damaged = |how: &str| {
            Error::startup(format!("the launcher returned rank {rank}'s value for {key:?} damaged: {how}"))
        };
        let value = self.with_client(|client| {
            let Some(first) = client.get(rank, &chunk_name(rank, hashed, 0))? else { return Ok(None) };
            let (header, first) = first.split_first_chunk().ok_or_else(|| damaged("it has no header"))?;
            let length = u64::from_le_bytes(*header);
            // The value grows with what arrives, so a false length allocates nothing.
            let (mut value, mut index) = (first.to_vec(), 1);
            while (value.len() as u64) < length {
                let chunk = client.get(rank, &chunk_name(rank, hashed, index))?;
                value.extend(
                    chunk.filter(|chunk| !chunk.is_empty()).ok_or_else(|| damaged("part is missing"))?,
                );
                index += 1;
            }
            if value.len() as u64 == length { Ok(Some(value)) } else { Err(damaged("it is too long")) }
        })?;
        value.ok_or_else(|| Error::key_not_found(rank, key))
    }

    fn fence(&mut self, collect: bool) -> Result<()> {
        let patience = Patience::for_fence(&self.settings, &self.identity, self.all_arrived);
        self.with_client(|client| client.fence(collect, patience))?;
        self.all_arrived = true;
        Ok(())
    }

    fn finish_start(&mut self, key: &str) -> Result<()> {
        if !self.settings.keep_going {
            return Ok(());
        }
        self.slot
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .iter_mut()
            .for_each(|it| it.keeps_going = true);
        if !self.with_client(|client| Ok(client.must_leave_early()))? {
            return Ok(());
        }
        let owners = if self.keys.contains(&hash::wide(key.as_bytes())) { self.size() } else { 0 };
        let values = (0..owners).map(|rank| self.get(rank, key)).collect::<Result<_>>()?;
        self.kept = Some((key.to_owned(), values));
        self.with_client(|client| client.finalize())
    }

    fn abort(&mut self, status: i32, reason: &str) {
        // Most launchers drop the reason.
        warn(store::describe_abort(self.rank(), status, reason));
        if let Some(mut connected) = self.slot.lock().unwrap_or_else(PoisonError::into_inner).take() {
            // The launcher exits with this status, of which only the low byte survives.
            connected.client.abort(support::exit_status(status).into(), reason);
        }
    }

    fn finalize(self: Box<Self>) -> Result<()> {
        self.with_client(|client| client.finalize())?;
        *self.slot.lock().unwrap_or_else(PoisonError::into_inner) = None;
        Ok(())
    }
}

fn chunk_name(rank: usize, hashed_key: u128, index: usize) -> String {
    format!("uc-{rank:x}-{hashed_key:032x}-{index:x}")
}

fn check_rank(rank: usize, size: usize, source: &str) -> Result<()> {
    if rank < size {
        return Ok(());
    }
    Err(Error::startup(format!(
        "{source} make this process rank {rank} in a job of size {size}, but a rank must be below the size; \
         look for a script that sets the launcher's variables, or some left over from an outer job"
    )))
}
