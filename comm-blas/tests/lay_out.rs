//! Puts the stand-ins for NVIDIA's driver and cuBLAS in a folder, under the names of the real ones. With that on
//! the loader's path, `cargo xtask gpu-check` rehearses `gpu-test`.

#[path = "blas/stand_in/mod.rs"]
#[expect(unused, reason = "it is the tests', which use the rest")]
mod stand_in;

use std::os::unix::fs::symlink;
use std::path::PathBuf;

fn main() -> std::io::Result<()> {
    let folder = PathBuf::from(std::env::args_os().nth(1).expect("the folder is the argument"));
    let driver = stand_in::driver::library().expect("the kernels need a C++ compiler");
    symlink(driver, folder.join("libcuda.so"))?;
    symlink(driver, folder.join("libcuda.so.1"))?;
    symlink(stand_in::build(driver, false), folder.join("libcublas.so.12"))
}
