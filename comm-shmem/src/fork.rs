//! Gives the child of a `fork` global variables of its own, though its parent's are in shared memory.
//!
//! The copy is made before the fork, since afterwards the parent runs on. The child starts with a hole where
//! the variables were, and maps the copy there. `system`, `popen` and `posix_spawn` share the parent's memory
//! until they start a program, and need none.
//!
//! The allocator's own handlers may have locked it, so these must not allocate.

use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;

use crate::executable::{Executable, Pages};
use crate::failure::Call;
use crate::globals_file;
use crate::library::{self, Stage};

/// All that the child needs before it has its variables, among which this library's may be.
struct Fork {
    executable: &'static Executable,
    copy: Option<OwnedFd>,
    /// Before `shmem_init` the child may yet become a PE, and so its copy stays a file that others can map.
    may_become_pe: bool,
    signals_before: libc::sigset_t,
}

thread_local! {
    /// It has no destructor, since registering one would allocate.
    static FORK: Cell<Option<ManuallyDrop<Fork>>> = const { Cell::new(None) };
}

/// The handlers that are registered first run last before a fork and first after it, so call this early.
pub(crate) fn register_handlers() {
    // SAFETY: the handlers are functions of this library, which is never unloaded.
    unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
}

/// Ends a process whose variables may be missing.
pub(crate) fn exit_with(message: &str) -> ! {
    // SAFETY: the message has that many bytes, and neither call uses a variable.
    unsafe {
        libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
        libc::_exit(1)
    }
}

extern "C" fn prepare() {
    if !globals_file::is_shared() {
        return;
    }
    let executable = Executable::get();
    // In the child, the C library writes its own variables before it calls any handler.
    if executable.is_static {
        Call(&"fork").fail(
            "a program that was linked with -static cannot fork, since the child would share its global \
             variables; use posix_spawn, system or popen, or link with -static-libshmem instead",
        );
    }
    // A signal handler must not run in the child before that has its variables.
    // SAFETY: zeros are a set of signals, and both sets outlive the calls.
    let signals_before = unsafe {
        let (mut all, mut before) = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        before
    };
    let (copy, may_become_pe) = (globals_file::copy(false).ok(), library::stage() == Stage::Uninitialized);
    FORK.set(Some(ManuallyDrop::new(Fork { executable, copy, may_become_pe, signals_before })));
}

fn restore_signals(before: &libc::sigset_t) {
    // SAFETY: the set is valid.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before, ptr::null_mut()) };
}

extern "C" fn in_parent() {
    if let Some(fork) = FORK.take().map(ManuallyDrop::into_inner) {
        restore_signals(&fork.signals_before);
    }
}

extern "C" fn in_child() {
    if let Some(fork) = FORK.take().map(ManuallyDrop::into_inner) {
        let Fork { executable, copy, may_become_pe, signals_before } = fork;
        let is_mapped = |copy: &OwnedFd| executable.variables().all(|pages| map(copy, pages, may_become_pe));
        let Some(copy) = copy.filter(is_mapped) else {
            exit_with("unicomm: fork: there is no memory or no descriptor for the child's global variables\n")
        };
        globals_file::record(may_become_pe.then_some(copy));
        restore_signals(&signals_before);
    }
    if library::stage() != Stage::Uninitialized {
        library::close(Stage::Forked);
    }
}

/// Puts the copy of some pages in their place, and says whether it could.
fn map(copy: &OwnedFd, Pages { start, len, offset }: Pages, is_shared: bool) -> bool {
    let (access, copy) = (libc::PROT_READ | libc::PROT_WRITE, copy.as_raw_fd());
    let kind = libc::MAP_NORESERVE | if is_shared { libc::MAP_SHARED } else { libc::MAP_PRIVATE };
    // Filling the hole replaces nothing that a registration cache could know, and avoids wrappers of `mmap`
    // that need the missing variables. There is no hole under a sanitizer, or if an RDMA library has made
    // some of the pages inheritable again.
    // SAFETY: the copy takes the place of what it is a copy of, and the child has no other thread.
    unsafe {
        let in_hole =
            libc::syscall(libc::SYS_mmap, start, len, access, kind | libc::MAP_FIXED_NOREPLACE, copy, offset);
        in_hole as usize == start.addr()
            || libc::mmap(start.cast(), len, access, kind | libc::MAP_FIXED, copy, offset as i64)
                == start.cast()
    }
}
