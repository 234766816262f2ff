//! A distributed array in one `.npy` file, which numpy and any number of ranks can read.
//!
//! Every call is collective. If it fails on one rank it fails on all, and the team stays usable unless a rank was lost.
//! What is wrong with a file is an [`Error::System`], whose `cause` has the kind `InvalidData` if it lies in the contents.

mod dtype;
mod header;
mod replaced;
mod strided;
mod temporary;
mod transfer;

use std::fs::{self, File, Metadata, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use comm_core::{Error, Result, Team};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

pub use self::dtype::{Dtype, Element};
use self::header::Header;
use self::temporary::Temporary;
use self::transfer::{Boxes, Transfer};
use crate::Block;
use crate::agreement::{agree, bad_data, compare, on_all};

const WRITE: &str = "npy::write";
const READ: &str = "npy::read";
const OPEN_ATTEMPTS: usize = 100;

/// Writes the array of which each rank holds `block`, in the local array `local`. Ghost cells are left out.
///
/// The blocks must cover the array without overlapping, and all ranks must share the directory. The new file replaces the
/// old one in one step, once it is whole and on the disk. So whatever fails, `path` holds one of the two.
pub fn write<T: Element>(team: &Team, path: impl AsRef<Path>, block: &Block, local: &[T]) -> Result<()> {
    write_bytes(team, path, block, &Dtype::of::<T>(), bytemuck::cast_slice(local))
}

/// [`write()`] for elements whose type is known only at run time.
pub fn write_bytes(
    team: &Team,
    path: impl AsRef<Path>,
    block: &Block,
    dtype: &Dtype,
    local: &[u8],
) -> Result<()> {
    let (path, shape) = (path.as_ref(), block.global_shape());
    let invalid = |detail| Error::invalid(WRITE, detail);
    let claim = format!("writes {shape:?} x {dtype} to {path:?}");
    let data_len = check_len(block, dtype, local).and_then(|()| header::data_len(dtype, shape));
    let data_len = compare(team, WRITE, &claim, data_len.map_err(invalid))?;
    let boxes = Boxes::gather(team, block)?;
    let header = header::encode(dtype, shape);
    // A write past this limit would raise a signal.
    let fits = match getrlimit(Resource::Fsize).current {
        Some(limit) if limit < (header.len() + data_len) as u64 => {
            Err(Error::system(format!("write {path:?} under `ulimit -f`"), Errno::FBIG))
        }
        _ => Ok(()),
    };
    let checked = boxes.check_tiling(team.rank(), shape).map_err(invalid).and(fits);

    let temporary = Temporary::create(team, path, header.len() + data_len, checked)?;
    let begun = if team.rank() == 0 { temporary.file.write_all_at(&header, 0) } else { Ok(()) };
    let transfer = Transfer::new(team, (&temporary.file, header.len()), (block, &boxes), dtype.size(), false);
    let written = transfer.write(local)?;
    temporary.commit(begun.and(written))
}

/// Reads each rank's `block` of the file's array into the local array `local`. Ghost cells are left as they are.
///
/// The array must have the block's global shape and elements of type `T`. The blocks may overlap, and leave parts out.
pub fn read<T: Element>(team: &Team, path: impl AsRef<Path>, block: &Block, local: &mut [T]) -> Result<()> {
    Reader::open(team, path)?.read(team, block, local)
}

/// An open array file, for programs that learn the shape or the type from it.
#[derive(Debug)]
pub struct Reader {
    path: PathBuf,
    file: File,
    header: Header,
}

impl Reader {
    /// Opens a file and reads its header. All ranks get the same file, even while another job replaces it.
    pub fn open(team: &Team, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        compare(team, READ, &format!("opens {path:?}"), Ok(()))?;
        for _ in 0..OPEN_ATTEMPTS {
            // Opening a pipe would wait for its writer.
            let file = OpenOptions::new().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path);
            let opened = file.and_then(|file| match file.metadata()? {
                found if found.is_file() => Ok((Header::read(&file)?, file, identity(&found))),
                _ => Err(not_regular()),
            });
            let (header, file, opened) = agree(team, READ, opened.map_err(|cause| unreadable(path, cause)))?;
            // If no rank's file has been replaced since the last rank opened its own, they all have the same.
            if on_all(team, fs::metadata(path).is_ok_and(|now| identity(&now) == opened))? {
                let claim = format!("finds {:?} x {} in {path:?}", header.shape, header.dtype);
                let order = if header.is_column_major { ", in Fortran's order" } else { "" };
                compare(team, READ, &(claim + order), Ok(()))?;
                return Ok(Self { path: path.to_owned(), file, header });
            }
        }
        Err(unreadable(path, io::Error::other("it was replaced each time that the ranks opened it")))
    }

    /// The cells of the array along each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.header.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> &Dtype {
        &self.header.dtype
    }

    /// As [`read()`]. The local array is row-major, whichever order the file has.
    pub fn read<T: Element>(&self, team: &Team, block: &Block, local: &mut [T]) -> Result<()> {
        self.read_bytes(team, block, &Dtype::of::<T>(), bytemuck::cast_slice_mut(local))
    }

    /// [`read`](Self::read) for elements whose type is known only at run time.
    pub fn read_bytes(&self, team: &Team, block: &Block, dtype: &Dtype, local: &mut [u8]) -> Result<()> {
        let Self { path, file, header } = self;
        let (shape, wanted) = (&header.shape, block.global_shape());
        let claim = format!("reads {shape:?} x {} from {path:?}", header.dtype);
        let other_shape = || format!("its array has the shape {shape:?}, and {wanted:?} was asked for");
        let checked = match header.dtype.difference(dtype).or_else(|| (shape != wanted).then(other_shape)) {
            Some(difference) => Err(unreadable(path, bad_data(difference))),
            None => check_len(block, dtype, local).map_err(|detail| Error::invalid(READ, detail)),
        };
        compare(team, READ, &claim, checked)?;
        let blocks = (block, &Boxes::gather(team, block)?);
        let outcome = Transfer::new(team, (file, header.len), blocks, dtype.size(), header.is_column_major)
            .read(local)?;
        agree(team, READ, outcome.map_err(|cause| unreadable(path, cause)))
    }
}

fn check_len(block: &Block, dtype: &Dtype, local: &[u8]) -> Result<(), String> {
    let (shape, bytes) = (block.local_shape(), local.len());
    match block.local_len() as u128 * dtype.size() as u128 {
        needed if needed == bytes as u128 => Ok(()),
        needed => Err(format!("the local array has {bytes} bytes, and {shape:?} x {dtype} takes {needed}")),
    }
}

fn unreadable(path: &Path, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => {
            unreadable(path, bad_data("it is too short: it was cut while it was open"))
        }
        _ => Error::system(format!("read {path:?}"), cause),
    }
}

fn not_regular() -> io::Error {
    bad_data("it is not a regular file")
}

/// What tells a file from all others on this node.
fn identity(file: &Metadata) -> [u64; 2] {
    [file.dev(), file.ino()]
}
