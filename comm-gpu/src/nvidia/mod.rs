//! Finds NVIDIA's libraries that do not come with the driver, in a toolkit or among Python's packages.

mod places;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use comm_backend::{Attempt, Library, Python, Search, Wanted};

use self::places::{Place, entries};
use crate::driver::Driver;

/// A library of CUDA's, of which a machine may have a copy for each major version.
#[derive(Debug)]
pub struct CudaLibrary {
    /// Its names and symbols.
    pub wanted: Wanted,
    /// The name, without a version, of a file of the same release that it loads by name.
    sibling: Option<&'static str>,
}

/// The library of dense linear algebra.
pub static CUBLAS: CudaLibrary = CudaLibrary {
    wanted: Wanted {
        name: "cuBLAS",
        setting: "UNICOMM_LIBCUBLAS",
        sonames: &["libcublas.so.13", "libcublas.so.12", "libcublas.so.11"],
        bare_name: "libcublas.so",
        required: &[c"cublasCreate_v2", c"cublasGetProperty"],
        elsewhere: Vec::new,
    },
    sibling: Some("libcublasLt.so"),
};

/// The run-time compiler.
pub static NVRTC: CudaLibrary = CudaLibrary {
    wanted: Wanted {
        name: "NVRTC",
        setting: "UNICOMM_LIBNVRTC",
        sonames: &["libnvrtc.so.13", "libnvrtc.so.12"],
        bare_name: "libnvrtc.so",
        required: &[c"nvrtcCompileProgram"],
        elsewhere: Vec::new,
    },
    sibling: Some("libnvrtc-builtins.so"),
};

/// The library that carries data between nodes.
pub static NCCL: CudaLibrary = CudaLibrary {
    wanted: Wanted {
        name: "NCCL",
        setting: "UNICOMM_LIBNCCL",
        sonames: &["libnccl.so.2"],
        bare_name: "libnccl.so",
        required: &[c"ncclGetVersion"],
        elsewhere: Vec::new,
    },
    sibling: None,
};

/// The major versions of CUDA whose libraries work on a machine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CudaSupport {
    newest: u32,
    /// What cannot run a later one.
    limited_by: &'static str,
}

impl CudaSupport {
    /// For a search with no driver.
    pub const ALL: Self = Self { newest: u32::MAX, limited_by: "" };

    fn new<'a>(driver_version: &str, mut architectures: impl Iterator<Item = &'a str>) -> Self {
        let newest = leading_number(driver_version).unwrap_or(u32::MAX);
        // CUDA 13 has no code for GPUs before sm_75, although its first drivers still run those.
        let is_old = |name: &str| name.strip_prefix("sm_").and_then(leading_number).is_some_and(|sm| sm < 75);
        match newest > 12 && architectures.all(is_old) {
            true => Self { newest: 12, limited_by: "GPU" },
            false => Self { newest, limited_by: "driver" },
        }
    }

    /// Why a copy with this name or path cannot be used, if it cannot.
    fn objection(self, file: &Path) -> Option<String> {
        let (major, Self { newest, limited_by }) = (cuda_major(file)?, self);
        (major > newest).then(|| format!("it is for CUDA {major}, and the {limited_by} runs up to {newest}"))
    }
}

impl<D: Driver + ?Sized> From<&D> for CudaSupport {
    fn from(driver: &D) -> Self {
        Self::new(&driver.version(), driver.devices().iter().map(|device| &*device.architecture))
    }
}

impl CudaLibrary {
    /// Tries the user's `choice` alone if there is one. Otherwise takes a copy that is already loaded, or else
    /// the newest that can run from the first place that has one.
    pub fn search(&'static self, choice: Option<&Path>, support: CudaSupport) -> Search {
        let mut search = self.wanted.begin(choice);
        match choice {
            Some(folder) if folder.is_dir() => {
                let place = Place { name: folder.display().to_string(), folders: Ok(vec![folder.into()]) };
                self.look_in(place, support, &mut search);
            }
            Some(file) => self.load(file, CudaSupport::ALL, &mut search),
            None => self.look_everywhere(support, &mut search),
        }
        // The loader may have found it, and NVRTC asks for its sibling only when it compiles.
        search.found.iter().for_each(|library| self.load_sibling(library.path()));
        search
    }

    fn look_everywhere(&self, support: CudaSupport, search: &mut Search) {
        let names = || self.names().filter(|name| support.objection(name).is_none());
        search.reuse(names().map(PathBuf::from));
        refuse_if_too_new(search, support);
        // The interpreter's other packages are built for its own copy, and would be given ours by its soname.
        if let Some(python) = Python::running().filter(|_| search.found.is_none()) {
            self.look_in(Place::of_python(&python), support, search);
        }
        for name in names() {
            if search.found.is_none() {
                self.load(name, support, search);
            }
        }
        let mut places = places::in_order();
        while search.found.is_none()
            && let Some(place) = places.next()
        {
            self.look_in(place, support, search);
        }
    }

    fn names(&self) -> impl Iterator<Item = &'static Path> {
        self.wanted.sonames.iter().copied().chain([self.wanted.bare_name]).map(Path::new)
    }

    fn look_in(&self, Place { name, folders }: Place, support: CudaSupport, search: &mut Search) {
        let folders = match folders {
            Ok(folders) => folders,
            Err(error) => {
                return search.attempts.push(Attempt { candidate: name, reason: error.to_string() });
            }
        };
        let files = self.names().flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
        let files: Vec<_> = files.filter(|file| file.symlink_metadata().is_ok()).collect();
        if files.is_empty() {
            let reason = format!("it has no {}", self.wanted.sonames.join(" or "));
            search.attempts.push(Attempt { candidate: name, reason });
        }
        for file in files {
            if search.found.is_none() {
                self.load(&file, support, search);
            }
        }
    }

    fn load(&self, file: &Path, support: CudaSupport, search: &mut Search) {
        // A name with no folder is the loader's to find, and has nothing to do with the current directory.
        let is_path = file.parent() != Some(Path::new(""));
        let real = file.canonicalize().ok().filter(|_| is_path);
        if let Some(reason) = support.objection(file).or_else(|| support.objection(real.as_ref()?)) {
            return search.attempts.push(Attempt { candidate: file.display().to_string(), reason });
        }
        real.iter().for_each(|real| self.load_sibling(real));
        search.load([file.to_owned()]);
        refuse_if_too_new(search, support);
    }

    /// Without this the loader would look for the sibling on its own path, and find none or another release's.
    fn load_sibling(&self, file: &Path) {
        let (Some(sibling), Some(folder), Some(major)) = (self.sibling, file.parent(), cuda_major(file))
        else {
            return;
        };
        entries(folder, &format!("{sibling}.{major}")).first().inspect(|sibling| Library::preload(sibling));
    }
}

/// A name without a version tells nothing until the loader has followed it.
fn refuse_if_too_new(search: &mut Search, support: CudaSupport) {
    let Some(path) = search.found.as_ref().map(Library::path) else { return };
    if let Some(reason) = support.objection(path) {
        search.attempts.push(Attempt { candidate: path.display().to_string(), reason });
        search.found = None;
    }
}

/// The major version of CUDA that a file was built for, where that can be told without loading it.
fn cuda_major(file: &Path) -> Option<u32> {
    let number_after = |path: &Path, start: &str| {
        leading_number(path.file_name().and_then(OsStr::to_str)?.split_once(start)?.1)
    };
    if !file.file_name()?.to_str()?.starts_with(NCCL.wanted.bare_name) {
        return number_after(file, ".so.");
    }
    // All of NCCL's wheels put it in nvidia/nccl/lib under one name, so only pip's record tells them apart.
    const RECORD: &str = "nvidia_nccl_cu";
    let packages =
        file.ancestors().nth(4).filter(|_| file.parent().is_some_and(|it| it.ends_with("nccl/lib")))?;
    number_after(entries(packages, RECORD).first()?, RECORD)
}

fn leading_number(text: &str) -> Option<u32> {
    text.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()
}
