//! Builds the stand-in for libamdhip64, through which `cargo xtask gpu-check` runs all of these tests again.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

const SOURCE: &str = include_str!("libamdhip64.c");

/// Its path, for the stand-in for libcuda and the HIP headers in `include`.
pub fn over(libcuda: &Path, include: &Path) -> PathBuf {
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
    let folder = tempfile::tempdir_in(libcuda.parent().unwrap())?;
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
