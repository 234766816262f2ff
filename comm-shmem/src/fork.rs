//! Gives the child of a `fork` global variables of its own, though its parent's are in shared memory.
//!
//! The copy is made before the fork, since afterwards the parent runs on. `system`, `popen` and
//! `posix_spawn` share the parent's memory until they start a program, and need none.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::OnceLock;

use comm_core::internal::untyped::Adopted;

use crate::library::{self, Stage};

static ADOPTED: OnceLock<Vec<Adopted>> = OnceLock::new();

thread_local! {
    /// The copies of all adopted pages, one after another. The child must write no global before it has its own.
    static COPIES: Cell<*mut c_void> = const { Cell::new(ptr::null_mut()) };
}

/// The handlers that are registered first run last before a fork and first after it, so this runs at
/// load time, and in a static link before the program's own constructors.
#[used]
#[unsafe(link_section = ".init_array.00099")]
static REGISTER: extern "C" fn() = {
    extern "C" fn register() {
        // SAFETY: the handlers are functions of this library, which is never unloaded.
        unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
    }
    register
};

pub(crate) fn keep_apart(adopted: Vec<Adopted>) {
    ADOPTED.get_or_init(|| adopted);
}

/// The pages that are shared, which a child's are not.
fn shared() -> &'static [Adopted] {
    ADOPTED.get().filter(|_| library::stage() != Stage::Forked).map_or(&[], Vec::as_slice)
}

fn total() -> usize {
    shared().iter().map(|adopted| adopted.pages().len()).sum()
}

extern "C" fn prepare() {
    if shared().is_empty() {
        return;
    }
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: new memory is zeros, and has room for all the pages.
    unsafe {
        let mut next = libc::mmap(ptr::null_mut(), total(), access, kind | libc::MAP_NORESERVE, -1, 0);
        COPIES.set(next);
        for adopted in shared().iter().take_while(|_| COPIES.get() != libc::MAP_FAILED) {
            adopted.copy_to(next.cast());
            next = next.byte_add(adopted.pages().len());
        }
    }
}

extern "C" fn in_parent() {
    let copies = COPIES.replace(ptr::null_mut());
    if !copies.is_null() && copies != libc::MAP_FAILED {
        // SAFETY: `prepare` mapped it, and nothing refers to it.
        unsafe { libc::munmap(copies, total()) };
    }
}

extern "C" fn in_child() {
    let mut next = COPIES.replace(ptr::null_mut());
    for pages in shared().iter().map(Adopted::pages) {
        // UCX replaces the C library's `mremap` with one that takes locks and drops the last argument.
        let (len, how) = (pages.len(), (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize);
        // SAFETY: the copy takes the place of what it is a copy of, and the child has no other thread.
        unsafe {
            if next.is_null()
                || next == libc::MAP_FAILED
                || libc::syscall(libc::SYS_mremap, next, len, len, how, pages.cast::<c_void>().as_ptr()) == -1
            {
                let message = "unicomm: fork: there is no memory for the child's global variables\n";
                libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
                libc::_exit(1);
            }
            next = next.byte_add(len);
        }
    }
    if library::stage() != Stage::Unborn {
        library::close(Stage::Forked);
    }
}
