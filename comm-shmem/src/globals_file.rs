//! The memory file that holds the executable's variables, so that other PEs can map them.
//!
//! Moving the variables there means copying them and then mapping the copy in their place, and what another
//! thread wrote in between would be lost. So they move only while the process has one thread: when the
//! library is loaded, which its link puts before all constructors.

use std::ffi::{c_char, c_int};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::{env, io};

use comm_bytes::internal::{MemoryFile, each_used, first_touch_can_fail};
use comm_core::internal::without_signals;
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::param::page_size;

use crate::executable::{Executable, Pages};
use crate::fork;

/// Programs and shells pick lower numbers by hand.
const LOWEST_DESCRIPTOR: RawFd = 10;

// These change only while the process has one thread. The descriptor is -1 while the variables are private.
static DESCRIPTOR: AtomicI32 = AtomicI32::new(-1);
static DEVICE: AtomicU64 = AtomicU64::new(0);
static INODE: AtomicU64 = AtomicU64::new(0);

/// `cargo xtask dist` knows this section by its name.
#[used]
#[unsafe(link_section = ".init_array.00099")]
static AT_LOAD: extern "C" fn(c_int, *mut *mut c_char, *mut *mut c_char) = {
    extern "C" fn at_load(_: c_int, _: *mut *mut c_char, environment: *mut *mut c_char) {
        unsafe extern "C" {
            static mut environ: *mut *mut c_char;
        }
        // This runs before glibc's own constructor, which is what sets the environment. The library's other
        // constructors follow at once, and read it.
        // SAFETY: glibc passes its initial environment, or to a library that is loaded later the current one.
        unsafe {
            if cfg!(target_env = "gnu") && environ.is_null() {
                environ = environment;
            }
        }
        // If this fails, `shmem_init` tries again and keeps the reason.
        let _ = share();
    }
    at_load
};

pub(crate) fn is_shared() -> bool {
    DESCRIPTOR.load(Relaxed) >= 0
}

/// The file, unless there is none or the program has closed it.
fn file() -> Option<BorrowedFd<'static>> {
    // SAFETY: the number is only asked about until it has proved to be the file's, which the library keeps open.
    let file = is_shared().then(|| unsafe { BorrowedFd::borrow_raw(DESCRIPTOR.load(Relaxed)) })?;
    let status = rustix::fs::fstat(file).ok()?;
    ([status.st_dev, status.st_ino] == [DEVICE.load(Relaxed), INODE.load(Relaxed)]).then_some(file)
}

/// Moves the variables into a file unless they are in one, or says why they cannot move.
pub(crate) fn share() -> Result<BorrowedFd<'static>, String> {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(fork::register_handlers);
    if let Some(file) = file() {
        return Ok(file);
    }
    let executable = Executable::get();
    // Such a process forks to start the PEs.
    if executable.is_static
        && env::var_os("UNICOMM_RANKS").is_some()
        && env::var_os("UNICOMM_JOB_RANK").is_none()
    {
        return Err("the program was linked with -static, and another launcher left UNICOMM_RANKS set".into());
    }
    // The directory has a link for each thread, besides its own two.
    let tasks =
        rustix::fs::stat("/proc/self/task").map_err(|cause| format!("/proc cannot be read: {cause}"))?;
    if tasks.st_nlink != 3 {
        let remedy = match is_shared() {
            true => "do not close the library's descriptor before shmem_init",
            false => "link the executable with the library, or load that before any thread starts",
        };
        return Err(format!("moving them could have lost the writes of another thread; {remedy}"));
    }
    let moved = without_signals(|| {
        let copy = copy(first_touch_can_fail())?;
        for Pages { start, len, offset } in executable.variables() {
            let (access, place) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
            // SAFETY: the copy has the same contents, since no thread or signal handler has run meanwhile.
            if unsafe { rustix::mm::mmap(start.cast(), len, access, place, &copy, offset) }.is_err() {
                // The old pages may be gone.
                fork::exit_with("unicomm: could not map shared memory over the program's variables\n");
            }
        }
        record(Some(copy));
        file().ok_or(io::Error::from(io::ErrorKind::NotFound))
    });
    moved.map_err(|cause| format!("they could not be moved to shared memory: {cause}"))
}

/// Notes that the variables are now a shared mapping of `new`, or private, and closes the file that they were in.
pub(crate) fn record(new: Option<OwnedFd>) {
    if let Some(old) = file() {
        // SAFETY: it is the library's own, and only a process with one thread replaces it.
        unsafe { libc::close(old.as_raw_fd()) };
    }
    if let Some(status) = new.as_ref().and_then(|new| rustix::fs::fstat(new).ok()) {
        DEVICE.store(status.st_dev, Relaxed);
        INODE.store(status.st_ino, Relaxed);
        let executable = Executable::get();
        for Pages { start, len, .. } in executable.variables().filter(|_| !executable.interposes_libc()) {
            // A child that has not been given a copy then crashes instead of writing its parent's variables.
            // SAFETY: this advice changes nothing in this process.
            let _ = unsafe { rustix::mm::madvise(start.cast(), len, Advice::LinuxDontFork) };
        }
    }
    DESCRIPTOR.store(new.map_or(-1, IntoRawFd::into_raw_fd), Relaxed);
}

/// A new file with the variables' values, in which pages of zeros take no memory unless it `is_resident`.
/// It allocates only to fail.
pub(crate) fn copy(is_resident: bool) -> io::Result<OwnedFd> {
    let (executable, page) = (Executable::get(), page_size());
    let copy = MemoryFile::create("unicomm-globals", executable.variables().map(|it| it.len as u64).sum())?;
    let mut outcome = if is_resident { copy.commit(0, copy.size()?) } else { Ok(()) };
    for Pages { start, len, offset } in executable.variables() {
        let mut copy_range = |range: std::ops::Range<usize>| {
            // The C library's calls are avoided here, since a sanitizer would report reads between variables.
            // SAFETY: these are pages of variables. The reads are volatile, so others may write them meanwhile.
            unsafe {
                for at in range.step_by(page).filter(|&at| !is_zero(start.add(at), page)) {
                    let (to, position) = (copy.as_fd().as_raw_fd(), offset + at as u64);
                    if libc::syscall(libc::SYS_pwrite64, to, start.add(at), page, position) != page as i64 {
                        return outcome = Err(io::Error::last_os_error());
                    }
                }
            }
        };
        match file() {
            Some(file) => each_used(file, offset, len, copy_range),
            None => copy_range(0..len),
        }
    }
    outcome.and(Ok(rustix::io::fcntl_dupfd_cloexec(&copy, LOWEST_DESCRIPTOR)?))
}

/// # Safety
/// `len` bytes from `start` can be read, and both are multiples of 16.
unsafe fn is_zero(start: *const u8, len: usize) -> bool {
    // SAFETY: the caller's promise.
    (0..len).step_by(16).all(|at| unsafe { start.add(at).cast::<u128>().read_volatile() } == 0)
}
