//! Builds the stand-in for libcuda, which is that for NCCL too.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

const SOURCES: [(&str, &str); 6] = [
    ("graphs.rs", include_str!("libcuda/graphs.rs")),
    ("lib.rs", include_str!("libcuda/lib.rs")),
    ("memory.rs", include_str!("libcuda/memory.rs")),
    ("nccl.rs", include_str!("libcuda/nccl.rs")),
    ("streams.rs", include_str!("libcuda/streams.rs")),
    ("work.rs", include_str!("libcuda/work.rs")),
];

/// Its path, for `UNICOMM_LIBCUDA` and `UNICOMM_LIBNCCL`.
///
/// Without a C++ compiler for the kernels, this says that the test was skipped.
pub fn library() -> Option<&'static Path> {
    static BUILT: OnceLock<Option<PathBuf>> = OnceLock::new();
    BUILT.get_or_init(|| super::cpu::library().map(build)).as_deref()
}

fn build(kernels: &Path) -> PathBuf {
    let mut hasher = DefaultHasher::new();
    (SOURCES, kernels).hash(&mut hasher);
    let library = kernels.with_file_name(format!("stand-in-{:x}.so", hasher.finish()));
    if !library.exists() {
        // Other processes may be building the same.
        let folder = tempfile::tempdir_in(kernels.parent().unwrap()).unwrap();
        for (name, text) in SOURCES {
            fs::write(folder.path().join(name), text).unwrap();
        }
        let output = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
            .args(["--edition=2024", "--crate-type=cdylib", "-Cstrip=debuginfo", "-o"])
            .args([folder.path().join("draft"), folder.path().join("lib.rs")])
            .env("STAND_IN_KERNELS", kernels)
            .output()
            .expect("rustc should start");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        fs::rename(folder.path().join("draft"), &library).unwrap();
    }
    library
}
