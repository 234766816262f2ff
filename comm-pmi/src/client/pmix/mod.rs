//! The PMIx client, for Open MPI's `mpirun` and `srun --mpi=pmix`.

mod bounded;
mod raw;
mod server;
#[cfg_attr(feature = "link-pmix", path = "linked.rs")]
#[cfg_attr(not(feature = "link-pmix"), path = "loaded.rs")]
mod source;
mod status;
mod store;
mod value;

use std::ffi::{CStr, CString};
use std::ptr;

use comm_core::internal::Settings;
use comm_core::{Error, Result};

use self::raw::{Api, Info, Process};
pub(crate) use self::source::report;
use self::store::{Reach, Store, fetch};
use super::claim::Claim;
use super::{Client, Identity, Patience, Session, check_rank};
use crate::variables;

/// One value of several megabytes aborts `mpirun` 4.
const CHUNK_BYTES: usize = 256 * 1024;

/// Exists only after `PMIx_Init` has succeeded. The library counts its users, so the one `PMIx_Finalize`
/// that answers it leaves any other user in this process connected.
struct Pmix {
    store: Store,
    reply: Patience,
    /// The hashes of the names put since the last collecting fence.
    new_names: Vec<[u8; 8]>,
    is_finalized: bool,
    _claim: Claim,
}

pub(crate) fn connect(settings: &Settings) -> Result<Session> {
    Session::open("pmix", settings, || {
        let reason = if variables::is_set("PMIX_RANK") {
            "PMIX_RANK says that a PMIx launcher started this process"
        } else {
            "start-up through PMIx was asked for"
        };
        let api = source::api(settings, reason)?;
        let namespace = variables::text("PMIX_NAMESPACE", "PMIx")?;
        let rank = variables::number("PMIX_RANK", "PMIx")?;
        let claim = Claim::take(&format!("PMIx {:?} {namespace} {rank}", server::addresses()), rank)?;

        let reply = Patience::for_reply(settings, "the launcher's PMIx server");
        let process = bounded::call(&reply, move || initialize(&api))?;
        server::keep_descriptors_from_children();
        let store = Store { api, process, commits: 0 };
        let mut pmix = Pmix { store, reply, new_names: Vec::new(), is_finalized: false, _claim: claim };
        let identity = pmix.identity().inspect_err(|_| _ = pmix.finalize())?;
        Ok((pmix, identity))
    })
}

fn initialize(api: &Api) -> Result<Process> {
    let mut process = Process { namespace: [0; _], rank: 0 };
    // SAFETY: it fills in `process`, and takes an empty list of directives.
    unsafe { (api.init)(&mut process, ptr::null_mut(), 0) }.check(api, "PMIx_Init")?;
    Ok(process)
}

fn version(api: &Api) -> Option<String> {
    // SAFETY: it needs no `PMIx_Init`, and gives null or a static string.
    unsafe { api.get_version?().as_ref().map(|text| CStr::from_ptr(text).to_string_lossy().into_owned()) }
}

/// Cuts `text` at its first NUL.
fn c_string(text: &str) -> CString {
    CString::new(text.split('\0').next().unwrap_or_default()).unwrap_or_default()
}

impl Pmix {
    fn whole_job(&self) -> Process {
        Process { rank: raw::PMIX_RANK_WILDCARD, ..self.store.process }
    }

    fn identity(&self) -> Result<Identity> {
        let (store, job) = (self.store, self.whole_job());
        let size = bounded::call(&self.reply, move || {
            store.check_unused()?;
            let size = fetch(&store.api, &job, raw::PMIX_JOB_SIZE, Reach::ThisNode)?;
            size.ok_or_else(|| Error::startup("the launcher's PMIx server does not know the job's size"))?
                .uint32("the job's size")
        })?;
        let (rank, size) = (self.store.process.rank as usize, size as usize);
        check_rank(rank, size, "PMIX_RANK and the PMIx server")?;
        // Unlike `pmix.jobid`, the namespace is always there, and differs between the steps of a Slurm job.
        let namespace = CStr::from_bytes_until_nul(&job.namespace)
            .map_err(|_| Error::startup("PMIx_Init gave a malformed namespace"))?;
        Ok(Identity { rank, size, job_id: namespace.to_string_lossy().into_owned() })
    }
}

impl Client for Pmix {
    fn chunk_bytes(&self) -> usize {
        CHUNK_BYTES
    }

    fn put(&mut self, name: &str, chunk: &[u8]) -> Result<()> {
        self.new_names.push(store::entry(name));
        let (store, name, chunk) = (self.store, name.to_owned(), chunk.to_vec());
        bounded::call(&self.reply, move || store.put(&name, chunk))
    }

    fn get(&mut self, rank: usize, name: &str) -> Result<Option<Vec<u8>>> {
        let (store, name) = (self.store, name.to_owned());
        // The rank is below the job's size, which is a `u32`.
        bounded::call(&self.reply, move || store.get(rank as u32, &name))
    }

    fn fence(&mut self, collect: bool, patience: Patience) -> Result<()> {
        let (store, job) = (self.store, self.whole_job());
        // Slurm loses what is committed before a fence that does not collect.
        let new_names = collect.then(|| std::mem::take(&mut self.new_names));
        bounded::call(&patience, move || {
            if let Some(new_names) = new_names {
                store.commit(&new_names)?;
            }
            let directive = Info::flag(raw::PMIX_COLLECT_DATA);
            let (directives, count) = directive.list_if(collect);
            // SAFETY: the arguments outlive the call, which blocks.
            unsafe { (store.api.fence)(&job, 1, directives, count) }.check(&store.api, "PMIx_Fence")
        })?;
        self.store.commits += u64::from(collect);
        Ok(())
    }

    fn abort(&mut self, status: i32, reason: &str) {
        // `mpirun` 4, which sets no OMPI_VERSION, can deadlock on an abort while other ranks are in a fence.
        // It ends the job just the same when this rank exits without finalizing.
        let is_finalized = self.is_finalized;
        if !is_finalized && variables::is_set("OMPI_COMM_WORLD_SIZE") && !variables::is_set("OMPI_VERSION") {
            return;
        }
        let (api, reason) = (self.store.api, c_string(reason));
        _ = bounded::call(&Patience::for_parting(), move || {
            if is_finalized {
                initialize(&api)?;
            }
            // SAFETY: the reason outlives the call, and an empty list means the whole job.
            Ok(unsafe { (api.abort)(status, reason.as_ptr(), ptr::null_mut(), 0) })
        });
    }

    fn finalize(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.is_finalized, true) {
            return Ok(());
        }
        let api = self.store.api;
        bounded::call(&self.reply, move || {
            // SAFETY: it answers this client's `PMIx_Init`, and the client is not used again without another.
            unsafe { (api.finalize)(ptr::null(), 0) }.check(&api, "PMIx_Finalize")
        })
    }

    /// Slurm's server kills the whole step, and that of `mpirun` 4 never ends.
    fn must_leave_early(&self) -> bool {
        true
    }
}
