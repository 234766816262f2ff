//! Builds the stand-in for cuBLAS and hipBLAS, over comm-gpu's for the driver.

#[path = "../../../../comm-gpu/tests/gpu/stand_in/mod.rs"]
pub(crate) mod driver;
#[path = "../../../../comm-gpu/tests/gpu/hip_stand_in/mod.rs"]
mod hip_driver;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

use unicomm::Config;

const SOURCE: &str = include_str!("blas.cpp");

/// The length at which its scal fails.
pub(crate) const FAILING_LENGTH: usize = 4242;

/// Without a C++ compiler, this says that the test was skipped. With HIP's headers named, it stands in for AMD's.
pub(crate) fn settings(config: Config) -> Option<Config> {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    let (driver, hip) = (driver::library()?, env::var_os("XTASK_HIP_HEADERS"));
    let blas = BUILT.get_or_init(|| build(driver, hip.is_some())).clone();
    Some(match hip {
        Some(include) => config.libhip(hip_driver::over(driver, include.as_ref())).libhipblas(blas),
        None => config.libcuda(driver).libcublas(blas),
    })
}

pub(crate) fn build(driver: &Path, is_hip: bool) -> PathBuf {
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
