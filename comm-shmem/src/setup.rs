//! Starting and ending the library, and what can be asked about it.

use std::ffi::{c_char, c_int};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{mem, ptr};

use comm_core::internal::untyped::{NonBlocking, TeamRef};
use comm_core::internal::{at_exit, lock};
use unicomm::internal::Session;
use unicomm::{Op, Result, Team};

use crate::contexts::Contexts;
use crate::failure::{Call, stdout};
use crate::library::{self, Guarded, Library, Stage};
use crate::teams::{TeamConfig, TeamState, Teams};
use crate::thread_state::{self, ThreadState};
use crate::{environment, globals, globals_file};

pub(crate) const VENDOR: &str = concat!("unicomm ", env!("CARGO_PKG_VERSION"));

const THREAD_SERIALIZED: c_int = 2;
pub(crate) const THREAD_MULTIPLE: c_int = 3;

/// How many calls of `shmem_init` have yet to be matched by one of `shmem_finalize`.
static DEPTH: AtomicUsize = AtomicUsize::new(0);

/// Whether `start_pes` began this use of the library.
static FINALIZES_AT_EXIT: AtomicBool = AtomicBool::new(false);

/// From the first start until the process exits, since a launcher would not admit it again.
static SESSION: Mutex<Option<Session>> = Mutex::new(None);

fn join() -> Result<Team> {
    let earlier = lock(&SESSION).take();
    let is_first = earlier.is_none();
    let mut session = earlier.map_or_else(Session::open, Ok)?;
    let world = session.join()?;
    *lock(&SESSION) = Some(session);
    if is_first {
        at_exit(exiting);
    }
    Ok(world)
}

fn start(call: Call, thread_level: c_int, finalizes_at_exit: bool) -> Result<&'static Library> {
    if !matches!(library::stage(), Stage::Uninitialized | Stage::Finalized) {
        let library = library::running(call);
        DEPTH.fetch_add(usize::from(!finalizes_at_exit), Relaxed);
        return Ok(library);
    }
    let _call = call.enter();
    let mut heap_limit = [environment::heap_limit()? as u64];
    // Joining the job starts threads.
    let globals = globals_file::share();
    let world = join()?;
    world.all_reduce(&mut heap_limit, Op::Min)?;
    let directory = globals::adopt(&world, globals)?;
    // This is also the barrier after which the globals of all PEs can be reached.
    let shared = world.split_node()?;

    let is_shared = thread_level == THREAD_MULTIPLE;
    let set_parent = is_shared.then(|| world.duplicate()).transpose()?;

    let (pe, world_ref, topology) = (world.rank(), TeamRef::of(&world), world.topology().clone());
    let state = |team| TeamState::new(team, TeamConfig::default(), thread_level);
    let (world, shared) = (state(world), state(shared));
    let library = library::begin(Library {
        pe,
        thread_level,
        heap_limit: heap_limit[0] as usize,
        world_ref: Mutex::new(Some(world_ref)),
        non_blocking: NonBlocking::default(),
        teams: Guarded::new(Teams::new(shared), is_shared),
        contexts: Guarded::new(Contexts::new(world.members.clone()), is_shared),
        directory: Guarded::new(directory, is_shared),
        removals: AtomicUsize::new(0),
        set_parent: set_parent.map(state),
        world,
    });
    if !is_shared {
        thread_state::open_common(library);
    }
    DEPTH.store(1, Relaxed);
    FINALIZES_AT_EXIT.store(finalizes_at_exit, Relaxed);

    if library.world.members.len() > 1 {
        write_whole_lines();
    }
    if pe == 0 {
        environment::announce();
    }
    let (node, nodes, link) = (topology.node(), topology.node_count(), topology.link().unwrap_or("none"));
    let process = std::process::id();
    environment::debug(call, &format_args!("process {process}, on node {node} of {nodes}; link: {link}"));
    if let Some(obstacle) = globals::obstacle() {
        environment::debug(call, &obstacle);
    }
    Ok(library)
}

/// Makes a pipe to the launcher behave like a terminal. Otherwise all that a PE has printed would be lost when
/// another ends the job.
fn write_whole_lines() {
    unsafe extern "C" {
        fn __fbufsize(stream: *mut libc::FILE) -> usize;
    }
    // SAFETY: zeros are a `stat`, and the stream is the C library's own. One with no buffer has a size of 1.
    unsafe {
        let mut status: libc::stat = mem::zeroed();
        libc::fstat(libc::STDOUT_FILENO, &mut status);
        if matches!(status.st_mode & libc::S_IFMT, libc::S_IFIFO | libc::S_IFSOCK) && __fbufsize(stdout) != 1
        {
            libc::setvbuf(stdout, ptr::null_mut(), libc::_IOLBF, 0);
            libc::fflush(stdout);
        }
    }
}

pub(crate) fn init(call: Call) {
    call.check(start(call, THREAD_SERIALIZED, false));
}

pub(crate) fn start_pes(call: Call) {
    call.check(start(call, THREAD_SERIALIZED, true));
}

pub(crate) unsafe fn init_thread(call: Call, requested: c_int, provided: *mut c_int) -> c_int {
    if !(0..=THREAD_MULTIPLE).contains(&requested) {
        call.report(&format_args!("the level is {requested}, and none of the SHMEM_THREAD constants"));
        return 1;
    }
    let library = start(call, requested, false).inspect_err(|error| call.report(error));
    if let (Ok(library), false) = (&library, provided.is_null()) {
        // SAFETY: the caller's promise.
        unsafe { call.give(provided, library.thread_level) };
    }
    library.is_err().into()
}

pub(crate) fn finalize(call: Call) {
    if !matches!(library::stage(), Stage::Uninitialized | Stage::Running) {
        return;
    }
    let (thread, _call) = (ThreadState::get(call), call.enter());
    let library = thread.library;
    thread.quiet(call);
    if DEPTH.fetch_sub(1, Relaxed) > 1 {
        return call.check(library.world.with(Team::barrier));
    }
    call.check(library.world.take().map_or(Ok(()), Team::finalize));
    library::close(Stage::Finalized);
    drop((library.teams.change(mem::take), library.directory.change(mem::take)));
    drop((library.set_parent.as_ref().map(TeamState::take), lock(&library.world_ref).take()));
    thread_state::close_own();
}

/// A PE that exits in good order without finalizing completes its calls, and leaves the job. One that has
/// finalized takes leave of the launcher whatever its status, so that the others are not ended for it.
fn exiting(status: i32) {
    let call = Call(&"exit");
    let is_running = status == 0 && library::stage() == Stage::Running;
    if !is_running && library::stage() != Stage::Finalized {
        return;
    }
    crate::failure::note_exit();
    if is_running && FINALIZES_AT_EXIT.load(Relaxed) {
        DEPTH.store(1, Relaxed);
        finalize(call);
    } else if is_running {
        let thread = ThreadState::get(call);
        thread.quiet(call);
        library::close(Stage::Left);
        call.check(thread.library.world_ref().map_or(Ok(()), |world| world.leave()));
    }
    let session = lock(&SESSION).take();
    call.check(session.map_or(Ok(()), Session::close));
}

/// These three go on answering after the library has been finalized.
fn once_started(call: Call) -> &'static Library {
    library::get().unwrap_or_else(|| library::refuse(call))
}

pub(crate) fn is_initialized() -> bool {
    library::stage() == Stage::Running
}

pub(crate) fn my_pe(call: Call) -> c_int {
    once_started(call).pe as c_int
}

pub(crate) fn n_pes(call: Call) -> c_int {
    once_started(call).world.members.len() as c_int
}

pub(crate) unsafe fn query_thread(call: Call, provided: *mut c_int) {
    // SAFETY: the caller's promise.
    unsafe { call.give(provided, once_started(call).thread_level) }
}

pub(crate) unsafe fn version(call: Call, major: *mut c_int, minor: *mut c_int) {
    // SAFETY: the caller's promise.
    unsafe {
        call.give(major, 1);
        call.give(minor, 6);
    }
}

pub(crate) unsafe fn name(call: Call, name: *mut c_char) {
    call.require("name", name.cast());
    // SAFETY: the caller promises `SHMEM_MAX_NAME_LEN` bytes.
    unsafe {
        ptr::copy_nonoverlapping(VENDOR.as_ptr().cast(), name, VENDOR.len());
        name.add(VENDOR.len()).write(0);
    }
}
