//! The PMIx client, for Open MPI's `mpirun` and `srun --mpi=pmix`.

mod bounded;
mod raw;
#[cfg_attr(feature = "link-pmix", path = "linked.rs")]
#[cfg_attr(not(feature = "link-pmix"), path = "loaded.rs")]
mod source;
mod status;
mod value;

use std::env;
use std::ffi::{CStr, CString};
use std::ptr::{self, NonNull};

use comm_core::internal::Settings;
use comm_core::{Error, Result};

use self::raw::{Api, ByteObject, Data, Info, Process, Status, Value};
pub(crate) use self::source::report;
use self::value::Owned;
use super::claim::Claim;
use super::{Client, Identity, Patience, Session, check_rank};
use crate::variables;

/// One value of several megabytes aborts `mpirun` 4.
const CHUNK_BYTES: usize = 256 * 1024;

/// Exists only after `PMIx_Init` has succeeded. The library counts its users, so the one `PMIx_Finalize`
/// that answers it leaves any other user in this process connected.
struct Pmix {
    api: Api,
    process: Process,
    reply: Patience,
    uncommitted: bool,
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
        let claim = Claim::take(&format!("PMIx {:?} {namespace} {rank}", server_addresses()), rank)?;

        let reply = Patience::for_reply(settings, "the launcher's PMIx server");
        let process = bounded::call(&reply, move || {
            let mut process = Process { namespace: [0; _], rank: 0 };
            // SAFETY: it fills in `process`, and takes an empty list of directives.
            unsafe { (api.init)(&mut process, ptr::null_mut(), 0) }.check(&api, "PMIx_Init")?;
            Ok(process)
        })?;
        let mut pmix = Pmix { api, process, reply, uncommitted: false, _claim: claim };
        let identity = pmix.identity().inspect_err(|_| _ = pmix.finalize())?;
        Ok((pmix, identity))
    })
}

/// Two launchers on one node may pick one name for their jobs, but not one address.
fn server_addresses() -> Vec<std::ffi::OsString> {
    let is_address = |name: &std::ffi::OsStr| name.as_encoded_bytes().starts_with(b"PMIX_SERVER_URI");
    let mut addresses: Vec<_> =
        env::vars_os().filter(|(name, _)| is_address(name)).map(|(_, uri)| uri).collect();
    addresses.sort();
    addresses
}

fn version(api: &Api) -> Option<String> {
    // SAFETY: it needs no `PMIx_Init`, and gives null or a static string.
    unsafe { api.get_version?().as_ref().map(|text| CStr::from_ptr(text).to_string_lossy().into_owned()) }
}

/// Gives `None` for a key that the server on this node does not have.
fn fetch<'a>(api: &'a Api, process: &Process, key: &CStr) -> Result<Option<Owned<'a>>> {
    // Without this the server would wait for the key to appear.
    let immediate = Info::flag(raw::PMIX_IMMEDIATE);
    let mut value = ptr::null_mut();
    // SAFETY: the arguments outlive the call, which blocks.
    let status = unsafe { (api.get)(process, key.as_ptr(), &immediate, 1, &mut value) };
    if status == Status(raw::PMIX_ERR_NOT_FOUND) {
        return Ok(None);
    }
    status.check(api, "PMIx_Get")?;
    // SAFETY: on success the caller owns the value.
    Ok(NonNull::new(value).map(|value| unsafe { Owned::new(api, value) }))
}

/// Cuts `text` at its first NUL.
fn c_string(text: &str) -> CString {
    CString::new(text.split('\0').next().unwrap_or_default()).unwrap_or_default()
}

impl Pmix {
    fn whole_job(&self) -> Process {
        Process { rank: raw::PMIX_RANK_WILDCARD, ..self.process }
    }

    fn identity(&self) -> Result<Identity> {
        let (api, job) = (self.api, self.whole_job());
        let size = bounded::call(&self.reply, move || {
            let size = fetch(&api, &job, raw::PMIX_JOB_SIZE)?;
            size.ok_or_else(|| Error::startup("the launcher's PMIx server does not know the job's size"))?
                .uint32("the job's size")
        })?;
        let (rank, size) = (self.process.rank as usize, size as usize);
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
        let (api, name, mut chunk) = (self.api, c_string(name), chunk.to_vec());
        self.uncommitted = true;
        bounded::call(&self.reply, move || {
            let mut value = Value { tag: raw::PMIX_BYTE_OBJECT, data: Data { whole: [0; 3] } };
            value.data.byte_object = ByteObject { bytes: chunk.as_mut_ptr(), size: chunk.len() };
            // SAFETY: the library copies the name and the bytes before it returns.
            unsafe { (api.put)(raw::PMIX_GLOBAL, name.as_ptr(), &mut value) }.check(&api, "PMIx_Put")
        })
    }

    fn get(&mut self, rank: usize, name: &str) -> Result<Option<Vec<u8>>> {
        // The rank is below the job's size, which is a `u32`.
        let (api, owner, name) = (self.api, Process { rank: rank as u32, ..self.process }, c_string(name));
        bounded::call(&self.reply, move || {
            let value = fetch(&api, &owner, &name)?;
            value.map(|value| value.bytes(CHUNK_BYTES, &format!("a value of rank {rank}"))).transpose()
        })
    }

    fn fence(&mut self, collect: bool, patience: Patience) -> Result<()> {
        let (api, job) = (self.api, self.whole_job());
        // Slurm loses what is committed before a fence that does not collect.
        let commit = collect && std::mem::take(&mut self.uncommitted);
        bounded::call(&patience, move || {
            if commit {
                // SAFETY: the library is initialized.
                unsafe { (api.commit)() }.check(&api, "PMIx_Commit")?;
            }
            let directive = Info::flag(raw::PMIX_COLLECT_DATA);
            let (directives, count) = if collect { (&raw const directive, 1) } else { (ptr::null(), 0) };
            // SAFETY: the arguments outlive the call, which blocks.
            unsafe { (api.fence)(&job, 1, directives, count) }.check(&api, "PMIx_Fence")
        })
    }

    fn abort(&mut self, status: i32, reason: &str) {
        let (api, reason) = (self.api, c_string(reason));
        _ = bounded::call(&Patience::for_parting(), move || {
            // SAFETY: the reason outlives the call, and an empty list means the whole job.
            Ok(unsafe { (api.abort)(status, reason.as_ptr(), ptr::null_mut(), 0) })
        });
    }

    fn finalize(&mut self) -> Result<()> {
        let api = self.api;
        bounded::call(&self.reply, move || {
            // SAFETY: it answers this client's `PMIx_Init`, and the client is not used again.
            unsafe { (api.finalize)(ptr::null(), 0) }.check(&api, "PMIx_Finalize")
        })
    }
}
