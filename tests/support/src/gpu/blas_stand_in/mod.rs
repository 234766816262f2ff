//! Builds the stand-in for cuBLAS and hipBLAS, over the one for the driver.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const SOURCE: &str = include_str!("blas.cpp");

/// The length at which its scal fails.
pub const FAILING_LENGTH: usize = 4242;

/// Its path, for the stand-in for libcuda.
pub fn over(driver: &Path, is_hip: bool) -> PathBuf {
    let mut hasher = DefaultHasher::new();
    (SOURCE, driver, is_hip).hash(&mut hasher);
    let library = driver.with_file_name(format!("blas-stand-in-{:x}.so", hasher.finish()));
    if !library.exists() {
        let folder = tempfile::tempdir_in(driver.parent().unwrap()).unwrap();
        fs::write(folder.path().join("blas.cpp"), SOURCE).unwrap();
        let mut compiler = Command::new(env::var_os("CXX").unwrap_or("c++".into()));
        compiler.args(["-std=c++17", "-shared", "-fPIC", "-o", "draft", "blas.cpp"]).arg(driver);
        compiler.args([format!("-DHIP={}", u8::from(is_hip)), format!("-DFAILING_LENGTH={FAILING_LENGTH}")]);
        assert!(
            compiler.current_dir(folder.path()).status().unwrap().success(),
            "the stand-in does not compile"
        );
        fs::rename(folder.path().join("draft"), &library).unwrap();
    }
    library
}
