//! The `Bytes` type: making one, reading it and changing it.

use std::any::Any;
use std::fmt;
use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::Arc;

use bytemuck::Pod;

use crate::allocation::{ALIGNMENT, Allocation};
use crate::file::{FileWindow, OpenFile};
use crate::{Backing, Error, Storage};

/// A buffer that clones and splits for free, whatever is behind it.
///
/// It behaves as a value: nothing done to one `Bytes` changes another, or the file that it came from.
/// A window of a file reads nothing until its contents are asked for, and then only its own range.
#[derive(Clone)]
pub struct Bytes {
    pub(crate) store: Store,
    /// Where this buffer begins in the store. A window that is not loaded is always spanned whole,
    /// so loading it never reads more than was asked for.
    pub(crate) start: usize,
    pub(crate) len: usize,
}

#[derive(Clone)]
pub(crate) enum Store {
    Static(&'static [u8]),
    Memory(Arc<dyn Storage>),
    File(Arc<FileWindow>),
}

impl Bytes {
    /// An empty buffer.
    pub const fn new() -> Self {
        Self::from_static(&[])
    }

    /// `len` zero bytes on the heap, aligned to 64.
    pub fn zeroed(len: usize) -> Result<Self, Error> {
        Self::zeroed_aligned(len, ALIGNMENT)
    }

    /// `len` zero bytes on the heap, at a multiple of `alignment`, which is a power of two.
    pub fn zeroed_aligned(len: usize, alignment: usize) -> Result<Self, Error> {
        if !alignment.is_power_of_two() {
            let detail = format!("the alignment must be a power of two, and {alignment} is not");
            return Err(Error::InvalidArgument { operation: "zeroed_aligned", detail });
        }
        Allocation::zeroed(len, alignment).map(Self::from_storage)
    }

    /// A copy of `data` on the heap, aligned to 64 or as `T` needs.
    pub fn copy_from_slice<T: Pod>(data: &[T]) -> Result<Self, Error> {
        let data: &[u8] = if size_of_val(data) == 0 { &[] } else { bytemuck::cast_slice(data) };
        let fill = |into: &mut [MaybeUninit<u8>]| {
            into.write_copy_of_slice(data);
            Ok(())
        };
        // SAFETY: `fill` writes the whole slice.
        unsafe { Allocation::filled(data.len(), ALIGNMENT.max(align_of::<T>()), fill) }
            .map(Self::from_storage)
    }

    /// Takes the memory of `vec`, without a copy. [`into_vec`](Self::into_vec) gives it back.
    pub fn from_vec<T: Pod>(vec: Vec<T>) -> Self {
        Self::from_storage(Allocation::from_vec(vec))
    }

    /// Refers to `data`, without a copy.
    pub const fn from_static(data: &'static [u8]) -> Self {
        Self { store: Store::Static(data), start: 0, len: data.len() }
    }

    /// A buffer over memory of another crate's making.
    pub fn from_storage(storage: impl Storage) -> Self {
        Self { len: storage.as_slice().len(), start: 0, store: Store::Memory(Arc::new(storage)) }
    }

    /// The window of `len` bytes at `offset` in a regular file.
    ///
    /// This opens the file and checks the window, and reads nothing. The buffer and everything split
    /// from it share the one descriptor, so they still read after the file is renamed or deleted. Once
    /// the file has been written, a read gives [`Error::Changed`] or [`Error::Shrunk`].
    pub fn from_file(path: impl AsRef<Path>, offset: u64, len: u64) -> Result<Self, Error> {
        let file = OpenFile::open(path.as_ref())?;
        file.check_window(offset, len)?;
        Ok(Self::from_window(Arc::new(file), offset, len as usize))
    }

    /// As [`from_file`](Self::from_file), for the whole length that the file has now.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let file = OpenFile::open(path.as_ref())?;
        let len = file.whole_len()? as usize;
        Ok(Self::from_window(Arc::new(file), 0, len))
    }

    pub(crate) fn from_window(file: Arc<OpenFile>, offset: u64, len: usize) -> Self {
        Self { store: Store::File(Arc::new(FileWindow::new(file, offset, len))), start: 0, len }
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What the contents are kept in.
    pub fn backing(&self) -> Backing {
        match &self.store {
            Store::Static(_) => Backing::Static,
            Store::Memory(storage) => storage.backing(),
            Store::File(_) => Backing::File,
        }
    }

    /// The [`Storage`] behind this buffer, if it is an `S`. The buffer may be only a part of it.
    pub fn storage<S: Storage>(&self) -> Option<&S> {
        let Store::Memory(storage) = &self.store else { return None };
        (&**storage as &dyn Any).downcast_ref()
    }

    /// False for a window of a file that has not been read yet, and true for everything else.
    pub fn is_loaded(&self) -> bool {
        self.unloaded().is_none()
    }

    /// The largest power of two that divides the address of the first byte. For a window that is not
    /// loaded it is 64, the least that the window will have, whatever its offset in the file.
    pub fn alignment(&self) -> usize {
        match self.is_loaded().then(|| self.read()) {
            Some(Ok(contents)) => 1 << contents.as_ptr().addr().trailing_zeros(),
            _ => ALIGNMENT,
        }
    }

    /// The contents. A window of a file loads on first use: once, for all its clones and however many
    /// threads ask. A load that fails keeps nothing, and the next call tries again.
    pub fn read(&self) -> Result<&[u8], Error> {
        let whole = match &self.store {
            Store::Static(data) => data,
            Store::Memory(storage) => storage.as_slice(),
            Store::File(window) => window.load()?,
        };
        whole.get(self.start..self.start + self.len).ok_or_else(|| unsteady(self.backing()))
    }

    /// The contents, to change. Neither the file nor any other buffer sees the change.
    ///
    /// A buffer that is the only user of writable memory is changed in place. Any other first becomes
    /// a private copy on the heap, of its own range only. On an error it stays as it was.
    pub fn modify(&mut self) -> Result<&mut [u8], Error> {
        if let Store::File(window) = &mut self.store
            && let Some(contents) = Arc::get_mut(window).and_then(FileWindow::unload)
        {
            self.store = Store::Memory(Arc::new(contents));
        }
        if self.exclusive().and_then(Storage::as_mut_slice).is_none() {
            // Keep what was asked for, and up to a page of what the memory happens to have.
            let asked = self.storage::<Allocation>().map_or(0, Allocation::alignment);
            let alignment = self.alignment().min(asked.max(rustix::param::page_size())).max(ALIGNMENT);
            *self = Self::from_storage(self.duplicate(alignment)?);
        }
        let (range, backing) = (self.start..self.start + self.len, self.backing());
        self.exclusive()
            .and_then(|storage| storage.as_mut_slice()?.get_mut(range))
            .ok_or_else(|| unsteady(backing))
    }

    /// Copies the contents to `into`, which has exactly as many bytes. A window that is not loaded is
    /// read straight into it, and stays unloaded. If that read fails, a part of `into` may be written.
    pub fn copy_into<T: Pod>(&self, into: &mut [T]) -> Result<(), Error> {
        if size_of_val(into) != self.len {
            return Err(Error::LengthMismatch { len: self.len, into: size_of_val(into), path: self.path() });
        }
        // SAFETY: `into` is exclusive and has `len` bytes, and any bytes are a valid `T`.
        unsafe { copy_to_pointer(self, 0, into.as_mut_ptr().cast(), self.len) }
    }

    /// The contents in a new allocation. A window that is not loaded stays so.
    pub(crate) fn duplicate(&self, alignment: usize) -> Result<Allocation, Error> {
        // SAFETY: the pointer and the length come from one exclusive slice.
        let fill = |into: &mut [MaybeUninit<u8>]| unsafe {
            copy_to_pointer(self, 0, into.as_mut_ptr().cast(), into.len())
        };
        // SAFETY: `copy_to_pointer` writes every byte or fails.
        unsafe { Allocation::filled(self.len, alignment, fill) }.map_err(|error| error.loading(self.path()))
    }

    /// The storage, if no other buffer refers to it.
    pub(crate) fn exclusive(&mut self) -> Option<&mut dyn Storage> {
        let Store::Memory(storage) = &mut self.store else { return None };
        Arc::get_mut(storage)
    }

    pub(crate) fn unloaded(&self) -> Option<&FileWindow> {
        match &self.store {
            Store::File(window) if window.loaded().is_none() => Some(window),
            _ => None,
        }
    }

    /// The file to name in an error.
    pub(crate) fn path(&self) -> Option<PathBuf> {
        let Store::File(window) = &self.store else { return None };
        Some(window.file.path().to_owned())
    }
}

/// Copies `len` bytes from position `from` of `bytes` to `to`, without loading a window.
///
/// # Safety
///
/// `to` is valid for writes of `len` bytes, none of which belong to `bytes`.
pub unsafe fn copy_to_pointer(bytes: &Bytes, from: usize, to: *mut u8, len: usize) -> Result<(), Error> {
    if from > bytes.len || len > bytes.len - from {
        return Err(bytes.out_of_range(format!("copy {len} bytes from position {from}")));
    }
    match bytes.unloaded() {
        // SAFETY: the caller vouches for `to`.
        Some(window) => unsafe { window.file.read_to(window.offset + from as u64, to, len) },
        None => {
            let source = &bytes.read()?[from..][..len];
            // SAFETY: the caller vouches for `to`, and that it is no part of `source`.
            unsafe { ptr::copy_nonoverlapping(source.as_ptr(), to, len) };
            Ok(())
        }
    }
}

/// Has the kernel read all of a window that is not loaded to `to`. Gives `None` for any other buffer.
///
/// # Safety
///
/// `to` is valid for writes of `bytes.len()` bytes, to which no reference exists.
pub unsafe fn read_unloaded(bytes: &Bytes, to: *mut u8) -> Option<Result<(), Error>> {
    // SAFETY: the caller vouches for `to`.
    bytes.unloaded().map(|window| unsafe { window.file.read_to(window.offset, to, bytes.len) })
}

#[cold]
fn unsteady(backing: Backing) -> Error {
    let detail = format!("{backing:?} gave less memory than before; it must give the same on every call");
    Error::InvalidArgument { operation: "Storage", detail }
}

impl Default for Bytes {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Pod> From<Vec<T>> for Bytes {
    fn from(vec: Vec<T>) -> Self {
        Self::from_vec(vec)
    }
}

impl From<&'static [u8]> for Bytes {
    fn from(data: &'static [u8]) -> Self {
        Self::from_static(data)
    }
}

/// Says what the buffer is, without touching its contents.
impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Bytes");
        fields.field("backing", &self.backing()).field("len", &self.len);
        if let Store::File(window) = &self.store {
            fields.field("path", &window.file.path());
            fields.field("offset", &(window.offset + self.start as u64));
            fields.field("loaded", &self.is_loaded());
        }
        fields.finish()
    }
}
