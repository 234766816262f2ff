//! Installs and locates the vendors' compilers, headers and libraries.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::{process, setup, workspace};

/// The shipped PTX is what this very compiler makes.
pub(super) const CLANG: &str = "clang++-19";

const DEBIAN_PACKAGES: &[&str] = &["clang-19", "g++", "libamdhip64-dev", "lld-19"];

/// Each conda environment's name, a file that shows it to be whole, and its packages.
const ENVIRONMENTS: &[(&str, &str, &[&str])] = &[
    ("hip6", "lib/libamdhip64.so.6", &["hip-runtime-amd=6.3"]),
    ("torch", "bin/torchrun", &["pytorch-cpu", "numpy"]),
];

/// A major version of CUDA, as a toolkit from conda-forge and as wheels from PyPI.
pub(super) struct Cuda {
    pub(super) major: u32,
    /// The GPUs to build for, from the oldest that both it and the device header support.
    pub(super) architectures: &'static [&'static str],
    toolkit: &'static str,
    packages: &'static [&'static str],
    wheels: &'static [&'static str],
}

pub(super) const CUDA_12: Cuda = Cuda {
    major: 12,
    architectures: &["sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90"],
    toolkit: "cuda",
    packages: &["cuda-version=12.9"],
    wheels: &["nvidia-cublas-cu12==12.9.*", "nvidia-cuda-nvrtc-cu12==12.9.*", "nvidia-nccl-cu12==2.32.*"],
};
pub(super) const CUDA_13: Cuda = Cuda {
    major: 13,
    architectures: &["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"],
    toolkit: "cuda13",
    packages: &["cuda-version=13.1", "cuda-sanitizer-api"],
    wheels: &[
        "nvidia-cublas==13.1.*",
        "nvidia-cuda-nvrtc==13.0.*",
        "nvidia-cuda-runtime==13.1.*",
        "nvidia-nccl-cu13==2.32.*",
    ],
};
pub(super) const CUDAS: [Cuda; 2] = [CUDA_12, CUDA_13];

impl Cuda {
    fn install(&self) -> Result<()> {
        let packages =
            [self.packages, &["cuda-driver-dev_linux-64", "cuda-nvcc-impl", "cuda-nvrtc"]].concat();
        setup::conda_environment(self.toolkit, "nvvm/bin/cicc", &packages)?;
        setup::wheels(&format!("wheels{}", self.major), self.wheels)
    }

    /// The top of the toolkit.
    pub(super) fn root(&self) -> Result<PathBuf> {
        present(workspace::environment(self.toolkit)?)
    }

    /// A file or directory among the toolkit's headers and libraries.
    pub(super) fn toolkit(&self, inside: &str) -> Result<PathBuf> {
        path(self.toolkit, &format!("targets/x86_64-linux/{inside}"))
    }

    /// The folder that holds the wheels, as `site-packages` would.
    pub(super) fn packages(&self) -> Result<PathBuf> {
        present(workspace::environment(&format!("wheels{}", self.major))?)
    }

    /// A file or directory of the wheels.
    pub(super) fn wheels(&self, inside: &str) -> Result<PathBuf> {
        present(self.packages()?.join("nvidia").join(inside))
    }
}

/// Debian's later suites, which have the headers of later versions of HIP: 5.7, 6 and 7.
pub(super) const SUITES: [&str; 3] = ["trixie", "forky", ROCM_7];
pub(super) const ROCM_7: &str = "experimental";

pub(super) fn install(full: bool) -> Result<()> {
    setup::debian(DEBIAN_PACKAGES)?;
    if !full {
        return Ok(());
    }
    for (name, proof, packages) in ENVIRONMENTS {
        setup::conda_environment(name, proof, packages)?;
    }
    for suite in SUITES.into_iter().filter(|suite| headers_of(suite).is_err()) {
        let more: &[_] = if suite == ROCM_7 { &["libamdhip64-7", "libhiprtc7", "librccl-dev"] } else { &[] };
        unpack(suite, &[&["libamdhip64-dev"], more].concat())?;
    }
    CUDAS.iter().try_for_each(Cuda::install)?;
    crate::gpu_test::pack::install_mpi()
}

/// Unpacks packages with an apt of its own, which leaves the system's lists and packages alone.
pub(super) fn unpack(suite: &str, packages: &[&str]) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let root = scratch.path();
    fs::create_dir_all(root.join("lists/partial"))?;
    let key = "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg";
    // A package leaves the experimental suite when it moves on to the unstable one.
    let suites = [suite].into_iter().chain((suite == ROCM_7).then_some("sid"));
    let sources = suites.map(|suite| format!("deb [{key}] http://deb.debian.org/debian {suite} main\n"));
    fs::write(root.join("sources.list"), sources.collect::<String>())?;
    let release = format!("--target-release={suite}");
    let places = [
        ("Etc::SourceList", "sources.list"),
        ("Etc::SourceParts", "none"),
        ("State::Lists", "lists"),
        ("State::status", "status"),
        ("Cache", "."),
    ];
    fs::write(root.join("status"), "")?;
    let options = places.map(|(what, place)| format!("--option=Dir::{what}={}", root.join(place).display()));
    for task in
        [&["update", "--option=Acquire::Languages=none"][..], &[&["download", &release], packages].concat()]
    {
        process::run(Command::new("apt-get").arg("-qq").args(&options).args(task).current_dir(root))?;
    }
    let target = workspace::environment(&format!("hip-{suite}"))?;
    fs::create_dir_all(&target)?;
    for entry in fs::read_dir(root)? {
        let package = entry?.path();
        if package.extension().is_some_and(|extension| extension == "deb") {
            process::run(Command::new("dpkg-deb").arg("--extract").arg(package).arg(&target))?;
        }
    }
    Ok(())
}

/// A file or directory in one of the environments.
pub(super) fn path(environment: &str, inside: &str) -> Result<PathBuf> {
    present(workspace::environment(environment)?.join(inside))
}

pub(super) fn headers_of(suite: &str) -> Result<PathBuf> {
    path(&format!("hip-{suite}"), "usr/include")
}

pub(super) fn libraries_of(suite: &str) -> Result<PathBuf> {
    path(&format!("hip-{suite}"), "usr/lib/x86_64-linux-gnu")
}

/// Debian 12's HIP 5.2.
pub(super) fn installed_runtime() -> Result<PathBuf> {
    present(Path::new("/usr/lib/x86_64-linux-gnu/libamdhip64.so.5").to_owned())
}

fn present(path: PathBuf) -> Result<PathBuf> {
    ensure!(path.exists(), "{} is missing; pass --install", path.display());
    Ok(path)
}
