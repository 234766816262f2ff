//! A stand-in for libcuda that aborts the process on whatever the vendors forbid. It proves nothing
//! about real hardware.
//!
//! Device memory is a memory file, a hardware queue is a thread, and kernels are the real source built for the
//! CPU. There are four devices of 256 MiB, of which the last can reach no other. It has no dependencies, so that
//! a test can build it with rustc alone.
//!
//! It blocks wherever a real driver may:
//!
//! - A device's streams share `CUDA_DEVICE_MAX_CONNECTIONS` queues, by default one, which run their work in order.
//! - Allocating, freeing, making a stream and loading code wait for the whole device.
//! - A kernel is loaded when it is first looked up. Meanwhile no other call gets into its context.
//!
//! | Variable | Effect |
//! |---|---|
//! | `STAND_IN_PCIE` | There are no atomics between devices, and stores between them are slow. |
//! | `STAND_IN_NO_STREAM_VALUES` | Streams cannot wait for or write 64-bit values. |
//! | `STAND_IN_REFUSE_IMPORTS`, `STAND_IN_REFUSE_EXPORTS` | IPC fails. |
//! | `STAND_IN_EARLY_FREE` | Memory may be freed while it is imported. The next allocation of its size gets its address. |
//! | `STAND_IN_MACHINE` | The devices have the UUIDs of the machine with this number, which is below 256. |
//!
//! | Function for tests | Counts |
//! |---|---|
//! | `stand_in_streams_made`, `stand_in_running_kernels` | Those of the process |
//! | `stand_in_launches` | The kernels that this thread has queued or captured |
//! | `stand_in_stream_operations` | All that this thread has queued or captured. A graph's launch is one. |
//! | `stand_in_host_waits` | This thread's queries, synchronizations and copies of pageable memory |

#![allow(non_snake_case, unsafe_op_in_unsafe_fn)]

mod graphs;
mod memory;
mod nccl;
mod streams;
mod work;

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{LazyLock, Mutex};

const DEVICES: usize = 4;
const ISLAND: usize = 3;
const MEMORY: usize = 256 << 20;
const MAX_PITCH: usize = 1 << 16;
/// A context's handle is this plus its device.
const CONTEXT: usize = 0x1000;

/// The devices of the machine by their numbers in this process.
static VISIBLE: LazyLock<Vec<usize>> = LazyLock::new(|| match std::env::var("CUDA_VISIBLE_DEVICES") {
    Ok(list) => list.split(',').map_while(|number| number.parse().ok().filter(|&n| n < DEVICES)).collect(),
    Err(_) => (0..DEVICES).collect(),
});
static RETAINED: [AtomicUsize; DEVICES] = [const { AtomicUsize::new(0) }; DEVICES];
static ENABLED_PEERS: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());
/// For each device, how many threads are loading code, and whether a kernel has faulted.
static LOADING: [AtomicUsize; DEVICES] = [const { AtomicUsize::new(0) }; DEVICES];
static FAULTED: [AtomicBool; DEVICES] = [const { AtomicBool::new(false) }; DEVICES];
thread_local!(static CURRENT: Cell<usize> = const { Cell::new(0) });

fn forbid(what: &str) -> ! {
    eprintln!("the stand-in driver forbids {what}");
    std::process::abort()
}

fn require(holds: bool, otherwise: &str) {
    if !holds {
        forbid(otherwise)
    }
}

/// The current device.
fn current() -> usize {
    let device = CURRENT.get().wrapping_sub(CONTEXT);
    require(device < DEVICES && RETAINED[device].load(SeqCst) > 0, "a call with no live context current");
    device
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some()
}

/// Waits for the lock of the current context. Says whether the context has faulted.
fn enter_context() -> bool {
    let device = CURRENT.get().wrapping_sub(CONTEXT);
    device < DEVICES && {
        streams::wait(|| LOADING[device].load(SeqCst) == 0);
        FAULTED[device].load(SeqCst)
    }
}

/// Waits for the device with its context locked.
fn load_code() {
    LOADING[current()].fetch_add(1, SeqCst);
    streams::synchronize_device();
    LOADING[current()].fetch_sub(1, SeqCst);
}

fn can_reach(device: usize, physical: usize) -> bool {
    VISIBLE[device] == physical || ![VISIBLE[device], physical].contains(&ISLAND)
}

/// Defines calls that give 0 unless they fail with a status.
macro_rules! calls {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unreachable_code)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            let call = || -> Result<(), std::ffi::c_int> {
                $body;
                Ok(())
            };
            call().err().unwrap_or(0)
        }
    )*};
}
use calls;

/// Defines the functions for tests.
macro_rules! counts {
    ($($name:ident = $count:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> std::ffi::c_int {
            $count
        }
    )*};
}
use counts;

/// Likewise for calls that go through the current context, which all fail once it has faulted.
macro_rules! context_calls {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {
        crate::calls! {$(
            fn $name($($argument: $type),*) {
                if crate::enter_context() {
                    return Err(700);
                }
                $body
            }
        )*}
    };
}
use context_calls;

calls! {
    fn cuInit(_flags: u32) {
        if VISIBLE.is_empty() {
            return Err(100);
        }
    }
    fn cuGetErrorString(status: c_int, text: *mut *const c_char) {
        *text = if status == 2 { c"out of memory" } else { c"refused by the stand-in" }.as_ptr()
    }
    // NVRTC calls this unchecked in any libcuda.so.1 that it finds.
    fn cuGetExportTable(table: *mut usize, _id: usize) {
        *table = 0;
        return Err(801)
    }
    fn cuDriverGetVersion(version: *mut c_int) { *version = 12000 }
    fn cuDeviceGetCount(count: *mut c_int) { *count = VISIBLE.len() as c_int }
    fn cuDeviceGet(device: *mut c_int, number: c_int) { *device = number }
    fn cuDeviceGetName(name: *mut c_char, _room: c_int, _device: c_int) { name.copy_from(c"stand-in".as_ptr(), 9) }
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: c_int) {
        *uuid = [VISIBLE[device as usize] as u8 + 1; 16];
        std::env::var("STAND_IN_MACHINE").map(|machine| (*uuid)[15] ^= machine.parse::<u8>().unwrap()).ok()
    }
    fn cuDeviceTotalMem_v2(bytes: *mut usize, _device: c_int) { *bytes = MEMORY }
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: u32, _device: c_int) {
        *value = match attribute {
            11 => MAX_PITCH as c_int,
            16 => 2,
            75 => 7,
            76 | 115 => 0,
            122 => (!is_set("STAND_IN_NO_STREAM_VALUES")).into(),
            _ => return Err(1),
        }
    }
    fn cuDeviceGetP2PAttribute(value: *mut c_int, attribute: u32, from: c_int, to: c_int) {
        require(from != to, "asking whether a device is its own peer");
        let lacks_it = attribute == 3 && is_set("STAND_IN_PCIE");
        *value = (can_reach(from as usize, VISIBLE[to as usize]) && !lacks_it).into()
    }
    fn cuDevicePrimaryCtxRetain(context: *mut usize, device: c_int) {
        RETAINED[device as usize].fetch_add(1, SeqCst);
        *context = CONTEXT + device as usize
    }
    fn cuDevicePrimaryCtxRelease_v2(device: c_int) {
        let (device, held) = (device as usize, RETAINED[device as usize].load(SeqCst));
        require(held > 0, "releasing a context twice");
        let is_in_use = held == 1 && !FAULTED[device].load(SeqCst) && (memory::any_on(device) || streams::any_on(device));
        let is_last = RETAINED[device].fetch_sub(1, SeqCst) == 1;
        require(!(is_last && is_in_use), "releasing a context whose handles are alive")
    }
    // A context besides the primary one, in which no call can be made.
    fn cuCtxCreate_v3(context: *mut usize, _affinities: usize, _count: c_int, _flags: u32, device: c_int) {
        *context = 2 * CONTEXT + device as usize;
        CURRENT.set(*context)
    }
    fn cuCtxDestroy_v2(context: usize) {
        require(context >= 2 * CONTEXT, "destroying a primary context");
        CURRENT.set(0)
    }
    fn cuCtxGetCurrent(context: *mut usize) { *context = CURRENT.get() }
    fn cuCtxSetCurrent(context: usize) { CURRENT.set(context) }
    fn cuCtxEnablePeerAccess(peer: usize, _flags: u32) {
        let (pair, mut enabled) = ((current(), peer - CONTEXT), ENABLED_PEERS.lock().unwrap());
        require(pair.0 != pair.1, "a device as its own peer");
        if !can_reach(pair.0, VISIBLE[pair.1]) {
            return Err(217);
        }
        if enabled.contains(&pair) {
            return Err(704);
        }
        enabled.push(pair)
    }
}
