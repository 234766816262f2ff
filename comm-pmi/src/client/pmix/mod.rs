//! The PMIx client, for Open MPI's `mpirun` and `srun --mpi=pmix`.
//!
//! A get that may ask other nodes waits for ever if nobody put its key. One that may not can miss a key
//! that was put, because `mpirun` 5 leaves collected values on their own nodes. So with each collecting
//! fence a rank also puts a list of its new keys. That list always exists, and only keys on it are waited for.

mod bounded;
mod raw;
mod server;
#[cfg_attr(feature = "link-pmix", path = "linked.rs")]
#[cfg_attr(not(feature = "link-pmix"), path = "loaded.rs")]
mod source;
mod status;
mod value;

use std::ffi::{CStr, CString};
use std::ptr::{self, NonNull};

use comm_core::internal::Settings;
use comm_core::{Error, Result};

use self::raw::{Api, ByteObject, Data, Info, Process, Status, Value};
pub(crate) use self::source::report;
use self::value::Owned;
use super::claim::Claim;
use super::{Client, Identity, Patience, Session, check_rank};
use crate::{hash, variables};

/// One value of several megabytes aborts `mpirun` 4.
const CHUNK_BYTES: usize = 256 * 1024;

/// More than any launcher would carry.
const MOST_LIST_BYTES: usize = 1 << 28;

/// Exists only after `PMIx_Init` has succeeded. The library counts its users, so the one `PMIx_Finalize`
/// that answers it leaves any other user in this process connected.
struct Pmix {
    api: Api,
    process: Process,
    reply: Patience,
    /// The hashes of the names put since the last collecting fence.
    new_names: Vec<[u8; 8]>,
    collecting_fences: u64,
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
        let process = bounded::call(&reply, move || {
            let mut process = Process { namespace: [0; _], rank: 0 };
            // SAFETY: it fills in `process`, and takes an empty list of directives.
            unsafe { (api.init)(&mut process, ptr::null_mut(), 0) }.check(&api, "PMIx_Init")?;
            Ok(process)
        })?;
        server::keep_descriptors_from_children();
        let mut pmix =
            Pmix { api, process, reply, new_names: Vec::new(), collecting_fences: 0, _claim: claim };
        let identity = pmix.identity().inspect_err(|_| _ = pmix.finalize())?;
        Ok((pmix, identity))
    })
}

fn version(api: &Api) -> Option<String> {
    // SAFETY: it needs no `PMIx_Init`, and gives null or a static string.
    unsafe { api.get_version?().as_ref().map(|text| CStr::from_ptr(text).to_string_lossy().into_owned()) }
}

/// How far a get may go for its value.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    ThisNode,
    Anywhere,
}

fn fetch<'a>(api: &'a Api, process: &Process, key: &CStr, reach: Reach) -> Result<Option<Owned<'a>>> {
    let immediate = Info::flag(raw::PMIX_IMMEDIATE);
    let (directives, count) = immediate.list_if(reach == Reach::ThisNode);
    let mut value = ptr::null_mut();
    // SAFETY: the arguments outlive the call, which blocks.
    let status = unsafe { (api.get)(process, key.as_ptr(), directives, count, &mut value) };
    if status == Status(raw::PMIX_ERR_NOT_FOUND) {
        return Ok(None);
    }
    status.check(api, "PMIx_Get")?;
    // SAFETY: on success the caller owns the value.
    Ok(NonNull::new(value).map(|value| unsafe { Owned::new(api, value) }))
}

/// Whether `owner` put `name` before one of its first `fences` collecting fences.
fn is_listed(api: &Api, owner: &Process, name: &str, fences: u64) -> Result<bool> {
    let what = format!("the keys of rank {}", owner.rank);
    for fence in (0..fences).rev() {
        let list = fetch(api, owner, &c_string(&list_name(fence)), Reach::Anywhere)?;
        let list =
            list.ok_or_else(|| Error::startup(format!("the launcher's PMIx server has lost {what}")))?;
        if list.bytes(MOST_LIST_BYTES, &what)?.as_chunks().0.contains(&entry(name)) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn list_name(fence: u64) -> String {
    format!("uc-keys-{fence}")
}

fn entry(name: &str) -> [u8; 8] {
    hash::narrow(name.as_bytes()).to_le_bytes()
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
            let size = fetch(&api, &job, raw::PMIX_JOB_SIZE, Reach::ThisNode)?;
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
        self.new_names.push(entry(name));
        let (api, name, mut chunk) = (self.api, c_string(name), chunk.to_vec());
        bounded::call(&self.reply, move || {
            let mut value = Value { tag: raw::PMIX_BYTE_OBJECT, data: Data { whole: [0; 3] } };
            value.data.byte_object = ByteObject { bytes: chunk.as_mut_ptr(), size: chunk.len() };
            // SAFETY: the library copies the name and the bytes before it returns.
            unsafe { (api.put)(raw::PMIX_GLOBAL, name.as_ptr(), &mut value) }.check(&api, "PMIx_Put")
        })
    }

    fn get(&mut self, rank: usize, name: &str) -> Result<Option<Vec<u8>>> {
        // The rank is below the job's size, which is a `u32`.
        let owner = Process { rank: rank as u32, ..self.process };
        let (api, name, fences) = (self.api, name.to_owned(), self.collecting_fences);
        bounded::call(&self.reply, move || {
            let mut value = fetch(&api, &owner, &c_string(&name), Reach::ThisNode)?;
            if value.is_none() && is_listed(&api, &owner, &name, fences)? {
                value = fetch(&api, &owner, &c_string(&name), Reach::Anywhere)?;
            }
            value.map(|value| value.bytes(CHUNK_BYTES, &format!("a value of rank {rank}"))).transpose()
        })
    }

    fn fence(&mut self, collect: bool, patience: Patience) -> Result<()> {
        let (api, job) = (self.api, self.whole_job());
        if collect {
            // The list names itself, so that it is never empty.
            let name = list_name(self.collecting_fences);
            let list = [self.new_names.as_flattened(), &entry(&name)].concat();
            self.put(&name, &list)?;
            self.new_names.clear();
            self.collecting_fences += 1;
        }
        bounded::call(&patience, move || {
            // Slurm loses what is committed before a fence that does not collect.
            if collect {
                // SAFETY: the library is initialized.
                unsafe { (api.commit)() }.check(&api, "PMIx_Commit")?;
            }
            let directive = Info::flag(raw::PMIX_COLLECT_DATA);
            let (directives, count) = directive.list_if(collect);
            // SAFETY: the arguments outlive the call, which blocks.
            unsafe { (api.fence)(&job, 1, directives, count) }.check(&api, "PMIx_Fence")
        })
    }

    fn abort(&mut self, status: i32, reason: &str) {
        // `mpirun` 4, which sets no OMPI_VERSION, can deadlock on an abort while other ranks are in a fence.
        // It ends the job just the same when this rank exits without finalizing.
        if variables::is_set("OMPI_COMM_WORLD_SIZE") && !variables::is_set("OMPI_VERSION") {
            return;
        }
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
