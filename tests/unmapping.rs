//! Memory that a link may have registered is unmapped through the C library. The registration caches of UCX, libfabric and
//! MPI see nothing else, and would go on using the old pages for whatever is mapped at that address next.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use unicomm::bytes::Bytes;
use unicomm::{Config, Result};

/// An address, until it is unmapped.
static WATCHED: AtomicUsize = AtomicUsize::new(0);

/// Takes the place of the C library's function in this program, as the hook of such a cache does.
#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(start: *mut c_void, len: usize) -> c_int {
    let _ = WATCHED
        .fetch_update(SeqCst, SeqCst, |at| (start.addr()..start.addr() + len).contains(&at).then_some(0));
    // SAFETY: the caller's promise.
    unsafe { libc::syscall(libc::SYS_munmap, start, len) as c_int }
}

fn is_seen(address: *const u8, release: impl FnOnce()) -> bool {
    WATCHED.store(address.addr(), SeqCst);
    release();
    WATCHED.load(SeqCst) == 0
}

#[test]
fn the_end_of_every_kind_of_mapping_is_seen() -> Result<()> {
    let outcome = Config::new().timeout(Duration::from_secs(60)).threads(1, |team| {
        let array = team.alloc::<u8>(1 << 20)?;
        assert!(is_seen(array.as_mut_ptr(), || drop(array)), "a symmetric array");
        let shared = team.broadcast_shared(&Bytes::zeroed(1 << 20)?, 0)?;
        assert!(is_seen(shared.read()?.as_ptr(), || drop(shared)), "a shared copy");
        team.finalize()
    });
    outcome.map(drop)
}
