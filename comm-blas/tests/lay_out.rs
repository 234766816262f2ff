//! Puts the stand-ins for NVIDIA's driver and cuBLAS in a folder, under the names of the real ones. With that on
//! the loader's path, `cargo xtask gpu-check` rehearses `gpu-test`.

use std::os::unix::fs::symlink;
use std::path::PathBuf;

use comm_test::gpu::{blas_stand_in, stand_in};

fn main() -> std::io::Result<()> {
    let folder = PathBuf::from(std::env::args_os().nth(1).expect("the folder is the argument"));
    let driver = stand_in::library().expect("the kernels need a C++ compiler");
    symlink(driver, folder.join("libcuda.so"))?;
    symlink(driver, folder.join("libcuda.so.1"))?;
    symlink(blas_stand_in::over(driver, false), folder.join("libcublas.so.12"))
}
