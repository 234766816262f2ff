//! Keeps a forked child out of its parent's job.
//!
//! A child has copies of the teams, with which it could write to shared memory as if it were the rank, and of
//! the sockets, which would hide the rank's death from other nodes. It loses both before `fork` returns.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, Once, Weak};

use crate::base::exit_state::ExitState;
use crate::base::system::lock;
use crate::group::{CLOSED, Group};
use crate::seam::roster::Roster;

struct Withheld {
    groups: Vec<Weak<Group>>,
    /// With each inode, since whoever closes a socket does not say so, and its number is used again.
    sockets: BTreeMap<RawFd, libc::ino_t>,
}

static WITHHELD: Mutex<Withheld> = Mutex::new(Withheld { groups: Vec::new(), sockets: BTreeMap::new() });

thread_local! {
    /// The lock, while this thread forks.
    static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, Withheld>>>> = const { Cell::new(None) };
}

fn withheld() -> MutexGuard<'static, Withheld> {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers take only this module's lock, and the child's makes only calls that a child may.
    HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
    lock(&WITHHELD)
}

/// In a forked child, the team fails every call.
pub(crate) fn withhold_team(group: &Arc<Group>) {
    let groups = &mut withheld().groups;
    groups.retain(|group| group.strong_count() > 0);
    groups.push(Arc::downgrade(group));
}

/// For a handler that is about to wait for other ranks: tells those of this node that this process is as good
/// as dead, or they would wait in turn for any team that it has not dropped.
pub fn announce_exit() {
    let groups = Vec::from_iter(withheld().groups.iter().filter_map(Weak::upgrade));
    for group in groups.iter().filter(|group| group.gate() & CLOSED == 0) {
        group.job.node.depart(group.job.rank, ExitState::Died);
    }
}

/// In a forked child, this descriptor's number leads to a socket that is connected to nothing.
pub fn withhold_socket(socket: impl AsFd) {
    let number = socket.as_fd().as_raw_fd();
    withheld().sockets.extend(inode_of(number).map(|inode| (number, inode)));
}

fn inode_of(socket: RawFd) -> Option<libc::ino_t> {
    let mut status = MaybeUninit::uninit();
    // SAFETY: `fstat` takes any number, and fills `status` when it succeeds.
    let status = unsafe { (libc::fstat(socket, status.as_mut_ptr()) == 0).then(|| status.assume_init()) }?;
    (status.st_mode & libc::S_IFMT == libc::S_IFSOCK).then_some(status.st_ino)
}

extern "C" fn before() {
    FORKING.set(Some(ManuallyDrop::new(lock(&WITHHELD))));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(withheld) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    withheld.groups.iter().filter_map(Weak::upgrade).for_each(|group| group.shut_gate());
    for (&number, _) in withheld.sockets.iter().filter(|&(&number, &inode)| inode_of(number) == Some(inode)) {
        // SAFETY: the child has one thread, and the number ends up open again for its owner to close. Closing
        // comes first, to make room where descriptors have run out.
        unsafe {
            libc::close(number);
            let blank = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
            if blank != number {
                libc::dup3(blank, number, libc::O_CLOEXEC);
                libc::close(blank);
            }
        }
    }
}
