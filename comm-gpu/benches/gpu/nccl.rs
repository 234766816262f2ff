//! As much of NCCL, or of RCCL on AMD, as the comparison needs.

use std::ffi::{c_int, c_void};

use comm_core::internal::Wanted;
use unicomm::gpu::{Device, Gpu, Stream, Vendor};
use unicomm::{BackendErrorKind, Error, Op, Result, Team};

const FLOAT32: c_int = 7;
const MAX: c_int = 2;

const NCCL: Wanted = Wanted {
    name: "NCCL",
    setting: "LD_PRELOAD",
    sonames: &["libnccl.so.2"],
    bare_name: "libnccl.so",
    required: &[
        c"ncclGetVersion",
        c"ncclGetUniqueId",
        c"ncclCommInitRank",
        c"ncclAllReduce",
        c"ncclCommDestroy",
    ],
    elsewhere: Vec::new,
};
const RCCL: Wanted = Wanted { name: "RCCL", sonames: &["librccl.so.1"], bare_name: "librccl.so", ..NCCL };

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

type Handle = *mut c_void;

pub(crate) struct Nccl {
    pub(crate) name: String,
    device: Device,
    communicator: Handle,
    all_reduce: unsafe extern "C" fn(*const f32, *mut f32, usize, c_int, c_int, Handle, Handle) -> c_int,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
}

fn check(call: &str, status: c_int) -> Result<()> {
    let failure =
        || Error::backend("NCCL", BackendErrorKind::Other, status, format!("{call} gave status {status}"));
    if status == 0 { Ok(()) } else { Err(failure()) }
}

impl Nccl {
    /// Collective. The inner error says why the library is not there.
    pub(crate) fn join(team: &Team, gpu: &Gpu) -> Result<Result<Self, String>> {
        let wanted = if gpu.device().vendor() == Vendor::Cuda { &NCCL } else { &RCCL };
        let found = wanted.search(None).require("the comparison needs it");
        let mut is_everywhere = [u8::from(found.is_ok())];
        team.all_reduce(&mut is_everywhere, Op::And)?;
        let library = match found {
            Ok(library) if is_everywhere == [1] => library,
            _ => return Ok(Err(format!("the loader does not find {}", wanted.sonames[0]))),
        };
        let (mut version, mut id, mut communicator) = (0, UniqueId([0; 128]), std::ptr::null_mut());
        let _current = gpu.device().enter()?;
        // SAFETY: the types are those of nccl.h.
        unsafe {
            let get_version: unsafe extern "C" fn(*mut c_int) -> c_int = library.symbol(c"ncclGetVersion")?;
            let get_id: unsafe extern "C" fn(*mut UniqueId) -> c_int = library.symbol(c"ncclGetUniqueId")?;
            let init: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> c_int =
                library.symbol(c"ncclCommInitRank")?;
            check("ncclGetVersion", get_version(&mut version))?;
            if team.rank() == 0 {
                check("ncclGetUniqueId", get_id(&mut id))?;
            }
            team.broadcast(&mut id.0, 0)?;
            check(
                "ncclCommInitRank",
                init(&mut communicator, team.size() as c_int, id, team.rank() as c_int),
            )?;
            Ok(Ok(Self {
                name: format!("{} {}.{}", wanted.name, version / 10000, version / 100 % 100),
                device: gpu.device().clone(),
                communicator,
                all_reduce: library.symbol(c"ncclAllReduce")?,
                destroy: library.symbol(c"ncclCommDestroy")?,
            }))
        }
    }

    /// # Safety
    ///
    /// `data` is `len` elements on the communicator's device.
    pub(crate) unsafe fn all_reduce_max(&self, data: *mut f32, len: usize, stream: &Stream) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: the caller vouches for the data.
        check("ncclAllReduce", unsafe {
            (self.all_reduce)(data, data, len, FLOAT32, MAX, self.communicator, stream.as_raw())
        })
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        unsafe { (self.destroy)(self.communicator) };
    }
}
