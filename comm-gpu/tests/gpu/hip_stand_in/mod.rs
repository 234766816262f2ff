//! Builds the stand-in for libamdhip64, through which `cargo xtask gpu-check` runs all of these tests again.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use unicomm::Signal;

use crate::support::{Way, is_real, on_ranks, skip};

const SOURCE: &str = include_str!("libamdhip64.c");

/// Its path, for the stand-in for libcuda and the HIP headers in `include`.
pub(crate) fn over(libcuda: &Path, include: &Path) -> PathBuf {
    let mut hasher = DefaultHasher::new();
    (SOURCE, libcuda, fs::read(include.join("hip/hip_version.h")).unwrap()).hash(&mut hasher);
    let library = libcuda.with_file_name(format!("hip-stand-in-{:x}.so", hasher.finish()));
    if !library.exists() {
        build(&library, libcuda, include).unwrap();
    }
    library
}

fn build(library: &Path, libcuda: &Path, include: &Path) -> io::Result<()> {
    // Other threads and processes may be building the same.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let [source, draft] = ["hip.c", "draft"].map(|name| folder.path().join(name));
    fs::write(&source, SOURCE)?;
    let mut compiler = Command::new("cc");
    compiler
        .args(["-std=gnu11", "-w", "-shared", "-fPIC", "-I"])
        .arg(include)
        .arg("-o")
        .args([&draft, &source]);
    let output = compiler.arg(libcuda).output()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    fs::rename(draft, library)
}

#[test]
fn a_signal_flushes_its_targets_host_data_path() -> unicomm::Result<()> {
    if is_real() || std::env::var_os("XTASK_HIP_HEADERS").is_none() {
        return skip("it needs the stand-in for HIP; run `cargo xtask gpu-check`");
    }
    on_ranks(Way::Spinning, 2, |team, gpu, stream| {
        let info = gpu.device().info();
        assert_eq!((info.architecture.as_str(), info.multiprocessors), ("gfx908:xnack-", 2));
        let (data, flag, other) = (gpu.alloc::<u8>(16)?, gpu.alloc_flags(1)?, 1 - gpu.rank());
        let register = gpu.device().enter()?.flush_register(other)?.unwrap() as *mut u32;
        // SAFETY: the stand-in's register is a word of this process, and no kernel runs.
        unsafe { register.write(0) };
        gpu.put_signal(data.at(other, 8), data.slice(..8), flag.at(other, 0), Signal::Set(1), stream)?;
        stream.synchronize()?;
        // SAFETY: likewise.
        assert_eq!(unsafe { register.read() }, 1);
        team.barrier()
    })
}
