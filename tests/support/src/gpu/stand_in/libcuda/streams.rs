//! Handles, streams and events.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CString, c_int};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use crate::graphs::{self, Mark};
use crate::{CONTEXT, FAULTED, context_calls, counts, current, forbid, require};

const NOT_READY: c_int = 600;

/// A graph runs it again at each replay.
pub(crate) type Work = Arc<dyn Fn() + Send + Sync>;
type Done = Arc<OnceLock<()>>;

/// The last recording of an event.
#[derive(Clone)]
pub(crate) enum Recording {
    Never,
    Queued(Done),
    Captured(Mark),
}

#[derive(Clone)]
pub(crate) enum Object {
    Stream { queue: Sender<Work>, pending: Arc<AtomicUsize>, is_blocking: bool },
    Event(Recording),
    Module,
    Function(usize, CString),
    Graph(Arc<[Work]>),
    /// With the end of its last launch.
    Executable(Arc<[Work]>, Arc<Mutex<Done>>),
}

/// Each with its device, by handles that are never used twice.
static OBJECTS: Mutex<BTreeMap<usize, (usize, Object)>> = Mutex::new(BTreeMap::new());
/// Each stream's device and count of pending work, also after it has been destroyed.
static PENDING: Mutex<Vec<(usize, Arc<AtomicUsize>)>> = Mutex::new(Vec::new());
static QUEUES: [Mutex<Vec<Sender<Work>>>; crate::DEVICES] = [const { Mutex::new(Vec::new()) }; _];
static DEFAULT_STREAMS: [OnceLock<Object>; crate::DEVICES] = [const { OnceLock::new() }; _];

thread_local! {
    static OPERATIONS: Cell<c_int> = const { Cell::new(0) };
    static HOST_WAITS: Cell<c_int> = const { Cell::new(0) };
}

pub(crate) fn add(object: Object) -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x10000);
    let handle = NEXT.fetch_add(16, SeqCst);
    OBJECTS.lock().unwrap().insert(handle, (current(), object));
    handle
}

pub(crate) fn is_default(stream: usize) -> bool {
    stream <= 1
}

pub(crate) fn is_alive(handle: usize) -> bool {
    OBJECTS.lock().unwrap().contains_key(&handle)
}

fn find(handle: usize) -> (usize, Object) {
    if is_default(handle) {
        return (current(), DEFAULT_STREAMS[current()].get_or_init(|| new_stream(true)).clone());
    }
    OBJECTS.lock().unwrap().get(&handle).cloned().unwrap_or_else(|| forbid("a handle that is not alive"))
}

pub(crate) fn get(handle: usize) -> Object {
    let (device, object) = find(handle);
    require(device == current(), "a handle of the wrong context");
    object
}

pub(crate) fn destroy(handle: usize) {
    get(handle);
    let is_its_own = |object: &Object| matches!(object, Object::Function(module, _) if *module == handle);
    OBJECTS.lock().unwrap().retain(|&other, (_, object)| other != handle && !is_its_own(object));
}

/// Destroys an object in whatever context.
pub(crate) fn forget(handle: usize) -> Object {
    OBJECTS.lock().unwrap().remove(&handle).unwrap_or_else(|| forbid("a handle that is not alive")).1
}

/// A device's streams take its queues in turn.
fn new_stream(is_blocking: bool) -> Object {
    let connections = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").map_or(1, |count| count.parse().unwrap());
    let (mut queues, pending) = (QUEUES[current()].lock().unwrap(), Arc::new(AtomicUsize::new(0)));
    PENDING.lock().unwrap().push((current(), pending.clone()));
    if queues.len() < connections {
        let (sender, queue) = channel::<Work>();
        std::thread::spawn(move || queue.into_iter().for_each(|work| work()));
        queues.push(sender);
    } else {
        queues.rotate_left(1);
    }
    Object::Stream { queue: queues.last().unwrap().clone(), pending, is_blocking }
}

fn create_stream(flags: u32) -> usize {
    const NON_BLOCKING: u32 = 1;
    synchronize_device();
    add(new_stream(flags != NON_BLOCKING))
}

/// Gives false if the work went into a capture instead. No work runs after a fault.
pub(crate) fn queue(stream: usize, work: impl Fn() + Send + Sync + 'static) -> Result<bool, c_int> {
    let Object::Stream { queue, pending, .. } = get(stream) else { forbid("a handle that is no stream") };
    let (work, device): (Work, _) = (Arc::new(work), current());
    OPERATIONS.set(OPERATIONS.get() + 1);
    if graphs::take(stream, &work)? {
        return Ok(false);
    }
    pending.fetch_add(1, SeqCst);
    let counted = move || {
        if !FAULTED[device].load(SeqCst) {
            work();
        }
        pending.fetch_sub(1, SeqCst);
    };
    queue.send(Arc::new(counted)).unwrap();
    Ok(true)
}

pub(crate) fn is_idle(stream: usize) -> bool {
    let Object::Stream { pending, .. } = get(stream) else { forbid("a handle that is no stream") };
    pending.load(SeqCst) == 0
}

/// Begins a query or a synchronization.
pub(crate) fn ask() -> Result<(), c_int> {
    HOST_WAITS.set(HOST_WAITS.get() + 1);
    graphs::unless_prohibited()
}

fn answer(is_done: bool) -> Result<(), c_int> {
    if FAULTED[current()].load(SeqCst) { Err(700) } else if is_done { Ok(()) } else { Err(NOT_READY) }
}

fn event(handle: usize) -> Recording {
    let Object::Event(recording) = get(handle) else { forbid("a handle that is no event") };
    recording
}

pub(crate) fn wait(is_done: impl Fn() -> bool) {
    while !is_done() {
        std::thread::sleep(Duration::from_micros(100));
    }
}

pub(crate) fn synchronize_device() {
    let (device, streams) = (current(), PENDING.lock().unwrap().clone());
    streams.iter().filter(|stream| stream.0 == device).for_each(|stream| wait(|| stream.1.load(SeqCst) == 0));
}

pub(crate) fn any_on(device: usize) -> bool {
    OBJECTS.lock().unwrap().values().any(|object| object.0 == device)
}

counts! {
    stand_in_streams_made = PENDING.lock().unwrap().len() as c_int;
    stand_in_stream_operations = OPERATIONS.get();
    stand_in_host_waits = HOST_WAITS.get();
}

context_calls! {
    fn cuCtxSynchronize() {
        ask().and(graphs::unless_any_captured())?;
        synchronize_device()
    }
    fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int) { (*least, *greatest) = (0, -1) }
    fn cuStreamCreateWithPriority(stream: *mut usize, flags: u32, _priority: c_int) { *stream = create_stream(flags) }
    fn cuStreamCreate(stream: *mut usize, flags: u32) { *stream = create_stream(flags) }
    fn cuStreamDestroy_v2(stream: usize) {
        require(graphs::unless_captured(stream).is_ok(), "destroying a stream that is being captured");
        destroy(stream)
    }
    fn cuStreamGetCtx(stream: usize, context: *mut usize) { *context = CONTEXT + find(stream).0 }
    fn cuStreamQuery(stream: usize) {
        graphs::unless_captured(stream).and(ask())?;
        answer(is_idle(stream))?
    }
    fn cuStreamSynchronize(stream: usize) {
        graphs::unless_captured(stream).and(ask())?;
        wait(|| is_idle(stream))
    }
    fn cuStreamWaitEvent(stream: usize, handle: usize, flags: u32) {
        require(flags == 0, "this kind of wait for an event");
        match event(handle) {
            Recording::Never => queue(stream, || ())?,
            Recording::Queued(done) => {
                graphs::unless_isolated(stream)?;
                queue(stream, move || _ = done.wait())?
            }
            Recording::Captured(mark) => {
                get(stream);
                OPERATIONS.set(OPERATIONS.get() + 1);
                graphs::follow(stream, &mark).map(|()| false)?
            }
        }
    }
    fn cuEventCreate(handle: *mut usize, _flags: u32) { *handle = add(Object::Event(Recording::Never)) }
    fn cuEventDestroy_v2(handle: usize) { destroy(handle) }
    fn cuEventRecord(handle: usize, stream: usize) {
        let _ = (event(handle), get(stream));
        let recording = match graphs::mark(stream)? {
            Some(mark) => {
                OPERATIONS.set(OPERATIONS.get() + 1);
                Recording::Captured(mark)
            }
            None => {
                let done = Done::default();
                let recording = Recording::Queued(done.clone());
                queue(stream, move || _ = done.set(())).map(|_| recording)?
            }
        };
        OBJECTS.lock().unwrap().insert(handle, (current(), Object::Event(recording)))
    }
    fn cuEventQuery(handle: usize) {
        let is_allowed = ask();
        match event(handle) {
            Recording::Never => is_allowed?,
            Recording::Queued(done) => is_allowed.and(answer(done.get().is_some()))?,
            Recording::Captured(mark) => return Err(graphs::refuse_query(&mark)),
        }
    }
}
