//! Allocations and IPC mappings. What is freed keeps its addresses, unreadable, so any later use is caught.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::{ENABLED_PEERS, MEMORY, VISIBLE, can_reach, context_calls, current, forbid, graphs, is_set, require, streams};

unsafe extern "C" {
    pub(crate) fn memfd_create(name: *const c_char, flags: u32) -> c_int;
    pub(crate) fn mmap(at: usize, len: usize, protection: c_int, flags: c_int, file: c_int, offset: i64) -> usize;
}

/// Before each allocation: its id, and then the processes that have imported it. It is a whole page on any system.
const HEAD: usize = 64 << 10;
const FIXED: c_int = 0x10;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Device,
    Pinned,
    Import,
    Freed,
}

struct Region {
    kind: Kind,
    len: usize,
    id: usize,
    /// For an import: the exporter's process and id, and how often it is open.
    source: (usize, usize),
    opened: usize,
    /// Whether an allocation may take its place, now that it has been freed.
    is_reusable: bool,
    device: usize,
    /// The device of the machine that holds it.
    physical: usize,
    file: Option<File>,
}

static REGIONS: Mutex<BTreeMap<usize, Region>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Handle {
    process: usize,
    descriptor: usize,
    len: usize,
    physical: usize,
    id: usize,
    unused: [usize; 3],
}

fn importers(base: usize) -> &'static [AtomicUsize; 64] {
    unsafe { &*((base - HEAD + 8) as *const _) }
}

fn process() -> usize {
    std::process::id() as usize
}

/// The mappings of a process end with its descriptors.
fn is_running(process: usize) -> bool {
    process != 0 && std::fs::exists(format!("/proc/{process}/fd/2")).unwrap_or(false)
}

/// Maps a file, at `base` if that is given.
unsafe fn map(
    regions: &mut BTreeMap<usize, Region>,
    base: Option<usize>,
    (file, len): (File, usize),
    kind: Kind,
    physical: usize,
) -> usize {
    static NEXT_ID: AtomicUsize = AtomicUsize::new(1);
    const READ_WRITE: c_int = 3;
    const SHARED: c_int = 1;
    let (at, flags) = base.map_or((0, SHARED), |base| (base - HEAD, SHARED | FIXED));
    let base = mmap(at, HEAD + len, READ_WRITE, flags, file.as_raw_fd(), 0) + HEAD;
    let (id, device, file) = (NEXT_ID.fetch_add(1, SeqCst), current(), Some(file));
    regions.insert(base, Region { kind, len, id, source: (0, 0), opened: 1, is_reusable: false, device, physical, file });
    base
}

unsafe fn allocate(len: usize, kind: Kind) -> Result<usize, c_int> {
    const CLOSE_ON_EXEC: u32 = 1;
    require(len > 0, "allocating nothing");
    graphs::unless_prohibited()?;
    streams::synchronize_device();
    let file = File::from_raw_fd(memfd_create(c"stand-in".as_ptr(), CLOSE_ON_EXEC));
    file.set_len((HEAD + len) as u64).unwrap();
    let mut regions = REGIONS.lock().unwrap();
    let fits = |region: &Region| region.is_reusable && region.len == len && kind == Kind::Device;
    let freed = regions.iter().filter(|(_, region)| fits(region)).max_by_key(|(_, region)| region.id).map(|it| *it.0);
    let base = map(&mut regions, freed, (file, len), kind, VISIBLE[current()]);
    ((base - HEAD) as *mut usize).write(regions[&base].id);
    (base as *mut u8).write_bytes(0xCD, len.min(64 << 10));
    Ok(base)
}

/// Like the real calls, it first waits for the whole device.
unsafe fn release(base: usize, kind: Kind) -> Result<(), c_int> {
    const ANONYMOUS_PRIVATE: c_int = 0x22;
    graphs::unless_prohibited()?;
    streams::synchronize_device();
    let mut regions = REGIONS.lock().unwrap();
    let region = regions.get_mut(&base).filter(|region| region.kind == kind);
    let region = region.unwrap_or_else(|| forbid("freeing or closing what is not alive"));
    require(region.device == current(), "freeing or closing in the wrong context");
    region.opened -= 1;
    if region.opened > 0 {
        return Ok(());
    }
    match kind {
        Kind::Import => _ = importers(base).iter().any(|slot| slot.compare_exchange(process(), 0, SeqCst, SeqCst).is_ok()),
        Kind::Device if is_set("STAND_IN_EARLY_FREE") => region.is_reusable = true,
        _ => require(!importers(base).iter().any(|slot| is_running(slot.load(SeqCst))), "freeing before the importers have closed"),
    }
    mmap(base - HEAD, HEAD + region.len, 0, FIXED | ANONYMOUS_PRIVATE, -1, 0);
    (region.kind, region.file) = (Kind::Freed, None);
    Ok(())
}

unsafe fn import(handle: Handle) -> Result<usize, c_int> {
    const INVALID_HANDLE: c_int = 400;
    let (mut regions, source) = (REGIONS.lock().unwrap(), (handle.process, handle.id));
    let is_it = |region: &Region| region.kind == Kind::Import && region.source == source && region.device == current();
    if let Some((&base, region)) = regions.iter_mut().find(|(_, region)| is_it(region)) {
        region.opened += 1;
        return Ok(base);
    }
    let (path, mut id) = (format!("/proc/{}/fd/{}", handle.process, handle.descriptor), [0; 8]);
    let file = File::options().read(true).write(true).open(path).map_err(|_| INVALID_HANDLE)?;
    // The memory may have been freed, and its descriptor given to another file.
    if file.read_exact_at(&mut id, 0).is_err() || usize::from_ne_bytes(id) != handle.id {
        return Err(INVALID_HANDLE);
    }
    let base = map(&mut regions, None, (file, handle.len), Kind::Import, handle.physical);
    regions.get_mut(&base).unwrap().source = source;
    importers(base).iter().find(|slot| slot.compare_exchange(0, process(), SeqCst, SeqCst).is_ok()).unwrap();
    Ok(base)
}

fn holder(regions: &BTreeMap<usize, Region>, at: usize) -> Option<(usize, &Region)> {
    regions.range(..=at).next_back().filter(|(base, region)| at < *base + region.len).map(|(base, region)| (*base, region))
}

/// Checks a range that `device` is to touch. Gives the id of its allocation, or none for ordinary memory of the host.
pub(crate) fn check(at: usize, len: usize, device: usize) -> Option<usize> {
    require(at != 0, "a null address");
    let regions = REGIONS.lock().unwrap();
    let (base, region) = holder(&regions, at)?;
    require(region.kind != Kind::Freed, "use after free");
    require(at + len <= base + region.len, "a range that runs past its allocation");
    let is_enabled = || ENABLED_PEERS.lock().unwrap().contains(&(device, region.device));
    require(region.kind == Kind::Pinned || region.device == device || is_enabled(), "memory of the wrong context");
    Some(region.id)
}

/// [`check`] for the stand-ins that are built on this one.
#[unsafe(no_mangle)]
pub extern "C" fn stand_in_reaches(at: usize, len: usize, device: usize) -> bool {
    check(at, len, device).is_some()
}

pub(crate) fn any_on(device: usize) -> bool {
    REGIONS.lock().unwrap().values().any(|region| region.device == device && region.kind != Kind::Freed)
}

/// Whether an address is in another GPU, which this process reaches without atomics.
pub(crate) extern "C" fn is_over_pcie(at: usize) -> bool {
    let regions = REGIONS.lock().unwrap();
    holder(&regions, at).is_some_and(|(_, region)| region.physical != VISIBLE[region.device])
}

context_calls! {
    fn cuMemAlloc_v2(base: *mut usize, len: usize) {
        let is_here = |region: &&Region| region.kind == Kind::Device && region.device == current();
        if REGIONS.lock().unwrap().values().filter(is_here).map(|region| region.len).sum::<usize>() + len > MEMORY {
            return Err(2);
        }
        *base = allocate(len, Kind::Device)?
    }
    fn cuMemHostAlloc(base: *mut usize, len: usize, _flags: u32) { *base = allocate(len, Kind::Pinned)? }
    fn cuMemFree_v2(base: usize) { release(base, Kind::Device)? }
    fn cuMemFreeHost(base: usize) { release(base, Kind::Pinned)? }
    fn cuIpcCloseMemHandle(base: usize) { release(base, Kind::Import)? }
    fn cuIpcGetMemHandle(handle: *mut Handle, base: usize) {
        if is_set("STAND_IN_REFUSE_EXPORTS") {
            return Err(801);
        }
        let regions = REGIONS.lock().unwrap();
        let region = regions.get(&base).filter(|region| region.kind == Kind::Device);
        let region = region.unwrap_or_else(|| forbid("exporting anything but the base of a live allocation"));
        require(region.device == current(), "exporting in the wrong context");
        let (process, descriptor) = (process(), region.file.as_ref().unwrap().as_raw_fd() as usize);
        let (len, physical, id) = (region.len, VISIBLE[region.device], region.id);
        handle.write_unaligned(Handle { process, descriptor, len, physical, id, unused: [0; 3] })
    }
    fn cuIpcOpenMemHandle_v2(base: *mut usize, handle: Handle, flags: u32) {
        require(handle.process != process(), "opening one's own handle");
        require(flags == 1, "opening a handle without lazy peer access");
        if !can_reach(current(), handle.physical) || is_set("STAND_IN_REFUSE_IMPORTS") {
            return Err(217);
        }
        graphs::unless_prohibited()?;
        *base = import(handle)?
    }
    fn cuPointerGetAttributes(count: u32, attributes: *const u32, answers: *const *mut c_void, at: usize) {
        let regions = REGIONS.lock().unwrap();
        let Some((base, region)) = holder(&regions, at).filter(|(_, region)| region.kind != Kind::Freed) else { return Ok(()) };
        for index in 0..count as usize {
            let answer = *answers.add(index);
            match *attributes.add(index) {
                2 => *answer.cast() = if region.kind == Kind::Pinned { 1u32 } else { 2 },
                7 => *answer.cast() = region.id,
                9 => *answer.cast() = region.device as c_int,
                11 => *answer.cast() = base,
                12 => *answer.cast() = region.len,
                _ => return Err(1),
            }
        }
    }
}
