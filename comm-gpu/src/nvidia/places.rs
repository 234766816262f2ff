//! The toolkits and Python environments that may hold NVIDIA's libraries.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io, iter};

use comm_backend::Python;

/// One installation.
pub(super) struct Place {
    /// What to call it in messages.
    pub(super) name: String,
    /// Where it keeps libraries, or why that is not known.
    pub(super) folders: io::Result<Vec<PathBuf>>,
}

/// What the user has named or activated comes before what is merely installed. Python is started only if the
/// places before it have not served.
pub(super) fn in_order() -> impl Iterator<Item = Place> {
    let named = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let named = named.filter(|root| !root.is_empty()).map(|root| Place::under(root.into()));
    let python = iter::once_with(|| Place::of_python(&Python::on_path()));
    named.chain(python).chain(iter::once_with(toolkits).flatten().map(Place::under))
}

/// That of the `nvcc` on the path, and those where NVIDIA's installers put them, newest first.
fn toolkits() -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let nvcc = env::split_paths(&path).find_map(|folder| folder.join("nvcc").canonicalize().ok());
    let of_nvcc = nvcc.and_then(|nvcc| Some(nvcc.parent()?.parent()?.to_owned()));
    let versions = entries(Path::new("/usr/local"), "cuda-").into_iter().rev();
    of_nvcc.into_iter().chain(["/usr/local/cuda".into()]).chain(versions).collect()
}

impl Place {
    pub(super) fn of_python(python: &Python) -> Self {
        let folders = python.package_folders().map(|all| all.iter().flat_map(|it| wheels(it)).collect());
        Self { name: format!("the packages of {}", python.0.display()), folders }
    }

    /// A toolkit, a virtual environment, or a conda environment, which can be both.
    fn under(root: PathBuf) -> Self {
        let pythons = ["lib", "lib64"].into_iter().flat_map(|lib| entries(&root.join(lib), "python"));
        let wheels = pythons.flat_map(|python| wheels(&python.join("site-packages")));
        let targets = entries(&root.join("targets"), "").into_iter().map(|target| target.join("lib"));
        let folders = wheels.chain([root.join("lib64"), root.join("lib")]).chain(targets).collect();
        Self { name: root.display().to_string(), folders: Ok(folders) }
    }
}

/// Up to CUDA 12 each wheel has a folder of its own, and from 13 on most share `nvidia/cu13`.
fn wheels(packages: &Path) -> Vec<PathBuf> {
    entries(&packages.join("nvidia"), "").into_iter().map(|wheel| wheel.join("lib")).collect()
}

/// The entries of a folder whose names begin with `start`, sorted. A folder that cannot be read has none.
pub(super) fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let chosen = all.filter(|entry| entry.file_name().as_bytes().starts_with(start.as_bytes()));
    let mut paths: Vec<_> = chosen.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
