//! A stand-in for NCCL and RCCL, in the same file as the driver. It proves nothing about their speed.
//!
//! It aborts the process on a call that NCCL forbids, and blocks wherever NCCL may:
//!
//! - A send ends only when its receive has. A communicator's groups run in the order of their calls.
//! - A pair of ranks connects at its first transfer in each direction. Until both have called, the group is in progress.
//! - A non-blocking call is carried out by another thread, once the caller has asked about it.
//! - As before 2.26, a thread's group lasts until its next call on that communicator, other than one for its status.
//! - Nothing notices a lost rank. A kernel that meets an error, such as unequal sizes, waits for an abort.
//! - Finalizing and aborting wait for the whole device, and until no graph uses the communicator.
//!
//! | Variable | Effect |
//! |---|---|
//! | `STAND_IN_NCCL_VERSION` | The code of its release |
//! | `STAND_IN_NCCL_FAULT` | With `start` this rank's start fails, with `stall` it never ends, and with `network` its kernels fail. |
//!
//! | Function for tests | Counts, in this process |
//! |---|---|
//! | `u64 stand_in_nccl_bytes_sent(int peer)` | The bytes that have gone to that rank of any communicator |
//! | `stand_in_nccl_groups` | The groups that have been queued or captured |
//! | `stand_in_nccl_communicators` | Those that are neither destroyed nor fully aborted |

use std::cell::{Cell, RefCell, UnsafeCell};
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, ThreadId};

use crate::memory::{self, memfd_create, mmap};
use crate::streams::{self, wait};
use crate::{CONTEXT, CURRENT, VISIBLE, calls, counts, current, require};

const SYSTEM_ERROR: c_int = 2;
const INVALID_USAGE: c_int = 5;
const REMOTE_ERROR: c_int = 6;
const IN_PROGRESS: c_int = 7;

const MOST_RANKS: usize = 16;
const PIECE: usize = 1 << 20;

/// What the ranks share, in a memory file of the process that made the id.
struct Shared {
    /// For each rank that has joined, its GPU's number among those of all machines, from 1.
    gpus: [AtomicUsize; MOST_RANKS],
    /// By sender, and then by receiver.
    channels: [[Channel; MOST_RANKS]; MOST_RANKS],
}

struct Channel {
    /// Whether the receiver, and the sender, have asked for the connection.
    is_wanted: [AtomicBool; 2],
    /// The length of the message that `piece` is part of, or 0 while that is empty.
    message: AtomicUsize,
    piece: UnsafeCell<[u8; PIECE]>,
}

unsafe impl Sync for Channel {}

struct Communicator {
    shared: &'static Shared,
    rank: usize,
    size: usize,
    device: usize,
    is_blocking: bool,
    /// The thread that is in a call, or has it in an open group.
    user: Mutex<Option<ThreadId>>,
    /// How the last call has gone, whether the program has asked about that, and whether it has learnt of the end.
    state: AtomicI32,
    is_asked: AtomicBool,
    is_known: AtomicBool,
    kernel_error: AtomicI32,
    is_finalized: AtomicBool,
    is_aborted: AtomicBool,
    is_freed: AtomicBool,
    /// Each of its kernels holds a clone, for as long as it is in a stream or a graph.
    kernels: Arc<()>,
    last_kernel: Mutex<Weak<()>>,
    running: Mutex<()>,
}

type Handle = &'static Communicator;

#[derive(Clone, Copy)]
struct Transfer {
    peer: usize,
    is_send: bool,
    at: usize,
    len: usize,
}

#[derive(Default)]
struct Group {
    depth: usize,
    on: Option<(Handle, usize)>,
    transfers: Vec<Transfer>,
}

thread_local!(static GROUP: RefCell<Group> = RefCell::default());
thread_local!(static LAST_GROUP: Cell<Option<Handle>> = Cell::default());
static BYTES_SENT: [AtomicU64; MOST_RANKS] = [const { AtomicU64::new(0) }; _];
static GROUPS: AtomicI32 = AtomicI32::new(0);
static COMMUNICATORS: AtomicI32 = AtomicI32::new(0);

fn number(variable: &str) -> Option<usize> {
    std::env::var(variable).ok().map(|text| text.parse().unwrap())
}

fn version() -> c_int {
    number("STAND_IN_NCCL_VERSION").unwrap_or(23007) as c_int
}

fn has_fault(fault: &str) -> bool {
    std::env::var("STAND_IN_NCCL_FAULT").is_ok_and(|named| named == fault)
}

impl Communicator {
    fn enter(&self) {
        require(!self.is_freed.load(SeqCst), "using an NCCL communicator that has been aborted or destroyed");
        let (me, mut user) = (thread::current().id(), self.user.lock().unwrap());
        require(user.replace(me).is_none_or(|other| other == me), "two threads in one NCCL communicator");
    }

    fn leave(&self) {
        *self.user.lock().unwrap() = None;
    }

    fn enter_when_ready(&self) {
        self.enter();
        require(self.is_known.load(SeqCst), "an NCCL call before the last is known to have succeeded");
        require(current() == self.device, "an NCCL call with another device current");
        LAST_GROUP.set(LAST_GROUP.get().filter(|&last| !std::ptr::eq(last, self)));
    }

    /// Gives false if it was aborted first.
    fn wait(&self, is_done: impl Fn() -> bool) -> bool {
        wait(|| self.is_aborted.load(SeqCst) || is_done());
        !self.is_aborted.load(SeqCst)
    }

    /// Carries out the rest of a call that has entered the communicator.
    fn carry_out(&'static self, job: impl FnOnce() -> Result<(), c_int> + Send + 'static) -> Result<(), c_int> {
        self.state.store(IN_PROGRESS, SeqCst);
        self.is_asked.store(self.is_blocking, SeqCst);
        self.is_known.store(self.is_blocking, SeqCst);
        let worker = thread::spawn(move || {
            CURRENT.set(CONTEXT + self.device);
            let outcome = if self.wait(|| self.is_asked.load(SeqCst)) { job() } else { Err(SYSTEM_ERROR) };
            self.state.store(outcome.err().unwrap_or(0), SeqCst);
            outcome
        });
        let outcome = if self.is_blocking { worker.join().unwrap() } else { Err(IN_PROGRESS) };
        self.leave();
        outcome
    }

    fn join(&self) -> Result<(), c_int> {
        let gpus = || Vec::from_iter(self.shared.gpus[..self.size].iter().map(|gpu| gpu.load(SeqCst)));
        let mine = 1 + number("STAND_IN_MACHINE").unwrap_or(0) * crate::DEVICES + VISIBLE[self.device];
        if has_fault("start") || !self.wait(|| !has_fault("stall")) {
            return Err(SYSTEM_ERROR);
        }
        require(self.shared.gpus[self.rank].swap(mine, SeqCst) == 0, "two NCCL ranks with one number");
        if !self.wait(|| !gpus().contains(&0)) {
            return Err(SYSTEM_ERROR);
        }
        let may_share = version() >= 23000 && number("NCCL_MULTI_RANK_GPU_ENABLE") == Some(1);
        let gpus = gpus();
        if !may_share && (1..self.size).any(|rank| gpus[..rank].contains(&gpus[rank])) {
            eprintln!("the stand-in NCCL refuses two ranks on one GPU");
            return Err(INVALID_USAGE);
        }
        Ok(())
    }

    fn channel(&self, transfer: &Transfer) -> &Channel {
        let [from, to] = if transfer.is_send { [self.rank, transfer.peer] } else { [transfer.peer, self.rank] };
        &self.shared.channels[from][to]
    }

    fn launch(&'static self, stream: usize, kernel: impl Fn() + Send + Sync + 'static) -> Result<(), c_int> {
        let (held, own) = (self.kernels.clone(), Arc::new(()));
        // A graph's kernel keeps no place in the order.
        let earlier = match crate::graphs::mark(stream)? {
            Some(_) => Weak::new(),
            None => std::mem::replace(&mut *self.last_kernel.lock().unwrap(), Arc::downgrade(&own)),
        };
        GROUPS.fetch_add(1, SeqCst);
        let work = move || {
            let _held = (&held, &own);
            if self.wait(|| earlier.strong_count() == 0) {
                let _alone = self.running.lock().unwrap();
                kernel();
            }
        };
        streams::queue(stream, work).map(drop)
    }

    fn fail(&self, status: c_int) {
        self.kernel_error.store(status, SeqCst);
        self.wait(|| false);
    }

    /// Moves a group's data. Only transfers in the same channel and direction wait for each other.
    fn exchange(&self, transfers: &[Transfer]) {
        // Each direction's transfers, the last first, with the bytes of each that have been copied.
        let mut queues = BTreeMap::<_, Vec<_>>::new();
        transfers.iter().rev().for_each(|one| queues.entry((one.peer, one.is_send)).or_default().push((one, 0)));
        if has_fault("network") {
            return self.fail(REMOTE_ERROR);
        }
        while !queues.is_empty() && !self.is_aborted.load(SeqCst) {
            let mut has_moved = false;
            for queue in queues.values_mut() {
                let (transfer, done) = queue.last_mut().unwrap();
                let (channel, len) = (self.channel(transfer), PIECE.min(transfer.len - *done));
                let (message, piece) = (channel.message.load(SeqCst), channel.piece.get().cast::<u8>());
                if transfer.is_send != (message == 0) {
                    continue;
                }
                if transfer.is_send && len > 0 {
                    unsafe { piece.copy_from((transfer.at + *done) as *const u8, len) };
                    BYTES_SENT[transfer.peer].fetch_add(len as u64, SeqCst);
                    channel.message.store(transfer.len, SeqCst);
                } else if message == transfer.len {
                    unsafe { piece.copy_to((transfer.at + *done) as *mut u8, len) };
                    channel.message.store(0, SeqCst);
                } else if !transfer.is_send {
                    eprintln!("the stand-in NCCL got {message} bytes for a receive of {}", transfer.len);
                    return self.fail(INVALID_USAGE);
                }
                (*done, has_moved) = (*done + len, true);
                if *done == transfer.len && (len == 0 || !transfer.is_send) {
                    queue.pop();
                }
            }
            queues.retain(|_, queue| !queue.is_empty());
            if !has_moved {
                thread::sleep(std::time::Duration::from_micros(100));
            }
        }
    }

    fn launch_group(&'static self, transfers: Vec<Transfer>, stream: usize) -> Result<(), c_int> {
        let overlap = |a: &Transfer, b: &Transfer| a.at < b.at + b.len && b.at < a.at + a.len;
        for (index, one) in transfers.iter().enumerate() {
            let races = |other: &Transfer| overlap(one, other) && !(one.is_send && other.is_send);
            require(!transfers[..index].iter().any(races), "an NCCL receive that overlaps another transfer of its group");
            self.channel(one).is_wanted[usize::from(one.is_send)].store(true, SeqCst);
        }
        let to_self = |is_send| transfers.iter().filter(|one| one.peer == self.rank && one.is_send == is_send).count();
        require(to_self(true) == to_self(false), "an NCCL send to oneself without its receive in the same group");
        let is_connected = |one| self.channel(one).is_wanted.iter().all(|is_wanted| is_wanted.load(SeqCst));
        if !self.wait(|| transfers.iter().all(is_connected)) {
            return Err(SYSTEM_ERROR);
        }
        let holders = move |transfers: &[Transfer]| {
            Vec::from_iter(transfers.iter().map(|one| memory::check(one.at, one.len, self.device)))
        };
        let at_first = holders(&transfers);
        require(!at_first.contains(&None), "giving NCCL memory that the device cannot reach");
        self.launch(stream, move || {
            require(holders(&transfers) == at_first, "use after free");
            self.exchange(&transfers)
        })
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&peer| peer != self.rank)
    }

    fn collective(
        &'static self,
        is_known: bool,
        (at, len): (usize, usize),
        stream: usize,
        kernel: impl Fn() + Send + Sync + 'static,
    ) -> Result<(), c_int> {
        self.enter_when_ready();
        require(is_known && memory::check(at, len, self.device).is_some(), "this NCCL collective");
        self.carry_out(move || self.launch(stream, kernel))
    }

    /// Waits as NCCL does before it frees its memory.
    fn drain(&self) {
        let before = CURRENT.replace(CONTEXT + self.device);
        wait(|| Arc::strong_count(&self.kernels) == 1);
        streams::synchronize_device();
        CURRENT.set(before);
    }
}

fn swap(peer: usize, from: usize, to: usize, len: usize) -> [Transfer; 2] {
    [(true, from), (false, to)].map(|(is_send, at)| Transfer { peer, is_send, at, len })
}

fn end_group() -> Result<(), c_int> {
    let Some(Group { on: Some((communicator, stream)), transfers, .. }) = GROUP.with_borrow_mut(|group| {
        require(group.depth > 0, "ending an NCCL group that was not started");
        group.depth -= 1;
        (group.depth == 0).then(|| std::mem::take(group))
    }) else {
        return Ok(());
    };
    let outcome = communicator.carry_out(move || communicator.launch_group(transfers, stream));
    let last = LAST_GROUP.replace((outcome == Err(IN_PROGRESS)).then_some(communicator));
    require(last.is_none_or(|last| last.is_aborted.load(SeqCst)), "an NCCL group while the thread's last one lasts");
    outcome
}

fn add(communicator: Handle, kind: c_int, transfer: Transfer, stream: usize) -> Result<(), c_int> {
    communicator.enter_when_ready();
    streams::get(stream);
    require(!communicator.is_finalized.load(SeqCst), "a transfer in a finalized NCCL communicator");
    require(transfer.peer < communicator.size, "an NCCL peer that is out of range");
    require(kind == 1 && transfer.len > 0, "an NCCL transfer of anything but some bytes");
    GROUP.with_borrow_mut(|group| {
        let (other, its_stream) = *group.on.get_or_insert((communicator, stream));
        require(std::ptr::eq(other, communicator) && its_stream == stream, "an NCCL group on several streams or communicators");
        group.transfers.push(transfer);
        group.depth += 1;
    });
    end_group()
}

#[repr(C)]
pub struct Id([u8; 128]);

/// The start of an `ncclConfig_t`.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

counts! {
    stand_in_nccl_groups = GROUPS.load(SeqCst);
    stand_in_nccl_communicators = COMMUNICATORS.load(SeqCst);
}

#[unsafe(no_mangle)]
pub extern "C" fn stand_in_nccl_bytes_sent(peer: c_int) -> u64 {
    BYTES_SENT[peer as usize].load(SeqCst)
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(status: c_int) -> *const c_char {
    match status {
        SYSTEM_ERROR => c"unhandled system error",
        INVALID_USAGE => c"invalid usage",
        REMOTE_ERROR => c"remote process exited or there was a network error",
        _ => c"refused by the stand-in",
    }
    .as_ptr()
}

calls! {
    fn ncclGetVersion(found: *mut c_int) { *found = version() }
    fn ncclGetUniqueId(id: *mut Id) {
        const CLOSE_ON_EXEC: u32 = 1;
        let file = Box::leak(Box::new(File::from_raw_fd(memfd_create(c"stand-in".as_ptr(), CLOSE_ON_EXEC))));
        file.set_len(size_of::<Shared>() as u64).unwrap();
        let path = format!("/proc/{}/fd/{}\0", std::process::id(), file.as_raw_fd());
        id.cast::<u8>().copy_from(path.as_ptr(), path.len())
    }
    fn ncclCommInitRankConfig(made: *mut Handle, size: c_int, id: Id, rank: c_int, config: *const Config) {
        const READ_WRITE: c_int = 3;
        const SHARED: c_int = 1;
        let config = &*config;
        require(config.magic == 0xcafebeef && config.version >= 21400 && config.size >= 20, "this NCCL configuration");
        require((0..size).contains(&rank) && size as usize <= MOST_RANKS, "this NCCL rank or size");
        let path = CStr::from_bytes_until_nul(&id.0).unwrap().to_str().unwrap();
        require(path.starts_with("/proc/"), "an id that NCCL did not make");
        let file = File::options().read(true).write(true).open(path).map_err(|_| SYSTEM_ERROR)?;
        let communicator: Handle = Box::leak(Box::new(Communicator {
            shared: &*(mmap(0, size_of::<Shared>(), READ_WRITE, SHARED, file.as_raw_fd(), 0) as *const Shared),
            rank: rank as usize,
            size: size as usize,
            device: current(),
            is_blocking: config.blocking != 0,
            user: Mutex::default(),
            state: 0.into(),
            is_asked: false.into(),
            is_known: false.into(),
            kernel_error: 0.into(),
            is_finalized: false.into(),
            is_aborted: false.into(),
            is_freed: false.into(),
            kernels: Arc::default(),
            last_kernel: Mutex::default(),
            running: Mutex::default(),
        }));
        streams::synchronize_device();
        COMMUNICATORS.fetch_add(1, SeqCst);
        made.write(communicator);
        communicator.carry_out(|| communicator.join())?
    }
    fn ncclCommGetAsyncError(communicator: Handle, status: *mut c_int) {
        communicator.enter();
        let state = communicator.state.load(SeqCst);
        *status = if state == 0 { communicator.kernel_error.load(SeqCst) } else { state };
        communicator.is_known.store(state == 0, SeqCst);
        communicator.is_asked.store(true, SeqCst);
        communicator.leave()
    }
    fn ncclCommCount(communicator: Handle, count: *mut c_int) {
        LAST_GROUP.set(LAST_GROUP.get().filter(|&last| !std::ptr::eq(last, communicator)));
        *count = communicator.size as c_int
    }
    fn ncclGroupStart() { GROUP.with_borrow_mut(|group| group.depth += 1) }
    fn ncclGroupEnd() { end_group()? }
    fn ncclSend(at: usize, len: usize, kind: c_int, peer: c_int, communicator: Handle, stream: usize) {
        add(communicator, kind, Transfer { peer: peer as usize, is_send: true, at, len }, stream)?
    }
    fn ncclRecv(at: usize, len: usize, kind: c_int, peer: c_int, communicator: Handle, stream: usize) {
        add(communicator, kind, Transfer { peer: peer as usize, is_send: false, at, len }, stream)?
    }
    // The collectives take only what the benchmark gives them: floats, in place, and the greatest.
    fn ncclAllReduce(input: usize, at: usize, count: usize, kind: c_int, op: c_int, communicator: Handle, stream: usize) {
        communicator.collective((input, kind, op) == (at, 7, 2), (at, 4 * count), stream, move || {
            let mut theirs = Vec::from_iter(communicator.others().map(|peer| (peer, vec![0f32; count])));
            let both = |(peer, into): &mut (usize, Vec<f32>)| swap(*peer, at, into.as_mut_ptr() as usize, 4 * count);
            communicator.exchange(&Vec::from_iter(theirs.iter_mut().flat_map(both)));
            let mine = std::slice::from_raw_parts_mut(at as *mut f32, count);
            for (_, theirs) in theirs {
                mine.iter_mut().zip(theirs).for_each(|(mine, theirs)| *mine = mine.max(theirs));
            }
        })?
    }
    fn ncclAllGather(mine: usize, at: usize, count: usize, kind: c_int, communicator: Handle, stream: usize) {
        let (len, Communicator { rank, size, .. }) = (4 * count, communicator);
        communicator.collective((mine, kind) == (at + rank * len, 7), (at, size * len), stream, move || {
            let both = |peer| swap(peer, mine, at + peer * len, len);
            communicator.exchange(&Vec::from_iter(communicator.others().flat_map(both)))
        })?
    }
    fn ncclBroadcast(input: usize, at: usize, count: usize, kind: c_int, root: c_int, communicator: Handle, stream: usize) {
        let (len, is_send) = (4 * count, communicator.rank == root as usize);
        communicator.collective((input, kind) == (at, 7), (at, len), stream, move || {
            let peers = communicator.others().filter(|&peer| is_send || peer == root as usize);
            communicator.exchange(&Vec::from_iter(peers.map(|peer| Transfer { peer, is_send, at, len })))
        })?
    }
    fn ncclCommFinalize(communicator: Handle) {
        communicator.enter_when_ready();
        require(!communicator.is_finalized.swap(true, SeqCst), "finalizing an NCCL communicator twice");
        communicator.carry_out(|| Ok(communicator.drain()))?
    }
    fn ncclCommDestroy(communicator: Handle) {
        communicator.enter_when_ready();
        communicator.is_freed.store(true, SeqCst);
        communicator.drain();
        COMMUNICATORS.fetch_sub(1, SeqCst)
    }
    fn ncclCommAbort(communicator: Handle) {
        communicator.enter();
        communicator.is_freed.store(true, SeqCst);
        communicator.is_aborted.store(true, SeqCst);
        wait(|| communicator.state.load(SeqCst) != IN_PROGRESS);
        communicator.drain();
        COMMUNICATORS.fetch_sub(1, SeqCst)
    }
}
