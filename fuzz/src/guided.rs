//! The coverage-guided engine: libFuzzer, which `cargo xtask fuzz` links and gives its arguments.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::path::Path;
use std::time::Duration;
use std::{env, fs, ptr, thread};

type Callback = unsafe extern "C" fn(data: *const u8, len: usize) -> c_int;

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(count: *mut c_int, arguments: *mut *mut *mut c_char, callback: Callback) -> c_int;
}

thread_local! {
    /// A pointer to the `body` of [`run`], while that runs.
    static BODY: Cell<*const ()> = const { Cell::new(ptr::null()) };
}

/// A panic cannot leave this function, so it aborts, and libFuzzer saves the input.
unsafe extern "C" fn try_one(data: *const u8, len: usize) -> c_int {
    // SAFETY: libFuzzer passes `len` bytes, on the thread of `run` and before that returns.
    unsafe { (*BODY.get().cast::<&dyn Fn(&[u8])>())(std::slice::from_raw_parts(data, len)) };
    0
}

pub(crate) fn run(seeds: &[Vec<u8>], body: &dyn Fn(&[u8])) {
    let variable = |name| env::var(name).expect("this build is run by `cargo xtask fuzz`");
    let corpus = variable("FUZZ_CORPUS");
    for (index, seed) in seeds.iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed).expect("the corpus is writable");
    }
    let lines = variable("FUZZ_ARGUMENTS");
    let words = Vec::from_iter(["fuzz"].into_iter().chain(lines.lines()).flat_map(CString::new));
    let mut pointers = Vec::from_iter(words.iter().map(|word| word.as_ptr().cast_mut()));
    pointers.push(ptr::null_mut());

    // libFuzzer's timer finds a hang only if its signal comes to this thread, which is not the main one.
    // SAFETY: this has no preconditions.
    let this_thread = unsafe { libc::pthread_self() };
    thread::spawn(move || {
        loop {
            thread::sleep(Duration::from_secs(5));
            // SAFETY: the thread lasts as long as the process, since the driver ends with `exit`.
            unsafe { libc::pthread_kill(this_thread, libc::SIGALRM) };
        }
    });
    BODY.set((&raw const body).cast());
    // SAFETY: the arguments are as `main` gets them, and outlast the call.
    let status =
        unsafe { LLVMFuzzerRunDriver(&mut (words.len() as c_int), &mut pointers.as_mut_ptr(), try_one) };
    std::process::exit(status);
}
