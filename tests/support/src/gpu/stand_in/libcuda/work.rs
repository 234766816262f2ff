//! What streams carry out: copies, fills, stores, waits and kernels.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::transmute;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{LazyLock, Mutex};

use crate::streams::{self, Object, add, destroy, get, is_idle, queue, synchronize_device, wait};
use crate::{FAULTED, MAX_PITCH, context_calls, counts, current, forbid, graphs, is_set, load_code, memory, require};

unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> usize;
}

/// The kernels that have been loaded, each with its module.
static LOADED: Mutex<BTreeSet<(usize, CString)>> = Mutex::new(BTreeSet::new());
static RUNNING_KERNELS: AtomicUsize = AtomicUsize::new(0);
thread_local!(static LAUNCHES: Cell<c_int> = const { Cell::new(0) });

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

/// Copies each of `rows`, a target and a source. Addresses are checked when work is queued, and again when it runs.
fn copy(rows: Vec<[usize; 2]>, len: usize, stream: usize) -> Result<(), c_int> {
    let device = current();
    let holders = move |row: &[usize; 2]| row.map(|at| memory::check(at, len, device));
    require(rows.iter().all(|[to, from]| to.abs_diff(*from) >= len), "a copy between ranges that overlap");
    let at_first = Vec::from_iter(rows.iter().map(holders));
    let is_pageable = at_first.as_flattened().contains(&None);
    let is_queued = queue(stream, move || {
        require(rows.iter().map(holders).eq(at_first.iter().copied()), "use after free");
        for &[to, from] in &rows {
            unsafe { (to as *mut u8).copy_from_nonoverlapping(from as *const u8, len) }
        }
    })?;
    if is_queued && is_pageable {
        streams::ask()?;
        wait(|| is_idle(stream));
    }
    Ok(())
}

fn word(at: usize, device: usize) -> &'static AtomicU64 {
    require(at % 8 == 0 && memory::check(at, 8, device).is_some(), "a word that the device cannot reach");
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

counts! {
    stand_in_running_kernels = RUNNING_KERNELS.load(SeqCst) as c_int;
    stand_in_launches = LAUNCHES.get();
}

context_calls! {
    fn cuStreamWriteValue64_v2(stream: usize, at: usize, value: u64, _flags: u32) {
        if is_set("STAND_IN_NO_STREAM_VALUES") {
            return Err(801);
        }
        let device = current();
        word(at, device);
        graphs::unless_captured(stream)?;
        queue(stream, move || word(at, device).store(value, SeqCst))?
    }
    fn cuStreamWaitValue64_v2(stream: usize, at: usize, value: u64, flags: u32) {
        if is_set("STAND_IN_NO_STREAM_VALUES") {
            return Err(801);
        }
        let device = current();
        word(at, device);
        graphs::unless_captured(stream)?;
        require(flags == 0, "this kind of wait");
        let holds = move |found: u64| found.wrapping_sub(value) as i64 >= 0;
        queue(stream, move || wait(|| holds(word(at, device).load(SeqCst))))?
    }
    fn cuMemcpyAsync(to: usize, from: usize, len: usize, stream: usize) { copy(vec![[to, from]], len, stream)? }
    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) { copy(vec![[to, from]], len, stream)? }
    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) { copy(vec![[to, from]], len, stream)? }
    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) { copy(vec![[to, from]], len, stream)? }
    // There is no 2-D call, which between device buffers may refuse any pitch that the driver did not choose.
    fn cuMemcpy3DAsync_v2(rows: *const Rows, stream: usize) {
        let Rows { from, to, width, height, depth } = &*rows;
        for side in [from, to] {
            let is_plain = side.kind == 4 && side.corner_and_level == [0; 4] && side.array_and_reserved == [0; 2];
            require(is_plain && side.pitch >= *width && side.height >= *height && *depth == 1, "this copy of rows");
            if side.pitch > MAX_PITCH {
                return Err(1);
            }
        }
        let rows = (0..*height).map(|row| [to.device + row * to.pitch, from.device + row * from.pitch]);
        copy(rows.collect(), *width, stream)?
    }
    fn cuMemsetD8Async(to: usize, byte: u8, len: usize, stream: usize) {
        let device = current();
        let holder = memory::check(to, len, device);
        require(holder.is_some(), "filling what is not device memory");
        queue(stream, move || {
            require(memory::check(to, len, device) == holder, "use after free");
            (to as *mut u8).write_bytes(byte, len)
        })?
    }
    // It holds up the hardware queue, as a kernel does.
    fn cuLaunchHostFunc(stream: usize, function: extern "C" fn(usize), argument: usize) {
        queue(stream, move || function(argument))?
    }
    fn cuModuleLoadData(module: *mut usize, image: *const c_char) {
        // PTX, or what NVRTC makes. The kernels that run are those built for the CPU.
        let text = CStr::from_ptr(image).to_string_lossy();
        if !text.contains(".entry") && !text.starts_with("\x7fELF") {
            return Err(218);
        }
        load_code();
        *module = add(Object::Module)
    }
    fn cuModuleUnload(module: usize) {
        graphs::unless_prohibited()?;
        synchronize_device();
        destroy(module)
    }
    fn cuModuleGetFunction(function: *mut usize, module: usize, name: *const c_char) {
        get(module);
        if argument_bytes(CStr::from_ptr(name)) == 0 {
            return Err(500);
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
            return Err(1);
        }
        LAUNCHES.set(LAUNCHES.get() + 1);
        if name.as_bytes() == b"header_bad_store" {
            let device = current();
            return queue(stream, move || FAULTED[device].store(true, SeqCst)).map(drop);
        }
        let mut argument = vec![0u128; argument_bytes(&name).div_ceil(16)];
        argument.as_mut_ptr().cast::<u8>().copy_from(*arguments, argument_bytes(&name));
        let launch = transmute::<usize, extern "C" fn(*const c_char, u32, u32, *const u128) -> c_int>(KERNELS[0]);
        queue(stream, move || {
            require(streams::is_alive(function), "a kernel whose module has been unloaded");
            RUNNING_KERNELS.fetch_add(1, SeqCst);
            launch(name.as_ptr(), blocks.min(2), threads.min(2), argument.as_ptr());
            RUNNING_KERNELS.fetch_sub(1, SeqCst);
        })?
    }
}
