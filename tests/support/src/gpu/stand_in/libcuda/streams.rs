//! Streams, events, copies and kernels.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::transmute;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::{CONTEXT, FAULTED, MAX_PITCH, calls, context_calls, current, forbid, is_set, load_code, memory, require};

unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> usize;
}

const NOT_READY: c_int = 600;

type Work = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
enum Object {
    Stream(Sender<Work>, Arc<AtomicUsize>),
    /// When the work of its last recording was done.
    Event(Arc<OnceLock<Instant>>),
    Module,
    Function(usize, CString),
}

/// Each with its device, by handles that are never used twice.
static OBJECTS: Mutex<BTreeMap<usize, (usize, Object)>> = Mutex::new(BTreeMap::new());
/// Each stream's device and count of pending work, also after it has been destroyed.
static PENDING: Mutex<Vec<(usize, Arc<AtomicUsize>)>> = Mutex::new(Vec::new());
static QUEUES: [Mutex<Vec<Sender<Work>>>; crate::DEVICES] = [const { Mutex::new(Vec::new()) }; _];
/// The kernels that have been loaded, each with its module.
static LOADED: Mutex<BTreeSet<(usize, CString)>> = Mutex::new(BTreeSet::new());
/// The streams that are being captured, and whether each capture is still valid.
static CAPTURES: Mutex<BTreeMap<usize, bool>> = Mutex::new(BTreeMap::new());
static RUNNING_KERNELS: AtomicUsize = AtomicUsize::new(0);
thread_local!(static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) });
static DEFAULT_STREAMS: [OnceLock<Object>; crate::DEVICES] = [const { OnceLock::new() }; _];

/// The two entries of the kernels' library: the launch, and the size of a kernel's argument.
static KERNELS: LazyLock<[usize; 2]> = LazyLock::new(|| unsafe {
    const NOW: c_int = 2;
    let library = dlopen(concat!(env!("STAND_IN_KERNELS"), "\0").as_ptr().cast(), NOW);
    if is_set("STAND_IN_PCIE") {
        *(dlsym(library, c"unicomm_cpu_is_over_pcie".as_ptr()) as *mut usize) = memory::is_over_pcie as *const () as usize;
    }
    [c"unicomm_cpu_launch", c"unicomm_cpu_argument_bytes"].map(|name| dlsym(library, name.as_ptr()))
});

unsafe fn argument_bytes(name: &CStr) -> usize {
    transmute::<usize, extern "C" fn(*const c_char) -> usize>(KERNELS[1])(name.as_ptr())
}

fn add(object: Object) -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x10000);
    let handle = NEXT.fetch_add(16, SeqCst);
    OBJECTS.lock().unwrap().insert(handle, (current(), object));
    handle
}

fn find(handle: usize) -> (usize, Object) {
    if handle <= 1 {
        return (current(), DEFAULT_STREAMS[current()].get_or_init(new_stream).clone());
    }
    OBJECTS.lock().unwrap().get(&handle).cloned().unwrap_or_else(|| forbid("a handle that is not alive"))
}

fn get(handle: usize) -> Object {
    let (device, object) = find(handle);
    require(device == current(), "a handle of the wrong context");
    object
}

fn destroy(handle: usize) {
    get(handle);
    let is_its_own = |object: &Object| matches!(object, Object::Function(module, _) if *module == handle);
    OBJECTS.lock().unwrap().retain(|&other, (_, object)| other != handle && !is_its_own(object));
}

/// A device's streams take its queues in turn.
fn new_stream() -> Object {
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
    Object::Stream(queues.last().unwrap().clone(), pending)
}

fn create_stream() -> usize {
    synchronize_device();
    add(new_stream())
}

/// Work that is captured never runs, and neither does any after a fault.
fn queue(stream: usize, work: impl FnOnce() + Send + 'static) {
    let (Object::Stream(sender, pending), device) = (get(stream), current()) else { forbid("a handle that is no stream") };
    if CAPTURES.lock().unwrap().contains_key(&stream) {
        return;
    }
    pending.fetch_add(1, SeqCst);
    let counted = move || {
        if !FAULTED[device].load(SeqCst) {
            work();
        }
        pending.fetch_sub(1, SeqCst);
    };
    sender.send(Box::new(counted)).unwrap();
}

fn is_idle(stream: usize) -> bool {
    let Object::Stream(_, pending) = get(stream) else { forbid("a handle that is no stream") };
    pending.load(SeqCst) == 0
}

/// The answer to a query, which spoils every capture unless the thread's mode is relaxed.
fn outcome(is_done: bool) -> c_int {
    const RELAXED: u32 = 2;
    if CAPTURE_MODE.get() != RELAXED {
        CAPTURES.lock().unwrap().values_mut().for_each(|is_valid| *is_valid = false);
    }
    if FAULTED[current()].load(SeqCst) { 700 } else if is_done { 0 } else { NOT_READY }
}

fn event(handle: usize) -> Arc<OnceLock<Instant>> {
    let Object::Event(done) = get(handle) else { forbid("a handle that is no event") };
    done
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

/// Addresses are checked when work is queued, and again when it runs.
fn copy(to: usize, from: usize, len: usize, stream: usize) {
    let device = current();
    let check = move || memory::check(to, len, device) & memory::check(from, len, device);
    require(to.abs_diff(from) >= len, "a copy between ranges that overlap");
    let is_pageable = !check();
    queue(stream, move || {
        check();
        unsafe { (to as *mut u8).copy_from_nonoverlapping(from as *const u8, len) }
    });
    wait(|| !is_pageable || is_idle(stream));
}

fn word(at: usize, device: usize) -> &'static AtomicU64 {
    require(at % 8 == 0 && memory::check(at, 8, device), "a word that the device cannot reach");
    unsafe { AtomicU64::from_ptr(at as *mut u64) }
}

/// One side of a `CUDA_MEMCPY3D`.
#[repr(C)]
pub struct Side {
    corner_and_level: [usize; 4],
    kind: u32,
    host: usize,
    device: usize,
    array_and_reserved: [usize; 2],
    pitch: usize,
    height: usize,
}

#[repr(C)]
pub struct Rows {
    from: Side,
    to: Side,
    width: usize,
    height: usize,
    depth: usize,
}

calls! {
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) { *mode = CAPTURE_MODE.replace(*mode) }
    // What tests ask the stand-in itself.
    fn stand_in_streams_made() { return PENDING.lock().unwrap().len() as c_int }
    fn stand_in_running_kernels() { return RUNNING_KERNELS.load(SeqCst) as c_int }
}

context_calls! {
    fn cuCtxSynchronize() { synchronize_device() }
    fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int) { (*least, *greatest) = (0, -1) }
    fn cuStreamCreateWithPriority(stream: *mut usize, _flags: u32, _priority: c_int) { *stream = create_stream() }
    fn cuStreamCreate(stream: *mut usize, _flags: u32) { *stream = create_stream() }
    fn cuStreamDestroy_v2(stream: usize) { destroy(stream) }
    fn cuStreamGetCtx(stream: usize, context: *mut usize) { *context = CONTEXT + find(stream).0 }
    fn cuStreamBeginCapture_v2(stream: usize, _mode: u32) { CAPTURES.lock().unwrap().insert(stream, true) }
    fn cuStreamIsCapturing(stream: usize, status: *mut u32) {
        get(stream);
        *status = CAPTURES.lock().unwrap().get(&stream).map_or(0, |&is_valid| if is_valid { 1 } else { 2 })
    }
    fn cuStreamEndCapture(stream: usize, graph: *mut usize) {
        *graph = 0;
        return if CAPTURES.lock().unwrap().remove(&stream) == Some(true) { 0 } else { 901 }
    }
    fn cuStreamQuery(stream: usize) {
        if let Some(is_valid) = CAPTURES.lock().unwrap().get_mut(&stream) {
            *is_valid = false;
            return 900;
        }
        return outcome(is_idle(stream))
    }
    fn cuStreamSynchronize(stream: usize) { wait(|| is_idle(stream)) }
    fn cuStreamWaitEvent(stream: usize, handle: usize, _flags: u32) {
        let done = event(handle);
        queue(stream, move || _ = done.wait())
    }
    fn cuStreamWriteValue64_v2(stream: usize, at: usize, value: u64, _flags: u32) {
        if is_set("STAND_IN_NO_STREAM_VALUES") {
            return 801;
        }
        let device = current();
        word(at, device);
        queue(stream, move || word(at, device).store(value, SeqCst))
    }
    fn cuStreamWaitValue64_v2(stream: usize, at: usize, value: u64, flags: u32) {
        if is_set("STAND_IN_NO_STREAM_VALUES") {
            return 801;
        }
        let device = current();
        word(at, device);
        require(flags == 0, "this kind of wait");
        let holds = move |found: u64| found.wrapping_sub(value) as i64 >= 0;
        queue(stream, move || wait(|| holds(word(at, device).load(SeqCst))))
    }
    fn cuEventCreate(handle: *mut usize, _flags: u32) { *handle = add(Object::Event(Arc::new(Instant::now().into()))) }
    fn cuEventDestroy_v2(handle: usize) { destroy(handle) }
    fn cuEventRecord(handle: usize, stream: usize) {
        event(handle);
        let done = Arc::new(OnceLock::new());
        OBJECTS.lock().unwrap().insert(handle, (current(), Object::Event(done.clone())));
        queue(stream, move || _ = done.set(Instant::now()))
    }
    fn cuEventQuery(handle: usize) { return outcome(event(handle).get().is_some()) }
    fn cuMemcpyAsync(to: usize, from: usize, len: usize, stream: usize) { copy(to, from, len, stream) }
    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) { copy(to, from, len, stream) }
    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) { copy(to, from, len, stream) }
    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) { copy(to, from, len, stream) }
    // There is no 2-D call, which between device buffers may refuse any pitch that the driver did not choose.
    fn cuMemcpy3DAsync_v2(rows: *const Rows, stream: usize) {
        let Rows { from, to, width, height, depth } = &*rows;
        for side in [from, to] {
            let is_plain = side.kind == 4 && side.corner_and_level == [0; 4] && side.array_and_reserved == [0; 2];
            require(is_plain && side.pitch >= *width && side.height >= *height && *depth == 1, "this copy of rows");
            if side.pitch > MAX_PITCH {
                return 1;
            }
        }
        (0..*height).for_each(|row| copy(to.device + row * to.pitch, from.device + row * from.pitch, *width, stream))
    }
    fn cuMemsetD8Async(to: usize, byte: u8, len: usize, stream: usize) {
        let device = current();
        queue(stream, move || {
            require(memory::check(to, len, device), "filling what is not device memory");
            (to as *mut u8).write_bytes(byte, len)
        })
    }
    fn cuModuleLoadData(module: *mut usize, image: *const c_char) {
        // PTX, or what NVRTC makes. The kernels that run are those built for the CPU.
        let text = CStr::from_ptr(image).to_string_lossy();
        if !text.contains(".entry") && !text.starts_with("\x7fELF") {
            return 218;
        }
        load_code();
        *module = add(Object::Module)
    }
    fn cuModuleUnload(module: usize) {
        synchronize_device();
        destroy(module)
    }
    fn cuModuleGetFunction(function: *mut usize, module: usize, name: *const c_char) {
        get(module);
        if argument_bytes(CStr::from_ptr(name)) == 0 {
            return 500;
        }
        if LOADED.lock().unwrap().insert((module, CStr::from_ptr(name).into())) {
            load_code();
        }
        *function = add(Object::Function(module, CStr::from_ptr(name).into()))
    }
    fn cuLaunchKernel(
        function: usize, blocks: u32, _y: u32, _z: u32, threads: u32, _v: u32, _w: u32, _shared: u32, stream: usize,
        arguments: *const *const u8, _extra: usize
    ) {
        let Object::Function(_, name) = get(function) else { forbid("a handle that is no kernel") };
        if blocks == 0 || !(1..=1024).contains(&threads) {
            return 1;
        }
        if name.as_bytes() == b"header_bad_store" {
            let device = current();
            queue(stream, move || FAULTED[device].store(true, SeqCst));
            return 0;
        }
        let mut argument = vec![0u128; argument_bytes(&name).div_ceil(16)];
        argument.as_mut_ptr().cast::<u8>().copy_from(*arguments, argument_bytes(&name));
        let launch = transmute::<usize, extern "C" fn(*const c_char, u32, u32, *const u128) -> c_int>(KERNELS[0]);
        queue(stream, move || {
            RUNNING_KERNELS.fetch_add(1, SeqCst);
            launch(name.as_ptr(), blocks.min(2), threads.min(2), argument.as_ptr());
            RUNNING_KERNELS.fetch_sub(1, SeqCst);
        })
    }
}
